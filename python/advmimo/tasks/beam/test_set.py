"""Scoring the beams that a model picks for test users, beside the baselines."""

import math
from collections.abc import Sequence
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from advmimo.attacks.output_scale import scaled_module
from advmimo.attacks.testbed import Aim, Findings
from advmimo.errors import InputError
from advmimo.models.joint import Joint, members
from advmimo.models.origin import origin_of, was_trained_here
from advmimo.objectives import ChoiceCost, SquaredError
from advmimo.results.metrics import CERTIFIED, CLEAN, SAMPLES, Measurement, Measurements, plain
from advmimo.results.statistics import fold_means, mean_interval
from advmimo.runtime.seeding import stream
from advmimo.tasks.beam import features, measures
from advmimo.tasks.beam.outputs import OutputFit, outputs_of
from advmimo.tasks.beam.users import SplitUsers, Users
from advmimo.tasks.protocol import Sampling
from advmimo.threats.threat import Threat

DEFAULT_SAMPLES = 1000
_REFERENCE_USERS = 512
# On scores whose spread is 1. A soft choice can reach a far beam, and a sharp one a near rival.
_SCORE_FACTORS = (0.3, 1.0, 3.0)
_RATES = (measures.RATE, measures.EFFECTIVE_RATE, measures.RATE_FLOOR)
_OF_GAINS = {
    measures.RATE_RATIO: measures.GAIN_RATIO,
    measures.RATE_FLOOR_RATIO: measures.GAIN_FLOOR_RATIO,
}


class Scores(NamedTuple):
    """For each user; all but the rate are `[user, bs]`."""

    squared_error: Tensor
    top1: Tensor
    top3: Tensor
    rate: Tensor


def worst_scores(scored: Sequence[Scores], guides: Sequence[Scores]) -> tuple[Scores, Tensor]:
    """Each user's figures from the candidates that `guides` have as the worst for them.

    Also `[user]`: the candidate with the lowest rate.
    """
    users, worst = torch.arange(len(scored[0].rate), device=scored[0].rate.device), []
    figures = zip(
        zip(*scored, strict=True), zip(*guides, strict=True), (1, -1, -1, -1), strict=True
    )
    for values, guide, sign in figures:
        chosen = (sign * torch.stack(guide).reshape(len(guide), len(users), -1).sum(-1)).argmax(0)
        worst.append(torch.stack(values)[chosen, users])
    return Scores(*worst), chosen


