"""Linear functions of the networks' outputs that stay below a weighted sum of the users' SE.

Intervals on each power say little, since they let every user lose its power and gain interference
at once. So the SE is carried back to the outputs as one linear function, through the three steps
that lead to it: the SINR, the scaling back of a cell, and the clipping of negative powers.

At each step any slope is sound, because the intercept is then the worst over the step's intervals.
All is in float64, and powers are in mW.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from advmimo.errors import InputError
from advmimo.graph.rounding import ROUNDOFF, relative_error
from advmimo.tasks.power.gains import Gains
from advmimo.tasks.power.settings import COHERENCE_SAMPLES, MAX_POWER_MW

# Float64 loses less than this share of the terms' sizes in 2²⁰ roundings. No sum here has more
# terms than there are users, 4,096 at most, and each intercept gives up that share.
_ROUNDING = 2.0**-32
_BISECTIONS = 16


class Range(NamedTuple):
    low: Tensor
    high: Tensor

    @property
    def middle(self) -> Tensor:
        return (self.low + self.high) / 2

    def widened(self) -> "Range":
        """For the rounding of ends that are sums, products and ratios of what is not negative."""
        return Range(self.low * (1 - _ROUNDING), self.high * (1 + _ROUNDING))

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


class SeLines:
    """For outputs within `outputs` `[n, cell, ue]`, whose sums are within `sums` `[n, cell]`."""

    def __init__(self, outputs: Range, sums: Range, gains: Gains) -> None:
        if any((part < 0).any() for part in gains):
            raise InputError("there is no bound on the SE with negative gains")
        self._outputs = outputs
        self._clipped = Range(outputs.low.clamp_min(0), outputs.high.clamp_min(0))
        low, high = (side.sum(2) for side in self._clipped)
        cut_off = (-outputs.low).clamp_min(0).sum(2) * (1 + _ROUNDING)
        most = (sums.high + cut_off).clamp(max=high).clamp_min(0)
        self._totals = Range(low.maximum(sums.low), most).widened()
        self._sent = _sent_powers(self._clipped, self._totals)
        self._users = _Users(self._sent, gains)

    def by_intervals(self, shares: Tensor) -> Tensor:
        """`[n, k]`: at most Σ shares · SE in bit/s/Hz, for `shares` `[k, L K]` of either sign."""
        low, high = self._users.interval()
        return self._in_bits(low @ shares.clamp_min(0).T + high @ shares.clamp_max(0).T, shares)

    def below(self, shares: Tensor) -> Line:
        """Lines in the outputs that are at most the same."""
        weights, constant = self._unclipped(self._unscaled(self._users.below(shares)))
        return Line(weights * self._bits, self._in_bits(constant, shares))

    @property
    def _bits(self) -> float:
        """In bit/s/Hz, for each nat."""
        return (1 - self._sent.low.shape[2] / COHERENCE_SAMPLES) / math.log(2)

    def _in_bits(self, nats: Tensor, shares: Tensor) -> Tensor:
        """Less what float32 can do to the powers on their way, and to the SE.

        A factor on each power and each term of a SINR moves its log, and so log(1 + SINR), by at
        most twice that factor's log. A power goes through 3K + 8 roundings, with a projection
        layer's margin, and a SINR's terms through L K + 4 more. The log, its factor and the sum
        over users add L K + 8 of their own size.
        """
        _, cells, users = self._sent.low.shape
        roundings = cells * users + 3 * users + 12
        each = 4 * roundings * ROUNDOFF + relative_error(roundings) * self._users.interval().high
        return (nats - each @ shares.abs().T) * self._bits

    def _unscaled(self, line: Line) -> Line:
        """From the powers that are sent, r p with r = min(1, Pmax / T) and T = Σ p, to p.

        With w = mean + rest, w · r p = mean · min(T, Pmax) + r (rest · p). The mean is chosen so
        that rest · p is near 0, and then little is lost by taking r as a constant.
        """
        powers = Range(*(side[:, None] for side in self._clipped))
        totals = Range(*(side[:, None] for side in self._totals))
        middle = powers.middle
        mean = ((line.weights * middle).sum(3) / middle.sum(3)).nan_to_num(0, 0, 0)
        rest = line.weights - mean[..., None]
        reach = (rest * middle).sum(3).abs() + (rest.abs() * (powers.high - middle)).sum(3)
        most, least = (MAX_POWER_MW / side.clamp_min(MAX_POWER_MW) for side in totals)
        slope, gap = _kinked(
            mean, totals, lambda total: total.clamp_max(MAX_POWER_MW), MAX_POWER_MW
        )
        sizes = (line.weights.abs() * powers.high).sum(3) + mean.abs() * powers.high.sum(3)
        constant = gap - (most - least) / 2 * reach - _ROUNDING * sizes
        weights = rest * ((most + least) / 2)[..., None] + slope[..., None]
        return Line(weights, line.constant + constant.sum(2))

    def _unclipped(self, line: Line) -> Line:
        outputs = Range(*(side[:, None] for side in self._outputs))
        slopes, gaps = _kinked(line.weights, outputs, torch.relu, 0.0)
        return Line(slopes, line.constant + gaps.sum((2, 3)))


def _kinked(
    weight: Tensor, within: Range, function: Callable[[Tensor], Tensor], kink: float
) -> tuple[Tensor, Tensor]:
    """A line below weight · function, whose slope is 0 on one side of `kink` and 1 on the other."""
    slope = weight * within.chord(function, (function(within.low) == within.low).double())
    points = torch.stack([*within, torch.full_like(within.low, kink).clamp(*within)])
    gaps = weight * function(points) - slope * points - _ROUNDING * (weight * points).abs().amax(0)
    return slope, gaps.amin(0)


def _sent_powers(clipped: Range, totals: Range) -> Range:
    """What is sent of a power rises with it, and falls with the others of its cell."""
    others = 1 - torch.eye(clipped.low.shape[2]).to(clipped.low)
    largest = (clipped.low + clipped.high @ others).minimum(totals.high[..., None])
    smallest = (clipped.high + clipped.low @ others).maximum(totals.low[..., None])
    low = clipped.low * MAX_POWER_MW / largest.clamp_min(MAX_POWER_MW)
    return Range(low, clipped.high * MAX_POWER_MW / smallest.clamp_min(MAX_POWER_MW)).widened()


class _Users:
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
        left = (MAX_POWER_MW * (1 + _ROUNDING) - sent.low.sum(2, keepdim=True)).clamp_min(0)
        high = high.minimum(low + left * by_cell.amax(2))
        self._interference = Range(low.sum(1), high.sum(1)).widened()

    def interval(self) -> Range:
        (weak, strong), (quiet, loud) = self._power, self._interference
        return Range(self._nats(weak, loud), self._nats(strong, quiet)).widened()

    def below(self, shares: Tensor) -> Line:
        """In nats, and in the powers that are sent."""
        rising, falling = shares.clamp_min(0), shares.clamp_max(0)
        on_power, on_interference, constant = (
            rising * under[:, None] + falling * over[:, None]
            for under, over in zip(self._plane_below(), self._plane_above(), strict=True)
        )
        weights = on_power + on_interference @ self._others.mT
        return Line(weights.unflatten(2, self._shape), constant.sum(2))

    def _plane_below(self) -> tuple[Tensor, Tensor, Tensor]:
        """Its slopes in ρ and in J, and its intercept. The gap is least at one of ρ's ends."""
        power, interference = self._power, self._interference
        ends, middle = torch.stack(power), interference.middle
        along = power.chord(lambda own: self._nats(own, middle), self._by_power(power.low, middle))
        across = self._by_interference(ends, middle).mean(0)
        gaps = _least_of_convex(
            lambda others: self._nats(ends, others) - along * ends - across * others,
            lambda others: self._by_interference(ends, others) - across,
            interference,
        )
        return along, across, gaps.amin(0) - self._rounding(along, across)

    def _plane_above(self) -> tuple[Tensor, Tensor, Tensor]:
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
        return along, across, self._rounding(along, across) - gaps.amin(0)

    def _rounding(self, along: Tensor, across: Tensor) -> Tensor:
        """Of the plane's terms, and of the tangents, which are steepest at the low ends."""
        (weak, strong), (quiet, loud) = self._power, self._interference
        along = along.abs() + self._by_power(weak, quiet)
        across = across.abs() - self._by_interference(strong, quiet)
        return _ROUNDING * (self._nats(strong, quiet) + along * strong + across * loud)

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
