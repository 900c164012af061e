"""Choosing test drops that a model gets right, and measuring their baselines."""

from collections.abc import Iterable
from itertools import chain, count

import torch
from torch import Tensor, nn

from advmimo.errors import InputError
from advmimo.models.joint import Joint
from advmimo.models.layers import SumLimit
from advmimo.results.metrics import SAMPLES, Measurements, plain
from advmimo.runtime.seeding import stream
from advmimo.tasks.power import measures, metrics
from advmimo.tasks.power.drops import Drops, from_dataset
from advmimo.tasks.power.fit import powers_of
from advmimo.tasks.power.gains import Gains
from advmimo.tasks.power.geometry import draw_positions
from advmimo.tasks.power.settings import MAX_POWER_MW, Settings, System
from advmimo.tasks.power.shipped import load_test_drops
from advmimo.tasks.power.simulation import gains_for_se
from advmimo.tasks.power.solver import max_product_powers
from advmimo.tasks.power.test_set import PowerTestSet
from advmimo.tasks.power.threats import listeners
from advmimo.tasks.protocol import Sampling

DEFAULT_SAMPLES = 500
_MOST_OWN_DROPS = 5000
# Where no gains are shipped, SE is that of this many drops, which are simulated on the spot.
SIMULATED_SE_DROPS = 50
_DROPS_AT_ONCE = 2000
_LEAST_FEASIBLE_SHARE = 0.01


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
    fresh = (
        Drops(draw_positions(system, _DROPS_AT_ONCE, generator), None, None, {}) for _ in count()
    )
    if own_drops is None and system == System():
        pool = from_dataset(load_test_drops(), settings.precoder)
        order = torch.randperm(pool.size, generator=generator)
    else:
        pool = own_drops or next(fresh)
        order = torch.arange(pool.size)
    # A user's own drops are never topped up with others.
    batches = chain([pool._replace(gains=None).select(order)], () if own_drops else fresh)
    least, most = (1, _MOST_OWN_DROPS) if own_drops else (DEFAULT_SAMPLES, DEFAULT_SAMPLES)
    examined, (truth, failures, usable) = _examine(
        batches, model, settings, sampling, samples or least
    )
    chosen = usable.nonzero()[: samples or most, 0]
    x = truth[chosen].to(device)
    counts = {
        SAMPLES: len(chosen),
        measures.DROPS_EXAMINED: len(truth),
        measures.CLEAN_INFEASIBLE_DROPS: int(failures.any(1).sum()),
    }
    failure_rate = metrics.share_of_outputs(failures.T)._replace(interval=None)
    baselines = plain(counts) | {measures.CLEAN_FAILURE_RATE: failure_rate}
    baselines |= plain({measures.CENTRAL: True}) if settings.central else {}
    is_projected = settings.aim == "budget" and _is_projected(model)
    aim = "sum_se" if is_projected else settings.aim
    if aim == "budget" and pool.positions_m is None:
        return PowerTestSet(settings, model, x, None, None, baselines, aim, progress)

    need = "the model keeps to the budget, and an attack on SE" if is_projected else f"--aim {aim}"
    positions = torch.cat([each.positions(need) for each in examined])[chosen].to(device)
    known = chosen[:0] if pool.gains is None else order[chosen[chosen < len(order)]]
    parts = [] if pool.gains is None else [pool.gains.select(known)]
    wanted = (len(known) or SIMULATED_SE_DROPS) if aim == "budget" else len(chosen)
    if len(unknown := positions[len(known) : wanted]):
        parts.append(gains_for_se(unknown, settings, progress))
    gains = Gains(*(torch.cat([g.to(x) for g in same]) for same in zip(*parts, strict=True)))
    baselines |= _se_baselines(gains, settings)
    return PowerTestSet(settings, model, x, positions, gains, baselines, aim, progress)


def _se_baselines(gains: Gains, settings: Settings) -> Measurements:
    optimum = max_product_powers(gains.interference)
    equal = torch.full_like(optimum, MAX_POWER_MW / settings.users)
    baselines = plain({measures.SE_SAMPLES: len(optimum)})
    for baseline, powers in ((measures.OPTIMUM, optimum), (measures.EQUAL_POWER, equal)):
        se = metrics.users_se(powers, gains)
        baselines |= baseline.of_all(metrics.se_measures(se, settings.spoofed))
    return baselines


def _examine(
    batches: Iterable[Drops], model: nn.Module, settings: Settings, sampling: Sampling, least: int
) -> tuple[list[Drops], list[Tensor]]:
    """The batches until `least` are usable; and their x, failures `[n, cell]` and usable `[n]`."""
    both = (model, sampling.second_model)
    models = [listeners(each, settings) for each in both if each is not None]
    taken, parts, examined, found = [], [], 0, 0
    for batch in batches:
        taken.append(batch)
        truth = batch.truth(settings)
        powers = (powers_of(networks, truth.to(sampling.device), settings) for networks in models)
        failures = torch.stack(list(map(metrics.infeasible, powers))).cpu()
        usable = ~failures.any(2).any(0)
        parts.append((truth, failures[0], usable))
        examined, found = examined + len(truth), found + int(usable.sum())
        if found < _LEAST_FEASIBLE_SHARE * examined:
            raise InputError(
                f"with no attack only {found} of {examined:,} drops are feasible in every cell; "
                f"the networks must take z-scored {settings.inputs} and give mW that sum to at "
                f"most {MAX_POWER_MW:g}"
            )
        if found >= least:
            return taken, [torch.cat(column) for column in zip(*parts, strict=True)]
    raise InputError(
        f"only {found:,} of the data's drops are feasible in every cell, not {least:,}"
    )


def _is_projected(model: nn.Module) -> bool:
    """Every cell's network keeps itself within the budget."""
    return all(
        any(isinstance(each, SumLimit) and each.total <= MAX_POWER_MW for each in network.modules())
        for network in (model if isinstance(model, Joint) else [model])
    )
