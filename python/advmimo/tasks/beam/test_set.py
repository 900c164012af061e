"""Scoring the beams that a model picks for test users, beside the baselines."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from advmimo.attacks.output_scale import scaled_module
from advmimo.errors import InputError
from advmimo.models.joint import Joint, members
from advmimo.models.origin import origin_of, was_trained_here
from advmimo.objectives import ChoiceCost, SquaredError
from advmimo.results.rows import Row
from advmimo.results.statistics import fold_means, mean_interval
from advmimo.runtime.seeding import stream
from advmimo.tasks.beam import features
from advmimo.tasks.beam.outputs import OutputFit, outputs_of
from advmimo.tasks.beam.users import SplitUsers, Users, on_either_side
from advmimo.tasks.protocol import Aim, Sampling

DEFAULT_SAMPLES = 1000
_REFERENCE_USERS = 512
# On scores whose spread is 1. A soft choice can reach a far beam, and a sharp one a near rival.
_SCORE_FACTORS = (0.3, 1.0, 3.0)


class Scores(NamedTuple):
    """For each user; all but the rate are `[user, bs]`."""

    squared_error: Tensor
    top1: Tensor
    top3: Tensor
    rate: Tensor


class BeamTestSet:
    movable = bounds = None

    def __init__(self, users: SplitUsers, model: nn.Module, sampling: Sampling) -> None:
        samples, device = sampling.samples, sampling.device
        if samples is not None and samples > len(users.test):
            raise InputError(f"the scenario has {len(users.test):,} test users, not {samples:,}")
        order = torch.randperm(len(users.test), generator=stream(sampling.seed, "test users"))
        chosen = users.test[order[: samples or DEFAULT_SAMPLES]]
        self._settings, self._model = users.settings, model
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
        self._baselines = self._baseline_facts(users)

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

    def measure(self, candidates: Sequence[Tensor]) -> tuple[Row, Tensor]:
        """Each figure takes every user's worse candidate; the one returned has the lower rate."""
        errors, top1, top3, rates = map(
            torch.stack, zip(*(self._scores(self._model, x) for x in candidates), strict=True)
        )
        users = torch.arange(len(self.x), device=self.x.device)

        def worst(values: Tensor, sign: int) -> Tensor:
            return values[(sign * values.sum(-1)).argmax(0), users]

        lowest = rates.argmin(0)
        scores = Scores(worst(errors, 1), worst(top1, -1), worst(top3, -1), rates[lowest, users])
        x_adv = torch.stack(list(candidates)).movedim(-2, 1)[lowest, users].movedim(0, -2)
        return self._averages(scores, self._has_mse(self._model)) | self._baselines, x_adv

    def certified(self, evidence: Tensor) -> Row:
        if self._paths is None:
            floors = torch.where(evidence, self._gains, torch.inf).amin(-1).sum(1)
        else:
            floors = features.rate_floor(self._paths, self._settings, evidence)
        floor = float(floors.double().mean())
        return self._named({"rate_floor": floor, "rate_floor_ratio": floor / self._genie_rate}) | {
            "certified_rate": float((evidence.sum(-1) == 1).all(1).double().mean()),
            "possible_beams": float(evidence.sum(-1).double().median()),
        }

    def utility(self, model: nn.Module) -> Row:
        return self._averages(self._scores(model, self.x), self._has_mse(model))

    def export(self, x_adv: Tensor) -> dict[str, Tensor]:
        extras = {"gain" if self._paths is None else "rate": self._scores(self._model, x_adv).rate}
        return extras | (self._where if x_adv is self.x else {})

    def _aim(self, model: nn.Module, kind: type[SquaredError | ChoiceCost], data: Tensor) -> Aim:
        if self._settings.perturbation == "separate":
            return Aim(members(model), [kind(own) for own in data.unbind(1)])
        return Aim(model, kind(data))

    def _lost_power(self, model: nn.Module) -> Aim:
        best_total = self._gains.amax(-1, keepdim=True).sum(1, keepdim=True)
        return self._aim(model, ChoiceCost, -self._gains / best_total)

    def _fits(self, model: nn.Module) -> list[OutputFit]:
        if model not in self._fitted:
            x, targets = self._reference
            self._fitted[model] = [
                OutputFit(network, x, own)
                for network, own in zip(members(model), targets.unbind(1), strict=True)
            ]
        return self._fitted[model]

    def _has_mse(self, model: nn.Module) -> bool:
        return was_trained_here(origin_of(model)) or all(fit.has_mse for fit in self._fits(model))

    def _scores(self, model: nn.Module, x: Tensor) -> Scores:
        """`x` is `[user, d]`, or `[bs, user, d]` with an input for each base station."""
        inputs = x.expand(len(self._heard.T), *self.x.shape)
        errors, ranked = [], []
        for network, rows, targets in zip(
            members(model), inputs, self._targets.unbind(1), strict=True
        ):
            outputs = outputs_of(network, rows)
            errors.append((outputs - targets).square().mean(-1))
            ranked.append(outputs.topk(min(3, outputs.shape[-1])).indices)
        beams = torch.stack(ranked, 1)
        # By gain and not by number, because beams can tie.
        hits = self._gains.gather(-1, beams) >= self._gains.amax(-1, keepdim=True)
        hits &= self._heard[..., None]
        return Scores(
            torch.stack(errors, 1),
            hits[..., 0].float(),
            hits.any(-1).float(),
            self._rate(beams[..., 0]),
        )

    def _rate(self, beams: Tensor) -> Tensor:
        """With no rays, the chosen beams' summed targets stand in for it."""
        if self._paths is None:
            return self._gains.gather(-1, beams[..., None]).sum((1, 2))
        return features.coordinated_rate(self._paths, self._settings, beams)

    def _averages(self, scores: Scores, has_mse: bool) -> Row:
        """Top-k is among the users that a base station reaches."""
        heard, rate = self._heard.sum(0), float(scores.rate.double().mean())
        row: Row = {
            "mse": float(scores.squared_error.mean()),
            "mse_by_station": scores.squared_error.mean(0).tolist(),
        }
        for name, hits in (("top1", scores.top1), ("top3", scores.top3)):
            row[name] = float(hits.sum() / heard.sum())
            row[f"{name}_by_station"] = (hits.sum(0) / heard.clamp_min(1)).tolist()
        errors = scores.squared_error.mean(1)
        row["mse_low"], row["mse_high"] = mean_interval(errors)
        row["mse_by_fold"] = fold_means(errors)
        if not has_mse:
            row |= {key: None for key in row if key.startswith("mse")}
        ratios = self._ratios(scores.rate.double())
        low, high = mean_interval(ratios)
        return row | self._named(
            {
                "rate": rate,
                "rate_ratio": rate / self._genie_rate,
                "rate_ratio_low": low,
                "rate_ratio_high": high,
                "rate_ratio_by_fold": fold_means(ratios),
                "effective_rate": rate * self._settings.time_left(1),
            }
        )

    def _ratios(self, rates: Tensor) -> Tensor:
        """`[user]`, with the mean and the variance of the ratio of means to the genie's."""
        ratio = rates.mean() / self._genie_rate
        return ratio + (rates - ratio * self._genie_rates) / self._genie_rate

    def _named(self, rates: Row) -> Row:
        """With no rays only the ratios mean anything, and they are of gains."""
        if self._paths is not None:
            return rates
        return {k.replace("rate", "gain"): v for k, v in rates.items() if "_ratio" in k}

    def _baseline_facts(self, users: SplitUsers) -> Row:
        radio = self._settings
        mean_target = users.train_targets.mean(0).to(self.x.device)
        constant = mean_target.argmax(-1).expand_as(self._best)
        constant_rates = self._rate(constant).double()
        constant_rate = float(constant_rates.mean())
        hits = (constant == self._best) & self._heard
        clean = self.utility(self._model)
        facts: Row = {f"clean_{key}": value for key, value in clean.items()}
        facts |= self._named(
            {
                "genie_rate": self._genie_rate,
                "exhaustive_effective_rate": self._genie_rate * radio.time_left(radio.beams),
                "constant_rate": constant_rate,
                "constant_rate_ratio": constant_rate / self._genie_rate,
                "constant_rate_ratio_by_fold": fold_means(self._ratios(constant_rates)),
            }
        )
        loaded = len(users.scenario.rays.users) if isinstance(users, Users) else len(users.inputs)
        constant_mse = float((self._targets - mean_target).square().mean())
        return facts | {
            "constant_mse": constant_mse if self._has_mse(self._model) else None,
            "constant_top1": float(hits.sum() / self._heard.sum()),
            "samples": len(self.x),
            "users": loaded,
            "users_without_path": loaded - len(on_either_side(users)),
            "input_scale": users.scale if isinstance(users, Users) else None,
            "input_rms": users.input_rms,
        }
