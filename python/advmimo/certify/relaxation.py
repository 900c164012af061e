"""Each activation between two lines over an interval. All in float64."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn import functional as F

from advmimo.backends.layers import Activation
from advmimo.certify.rounding import ROUNDOFF, SMALLEST
from advmimo.errors import InputError

_TINY = 1e-300
# The kernels' polynomials and torch's own functions are within half of this.
_APPROXIMATION = 8 * ROUNDOFF


class Curve(ABC):
    """An activation σ. It is monotonic on each side of 0, and |σ| is largest at a range's end."""

    def __init__(self, parameter: float = 0.0) -> None:
        self.parameter = parameter

    @abstractmethod
    def __call__(self, z: Tensor) -> Tensor: ...

    @abstractmethod
    def slope(self, z: Tensor) -> Tensor: ...

    @abstractmethod
    def turning_points(self, slope: Tensor) -> list[Tensor]:
        """Everywhere that σ(z) - slope · z can have an extreme."""

    @abstractmethod
    def error(self, low: Tensor, high: Tensor) -> Tensor:
        """How far float32's σ can be from the true one on the interval."""

    def chord(self, low: Tensor, high: Tensor) -> Tensor:
        wide = high - low > 1e-9 * (1 + high.abs())
        rise = (self(high) - self(low)) / torch.where(wide, high - low, 1)
        return torch.where(wide, rise, self.slope(low))

    def offsets(self, low: Tensor, high: Tensor, slope: Tensor) -> tuple[Tensor, Tensor]:
        """The least and the most of σ(z) - slope · z on the interval, for any slope.

        They lie at an end, at 0, or where σ has that slope, so no shape of σ is assumed: ELU
        with α > 1, which is not convex, needs no case of its own.
        """
        _, gaps = self._candidates(low, high, slope)
        return gaps.amin(0), gaps.amax(0)

    def touching(
        self, low: Tensor, high: Tensor, slope: Tensor, side: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Where a line touches σ from above (`side` 1) or below (-1), and the line's offset."""
        points, gaps = self._candidates(low, high, slope)
        point, offset = points[0], gaps[0]
        for other, gap in zip(points[1:], gaps[1:], strict=True):
            farther = side * (gap - offset) > 0
            point, offset = torch.where(farther, other, point), torch.where(farther, gap, offset)
        return point, offset

    def bend(self, low: Tensor, high: Tensor) -> Tensor:
        """Where σ is farthest from its chord."""
        points, gaps = self._candidates(low, high, self.chord(low, high))
        return points.gather(0, (gaps - gaps[0]).abs().argmax(0, keepdim=True))[0]

    def _candidates(self, low: Tensor, high: Tensor, slope: Tensor) -> tuple[Tensor, Tensor]:
        points = torch.stack([low, high, *self.turning_points(slope)]).clamp(low, high)
        return points, self(points) - slope * points


class Identity(Curve):
    def __call__(self, z: Tensor) -> Tensor:
        return z

    def slope(self, z: Tensor) -> Tensor:
        return torch.ones_like(z)

    def turning_points(self, slope: Tensor) -> list[Tensor]:
        return []

    def error(self, low: Tensor, high: Tensor) -> Tensor:
        return torch.zeros_like(low)


class LeakyReLU(Curve):
    def __call__(self, z: Tensor) -> Tensor:
        return F.leaky_relu(z, self.parameter)

    def slope(self, z: Tensor) -> Tensor:
        return torch.where(z > 0, 1, torch.full_like(z, self.parameter))

    def turning_points(self, slope: Tensor) -> list[Tensor]:
        return [torch.zeros_like(slope)]

    def error(self, low: Tensor, high: Tensor) -> Tensor:
        return (4 * ROUNDOFF * abs(self.parameter) + SMALLEST) * -low.clamp_max(0) + SMALLEST


class ELU(Curve):
    def __call__(self, z: Tensor) -> Tensor:
        return F.elu(z, self.parameter)

    def slope(self, z: Tensor) -> Tensor:
        return torch.where(z > 0, 1, self.parameter * z.clamp_max(0).exp())

    def turning_points(self, slope: Tensor) -> list[Tensor]:
        zero = torch.zeros_like(slope)
        if not self.parameter:
            return [zero]
        point = (slope / self.parameter).clamp_min(_TINY).log()
        return [point.clamp_max(0)] if self.parameter == 1 else [zero, point]

    def error(self, low: Tensor, high: Tensor) -> Tensor:
        return (low <= 0).double() * (_APPROXIMATION * abs(self.parameter)) + SMALLEST


class Tanh(Curve):
    def __call__(self, z: Tensor) -> Tensor:
        return z.tanh()

    def slope(self, z: Tensor) -> Tensor:
        return 1 - z.tanh().square()

    def turning_points(self, slope: Tensor) -> list[Tensor]:
        # tanh' = 1 / cosh².
        point = (1 / slope.clamp_min(_TINY)).clamp_min(1).sqrt().acosh()
        return [point, -point]

    def error(self, low: Tensor, high: Tensor) -> Tensor:
        return torch.full_like(low, _APPROXIMATION)


class Sigmoid(Tanh):
    """(1 + tanh(z / 2)) / 2."""

    def __call__(self, z: Tensor) -> Tensor:
        return z.sigmoid()

    def slope(self, z: Tensor) -> Tensor:
        return z.sigmoid() * (-z).sigmoid()

    def turning_points(self, slope: Tensor) -> list[Tensor]:
        return [2 * point for point in super().turning_points(4 * slope)]


_CURVES: dict[Activation, type[Curve]] = {
    Activation.NONE: Identity,
    Activation.ELU: ELU,
    Activation.RELU: LeakyReLU,
    Activation.LEAKY_RELU: LeakyReLU,
    Activation.TANH: Tanh,
    Activation.SIGMOID: Sigmoid,
}


def curve_of(kind: Activation, parameter: float) -> Curve:
    if kind not in _CURVES:
        raise InputError(f"there is no bound for the activation {kind!r}")
    return _CURVES[kind](parameter)