class BeamTestSet:
    def __init__(
        self, users: SplitUsers, model: nn.Module, threat: Threat, sampling: Sampling
    ) -> None:
        samples, device = sampling.samples, sampling.device
        if samples is not None and samples > len(users.test):
            raise InputError(f"the scenario has {len(users.test):,} test users, not {samples:,}")
        order = torch.randperm(len(users.test), generator=stream(sampling.seed, "test users"))
        chosen = users.test[order[: samples or DEFAULT_SAMPLES]]
        self._settings, self._model, self.threat = users.settings, model, threat
        self.x = users.inputs[chosen].to(device)
        self._targets = self._gains = users.targets(chosen).to(device)
        # The same whichever users are attacked, so that none's result depends on the others.
        reference = users.test[:: math.ceil(len(users.test) / _REFERENCE_USERS)]
        self._reference = users.inputs[reference].to(device), users.targets(reference).to(device)
        self._fitted: dict[nn.Module, list[OutputFit]] = {}
        self._paths, self._where = None, {}
        if isinstance(users, Users):
            self._paths = users.paths.of_users(chosen).to(device)
            self._gains = features.gains(self._paths, self._settings)
            rays = users.scenario.rays
            self._where = {
                "positions_m": rays.user_positions_m[users.served[chosen]],
                "base_stations_m": rays.bs_positions_m,
            }
        best_gains, self._best = self._gains.max(-1)
        self._heard = best_gains > 0
        self._genie_rates = self._rate(self._best).double()
        self._genie_rate = float(self._genie_rates.mean())
        self._users, self._rows = users, chosen

    def aims(self, model: nn.Module) -> list[Aim]:
        """The paper's MSE, and the share of the genie's received power that is lost."""
        return [self._aim(model, SquaredError, self._targets), self._lost_power(model)]

    def search_aims(self, model: nn.Module) -> list[Aim]:
        """The `aims`, on outputs brought to a scale that suits them.

        Outputs that are no estimates of the targets, such as logits, have no one such scale.
        """
        fits = self._fits(model)
        lines = [fit.to_targets for fit in fits if fit.to_targets is not None]
        on_target = len(lines) == len(fits) and all(fit.is_on_target for fit in fits)
        if on_target and was_trained_here(origin_of(model)):
            return self.aims(model)
        aims = self.aims(model)[:1] if self._has_mse(model) and not on_target else []
        scaled = partial(scaled_module, device=self.x.device)
        if len(lines) < len(fits):
            for factor in _SCORE_FACTORS:
                scores = Joint(scaled(fit.scores, factor / fit.spread) for fit in fits)
                aims.append(self._lost_power(scores))
            return aims
        slopes, offsets = zip(*lines, strict=True)
        gains = Joint(map(scaled, members(model), slopes))
        targets = self._targets - self.x.new_tensor(offsets)[:, None]
        return [*aims, self._aim(gains, SquaredError, targets), self._lost_power(gains)]

    def measure(self, findings: Findings) -> tuple[Measurements, Tensor]:
        """Each figure takes every user's worse candidate; the one returned has the lower rate."""
        candidates, users = findings.candidates, torch.arange(len(self.x), device=self.x.device)
        scored = [self._scores(self._model, x) for x in candidates]
        scores, lowest = worst_scores(scored, scored)
        x_adv = torch.stack(list(candidates)).movedim(-2, 1)[lowest, users].movedim(0, -2)
        return self._averages(scores, self._model) | self._baselines, x_adv

    def certified(self, evidence: Tensor) -> Measurements:
        if self._paths is None:
            floors = torch.where(evidence, self._gains, torch.inf).amin(-1).sum(1)
        else:
            floors = features.rate_floor(self._paths, self._settings, evidence)
        floor = float(floors.double().mean())
        found = {
            measures.RATE_FLOOR: floor,
            measures.RATE_FLOOR_RATIO: floor / self._genie_rate,
            CERTIFIED: float((evidence.sum(-1) == 1).all(1).double().mean()),
            measures.POSSIBLE_BEAMS: float(evidence.sum(-1).double().median()),
        }
        return self._applicable(plain(found))

    def utility(self, model: nn.Module) -> Measurements:
        return self._averages(self._scores(model, self.x), model)

    def export(self, x_adv: Tensor) -> dict[str, Tensor]:
        extras = {"gain" if self._paths is None else "rate": self._scores(self._model, x_adv).rate}
        return extras | (self._where if x_adv is self.x else {})

    def _aim(self, model: nn.Module, kind: type[SquaredError | ChoiceCost], data: Tensor) -> Aim:
        is_separate = self.threat.per_network
        return Aim(model, [kind(own) for own in data.unbind(1)] if is_separate else kind(data))

    def _lost_power(self, model: nn.Module) -> Aim:
        best_total = self._gains.amax(-1, keepdim=True).sum(1, keepdim=True)
        return self._aim(model, ChoiceCost, -self._gains / best_total)

    def _fits(self, model: nn.Module) -> list[OutputFit]:
        if model not in self._fitted:
            x, targets = self._reference
            pairs = zip(members(model), targets.unbind(1), strict=True)
            self._fitted[model] = [OutputFit(network, x, own) for network, own in pairs]
        return self._fitted[model]

    def _has_mse(self, model: nn.Module) -> bool:
        return was_trained_here(origin_of(model)) or all(fit.has_mse for fit in self._fits(model))

    def _scores(self, model: nn.Module, x: Tensor) -> Scores:
        """`x` is `[user, d]`, or `[bs, user, d]` with an input for each base station."""
        inputs = x.expand(len(self._heard.T), *self.x.shape)
        pairs = zip(members(model), inputs, strict=True)
        outputs = torch.stack([outputs_of(network, rows) for network, rows in pairs], 1)
        errors = (outputs - self._targets).square().mean(-1)
        beams = outputs.topk(min(3, outputs.shape[-1])).indices
        # By gain and not by number, because beams can tie.
        hits = self._gains.gather(-1, beams) >= self._gains.amax(-1, keepdim=True)
        hits &= self._heard[..., None]
        return Scores(errors, hits[..., 0].float(), hits.any(-1).float(), self._rate(beams[..., 0]))

    def _rate(self, beams: Tensor) -> Tensor:
        """With no rays, the chosen beams' summed targets stand in for it."""
        if self._paths is None:
            return self._gains.gather(-1, beams[..., None]).sum((1, 2))
        return features.coordinated_rate(self._paths, self._settings, beams)

    def _averages(self, scores: Scores, model: nn.Module) -> Measurements:
        errors, rate = scores.squared_error, float(scores.rate.double().mean())
        mse = Measurement(
            float(errors.mean()) if self._has_mse(model) else None,
            mean_interval(errors.mean(1)),
            {measures.STATION: errors.mean(0).tolist()},
            fold_means(errors.mean(1)),
        )
        found = {
            measures.MSE: mse,
            measures.TOP1: self._hit_rate(scores.top1),
            measures.TOP3: self._hit_rate(scores.top3),
            measures.RATE: Measurement(rate),
            measures.RATE_RATIO: self._share_of_genie(scores.rate.double()),
            measures.EFFECTIVE_RATE: Measurement(rate * self._settings.time_left(1)),
        }
        return self._applicable(found)

    def _hit_rate(self, hits: Tensor) -> Measurement:
        """Of `[user, bs]`, among the users that a base station reaches."""
        heard = self._heard.sum(0)
        by_station = (hits.sum(0) / heard.clamp_min(1)).tolist()
        return Measurement(float(hits.sum() / heard.sum()), None, {measures.STATION: by_station})

    def _share_of_genie(self, rates: Tensor) -> Measurement:
        ratio = float(rates.mean()) / self._genie_rate
        # For each user, with the mean and the variance of the ratio of means.
        shares = ratio + (rates - ratio * self._genie_rates) / self._genie_rate
        return Measurement(ratio, mean_interval(shares), by_fold=fold_means(shares))

    def _applicable(self, found: Measurements) -> Measurements:
        """With no rays there are no rates, and their ratios are of gains."""
        if self._paths is not None:
            return found
        return {_OF_GAINS.get(key, key): each for key, each in found.items() if key not in _RATES}

    @cached_property
    def _baselines(self) -> Measurements:
        users = self._users
        mean_target = users.train_targets.mean(0).to(self.x.device)
        beams = mean_target.argmax(-1).expand_as(self._best)
        rates, mse = self._rate(beams).double(), (self._targets - mean_target).square().mean()
        constant = {
            measures.MSE: Measurement(float(mse) if self._has_mse(self._model) else None),
            measures.TOP1: Measurement(self._hit_rate((beams == self._best) & self._heard).value),
            measures.RATE: Measurement(float(rates.mean())),
            measures.RATE_RATIO: self._share_of_genie(rates)._replace(interval=None),
        }
        exhaustive = self._genie_rate * self._settings.time_left(self._settings.beams)
        baselines = {
            CLEAN: self.utility(self._model),
            measures.GENIE: plain({measures.RATE: self._genie_rate}),
            measures.EXHAUSTIVE: plain({measures.EFFECTIVE_RATE: exhaustive}),
            measures.CONSTANT: constant,
        }
        facts: Measurements = {}
        for baseline, found in baselines.items():
            facts |= baseline.of_all(self._applicable(found))
        loaded = len(users.scenario.rays.users) if isinstance(users, Users) else len(users.inputs)
        counts = {
            SAMPLES: len(self.x),
            measures.USERS: loaded,
            measures.USERS_WITHOUT_PATH: loaded - len(users.on_either_side),
            measures.INPUT_SCALE: users.scale if isinstance(users, Users) else None,
            measures.INPUT_RMS: users.input_rms,
        }
        return facts | plain(counts)
