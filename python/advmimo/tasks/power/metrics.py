"""What an allocation is worth, and how far it is over budget."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from advmimo.objectives import SumAbove, is_broken
from advmimo.results.metrics import Measurement, Measurements, Metric
from advmimo.results.statistics import clustered_interval, fold_means
from advmimo.tasks.power.gains import Gains
from advmimo.tasks.power.measures import (
    BROKEN,
    CELL,
    EXCESS,
    OWN_SE,
    OWN_SE_CEILING,
    QUANTILE,
    QUANTILES,
    SUM_SE,
    SUM_SE_FLOOR,
    USER_SE,
    USER_SE_FLOOR,
    WEAKEST_USER_SE,
    WEAKEST_USER_SE_FLOOR,
)
from advmimo.tasks.power.settings import MAX_POWER_MW
from advmimo.tasks.power.solver import spectral_efficiency

_FLOAT32_STEP_MW = 2**-15  # between 256 and 512


def feasible_sum_mw(users: int) -> float:
    """Pmax, and what float32 can add to powers that sum to it exactly: 0.0005 mW for 5 users.

    Each user rounds twice, as the network normalises the powers and as they are added up. A few
    more steps are for each power's own rounding.
    """
    return MAX_POWER_MW + (2 * users + 6) * _FLOAT32_STEP_MW


def over_budget(users: int) -> SumAbove:
    """The objective that is broken where a cell's first `users` outputs are `infeasible`."""
    return SumAbove(feasible_sum_mw(users), outputs=slice(0, users))


def infeasible(powers_mw: Tensor) -> Tensor:
    """`[..., ue]` to bool `[...]`: the sum is over Pmax by more than rounding, or NaN."""
    return is_broken(powers_mw.sum(-1), feasible_sum_mw(powers_mw.shape[-1]))


def transmitted(powers_mw: Tensor) -> Tensor:
    """What a base station can send of `[..., ue]`: nothing negative, scaled down to Pmax."""
    powers = powers_mw.nan_to_num(0, 0, 0).clamp_min(0)
    return powers * (MAX_POWER_MW / powers.sum(-1, keepdim=True).clamp_min(MAX_POWER_MW))


def users_se(powers_mw: Tensor, gains: Gains) -> Tensor:
    """Float64 `[n, cell, ue]` in bit/s/Hz, of what can be sent of the powers `[n, cell, ue]`."""
    exact = Gains(*(part.double() for part in gains))
    return spectral_efficiency(transmitted(powers_mw.double()), exact)


def se_measures(se: Tensor, liars: Sequence[int]) -> Measurements:
    """From `users_se`: the sum, the weakest user's, all users', and the mean of any `liars`."""
    users = se.flatten(1)
    by_drop = {SUM_SE: users.sum(1), WEAKEST_USER_SE: users.amin(1)}
    by_drop |= {OWN_SE: users[:, list(liars)].mean(1)} if liars else {}
    return _means(by_drop) | {USER_SE: _spread(users)}


def proven_se(sum_floor: Tensor, user_floors: Tensor, own_ceiling: Tensor | None) -> Measurements:
    """From each drop's `SeBounds`."""
    users = user_floors.flatten(1)
    by_drop = {SUM_SE_FLOOR: sum_floor, WEAKEST_USER_SE_FLOOR: users.amin(1)}
    by_drop |= {} if own_ceiling is None else {OWN_SE_CEILING: own_ceiling}
    return _means(by_drop) | {USER_SE_FLOOR: _spread(users)}


def _means(by_drop: Mapping[Metric, Tensor]) -> Measurements:
    return {
        metric: Measurement(float(each.mean()), by_fold=fold_means(each))
        for metric, each in by_drop.items()
    }


def _spread(users: Tensor) -> Measurement:
    quantiles = np.quantile(users.cpu().numpy(), QUANTILES).round(3).tolist()
    return Measurement(float(users.mean()), by_group={QUANTILE: quantiles})


def infeasibility(powers_mw: Tensor) -> Measurements:
    """How often, and by how many mW on average, the outputs `[n, cell, ue]` pass Pmax."""
    broken = infeasible(powers_mw).T
    excess = powers_mw.sum(-1).double().T - MAX_POWER_MW
    counted = broken & excess.isfinite()
    total = torch.where(counted, excess, 0).sum(1)
    by_cell = (total / counted.sum(1).clamp_min(1)).tolist()
    return {
        BROKEN: share_of_outputs(broken)._replace(by_fold=fold_means(broken.double().mean(0))),
        EXCESS: Measurement(float(total.sum() / counted.sum().clamp_min(1)), None, {CELL: by_cell}),
    }


def share_of_outputs(events: Tensor) -> Measurement:
    """The mean of bool `[cell, n]`."""
    by_cell = {CELL: events.double().mean(1).tolist()}
    return Measurement(float(events.double().mean()), clustered_interval(events), by_cell)
