"""The most that float32 can put a result off, in whatever order a sum is added up.

A term that goes through k roundings is off by a factor of at most (1 + 2⁻²⁴)ᵏ, and in a sum of n
products none goes through more than n. Nothing here assumes that errors cancel.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

ROUNDOFF = 2.0**-24
SMALLEST = 2.0**-126
"""Below this, float32 loses digits, and a processor may take 0."""
APPROXIMATION = 8 * ROUNDOFF
"""The kernels' polynomials and torch's own functions are within half of this."""
LARGEST = 2.0**100
"""Any 2²⁷ numbers below this add up without overflow."""
SOFTMAX_ROUNDINGS = 160
"""Beside its sum's. A share e⁻ᵈ meets 8 + 3d, twice; d averages at most the log of their number."""
# What a matrix product may cut off each operand, by torch's names for its precisions.
_OPERAND_ERRORS = {"tf32": 2.0**-10, "high": 2.0**-10, "bf16": 2.0**-7, "medium": 2.0**-7}


class Magnitude(NamedTuple):
    """Of a value, `[n, width]` each: the most of its exact size, and how far float32's is off."""

    size: Tensor
    error: Tensor | None = None


class RoundingModel(NamedTuple):
    """How far float32 can put an affine map Σᵢ Aᵢ · inputᵢ + b off. All is float64, and at least 0.

    With reachᵢ = sizeᵢ + errorᵢ for the `Magnitude` of each input:

        bulk = bulk_constant + Σᵢ bulk_weightsᵢ · reachᵢ
        allowance = Σᵢ (sharesᵢ · reachᵢ + |Aᵢ| · errorᵢ) + constant + underflow · bulk

    Unless bulk is below `LARGEST` something may overflow, and the allowance is NaN.
    """

    shares: list[Tensor]
    """`[outputs, inputs]` for each input: strided where Aᵢ is, or else CSR with Aᵢ's pattern."""
    constant: Tensor
    """`[outputs]`."""
    underflow: Tensor
    """`[outputs]`."""
    bulk_weights: list[Tensor]
    """`[inputs]` for each input."""
    bulk_constant: float

    def allowance(self, sizes: Sequence[Tensor], inputs: Sequence[Magnitude]) -> Tensor:
        """`[n, outputs]`, given |Aᵢ| as `sizes`."""
        allowance, bulk = self.constant, self.constant.new_tensor(self.bulk_constant)
        for shares, weights, matrix, (size, error) in zip(
            self.shares, self.bulk_weights, sizes, inputs, strict=True
        ):
            reach = size if error is None else size + error
            allowance, bulk = allowance + times(shares, reach), bulk + reach @ weights[:, None]
            if error is not None:
                allowance += times(matrix, error)
        return torch.where(bulk < LARGEST, allowance + self.underflow * bulk, math.nan)


def times(matrix: Tensor, rows: Tensor) -> Tensor:
    """A strided or CSR `matrix` `[outputs, inputs]` applied to `rows` `[..., inputs]`."""
    if matrix.layout is torch.strided:
        return rows @ matrix.T
    return torch.unflatten((matrix @ rows.flatten(0, -2).T).T, 0, rows.shape[:-1])


def relative_error(roundings: int) -> float:
    return math.expm1(roundings * ROUNDOFF)


def operand_error(device: torch.device, product: Literal["matmul", "conv"] = "matmul") -> float:
    """0, unless torch may take this kind of float32 product in TF32 or bfloat16.

    On a GPU, it does so for convolutions by default.
    """
    is_cudnn = device.type == "cuda" and product == "conv"
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    # From torch 2.9 on, each backend has a setting of its own.
    settings = getattr(torch.backends.cudnn if is_cudnn else backend, product, None)
    precision = getattr(settings, "fp32_precision", None)
    if is_cudnn and precision is None:
        precision = "tf32" if torch.backends.cudnn.allow_tf32 else "highest"
    return _OPERAND_ERRORS.get(precision or torch.get_float32_matmul_precision(), 0.0)
