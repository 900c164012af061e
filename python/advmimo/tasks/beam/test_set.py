"""Scoring the beams that a model picks for test users, beside the baselines."""

import math
from functools import cached_property

import torch
from torch import Tensor, nn

from advmimo.attacks.testbed import Aim, Findings
from advmimo.errors import InputError
from advmimo.models.joint import members
from advmimo.results.metrics import CERTIFIED, CLEAN, SAMPLES, Measurement, Measurements, plain
from advmimo.results.statistics import fold_means, grouped_interval, mean_interval
from advmimo.runtime.seeding import stream
from advmimo.tasks.beam import features, measures
from advmimo.tasks.beam.aims import Aims
from advmimo.tasks.beam.lookup import Lookup
from advmimo.tasks.beam.outputs import outputs_of
from advmimo.tasks.beam.rates import ChosenRate
from advmimo.tasks.beam.scores import Scores, gain_of, keys_for, lost_db, worst_scores
from advmimo.tasks.beam.users import SplitUsers, Users
from advmimo.tasks.expectation import Expectation
from advmimo.tasks.protocol import Sampling
from advmimo.threats.threat import Threat

DEFAULT_SAMPLES = 1000
_REFERENCE_USERS = 512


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
        # The same whichever users are attacked, so that none's result depends on the others.
        rows = users.test[:: math.ceil(len(users.test) / _REFERENCE_USERS)]
        reference = users.inputs[rows].to(device), users.targets(rows).to(device)
        self._keys = keys_for(users, reference[1])
        # A test set of its own has no training users, and a private model's are not to be told.
        is_open = self._settings.split != "all" and not sampling.withholds
        self._lookup = Lookup.of(users) if users.positions is not None and is_open else None
        self._aims = Aims(
            targets=self._targets,
            gains=self._gains,
            reference=reference,
            per_network=threat.per_network,
            on_positions=users.positions is not None,
        )

    def aims(self, model: nn.Module) -> list[Aim]:
        return self._aims.harms(model)

    def search_aims(self, model: nn.Module) -> list[Aim]:
        return self._aims.to_search(model)

    def measure(self, findings: Findings) -> tuple[Measurements, Tensor]:
        """Each figure takes every user's worse candidate; the one returned has the lower rate."""
        candidates, users = findings.candidates, torch.arange(len(self.x), device=self.x.device)
        scored = [self._scores(self._model, x) for x in candidates]
        scores, lowest = worst_scores(scored, scored)
        x_adv = torch.stack(list(candidates)).movedim(-2, 1)[lowest, users].movedim(0, -2)
        found = self._averages(scores, self._model) | self._baselines
        return found | self._misled_lookup(findings.threat), x_adv

    def certified(self, evidence: Tensor) -> Measurements:
        floors = weakest = torch.where(evidence, self._gains, torch.inf).amin(-1).sum(1)
        if self._paths is not None:
            floors = features.rate_floor(self._paths, self._settings, evidence)
        floor = float(floors.double().mean())
        found = {
            measures.RATE_FLOOR: floor,
            measures.RATE_FLOOR_RATIO: floor / self._genie_rate,
            measures.POWER_LOST_BOUND: float(lost_db(self._gains, weakest).mean()),
            CERTIFIED: float((evidence.sum(-1) == 1).all(1).double().mean()),
            measures.POSSIBLE_BEAMS: float(evidence.sum(-1).double().median()),
        }
        return self._applicable(plain(found))

    def utility(self, model: nn.Module) -> Measurements:
        return self._averages(self._scores(model, self.x), model)

    def expectation(self, model: nn.Module) -> Expectation:
        if self.threat.per_network and len(members(model)) > 1:
            raise InputError(
                "all networks of a smoothed model add the same noise, which does not hide the "
                "differences between separate perturbations; leave out --perturbation"
            )
        users = torch.arange(len(self.x), device=self.x.device)
        rate = ChosenRate(self._gains, self._paths, self._settings, self._genie_rate, users)
        metric = self._keys.get(measures.RATE_RATIO) or measures.RATE_RATIO
        worst = min(float(self._gains.amin(-1).sum(1).min()) / self._genie_rate, 0.0)
        return Expectation(metric, [(model, rate)], worst, True, self.x)

    def harm(self, x_adv: Tensor) -> Tensor:
        return -self._scores(self._model, x_adv).rate

    def export(self, x_adv: Tensor) -> dict[str, Tensor]:
        extras = {"gain" if self._paths is None else "rate": self._scores(self._model, x_adv).rate}
        if (positions := self._users.positions) is not None:
            extras["coordinates"] = positions.area.metres.coordinates(x_adv)
        return extras | (self._where if x_adv is self.x else {})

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
        top1, top3, chosen = hits[..., 0].float(), hits.any(-1).float(), beams[..., 0]
        return Scores(errors, top1, top3, self._lost_db(chosen), self._rate(chosen))

    def _lost_db(self, beams: Tensor) -> Tensor:
        return lost_db(self._gains, gain_of(self._gains, beams))

    def _rate(self, beams: Tensor) -> Tensor:
        """With no rays, the chosen beams' summed targets stand in for it."""
        if self._paths is None:
            return gain_of(self._gains, beams)
        return features.coordinated_rate(self._paths, self._settings, beams)

    def _averages(self, scores: Scores, model: nn.Module) -> Measurements:
        errors, rate = scores.squared_error, float(scores.rate.double().mean())
        mse = self._mean(errors.mean(1))._replace(
            value=float(errors.mean()) if self._aims.has_mse(model) else None,
            by_group={measures.STATION: errors.mean(0).tolist()},
        )
        found = {
            measures.MSE: mse,
            measures.TOP1: self._hit_rate(scores.top1),
            measures.TOP3: self._hit_rate(scores.top3),
            measures.RATE: Measurement(rate),
            measures.RATE_RATIO: self._share_of_genie(scores.rate.double()),
            measures.POWER_LOST: self._mean(scores.lost_db),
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
        return self._mean(shares, most=1.0)._replace(value=ratio)

    def _mean(self, values: Tensor, most: float = math.inf) -> Measurement:
        """Of `[user]`, for a figure from 0 to `most`. The users of one group are much alike."""
        mean, groups = float(values.mean()), self._users.groups
        if groups is None:
            return Measurement(mean, mean_interval(values), by_fold=fold_means(values))
        ends = grouped_interval(values, groups[self._rows])
        return Measurement(mean, ends and (max(ends[0], 0.0), min(ends[1], max(most, mean))))

    def _applicable(self, found: Measurements) -> Measurements:
        keys = ((self._keys.get(metric, metric), each) for metric, each in found.items())
        return {metric: each for metric, each in keys if metric is not None}

    def _of_beams(self, beams: Tensor) -> Measurements:
        """Of a baseline that chooses `beams` `[user, bs]`."""
        rates = self._rate(beams).double()
        found = {
            measures.TOP1: self._hit_rate((beams == self._best) & self._heard).value,
            measures.RATE: float(rates.mean()),
            measures.POWER_LOST: float(self._lost_db(beams).mean()),
        }
        share = self._share_of_genie(rates)._replace(interval=None)
        return plain(found) | {measures.RATE_RATIO: share}

    def _misled_lookup(self, threat: Threat) -> Measurements:
        if self._lookup is None:
            return {}
        beams = self._lookup.worst_beams(self.x, self._gains, threat.largest_eps, threat.norm)
        return measures.MISLED_LOOKUP.of_all(self._applicable(self._of_beams(beams)))

    @cached_property
    def _baselines(self) -> Measurements:
        users = self._users
        mean_target = users.train_targets.mean(0).to(self.x.device)
        beams = mean_target.argmax(-1).expand_as(self._best)
        mse = float((self._targets - mean_target).square().mean())
        constant = plain({measures.MSE: mse if self._aims.has_mse(self._model) else None})
        exhaustive = self._genie_rate * self._settings.time_left(users.beams)
        baselines = {
            CLEAN: self.utility(self._model),
            measures.GENIE: plain({measures.RATE: self._genie_rate}),
            measures.EXHAUSTIVE: plain({measures.EFFECTIVE_RATE: exhaustive}),
            measures.CONSTANT: constant | self._of_beams(beams),
        }
        if self._lookup is not None:
            baselines[measures.LOOKUP] = self._of_beams(self._lookup.beams(self.x))
        facts: Measurements = {}
        for baseline, found in baselines.items():
            facts |= baseline.of_all(self._applicable(found))
        loaded = len(users.scenario.rays.users) if isinstance(users, Users) else len(users.inputs)
        counts = {
            SAMPLES: len(self.x),
            measures.USERS: loaded,
            measures.USERS_WITHOUT_PATH: loaded - len(users.on_either_side),
            measures.INPUT_SCALE: users.pilot_scale,
            measures.INPUT_RMS: users.input_rms if users.positions is None else None,
        }
        return facts | plain(counts)
