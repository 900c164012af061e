"""Elementwise ops. The kernels run each one whose name csrc/common/activations.h has too."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from advmimo.errors import match_choice
from advmimo.graph.ops.base import OPS, Op, Shape, Unsupported, spell
from advmimo.graph.relaxation import Relaxation
from advmimo.graph.rounding import APPROXIMATION, ROUNDOFF, SMALLEST

_TINY = 1e-300


class Activation(Op, Relaxation):
    """A function of each number alone, with at most one parameter, whose default is torch's."""

    aliases: ClassVar[tuple[str, ...]] = ()
    """What other libraries call it, where that differs by more than case and underscores."""

    @classmethod
    def from_module(cls, layer: nn.Module) -> "Activation":
        make: Callable[..., Activation] = cls
        return make(getattr(layer, cls.field_names[0])) if cls.field_names else make()

    @property
    def parameter(self) -> float:
        return float(getattr(self, self.field_names[0])) if self.field_names else 0.0


def activations() -> list[type[Activation]]:
    return [kind for kind in OPS.values() if issubclass(kind, Activation)]


def activation_named(name: str) -> type[Activation] | None:
    """The one that Keras or ONNX means: `leaky_relu`, `LeakyReLU` and `LeakyRelu` are the same.

    It never gives `HardSigmoid`, whose slope each library sets otherwise.
    """
    named = (kind for kind in activations() if match_choice(name, (kind.name, *kind.aliases)))
    return next((kind for kind in named if kind is not HardSigmoid), None)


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


def _gated_error(low: Tensor, high: Tensor) -> Tensor:
    """Of x times a gate from 0 to 1 that takes several approximations to compute."""
    return 4 * APPROXIMATION * torch.maximum(-low, high) + SMALLEST


class GELU(Activation, name="gelu", layer=nn.GELU, function="gelu"):
    """x · Φ(x)."""

    breakpoints = (-math.sqrt(2), math.sqrt(2))

    @classmethod
    def from_module(cls, layer: Any) -> Activation:
        return cls.from_call(layer.approximate)

    @classmethod
    def from_call(cls, approximate: str = "none") -> Activation:
        if approximate not in ("none", "tanh"):
            raise Unsupported(f"its GELU has the approximation {approximate!r}")
        return TanhGELU() if approximate == "tanh" else GELU()

    def forward(self, x: Tensor) -> Tensor:
        return F.gelu(x)

    def derivative(self, x: Tensor) -> Tensor:
        return ((-x / math.sqrt(2)).erfc() / 2).addcmul(
            x, (-x * x / 2).exp(), value=1 / math.sqrt(math.tau)
        )

    def rounding_error(self, low: Tensor, high: Tensor) -> Tensor:
        return _gated_error(low, high)


class TanhGELU(Activation, name="gelu_tanh"):
    breakpoints = (-1.4185040087908284, 1.4185040087908284)

    def forward(self, x: Tensor) -> Tensor:
        return F.gelu(x, approximate="tanh")

    def derivative(self, x: Tensor) -> Tensor:
        scale, bend = math.sqrt(8 / math.pi), 0.044715 * x * x
        z = scale * x * (1 + bend)
        return z.sigmoid() * (1 + (-z).sigmoid() * scale * x * (1 + 3 * bend))

    def rounding_error(self, low: Tensor, high: Tensor) -> Tensor:
        return _gated_error(low, high)

    def module(self) -> nn.Module:
        return nn.GELU("tanh")


_SELU_SCALE, _SELU_CURVE = 1.0507009873554805, ELU(1.6732632423543772)


