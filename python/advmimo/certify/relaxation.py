"""Each activation between two lines over an interval. All in float64."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from advmimo.backends.layers import Activation

_TINY = 1e-300


class Curve(NamedTuple):
    kind: Activation
    parameter: float

    def __call__(self, z: Tensor) -> Tensor:
        if self.kind == Activation.ELU:
            return F.elu(z, self.parameter)
        if self.kind in (Activation.RELU, Activation.LEAKY_RELU):
            return F.leaky_relu(z, self.parameter)
        if self.kind == Activation.NONE:
            return z
        return z.tanh() if self.kind == Activation.TANH else z.sigmoid()

    def slope(self, z: Tensor) -> Tensor:
        if self.kind == Activation.ELU:
            return torch.where(z > 0, 1, self.parameter * z.clamp_max(0).exp())
        if self.kind in (Activation.RELU, Activation.LEAKY_RELU):
            return torch.where(z > 0, 1, torch.full_like(z, self.parameter))
        if self.kind == Activation.NONE:
            return torch.ones_like(z)
        return (
            1 - z.tanh().square() if self.kind == Activation.TANH else z.sigmoid() * (-z).sigmoid()
        )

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
        points = torch.stack([low, high, *self._turning_points(slope)]).clamp(low, high)
        return points, self(points) - slope * points

    def _turning_points(self, slope: Tensor) -> list[Tensor]:
        zero = torch.zeros_like(slope)
        if self.kind == Activation.ELU and self.parameter:
            point = (slope / self.parameter).clamp_min(_TINY).log()
            return [point.clamp_max(0)] if self.parameter == 1 else [zero, point]
        if self.kind in (Activation.TANH, Activation.SIGMOID):
            # sigmoid(z) = (1 + tanh(z / 2)) / 2, and tanh' = 1 / cosh².
            scale = 1.0 if self.kind == Activation.TANH else 0.5
            point = (scale**2 / slope.clamp_min(_TINY)).clamp_min(1).sqrt().acosh() / scale
            return [point, -point]
        return [zero]
