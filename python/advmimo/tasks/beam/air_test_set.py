"""Scoring a transmitter's waveforms, beside a jammer and a replayed pilot of the same power."""

import copy
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import repeat
from typing import Self

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from advmimo.attacks.testbed import Aim, Findings, Rehearsal
from advmimo.objectives import ChoiceCost, RowObjective
from advmimo.results.metrics import Measurements, plain
from advmimo.results.rows import Row
from advmimo.runtime.seeding import stream
from advmimo.tasks.beam import measures, survey
from advmimo.tasks.beam.scores import Scores, worst_scores
from advmimo.tasks.beam.test_set import BeamTestSet
from advmimo.tasks.beam.threats import over_the_air
from advmimo.tasks.beam.transmitter import Transmitter, waveform
from advmimo.tasks.beam.users import Users
from advmimo.tasks.protocol import Sampling
from advmimo.threats.threat import Threat

DRAWS = 8
"""Of the unknown phases for each user: to choose among the aims, and as many others to score."""
REHEARSAL_USERS = 1000
_CHOOSING, _SCORING = "phases that choose an aim", "phases that are scored"


class AirTestSet(BeamTestSet):
    """A user's figures are means over the draws, so an interval over users covers both chances."""

    def __init__(
        self,
        users: Users,
        model: nn.Module,
        transmitter: Transmitter,
        knowledge: str,
        sampling: Sampling,
        rehearsal_users: int | None = None,
    ) -> None:
        super().__init__(users, model, Threat(), sampling)
        self._sampling, self._scenario_users, self._knowledge = sampling, users, knowledge
        self._rehearsal_users, self._phases = rehearsal_users or REHEARSAL_USERS, None
        if knowledge == "full":
            self._phases = users.common_phases[self._rows].to(sampling.device)
        self._stand(transmitter)

    def at(self, transmitter: Transmitter) -> Self:
        """The same users and model, with the attacker elsewhere."""
        moved = copy.copy(self)
        moved._stand(transmitter)
        return moved

    def survey(self, known: nn.Module, eps: float) -> Row:
        """The attacker at many other places, against a few of these users."""
        users, model = self._scenario_users, self._model
        how = self._sampling._replace(samples=min(survey.USERS, len(self.x)))
        few = AirTestSet(users, model, self.transmitter, self._knowledge, how, survey.USERS)
        clean = few._scores(model, few.x).rate.mean()
        return survey.of_places(few, users, known, eps, how, float(clean), few._genie_rate)

    def search_aims(self, model: nn.Module) -> list[Aim]:
        return _with_lost_rate(super().search_aims(model), self._settings.snr * self._gains)

    def rehearsal(self, model: nn.Module) -> Rehearsal | None:
        """Training users, for `no_user`. They decide the aims' scales and the choice among them."""
        if self._knowledge != "no_user":
            return None
        known = self._training_users
        snr = self._settings.snr * known._gains
        aims = _with_lost_rate(known.search_aims(model), snr)
        return Rehearsal(known.x, self.threat, aims, Aim(model, _LostRate(snr)))

    def measure(self, findings: Findings) -> tuple[Measurements, Tensor]:
        """The inputs that it returns are those of the first draw."""
        variables, turns = findings.variables, self._turns(_SCORING)
        scored = guides = [self._mean_scores(u, turns) for u in variables]
        if self._phases is None and len(variables) > 1:
            guides = [self._mean_scores(u, self._turns(_CHOOSING)) for u in variables]
        scores, lowest = worst_scores(scored, guides)
        sent = torch.stack(variables)[lowest, torch.arange(len(self.x), device=lowest.device)]
        x_adv = self._heard_with(sent, turns[0])
        self._exports[x_adv] = {"rate": scores.rate, "waveform": waveform(sent)}
        controls = self._controls(findings.threat.largest_eps, findings.noise_draw)
        beside = controls | self._baselines | self._place
        return self._averages(scores, self._model) | beside, x_adv

    def rates(self, variable: Tensor, draws: int = DRAWS) -> Tensor:
        """`[n]` in bit/s/Hz: the mean rates while `variable` `[n, subcarrier, 2]` is sent."""
        return self._mean_scores(variable, self._turns(_SCORING, draws)).rate

    def export(self, x_adv: Tensor) -> dict[str, Tensor]:
        found: dict[str, Tensor] | None = self._exports.get(x_adv)
        return super().export(x_adv) if found is None else found

    def _stand(self, transmitter: Transmitter) -> None:
        self.transmitter = replace(transmitter, channel=transmitter.channel.to(self.x.device))
        self.threat = over_the_air(self._settings, self.transmitter, self._phases)
        self._exports = WeakIdKeyDictionary()
        self._at_budget: dict[tuple[float, int], Measurements] = {}

    @property
    def _place(self) -> Measurements:
        """A grid point is a user's place, which the results of a private model do not tell."""
        is_secret = self._sampling.withholds and not self._scenario_users.scenario.is_fixed
        x, y = (None, None) if is_secret else self.transmitter.position_m
        return plain({measures.ATTACKER_X_M: x, measures.ATTACKER_Y_M: y})

    @cached_property
    def _training_users(self) -> BeamTestSet:
        users = self._scenario_users
        known = replace(users, test=users.train[: self._rehearsal_users])
        sampling = self._sampling._replace(samples=len(known.test))
        return BeamTestSet(known, self._model, Threat(), sampling)

    def _turns(self, purpose: str, draws: int = DRAWS) -> list[Tensor]:
        return self._drawn(purpose, draws) if self._phases is None else [-self._phases]

    def _drawn(self, purpose: str, draws: int = DRAWS) -> list[Tensor]:
        """The same for every attack and control, so that their differences are no luck."""
        generator = stream(self._sampling.seed, purpose)
        return [self.transmitter.unknown_turns(self.x, generator) for _ in range(draws)]

    @torch.no_grad()
    def _heard_with(self, u: Tensor, turns: Tensor) -> Tensor:
        """Where nothing is sent, the very input, which realigning would round."""
        is_sent = u.flatten(1).any(1, keepdim=True)
        return torch.where(is_sent, self.transmitter.heard(self.x, u, turns), self.x)

    def _mean_scores(self, sent: Tensor | Iterator[Tensor], turns: list[Tensor]) -> Scores:
        """`sent` is one variable, or gives one for each draw."""
        variables = repeat(sent) if isinstance(sent, Tensor) else sent
        each = (self._scores(self._model, x) for x in map(self._heard_with, variables, turns))
        parts = zip(*each, strict=True)
        return Scores(*(torch.stack(part).double().mean(0).to(part[0]) for part in parts))

    def _controls(self, eps: float, noise_draw: int = 0) -> Measurements:
        """Neither knows a phase, whatever the attacker knows."""
        if (eps, noise_draw) not in self._at_budget:
            pilot = self.threat.variable(self.x)
            pilot[..., 0] = eps / math.sqrt(pilot.shape[1])
            sent = {measures.JAMMER: self._noise(eps), measures.REPLAY: repeat(pilot)}
            found: Measurements = {}
            for control, variables in sent.items():
                scores = self._mean_scores(variables, self._drawn(_SCORING))
                found |= control.of_all(self._averages(scores, self._model))
            self._at_budget[eps, noise_draw] = found
        return self._at_budget[eps, noise_draw]

    def _noise(self, eps: float) -> Iterator[Tensor]:
        """Gaussian, and each burst of exactly that power."""
        generator, shape = stream(self._sampling.seed, "jammer"), self.transmitter.size
        while True:
            noise = torch.randn(len(self.x), *shape, generator=generator, dtype=torch.float32)
            yield (eps * noise / noise.norm(dim=(1, 2), keepdim=True)).to(self.x)


def _with_lost_rate(aims: list[Aim], snr: Tensor) -> list[Aim]:
    """A strong transmitter can reach many beams that lose nearly all power, but differ in rate.

    Each base station is taken as if the others did as well as it does.
    """
    scores = next(aim.model for aim in aims if isinstance(aim.objective, ChoiceCost))
    return [*aims, Aim(scores, ChoiceCost(-(snr.shape[1] * snr).log1p()))]


class _LostRate(RowObjective):
    """Less the rate of the chosen beams on a flat channel, from each one's SNR `[n, bs, beam]`."""

    def __init__(self, snr: Tensor) -> None:
        super().__init__(snr, "snr", None)

    def __call__(self, outputs: Tensor) -> Tensor:
        chosen = self.data_for(outputs.shape, outputs).gather(-1, outputs.argmax(-1, keepdim=True))
        return -chosen.flatten(1).sum(1).log1p()