class SELU(Activation, name="selu", layer=nn.SELU, function="selu"):
    def forward(self, x: Tensor) -> Tensor:
        return F.selu(x)

    def derivative(self, x: Tensor) -> Tensor:
        return _SELU_SCALE * _SELU_CURVE.derivative(x)

    def rounding_error(self, low: Tensor, high: Tensor) -> Tensor:
        return 2 * _SELU_CURVE.rounding_error(low, high) + APPROXIMATION * high.clamp_min(0)

    def turning_points(self, slope: Tensor) -> list[Tensor]:
        return _SELU_CURVE.turning_points(slope / _SELU_SCALE)


class Softplus(Activation, name="softplus", layer=nn.Softplus, function="softplus"):
    """log(1 + exp(beta · x)) / beta."""

    beta: float = 1.0

    @classmethod
    def from_module(cls, layer: Any) -> Activation:
        return cls.from_call(layer.beta, layer.threshold)

    @classmethod
    def from_call(cls, beta: float = 1.0, threshold: float = 20.0) -> Self:
        # Past the threshold torch gives x itself, which from 20 on is the same in float32.
        if threshold < 20:
            raise Unsupported(f"its softplus has a threshold of {threshold}, below torch's 20")
        return cls(beta)

    def forward(self, x: Tensor) -> Tensor:
        # At this threshold float64 has no step either, which the bounds rely on.
        return F.softplus(x, self.beta, 40)

    def derivative(self, x: Tensor) -> Tensor:
        return (self.beta * x).sigmoid()

    def rounding_error(self, low: Tensor, high: Tensor) -> Tensor:
        return APPROXIMATION * (torch.maximum(-low, high) + 1 / abs(self.beta))

    def turning_points(self, slope: Tensor) -> list[Tensor]:
        return [slope.clamp(0, 1).logit() / self.beta]

    def output_shape(self, row: Shape) -> Shape:
        if self.beta == 0:
            raise Unsupported("the beta of a softplus layer cannot be 0")
        return row


class HardSigmoid(Activation, name="hard_sigmoid", layer=nn.Hardsigmoid, function="hardsigmoid"):
    """slope · x + 1/2, kept from 0 to 1."""

    slope: float = 1 / 6
    """That of torch and Keras 3. Keras 2 has 0.2, and so has ONNX by default."""

    @classmethod
    def from_module(cls, layer: nn.Module) -> Activation:
        return cls()

    def forward(self, x: Tensor) -> Tensor:
        return F.hardtanh(self.slope * x + 0.5, 0.0, 1.0)

    def derivative(self, x: Tensor) -> Tensor:
        return ((self.slope * x).abs() < 0.5).to(x.dtype) * self.slope

    def rounding_error(self, low: Tensor, high: Tensor) -> Tensor:
        return torch.full_like(low, APPROXIMATION)

    def turning_points(self, slope: Tensor) -> list[Tensor]:
        return [torch.full_like(slope, end / (self.slope or 1)) for end in (-0.5, 0.5)]

    def layer_type(self) -> type[nn.Module] | None:
        return self.layer if self == HardSigmoid() else None

    def layer_arguments(self) -> dict[str, Any]:
        return {}


class HardSwish(Activation, name="hard_swish", layer=nn.Hardswish, function="hardswish"):
    aliases = ("hard_silu",)
    breakpoints = (-3.0, 3.0)

    def forward(self, x: Tensor) -> Tensor:
        return F.hardswish(x)

    def derivative(self, x: Tensor) -> Tensor:
        return torch.where(x.abs() < 3, x / 3 + 0.5, (x > 0).to(x.dtype))

    def rounding_error(self, low: Tensor, high: Tensor) -> Tensor:
        return _gated_error(low, high)


class Mish(Activation, name="mish", layer=nn.Mish, function="mish"):
    breakpoints = (-2.256376396360793, 1.4905711794854284)

    def forward(self, x: Tensor) -> Tensor:
        return F.mish(x)

    def derivative(self, x: Tensor) -> Tensor:
        gate = Softplus().forward(x).tanh()
        return gate + x * x.sigmoid() * (1 - gate) * (1 + gate)

    def rounding_error(self, low: Tensor, high: Tensor) -> Tensor:
        return _gated_error(low, high)


