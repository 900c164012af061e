"""Planes below and above each user's log(1 + SINR), over intervals of the powers that are sent."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from advmimo.tasks.power.gains import Gains
from advmimo.tasks.power.settings import MAX_POWER_MW

# Float64 loses less than this share of the terms' sizes in 2²⁰ roundings. No sum here has more
# terms than there are users, 4,096 at most, and each intercept gives up that share.
ROUNDING = 2.0**-32
_BISECTIONS = 16


class Range(NamedTuple):
    low: Tensor
    high: Tensor

    @property
    def middle(self) -> Tensor:
        return (self.low + self.high) / 2

    def widened(self) -> "Range":
        """For the rounding of ends that are sums, products and ratios of what is not negative."""
        return Range(self.low * (1 - ROUNDING), self.high * (1 + ROUNDING))

    def chord(self, function: Callable[[Tensor], Tensor], otherwise: Tensor) -> Tensor:
        """Its slope between the ends, or `otherwise` where they nearly meet."""
        width = self.high - self.low
        slope = (function(self.high) - function(self.low)) / width
        return torch.where(width > 1e-6 * self.high.abs(), slope, otherwise).nan_to_num(0, 0, 0)


class Line(NamedTuple):
    """`[n, k]` functions Σ weights · powers + constant."""

    weights: Tensor
    """`[n, k, cell, ue]`."""
    constant: Tensor


class _Plane(NamedTuple):
    """`[n, L K]` each: the slopes in a user's own power and in its interference; the intercept."""

    along: Tensor
    across: Tensor
    intercept: Tensor


class UserPlanes:
    """Each user's log(1 + SINR), of its own power ρ and of J, the interference of other streams.

    It rises with ρ and is concave in it; it falls with J and is convex in it. The user's own
    stream, which is most of the disturbance under MR, is so kept together with its signal.
    """

    def __init__(self, sent: Range, gains: Gains) -> None:
        self._shape = sent.low.shape[1:]
        self._power = Range(*(side.flatten(1) for side in sent))
        self._signal = gains.signal.double().flatten(1)
        streams = gains.interference.double().flatten(3).flatten(1, 2)
        self._own = streams.diagonal(dim1=1, dim2=2)
        self._others = streams - torch.diag_embed(self._own)
        by_cell = self._others.unflatten(1, self._shape)
        low, high = (torch.einsum("ncu,ncuj->ncj", side, by_cell) for side in sent)
        # No cell sends more than its budget, whichever of its streams gets what is left.
        left = (MAX_POWER_MW * (1 + ROUNDING) - sent.low.sum(2, keepdim=True)).clamp_min(0)
        high = high.minimum(low + left * by_cell.amax(2))
        self._interference = Range(low.sum(1), high.sum(1)).widened()
        self._below, self.bulge = self._plane_below()

    def interval(self) -> Range:
        (weak, strong), (quiet, loud) = self._power, self._interference
        return Range(self._nats(weak, loud), self._nats(strong, quiet)).widened()

    def below(self, shares: Tensor) -> Line:
        """In nats, and in the powers that are sent."""
        rising, falling = shares.clamp_min(0), shares.clamp_max(0)
        on_power, on_interference, constant = (
            rising * under[:, None] + falling * over[:, None]
            for under, over in zip(self._below, self._plane_above(), strict=True)
        )
        weights = on_power + on_interference @ self._others.mT
        return Line(weights.unflatten(2, self._shape), constant.sum(2))

    def _plane_below(self) -> tuple[_Plane, Tensor]:
        """The gap is least at one of ρ's ends. The bulge is how much more it is in the middle."""
        power, interference = self._power, self._interference
        ends, middle = torch.stack(power), interference.middle
        along = power.chord(lambda own: self._nats(own, middle), self._by_power(power.low, middle))
        across = self._by_interference(ends, middle).mean(0)
        points = torch.stack([*power, power.middle])
        gaps = _least_of_convex(
            lambda others: self._nats(points, others) - along * points - across * others,
            lambda others: self._by_interference(points, others) - across,
            interference,
        )
        least = gaps[:2].amin(0)
        plane = _Plane(along, across, least - self._rounding(along, across))
        return plane, (gaps[2] - least).clamp_min(0).unflatten(1, self._shape)

    def _plane_above(self) -> _Plane:
        """The same from above, where it is least at one of J's ends."""
        power, interference = self._power, self._interference
        ends, middle = torch.stack(interference), power.middle
        tangent = self._by_interference(middle, interference.low)
        across = interference.chord(lambda others: self._nats(middle, others), tangent)
        along = self._by_power(middle, ends).mean(0)
        gaps = _least_of_convex(
            lambda own: along * own + across * ends - self._nats(own, ends),
            lambda own: along - self._by_power(own, ends),
            power,
        )
        return _Plane(along, across, self._rounding(along, across) - gaps.amin(0))

    def _rounding(self, along: Tensor, across: Tensor) -> Tensor:
        """Of the plane's terms, and of the tangents, which are steepest at the low ends."""
        (weak, strong), (quiet, loud) = self._power, self._interference
        along = along.abs() + self._by_power(weak, quiet)
        across = across.abs() - self._by_interference(strong, quiet)
        return ROUNDING * (self._nats(strong, quiet) + along * strong + across * loud)

    def _nats(self, power: Tensor, interference: Tensor) -> Tensor:
        return (self._signal * power / (1 + interference + self._own * power)).log1p()

    def _by_power(self, power: Tensor, interference: Tensor) -> Tensor:
        return self._signal * (1 + interference) / self._denominator(power, interference)

    def _by_interference(self, power: Tensor, interference: Tensor) -> Tensor:
        return -self._signal * power / self._denominator(power, interference)

    def _denominator(self, power: Tensor, interference: Tensor) -> Tensor:
        disturbance = 1 + interference + self._own * power
        return disturbance * (disturbance + self._signal * power)


def _least_of_convex(
    function: Callable[[Tensor], Tensor], slope: Callable[[Tensor], Tensor], within: Range
) -> Tensor:
    """It is above its tangent at any point, and bisection finds one where that is nearly flat."""
    near = within
    for _ in range(_BISECTIONS):
        point = near.middle
        falls = slope(point) < 0
        near = Range(point.where(falls, near.low), near.high.where(falls, point))
    point = near.middle
    tangent = slope(point)
    end = within.high.where(tangent < 0, within.low)
    return function(point) + tangent * (end - point)
