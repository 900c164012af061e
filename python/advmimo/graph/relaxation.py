"""What an op states of itself so that it can be bounded. All is in float64, on flat rows."""

import functools
import math
from itertools import pairwise
from typing import ClassVar, Self

import torch
from torch import Tensor

from advmimo.errors import InputError
from advmimo.graph.rounding import LARGEST, Magnitude, RoundingModel

_GRID_POINTS = 2**14


class Relaxation:
    """Lines around an elementwise function σ, from its `derivative` and `breakpoints`.

    σ must be continuous, but need be neither monotonic nor convex.
    """

    breakpoints: ClassVar[tuple[float, ...]] = ()
    """Its kinks and inflection points, rising. Between them it is convex or concave."""

    def forward(self, x: Tensor, /) -> Tensor:
        raise NotImplementedError

    def derivative(self, x: Tensor) -> Tensor:
        raise _no_bound(self)

    def rounding_error(self, low: Tensor, high: Tensor) -> Tensor:
        """How far float32's σ, in torch or in a kernel, can be from the true one on an interval."""
        raise _no_bound(self)

    def turning_points(self, slope: Tensor) -> list[Tensor] | None:
        """Everywhere that σ(x) - slope · x can have an extreme, if there is a closed form.

        It is faster than the search between `breakpoints`, and takes their place.
        """
        return None

    def interval(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """The least and the most of σ on the interval."""
        return self.intercepts(low, high, torch.zeros_like(low))

    def intercepts(self, low: Tensor, high: Tensor, slope: Tensor) -> tuple[Tensor, Tensor]:
        """The least and the most of σ(x) - slope · x on the interval, for any slope."""
        _, gaps = self._candidates(low, high, slope)
        return gaps.amin(0), gaps.amax(0)

    def chord(self, low: Tensor, high: Tensor) -> Tensor:
        wide = high - low > 1e-9 * (1 + high.abs())
        rise = (self.forward(high) - self.forward(low)) / torch.where(wide, high - low, 1)
        return torch.where(wide, rise, self.derivative(low))

    def first_slopes(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """Below and above: the chord on σ's hollow side, the midpoint's tangent on the other."""
        middle = (low + high) / 2
        chord, tangent = self.chord(low, high), self.derivative(middle)
        convex = self.forward(middle) <= (self.forward(low) + self.forward(high)) / 2
        return torch.where(convex, tangent, chord), torch.where(convex, chord, tangent)

    def touching(
        self, low: Tensor, high: Tensor, slope: Tensor, side: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Where a line touches σ from above (`side` 1) or below (-1), and the line's intercept."""
        points, gaps = self._candidates(low, high, slope)
        point, intercept = points[0], gaps[0]
        for other, gap in zip(points[1:], gaps[1:], strict=True):
            farther = side * (gap - intercept) > 0
            point, intercept = other.where(farther, point), gap.where(farther, intercept)
        return point, intercept

    def branching_point(self, low: Tensor, high: Tensor) -> Tensor:
        """Where σ is farthest from its chord."""
        points, gaps = self._candidates(low, high, self.chord(low, high))
        return points.gather(0, (gaps - gaps[0]).abs().argmax(0, keepdim=True))[0]

    def _candidates(self, low: Tensor, high: Tensor, slope: Tensor) -> tuple[Tensor, Tensor]:
        """Points, and values of σ(x) - slope · x there whose extremes enclose the interval's."""
        known = self.turning_points(slope)
        inner = [torch.full_like(low, x) for x in self.breakpoints] if known is None else known
        points = torch.stack([low, high, *inner]).clamp(low, high)
        values = self.forward(points)
        if known is None:
            # In the cell of each piece where σ' passes the slope, σ stays short of its tangent.
            grid, rising, signs = _derivatives(self, low.device)
            cell = torch.searchsorted(rising, signs * slope.flatten()).clamp(1, _GRID_POINTS - 1)
            start, end = (
                grid.gather(1, at).view(len(grid), *low.shape).clamp(low, high)
                for at in (cell - 1, cell)
            )
            tangent = self.forward(start) + self.derivative(start) * (end - start)
            points, values = torch.cat([points, end]), torch.cat([values, tangent])
        return points, values - slope * points


@functools.lru_cache(maxsize=32)
def _derivatives(op: Relaxation, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """For each piece between breakpoints: a grid, σ' on it times a sign so that it rises, and that
    sign. The grid is finest near 0, and stops just short of a kink, where σ' has two values."""
    pieces = []
    for start, end in pairwise((-LARGEST, *op.breakpoints, LARGEST)):
        angles = torch.linspace(math.atan(start), math.atan(end), _GRID_POINTS, dtype=torch.float64)
        pieces.append(points := angles.tan())
        points[0], points[-1] = start + 1e-15 * (1 + abs(start)), end - 1e-15 * (1 + abs(end))
    grid = torch.stack(pieces).to(device)
    slopes = op.derivative(grid)
    signs = torch.where(slopes[:, -1:] < slopes[:, :1], -1, 1)
    rising = signs * slopes
    if not (rising.cummax(1).values - rising < 1e-12).all():
        raise InputError(f"the breakpoints of {type(op).__name__} miss a kink or an inflection")
    return grid, rising, signs


class Boundable:
    """An op that is an activation of an affine map: activation(A · inputs + constant).

    A sum of branches, a convolution and an average are such maps too.
    """

    activation: Relaxation

    def in_float64(self) -> Self:
        """The op on which the methods below are called."""
        return self

    @property
    def constant(self) -> Tensor:
        """`[outputs]`."""
        raise NotImplementedError

    def matrices(self) -> list[Tensor]:
        """A, as `[outputs, inputs]` for each input: strided, or sparse CSR with sorted columns."""
        raise NotImplementedError

    @property
    def rounding(self) -> RoundingModel:
        """What `allowance` evaluates."""
        raise NotImplementedError

    def product(self, *inputs: Tensor) -> Tensor:
        """A · inputs, `[n, outputs]`."""
        raise NotImplementedError

    def bound_backward(self, coefficients: Tensor | None) -> list[Tensor]:
        """`[..., outputs]` times A, as `[..., inputs]` for each input. None gives A itself."""
        raise NotImplementedError

    def allowance(self, *inputs: Magnitude) -> Tensor:
        """`[n, outputs]`: how far float32 can put the affine map off; NaN where it may overflow."""
        return self.rounding.allowance(self.sizes, inputs)

    @functools.cached_property
    def sizes(self) -> list[Tensor]:
        """|A|, for each input."""
        return [matrix.abs() for matrix in self.matrices()]


def _no_bound(op: Relaxation) -> InputError:
    return InputError(f"there is no bound for the activation {type(op).__name__}")
