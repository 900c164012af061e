"""Elementwise ops. The kernels run each one whose name csrc/common/activations.h has too."""

from collections.abc import Callable
from typing import ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from advmimo.errors import match_choice
from advmimo.graph.ops.base import OPS, Op
from advmimo.graph.relaxation import Relaxation
from advmimo.graph.rounding import APPROXIMATION, ROUNDOFF, SMALLEST

_TINY = 1e-300


class Activation(Op, Relaxation):
    """A function of each number alone, with at most one parameter, whose default is torch's."""

    aliases: ClassVar[tuple[str, ...]] = ()
    """What other libraries call it, where that differs by more than case and underscores."""

    @classmethod
    def from_module(cls, layer: nn.Module) -> Self:
        make: Callable[..., Self] = cls
        return make(getattr(layer, cls.field_names[0])) if cls.field_names else make()

    @property
    def parameter(self) -> float:
        return float(getattr(self, self.field_names[0])) if self.field_names else 0.0


def activations() -> list[type[Activation]]:
    return [kind for kind in OPS.values() if issubclass(kind, Activation)]


def activation_named(name: str) -> type[Activation] | None:
    """The one that Keras or ONNX means: `leaky_relu`, `LeakyReLU` and `LeakyRelu` are the same."""
    named = (kind for kind in activations() if match_choice(name, (kind.name, *kind.aliases)))
    return next(named, None)


class Identity(Activation, name="identity", layer=nn.Identity):
    aliases = ("linear",)

    def forward(self, x: Tensor) -> Tensor:
        return x

    def derivative(self, x: Tensor) -> Tensor:
        return torch.ones_like(x)

    def rounding_error(self, low: Tensor, high: Tensor) -> Tensor:
        return torch.zeros_like(low)

    def turning_points(self, slope: Tensor) -> list[Tensor]:
        return []


class ELU(Activation, name="elu", layer=nn.ELU, function="elu"):
    alpha: float = 1.0

    def forward(self, x: Tensor) -> Tensor:
        return F.elu(x, self.alpha)

    def derivative(self, x: Tensor) -> Tensor:
        return torch.where(x > 0, 1, self.alpha * x.clamp_max(0).exp())

    def rounding_error(self, low: Tensor, high: Tensor) -> Tensor:
        return (low <= 0).double() * (APPROXIMATION * abs(self.alpha)) + SMALLEST

    def turning_points(self, slope: Tensor) -> list[Tensor]:
        zero = torch.zeros_like(slope)
        if not self.alpha:
            return [zero]
        point = (slope / self.alpha).clamp_min(_TINY).log()
        return [point.clamp_max(0)] if self.alpha == 1 else [zero, point]


class ReLU(Activation, name="relu", layer=nn.ReLU, function="relu"):
    def forward(self, x: Tensor) -> Tensor:
        return x.relu()

    def derivative(self, x: Tensor) -> Tensor:
        return (x > 0).to(x.dtype)

    def rounding_error(self, low: Tensor, high: Tensor) -> Tensor:
        return torch.full_like(low, SMALLEST)

    def turning_points(self, slope: Tensor) -> list[Tensor]:
        return [torch.zeros_like(slope)]


class LeakyReLU(Activation, name="leaky_relu", layer=nn.LeakyReLU, function="leaky_relu"):
    negative_slope: float = 0.01

    def forward(self, x: Tensor) -> Tensor:
        return F.leaky_relu(x, self.negative_slope)

    def derivative(self, x: Tensor) -> Tensor:
        return torch.where(x > 0, 1, torch.full_like(x, self.negative_slope))

    def rounding_error(self, low: Tensor, high: Tensor) -> Tensor:
        return (4 * ROUNDOFF * abs(self.negative_slope) + SMALLEST) * -low.clamp_max(0) + SMALLEST

    def turning_points(self, slope: Tensor) -> list[Tensor]:
        return [torch.zeros_like(slope)]


class Tanh(Activation, name="tanh", layer=nn.Tanh, function="tanh"):
    def forward(self, x: Tensor) -> Tensor:
        return x.tanh()

    def derivative(self, x: Tensor) -> Tensor:
        return 1 - x.tanh().square()

    def rounding_error(self, low: Tensor, high: Tensor) -> Tensor:
        return torch.full_like(low, APPROXIMATION)

    def turning_points(self, slope: Tensor) -> list[Tensor]:
        # tanh' = 1 / cosh².
        point = (1 / slope.clamp_min(_TINY)).clamp_min(1).sqrt().acosh()
        return [point, -point]


class Sigmoid(Activation, name="sigmoid", layer=nn.Sigmoid, function="sigmoid"):
    def forward(self, x: Tensor) -> Tensor:
        return x.sigmoid()

    def derivative(self, x: Tensor) -> Tensor:
        return x.sigmoid() * (-x).sigmoid()

    def rounding_error(self, low: Tensor, high: Tensor) -> Tensor:
        return torch.full_like(low, APPROXIMATION)

    def turning_points(self, slope: Tensor) -> list[Tensor]:
        # It is (1 + tanh(x / 2)) / 2.
        return [2 * point for point in Tanh().turning_points(4 * slope)]


class SiLU(Activation, name="silu", layer=nn.SiLU, function="silu"):
    aliases = ("swish",)
    # Where x · tanh(x / 2) = 2.
    breakpoints = (-2.3993572805154675, 2.3993572805154675)

    def forward(self, x: Tensor) -> Tensor:
        return F.silu(x)

    def derivative(self, x: Tensor) -> Tensor:
        return x.sigmoid() * (1 + x * (-x).sigmoid())

    def rounding_error(self, low: Tensor, high: Tensor) -> Tensor:
        # The sigmoid's and the product's, both times x.
        return (APPROXIMATION + 2 * ROUNDOFF) * torch.maximum(-low, high) + SMALLEST