class Softsign(Activation, name="softsign", layer=nn.Softsign, function="softsign"):
    def forward(self, x: Tensor) -> Tensor:
        return x / (1 + x.abs())

    def derivative(self, x: Tensor) -> Tensor:
        return (1 + x.abs()).square().reciprocal()

    def rounding_error(self, low: Tensor, high: Tensor) -> Tensor:
        return torch.full_like(low, APPROXIMATION)

    def turning_points(self, slope: Tensor) -> list[Tensor]:
        point = slope.clamp(_TINY, 1).rsqrt() - 1
        return [point, -point]


class Abs(Activation, name="abs", function="abs"):
    def forward(self, x: Tensor) -> Tensor:
        return x.abs()

    def derivative(self, x: Tensor) -> Tensor:
        return x.sign()

    def rounding_error(self, low: Tensor, high: Tensor) -> Tensor:
        return torch.full_like(low, SMALLEST)

    def turning_points(self, slope: Tensor) -> list[Tensor]:
        return [torch.zeros_like(slope)]


class Erf(Activation, name="erf", function="erf"):
    def forward(self, x: Tensor) -> Tensor:
        return x.erf()

    def derivative(self, x: Tensor) -> Tensor:
        return 2 / math.sqrt(math.pi) * (-x * x).exp()

    def rounding_error(self, low: Tensor, high: Tensor) -> Tensor:
        return torch.full_like(low, APPROXIMATION)

    def turning_points(self, slope: Tensor) -> list[Tensor]:
        point = (slope * math.sqrt(math.pi) / 2).clamp(_TINY, 1).log().neg().sqrt()
        return [point, -point]


class Steep(Activation):
    """Its slope has no limit, so its rounding is a share of its value; and it may have a domain.

    On an interval that leaves the domain its lines, and so the bounds, are NaN.
    """

    error_floor: ClassVar[float] = SMALLEST

    def has_bound(self, low: Tensor, high: Tensor) -> Tensor:
        return low <= high

    def rounding_error(self, low: Tensor, high: Tensor) -> Tensor:
        least, most = self.interval(low, high)
        return APPROXIMATION * torch.maximum(-least, most) + self.error_floor

    def _candidates(self, low: Tensor, high: Tensor, slope: Tensor) -> tuple[Tensor, Tensor]:
        points, gaps = super()._candidates(low, high, slope)
        return points, gaps.where(self.has_bound(low, high), math.nan)


class Square(Steep, name="square", function="square"):
    def forward(self, x: Tensor) -> Tensor:
        return x.square()

    def derivative(self, x: Tensor) -> Tensor:
        return 2 * x

    def turning_points(self, slope: Tensor) -> list[Tensor]:
        return [slope / 2]


class Sqrt(Steep, name="sqrt", function="sqrt"):
    error_floor = math.sqrt(SMALLEST)

    def forward(self, x: Tensor) -> Tensor:
        return x.sqrt()

    def derivative(self, x: Tensor) -> Tensor:
        return torch.where(x > 0, x.rsqrt() / 2, 0)

    def has_bound(self, low: Tensor, high: Tensor) -> Tensor:
        return low >= 0

    def turning_points(self, slope: Tensor) -> list[Tensor]:
        return [torch.zeros_like(slope), (2 * slope).square().reciprocal()]


class Exp(Steep, name="exp", function="exp"):
    aliases = ("exponential",)

    def forward(self, x: Tensor) -> Tensor:
        return x.exp()

    def derivative(self, x: Tensor) -> Tensor:
        return x.exp()

    def turning_points(self, slope: Tensor) -> list[Tensor]:
        return [slope.clamp_min(_TINY).log()]


