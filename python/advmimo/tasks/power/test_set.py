"""Choosing test drops that a model gets right, and scoring attacks on them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain, count

import torch
from torch import Tensor, nn

from advmimo.attacks.testbed import Aim, Findings
from advmimo.errors import InputError
from advmimo.models.joint import members
from advmimo.models.layers import SumLimit
from advmimo.results.metrics import CERTIFIED, CLEAN, SAMPLES, Measurement, Measurements, plain
from advmimo.runtime.seeding import stream
from advmimo.tasks.power import measures, metrics
from advmimo.tasks.power.fit import powers_of
from advmimo.tasks.power.gains import Gains
from advmimo.tasks.power.geometry import base_stations, draw_positions, to_inputs, to_positions
from advmimo.tasks.power.settings import MAX_POWER_MW, Settings, System
from advmimo.tasks.power.shipped import load_test_drops
from advmimo.tasks.power.simulation import channel_gains
from advmimo.tasks.power.solver import max_product_powers
from advmimo.tasks.power.threats import false_positions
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
    system: System
    model: nn.Module
    x: Tensor
    gains: Gains
    """Of the first drops of `x`, at their true positions."""
    baselines: Measurements
    threat: Threat

    def aims(self, model: nn.Module) -> list[Aim]:
        """Each cell's budget; or, where no output can pass that, the sum SE."""
        if _is_projected(self.model):
            return [Aim(model, metrics.LostSpectralEfficiency(self.gains))]
        return [Aim(model, metrics.over_budget(self.system.users))]

    search_aims = aims

    def measure(self, findings: Findings) -> tuple[Measurements, Tensor]:
        """The one candidate is `[cell, n, 2 L K]`, or `[n, 2 L K]` for all cells."""
        candidates = findings.candidates
        (x_adv,) = candidates
        powers = powers_of(members(self.model), x_adv, self.system)
        by_cell = metrics.se_by_cell(powers[: len(self.gains.signal)], self.gains)
        sum_se = Measurement(float(by_cell.sum()), by_group={measures.CELL: by_cell.tolist()})
        harm = metrics.infeasibility(powers) | {measures.SUM_SE: sum_se}
        aim = plain({measures.OBJECTIVE: "sum_se" if _is_projected(self.model) else "sum_power"})
        return aim | harm | CLEAN.of_all(self.utility(self.model)) | self.baselines, x_adv

    def utility(self, model: nn.Module) -> Measurements:
        x = self.x[: len(self.gains.signal)]
        return _sum_se(powers_of(members(model), x, self.system), self.gains)

    def certified(self, evidence: Tensor) -> Measurements:
        return {CERTIFIED: metrics.share_of_outputs(evidence)}

    def export(self, x_adv: Tensor) -> dict[str, Tensor]:
        extras = {
            "positions_m": to_positions(x_adv, self.system),
            "powers_mw": powers_of(members(self.model), x_adv, self.system),
        }
        return extras | ({"base_stations_m": base_stations(self.system)} if x_adv is self.x else {})


def choose_drops(
    settings: Settings, own_drops: Drops | None, model: nn.Module, sampling: Sampling
) -> PowerTestSet:
    """Drops that are feasible in every cell, for the second model too if there is one.

    The shipped drops come first, in an order that the seed sets; then fresh ones as needed.
    `own_drops` are taken in the file's order.
    """
    samples, seed, device, _, progress = sampling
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
    wanted = samples if _is_projected(model) else min(samples, len(known) or SIMULATED_SE_DROPS)
    for start in range(len(known), wanted, SIMULATED_SE_DROPS):
        progress("Simulating for SE", start, wanted)
        subset = positions[chosen[start : min(start + SIMULATED_SE_DROPS, wanted)]].to(device)
        parts.append(channel_gains(subset, settings.precoder, antennas=system.antennas))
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
    baselines |= measures.OPTIMUM.of_all(_sum_se(optimum, gains))
    baselines |= measures.EQUAL_POWER.of_all(_sum_se(equal, gains))
    # The sum SE couples the cells, so one perturbation then meets them all.
    threat = replace(false_positions(settings), per_network=not _is_projected(model))
    return PowerTestSet(system, model, x, gains, baselines, threat)


def _sum_se(powers_mw: Tensor, gains: Gains) -> Measurements:
    return plain({measures.SUM_SE: float(metrics.se_by_cell(powers_mw, gains).sum())})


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
