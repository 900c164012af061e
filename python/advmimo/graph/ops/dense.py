"""Dense layers: as a model has them, and with their neighbours folded in."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from advmimo.graph.ops.activations import Activation
from advmimo.graph.ops.base import Op, Shape, Unsupported, check_axes
from advmimo.graph.relaxation import Boundable
from advmimo.graph.rounding import LARGEST, ROUNDOFF, SMALLEST, RoundingModel, operand_error

# One for the bias, and one that covers the float64 arithmetic of the bound itself.
_FURTHER_ROUNDINGS = 2


class Linear(Op, name="linear", layer=nn.Linear, function="linear"):
    """Along a row's last axis."""

    weight: Tensor
    """`[outputs, inputs]`."""
    bias: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)

    def output_shape(self, row: Shape) -> Shape:
        shape = self.weight.shape
        outputs, inputs = shape if len(shape) == 2 else (0, 0)
        if not (row and outputs and inputs):
            raise Unsupported(f"it multiplies rows of shape {list(row)} by {list(shape)}")
        check_axes((inputs,), row)
        if self.bias is not None and self.bias.shape != (outputs,):
            raise Unsupported(
                f"it adds a bias of shape {list(self.bias.shape)} to {outputs} outputs"
            )
        return (*row[:-1], outputs)

    def input_shape(self) -> Shape:
        return tuple(self.weight.shape[1:])

    def layer_arguments(self) -> dict[str, Any]:
        return {"in_features": self.weight.shape[1], "out_features": len(self.weight)}


class Rescaling(NamedTuple):
    """values · scale + shift, which the model computes apart from any layer; float64 `[width]`."""

    scale: Tensor
    shift: Tensor
    roundings: int = 4
    """The constant's, the operation's, a reciprocal's, and that of the folded weights."""


class Unfolded(NamedTuple):
    """A layer as the model itself computes it, and so rounds it, before anything cancels."""

    before: tuple[Rescaling, ...]
    weight: Tensor
    bias: Tensor | None
    after: tuple[Rescaling, ...] = ()


class Dense(Op, Boundable):
    """activation(weight · (x + input_shift) + bias), on a flattened row. Only folding makes one."""

    weight: Tensor
    """`[outputs, inputs]`."""
    bias: Tensor | None
    activation: Activation
    input_shift: Tensor | None = None
    """`[inputs]`, of a first layer. Folded into the bias, a large shift would cancel badly."""
    unfolded: Unfolded | None = None
    """None if nothing was folded in."""

    @property
    def as_written(self) -> Unfolded:
        return self.unfolded or Unfolded((), self.weight, self.bias)

    def forward(self, x: Tensor) -> Tensor:
        x = x.reshape(len(x), -1)
        x = x if self.input_shift is None else x + self.input_shift
        return self.activation.forward(F.linear(x, self.weight, self.bias))

    def output_shape(self, row: Shape) -> Shape:
        return (self.weight.shape[0],)

    def in_float64(self) -> Self:
        bias = self.weight.new_zeros(len(self.weight)) if self.bias is None else self.bias
        return replace(self, weight=self.weight.detach().double(), bias=bias.detach().double())

    @property
    def constant(self) -> Tensor:
        assert self.bias is not None
        return self.bias

    def product(self, *inputs: Tensor) -> Tensor:
        return inputs[0] @ self.weight.T

    def bound_backward(self, coefficients: Tensor | None) -> list[Tensor]:
        return [self.weight if coefficients is None else coefficients @ self.weight]

    def matrices(self) -> list[Tensor]:
        return [self.weight]

    @cached_property
    def rounding(self) -> RoundingModel:
        return dense_rounding(self, operand_error(self.weight.device))


def dense_rounding(layer: Dense, operand_error: float = 0.0, terms: int = 0) -> RoundingModel:
    """How far a layer's computed values can lie from the exact result of its folded weights.

    That holds for the model's own operations in torch, and for the folded layer in a kernel.
    `terms` is the length of each sum; by default, its number of weights that are not 0.
    """
    before, weight, bias, after = layer.as_written
    weight, steps = weight.detach().double().abs(), (*before, *after)
    roundings = (weight != 0).sum(1).double().clamp_min(terms)
    roundings += _FURTHER_ROUNDINGS + sum(step.roundings for step in steps)
    # The hardware for short operands also truncates its sums, where float32 rounds them.
    roundoff = 2 * ROUNDOFF if operand_error else ROUNDOFF
    share = (roundings * roundoff + 2 * operand_error).expm1()
    gains = [weight.sum(1), *(step.scale.abs() for step in steps)]
    gain = torch.stack([each.max().clamp_min(1) for each in gains]).prod()

    # Σ|term| of a value is slope · reach + offset. The bulk adds that of every value on the way.
    slope, offset = weight.new_ones(weight.shape[1]), weight.new_zeros(weight.shape[1])
    bulk_weights, bulk = slope, weight.new_ones(())
    for scale, shift, _ in before:
        slope, offset = slope * scale.abs(), offset * scale.abs() + shift.abs()
        bulk_weights, bulk = bulk_weights + slope, bulk + offset.sum()
    slope, offset = weight * slope, weight @ offset
    offset = offset if bias is None else offset + bias.detach().double().abs()
    bulk_weights, bulk = bulk_weights + slope.sum(0), bulk + offset.sum()
    for scale, shift, _ in after:
        slope, offset = slope * scale.abs()[:, None], offset * scale.abs() + shift.abs()
        bulk_weights, bulk = bulk_weights + slope.sum(0), bulk + offset.sum()
    growth = 1 + share.max()
    return RoundingModel(
        shares=[share[:, None] * slope],
        constant=share * offset,
        underflow=4 * SMALLEST * roundings * gain,
        bulk_weights=[growth * bulk_weights],
        bulk_constant=float(growth * bulk) if gain < LARGEST else math.inf,
    )