class Log(Steep, name="log", function="log"):
    error_floor = APPROXIMATION

    def forward(self, x: Tensor) -> Tensor:
        return x.log()

    def derivative(self, x: Tensor) -> Tensor:
        return x.reciprocal()

    def has_bound(self, low: Tensor, high: Tensor) -> Tensor:
        return low >= SMALLEST

    def turning_points(self, slope: Tensor) -> list[Tensor]:
        return [slope.reciprocal()]


class Reciprocal(Steep, name="reciprocal", function="reciprocal"):
    def forward(self, x: Tensor) -> Tensor:
        return x.reciprocal()

    def derivative(self, x: Tensor) -> Tensor:
        return -x.square().reciprocal()

    def has_bound(self, low: Tensor, high: Tensor) -> Tensor:
        return (low >= SMALLEST) | (high <= -SMALLEST)

    def turning_points(self, slope: Tensor) -> list[Tensor]:
        point = (-slope).clamp_min(_TINY).rsqrt()
        return [point, -point]


class Clamp(Op, name="clamp", layer=nn.Hardtanh, also=(nn.ReLU6,), function="clamp"):
    low: float = -math.inf
    high: float = math.inf
    passes_at_limits: bool = False
    """Whether the slope at a limit is 1, as for `torch.clamp`, or 0, as for `Hardtanh`."""

    may_be_infinite = ("low", "high")

    @classmethod
    def from_module(cls, layer: Any) -> "Clamp":
        return Clamp(float(layer.min_val), float(layer.max_val))

    @classmethod
    def from_call(cls, min: float | None = None, max: float | None = None) -> "Clamp":
        if isinstance(min, Tensor) or isinstance(max, Tensor):
            raise Unsupported("it clamps between tensors")
        low, high = -math.inf if min is None else min, math.inf if max is None else max
        return Clamp(float(low), float(high), True)

    def forward(self, x: Tensor) -> Tensor:
        limits = self.low, self.high
        return x.clamp(*limits) if self.passes_at_limits else F.hardtanh(x, *limits)

    def output_shape(self, row: Shape) -> Shape:
        if not self.low < self.high:
            raise Unsupported(f"it clamps from {self.low} to {self.high}")
        return row

    def layer_type(self) -> type[nn.Module] | None:
        return None if self.passes_at_limits else self.layer

    def layer_arguments(self) -> dict[str, Any]:
        return {"min_val": self.low, "max_val": self.high}


spell("clip", Clamp.from_call)
spell("clamp_min", lambda min: Clamp.from_call(min=min))
spell("clamp_max", lambda max: Clamp.from_call(max=max))
spell("hardtanh", lambda min_val=-1.0, max_val=1.0, inplace=False: Clamp(min_val, max_val))
spell("relu6", lambda: Clamp(0.0, 6.0))


class PReLU(Op, name="prelu", layer=nn.PReLU, function="prelu"):
    weight: Tensor
    """The slopes below 0: `[1]`, `[channels]` for a row's first axis, or with all of its axes."""

    def slopes(self, rank: int) -> Tensor:
        """The weight, shaped to broadcast against rows of that many axes."""
        return self.weight if self.weight.ndim > 1 else self.weight.view(-1, *[1] * (rank - 1))

    def forward(self, x: Tensor) -> Tensor:
        if self.weight.ndim > 1:
            return torch.where(x > 0, x, self.weight * x)
        return F.prelu(x, self.weight)

    def output_shape(self, row: Shape) -> Shape:
        shape, wanted = self.weight.shape, row[:1] or (1,) if self.weight.ndim < 2 else row
        if len(shape) != len(wanted) or any(
            n not in (1, m) for n, m in zip(shape, wanted, strict=True)
        ):
            raise Unsupported(f"it has slopes of shape {list(shape)} for rows of {list(row)}")
        return row

    def layer_type(self) -> type[nn.Module] | None:
        return self.layer if self.weight.ndim == 1 else None

    def layer_arguments(self) -> dict[str, Any]:
        return {"num_parameters": len(self.weight)}
