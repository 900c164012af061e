"""Linear functions of the networks' outputs that stay below a weighted sum of the users' SE.

Intervals on each power say little, since they let every user lose its power and gain interference
at once. So the SE is carried back to the outputs as one linear function, through the three steps
that lead to it: the SINR, the scaling back of a cell, and the clipping of negative powers.

At each step any slope is sound, because the intercept is then the worst over the step's intervals.
All is in float64, and powers are in mW.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from advmimo.errors import InputError
from advmimo.graph.rounding import ROUNDOFF, relative_error
from advmimo.tasks.power.gains import Gains
from advmimo.tasks.power.se_planes import ROUNDING, Line, Range, UserPlanes
from advmimo.tasks.power.settings import COHERENCE_SAMPLES, MAX_POWER_MW

# Each way to put so many powers above or below their middles takes a line.
_USERS_A_GROUP = 5


class SeLines:
    """For outputs within `outputs` `[n, cell, ue]`, whose sums are within `sums` `[n, cell]`."""

    def __init__(self, outputs: Range, sums: Range, gains: Gains) -> None:
        if any((part < 0).any() for part in gains):
            raise InputError("there is no bound on the SE with negative gains")
        self._outputs = outputs
        self._clipped = Range(outputs.low.clamp_min(0), outputs.high.clamp_min(0))
        low, high = (side.sum(2) for side in self._clipped)
        cut_off = (-outputs.low).clamp_min(0).sum(2) * (1 + ROUNDING)
        most = (sums.high + cut_off).clamp(max=high).clamp_min(0)
        self._totals = Range(low.maximum(sums.low), most).widened()
        self._sent = _sent_powers(self._clipped, self._totals)
        self._users = UserPlanes(self._sent, gains)

    def by_intervals(self, shares: Tensor) -> Tensor:
        """`[n, k]`: at most Σ shares · SE in bit/s/Hz, for `shares` `[k, L K]` of either sign."""
        low, high = self._users.interval()
        return self._in_bits(low @ shares.clamp_min(0).T + high @ shares.clamp_max(0).T, shares)

    def below(self, shares: Tensor) -> Line:
        """Lines in the outputs that are at most the same."""
        weights, constant = self._unclipped(self._unscaled(self._users.below(shares)))
        return Line(weights * self._bits, self._in_bits(constant, shares))

    def bulges(self) -> tuple[Line, int]:
        """Lines in groups of so many. The sum SE is above its line by the least of each group.

        A user's plane is a chord of a concave function, and leaves out a bulge. The function is
        above it by bulge · (1 - |ρ - middle| / half the width), which is 0 only at ρ's ends; and
        no lie takes all the powers of a cell to their ends at once. A sum of such terms is the
        least of the lines that the signs of ρ - middle give.
        """
        (low, high), middle, bulge = self._sent, self._sent.middle, self._users.bulge
        half = torch.minimum(middle - low, high - middle)
        bulge = bulge.where(half > 1e-6 * high, 0)
        slope = (bulge / half).nan_to_num(0)
        signs = _signs(*low.shape[1:]).to(low)
        weights = signs.flatten(0, 1) * slope[:, None]
        peaks = (bulge - ROUNDING * slope * high)[:, None] * signs.flatten(0, 1).abs()
        line = Line(weights, (peaks - weights * middle[:, None]).sum((2, 3)))
        weights, constant = self._unclipped(self._unscaled(line))
        return Line(weights * self._bits, constant * self._bits), signs.shape[1]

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
        constant = gap - (most - least) / 2 * reach - ROUNDING * sizes
        weights = rest * ((most + least) / 2)[..., None] + slope[..., None]
        return Line(weights, line.constant + constant.sum(2))

    def _unclipped(self, line: Line) -> Line:
        outputs = Range(*(side[:, None] for side in self._outputs))
        slopes, gaps = _kinked(line.weights, outputs, torch.relu, 0.0)
        return Line(slopes, line.constant + gaps.sum((2, 3)))


def _signs(cells: int, users: int) -> Tensor:
    """`[groups, ways, cell, ue]`: each way to give 1 or -1 to a group's users; the rest have 0."""
    size, user = min(users, _USERS_A_GROUP), torch.arange(users)
    ways = 1 - 2 * (torch.arange(2**size)[:, None] >> user % size & 1)
    groups = user // size + math.ceil(users / size) * torch.arange(cells)[:, None]
    return one_hot(groups).movedim(2, 0)[:, None] * ways[:, None]


def _kinked(
    weight: Tensor, within: Range, function: Callable[[Tensor], Tensor], kink: float
) -> tuple[Tensor, Tensor]:
    """A line below weight · function, whose slope is 0 on one side of `kink` and 1 on the other."""
    slope = weight * within.chord(function, (function(within.low) == within.low).double())
    points = torch.stack([*within, torch.full_like(within.low, kink).clamp(*within)])
    gaps = weight * function(points) - slope * points - ROUNDING * (weight * points).abs().amax(0)
    return slope, gaps.amin(0)


def _sent_powers(clipped: Range, totals: Range) -> Range:
    """What is sent of a power rises with it, and falls with the others of its cell."""
    others = 1 - torch.eye(clipped.low.shape[2]).to(clipped.low)
    largest = (clipped.low + clipped.high @ others).minimum(totals.high[..., None])
    smallest = (clipped.high + clipped.low @ others).maximum(totals.low[..., None])
    low = clipped.low * MAX_POWER_MW / largest.clamp_min(MAX_POWER_MW)
    return Range(low, clipped.high * MAX_POWER_MW / smallest.clamp_min(MAX_POWER_MW)).widened()
