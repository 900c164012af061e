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
    return _wilson(rate, trials)


def _wilson(rate: float, trials: float) -> tuple[float, float]:
    pull = _Z_95**2 / trials
    centre = (rate + pull / 2) / (1 + pull)
    half = math.sqrt(pull * (rate * (1 - rate) + pull / 4)) / (1 + pull)
    return min(max(centre - half, 0.0), rate), max(min(centre + half, 1.0), rate)


def mean_interval(values: "Tensor") -> tuple[float, float]:
    """A normal 95% interval for the mean of independent `values` `[n]`."""
    mean = float(values.double().mean())
    half = _Z_95 * float(values.double().std()) / math.sqrt(len(values)) if len(values) > 1 else 0
    return mean - half, mean + half


def grouped_interval(values: "Tensor", groups: "Tensor") -> tuple[float, float] | None:
    """A 95% interval for the mean of `values` `[n]`, of which only whole `groups` are independent.

    The variance is the jackknife's over the groups, or that of independent values if it is larger,
    with Student's t. Bool values get Wilson's interval at as many trials as give that width, and
    at least one for each group. One group alone has no interval.
    """
    from scipy.special import stdtrit  # slow to import

    _, places, sizes = groups.to(values.device).unique(return_inverse=True, return_counts=True)
    if (count := len(sizes)) < 2:
        return None
    numbers = values.double()
    mean = float(numbers.mean())
    shifts = places.bincount(numbers - mean) / (len(numbers) - sizes)
    between = (count - 1) / count * float(shifts.square().sum())
    variance = max(between, float(numbers.var()) / len(numbers))
    half = float(stdtrit(count - 1, 0.975)) * math.sqrt(variance)
    if values.is_floating_point():
        return mean - half, mean + half
    trials = mean * (1 - mean) * (_Z_95 / half) ** 2 if half else 0
    return _wilson(mean, max(trials, count))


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
