"""Choosing test drops that a model gets right, and scoring attacks on them."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, count
from typing import cast

import torch
from torch import Tensor, nn

from advmimo.attacks.testbed import Aim, Findings
from advmimo.errors import InputError
from advmimo.models.joint import members
from advmimo.models.layers import SumLimit
from advmimo.results.metrics import CERTIFIED, CLEAN, SAMPLES, Measurement, Measurements, plain
from advmimo.results.statistics import mean_interval
from advmimo.runtime.progress import Progress, silent
from advmimo.runtime.seeding import stream
from advmimo.tasks.power import measures, metrics
from advmimo.tasks.power.aims import aim_at
from advmimo.tasks.power.fit import powers_of
from advmimo.tasks.power.gains import Gains
from advmimo.tasks.power.geometry import base_stations, draw_positions, to_inputs, to_positions
from advmimo.tasks.power.misled_solver import misled_powers
from advmimo.tasks.power.settings import MAX_POWER_MW, Settings, System
from advmimo.tasks.power.shipped import load_test_drops
from advmimo.tasks.power.simulation import gains_for_se
from advmimo.tasks.power.solver import max_product_powers
from advmimo.tasks.power.threats import by_listener, false_positions
from advmimo.tasks.power.user_data import Drops, from_dataset
from advmimo.tasks.protocol import Sampling
from advmimo.threats.threat import Threat

DEFAULT_SAMPLES = 500
_MOST_OWN_DROPS = 5000
# Where no gains are shipped, SE is that of this many drops, which are simulated on the spot.
SIMULATED_SE_DROPS = 50
_DROPS_AT_ONCE = 2000
_LEAST_FEASIBLE_SHARE = 0.01


@dataclass(frozen=True)
class PowerTestSet:
    settings: Settings
    model: nn.Module
    x: Tensor
    gains: Gains
    """Of the first drops of `x`, at their true positions; of all, if `aim` is at SE."""
    baselines: Measurements
    aim: str
    """That of the settings; but the sum SE in place of a budget that no output can pass."""
    progress: Progress = silent

    @property
    def threat(self) -> Threat:
        return false_positions(self.settings, self.aim)

    def aims(self, model: nn.Module) -> list[Aim]:
        """Those that have a certificate."""
        aim, threat = self.settings.aim, self.settings.threat_for("budget")
        if aim != "budget":
            raise InputError(f"there is no certificate for --aim {aim}, only for the budget")
        if threat != "per_cell":
            raise InputError(
                f"there is no certificate for --threat {threat}; one for per_cell holds for it too"
            )
        return [self.search_aims(model)[0]._replace(threat=None)]

    def search_aims(self, model: nn.Module) -> list[Aim]:
        """The `aim`, and beside the budget the sum SE."""
        first = aim_at(self.aim, self.settings, model, self.gains)
        if self.aim != "budget" or self.settings.budget_only:
            return [first]
        beside = aim_at("sum_se", self.settings, model, self.gains)
        return [first, beside._replace(aside_on=len(self.gains.signal))]

    def measure(self, findings: Findings) -> tuple[Measurements, Tensor]:
        """The inputs are `[cell, n, 2 L K]`, or `[n, 2 L K]` where all cells hear one lie."""
        (first,) = findings.candidates
        x_adv = by_listener(first, self.threat)
        powers = powers_of(members(self.model), x_adv, self.settings)
        se = metrics.users_se(powers[: len(self.gains.signal)], self.gains)
        harm = metrics.infeasibility(powers) | metrics.se_measures(se, self.settings.spoofed)
        by_cell = {measures.CELL: se.sum(2).mean(0).tolist()}
        harm[measures.SUM_SE] = harm[measures.SUM_SE]._replace(by_group=by_cell)
        clean = self.utility(self.model)
        if self.aim == "sum_se":
            harm |= _worst(harm, clean)
        elif findings.asides:
            lies = by_listener(findings.asides[0], false_positions(self.settings, "sum_se"))
            harm |= _worst(self._se_measures(self.model, lies), clean)
        if self.settings.aim == "sum_se" and self.settings.solver_drops:
            harm |= self._misled_solver(x_adv, se.sum((1, 2)))
        aim = plain({measures.OBJECTIVE: "sum_power" if self.aim == "budget" else self.aim})
        return aim | harm | CLEAN.of_all(clean) | self.baselines, x_adv

    def utility(self, model: nn.Module) -> Measurements:
        return self._se_measures(model, self.x)

    def _se_measures(self, model: nn.Module, inputs: Tensor) -> Measurements:
        powers = powers_of(members(model), inputs[..., : len(self.gains.signal), :], self.settings)
        return metrics.se_measures(metrics.users_se(powers, self.gains), self.settings.spoofed)

    def _misled_solver(self, lies: Tensor, network_se: Tensor) -> Measurements:
        """The network's sum SE on all drops, plus the solver's lead over it on the first ones.

        Drops differ far more than the two do, so the solver's own mean on a few of them could not
        be set beside the other figures.
        """
        first = slice(self.settings.solver_drops)
        powers = misled_powers(self.x[first], lies[..., first, :], self.settings, self.progress)
        gains = Gains(*(part[first] for part in self.gains))
        estimates = metrics.users_se(powers, gains).sum((1, 2)) - network_se[first]
        estimates += network_se.mean()
        interval = mean_interval(estimates) if 1 < len(estimates) < len(self.x) else None
        optimum = self.baselines[measures.OPTIMUM.of(measures.SUM_SE)].value
        return {measures.SOLVER_SUM_SE: Measurement(float(estimates.mean()), interval)} | plain(
            {CLEAN.of(measures.SOLVER_SUM_SE): optimum, measures.SOLVER_SAMPLES: len(estimates)}
        )

    def certified(self, evidence: Tensor) -> Measurements:
        return {CERTIFIED: metrics.share_of_outputs(evidence)}

    def export(self, x_adv: Tensor) -> dict[str, Tensor]:
        extras = {
            "positions_m": to_positions(x_adv, self.settings),
            "powers_mw": powers_of(members(self.model), x_adv, self.settings),
        }
        return extras | (
            {"base_stations_m": base_stations(self.settings)} if x_adv is self.x else {}
        )


def choose_drops(
    settings: Settings, own_drops: Drops | None, model: nn.Module, sampling: Sampling
) -> PowerTestSet:
    """Drops that are feasible in every cell, for the second model too if there is one.

    The shipped drops come first, in an order that the seed sets; then fresh ones as needed.
    `own_drops` are taken in the file's order.
    """
    samples, seed, device = sampling.samples, sampling.seed, sampling.device
    progress = sampling.progress
    system, generator = settings.system, stream(seed, "test drops")
    fresh = (draw_positions(system, _DROPS_AT_ONCE, generator) for _ in count())
    if own_drops is None and system == System():
        pool = from_dataset(load_test_drops(), settings.precoder)
        order = torch.randperm(len(pool.positions_m), generator=generator)
    else:
        pool = own_drops or Drops(next(fresh), None, None, {})
        order = torch.arange(len(pool.positions_m))
    # A user's own drops are never topped up with others.
    batches = chain([pool.positions_m[order]], () if own_drops else fresh)
    least, most = (1, _MOST_OWN_DROPS) if own_drops else (DEFAULT_SAMPLES, DEFAULT_SAMPLES)
    positions, failures, usable = _examine(batches, model, system, sampling, samples or least)
    chosen = usable.nonzero()[: samples or most, 0]
    samples = len(chosen)
    x = to_inputs(positions[chosen], system).to(device)

    known = chosen[:0] if pool.gains is None else order[chosen[chosen < len(order)]]
    parts = [] if pool.gains is None else [Gains(*(part[known] for part in pool.gains))]
    aim = "sum_se" if settings.aim == "budget" and _is_projected(model) else settings.aim
    wanted = min(samples, len(known) or SIMULATED_SE_DROPS) if aim == "budget" else samples
    if len(unknown := chosen[len(known) : wanted]):
        parts.append(gains_for_se(positions[unknown].to(device), settings, progress))
    gains = Gains(*(torch.cat([g.to(x) for g in same]) for same in zip(*parts, strict=True)))
    optimum = max_product_powers(gains.interference)
    equal = torch.full_like(optimum, MAX_POWER_MW / system.users)
    counts = {
        SAMPLES: samples,
        measures.SE_SAMPLES: len(optimum),
        measures.DROPS_EXAMINED: len(positions),
        measures.CLEAN_INFEASIBLE_DROPS: int(failures.any(1).sum()),
    }
    failure_rate = metrics.share_of_outputs(failures.T)._replace(interval=None)
    baselines = plain(counts) | {measures.CLEAN_FAILURE_RATE: failure_rate}
    for baseline, powers in ((measures.OPTIMUM, optimum), (measures.EQUAL_POWER, equal)):
        se = metrics.users_se(powers, gains)
        baselines |= baseline.of_all(metrics.se_measures(se, settings.spoofed))
    return PowerTestSet(settings, model, x, gains, baselines, aim, progress)


def _worst(attacked: Measurements, clean: Measurements) -> Measurements:
    """The attacker may always tell the truth.

    It chooses once for all drops: a choice for each would give noise, or a surrogate's attack, a
    look at the model.
    """
    worse = min(attacked, clean, key=lambda each: cast(float, each[measures.SUM_SE].value))
    return {
        measures.WORST_SUM_SE: worse[measures.SUM_SE]._replace(by_group={}),
        measures.WORST_USER_SE: worse[measures.USER_SE],
        CLEAN.of(measures.WORST_SUM_SE): clean[measures.SUM_SE],
    }


def _examine(
    batches: Iterable[Tensor], model: nn.Module, system: System, sampling: Sampling, least: int
) -> list[Tensor]:
    """Until `least` are usable: the positions, `model`'s failures `[n, cell]`, and usable `[n]`."""
    models = [members(each) for each in (model, sampling.second_model) if each is not None]
    parts, examined, found = [], 0, 0
    for batch in batches:
        inputs = to_inputs(batch, system).to(sampling.device)
        powers = (powers_of(networks, inputs, system) for networks in models)
        failures = torch.stack(list(map(metrics.infeasible, powers))).cpu()
        usable = ~failures.any(2).any(0)
        parts.append((batch, failures[0], usable))
        examined, found = examined + len(batch), found + int(usable.sum())
        if found < _LEAST_FEASIBLE_SHARE * examined:
            raise InputError(
                f"with no attack only {found} of {examined:,} drops are feasible in every cell; "
                "the networks must take z-scored positions and give mW that sum to at most "
                f"{MAX_POWER_MW:g}"
            )
        if found >= least:
            return [torch.cat(column) for column in zip(*parts, strict=True)]
    raise InputError(
        f"only {found:,} of the data's drops are feasible in every cell, not {least:,}"
    )


def _is_projected(model: nn.Module) -> bool:
    """Every cell's network keeps itself within the budget."""
    return all(
        any(isinstance(each, SumLimit) and each.total <= MAX_POWER_MW for each in network.modules())
        for network in members(model)
    )
