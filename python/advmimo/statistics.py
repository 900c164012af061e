"""Confidence intervals for measured rates."""

import math

from torch import Tensor

_Z_95 = 1.959964


def clustered_interval(events: Tensor) -> tuple[float, float]:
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
