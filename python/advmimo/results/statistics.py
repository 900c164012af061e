"""Confidence intervals for measured rates and means, and for what is worked out from them."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

_Z_95 = 1.959964
FOLDS = 20


class Estimate(NamedTuple):
    """A value and its 95% interval."""

    value: float
    low: float
    high: float


def clustered_interval(events: "Tensor") -> tuple[float, float]:
    """A 95% interval for the mean of bool `events` `[members, clusters]`.

    The members of a cluster (a drop's cells) are correlated, so this is Wilson's interval at the
    number of independent trials that would give the variance seen between clusters. That number
    is kept between the count of clusters and the count of events.
    """
    members, clusters = events.shape
    shares = events.double().mean(0)
    rate = float(shares.mean())
    trials = float(clusters)
    if clusters > 1 and 0 < rate < 1:
        trials *= min(max(rate * (1 - rate) / max(float(shares.var()), 1e-300), 1), members)
    pull = _Z_95**2 / trials
    centre = (rate + pull / 2) / (1 + pull)
    half = math.sqrt(pull * (rate * (1 - rate) + pull / 4)) / (1 + pull)
    return min(max(centre - half, 0.0), rate), max(min(centre + half, 1.0), rate)


def mean_interval(values: "Tensor") -> tuple[float, float]:
    """A normal 95% interval for the mean of independent `values` `[n]`."""
    mean = float(values.double().mean())
    half = _Z_95 * float(values.double().std()) / math.sqrt(len(values)) if len(values) > 1 else 0
    return mean - half, mean + half


def fold_means(values: "Tensor") -> list[float]:
    """The means of consecutive parts of `[n]`. Runs on the same test inputs pair fold by fold."""
    return [float(part.mean()) for part in values.double().tensor_split(min(FOLDS, len(values)))]


def jackknife(statistic: Callable[[int | None], float], folds: int) -> Estimate:
    """`statistic(k)` leaves out fold `k` of every run that it reads; `statistic(None)`, none."""
    from scipy.special import stdtrit  # slow to import

    value, partial = statistic(None), [statistic(fold) for fold in range(folds)]
    centre = sum(partial) / folds
    spread = math.sqrt((folds - 1) / folds * sum((each - centre) ** 2 for each in partial))
    half = float(stdtrit(folds - 1, 0.975)) * spread if folds > 1 else 0.0
    return Estimate(value, value - half, value + half)


def mean_without(means: Sequence[float], fold: int | None) -> float:
    kept = [mean for index, mean in enumerate(means) if index != fold or len(means) == 1]
    return sum(kept) / len(kept)
