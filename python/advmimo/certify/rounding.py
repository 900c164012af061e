"""The most that float32 can put a result off, in whatever order a sum is added up.

A term that goes through k roundings is off by a factor of at most (1 + 2⁻²⁴)ᵏ, and in a sum of n
products none goes through more than n. Nothing here assumes that errors cancel.
"""

import math

import torch
from torch import Tensor

from advmimo.backends.layers import Layer, Rescaling

ROUNDOFF = 2.0**-24
SMALLEST = 2.0**-126
"""Below this, float32 loses digits, and a processor may take 0."""
LARGEST = 2.0**100
"""Any 2²⁷ numbers below this add up without overflow."""
# What a matrix product may cut off each operand, by torch's names for its precisions.
_OPERAND_ERRORS = {"tf32": 2.0**-10, "high": 2.0**-10, "bf16": 2.0**-7, "medium": 2.0**-7}
# One for the bias, and one that covers the float64 arithmetic of the bound itself.
_FURTHER_ROUNDINGS = 2


def relative_error(roundings: int) -> float:
    return math.expm1(roundings * ROUNDOFF)


def operand_error(device: torch.device) -> float:
    """0, unless torch has been told to multiply float32 matrices in TF32 or bfloat16."""
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    # From torch 2.9 on, each backend has a setting of its own.
    precision = getattr(getattr(backend, "matmul", None), "fp32_precision", None)
    return _OPERAND_ERRORS.get(precision or torch.get_float32_matmul_precision(), 0.0)


class LayerRounding:
    """How far a layer's computed values can lie from the exact result of its folded weights.

    That holds for the model's own operations in torch, and for the folded layer in a kernel.
    """

    def __init__(self, layer: Layer, operand_error: float = 0.0, terms: int | None = None) -> None:
        """`terms` is the length of each sum; by default, its number of weights that are not 0."""
        self._before, weight, bias, self._after = layer.as_written
        self._weight = weight.detach().double().abs()
        self._bias = 0.0 if bias is None else bias.detach().double().abs()
        self._folded = self._weight
        if layer.unfolded is not None:
            self._folded = layer.weight.detach().double().abs()
        steps = (*self._before, *self._after)
        roundings = (self._weight != 0).sum(1).double().clamp_min(terms or 0)
        roundings += _FURTHER_ROUNDINGS + sum(step.roundings for step in steps)
        # The hardware for short operands also truncates its sums, where float32 rounds them.
        roundoff = 2 * ROUNDOFF if operand_error else ROUNDOFF
        self._share = (roundings * roundoff + 2 * operand_error).expm1()
        gains = [self._weight.sum(1), *(step.scale.abs() for step in steps)]
        self._gain = torch.stack([gain.max().clamp_min(1) for gain in gains]).prod()
        self._underflow = 4 * SMALLEST * roundings * self._gain

    def allowance(self, size: Tensor, error: Tensor | None = None) -> Tensor:
        """`[n, outputs]`, for inputs `[n, inputs]` of at most `size` that are off by `error`.

        It is NaN for a row in which something may overflow.
        """
        size = size if error is None else size + error
        size, bulk = _rescaled(size, self._before, 1 + size.sum(1, keepdim=True))
        size = size @ self._weight.T + self._bias
        size, bulk = _rescaled(size, self._after, bulk + size.sum(1, keepdim=True))
        allowance = self._share * size + self._underflow * bulk
        if error is not None:
            allowance += error @ self._folded.T
        is_safe = (bulk * (1 + self._share.max()) < LARGEST) & (self._gain < LARGEST)
        return torch.where(is_safe, allowance, math.nan)


def _rescaled(size: Tensor, steps: tuple[Rescaling, ...], bulk: Tensor) -> tuple[Tensor, Tensor]:
    """Σ|term| after the steps; and `bulk` `[n, 1]` with every value on the way added to it."""
    for scale, shift, _ in steps:
        size = size * scale.abs() + shift.abs()
        bulk = bulk + size.sum(1, keepdim=True)
    return size, bulk
