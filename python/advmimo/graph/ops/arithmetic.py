"""Arithmetic of two values, and with constants that are the same for every row."""

from typing import Any

import torch
from torch import Tensor

from advmimo.graph.ops.base import Op, Shape, Unsupported, check_axes
from advmimo.models import layers


class OfTwo(Op):
    """Number by number. The rows have equally many axes, and one of size 1 is broadcast."""

    def output_shape(self, first: Shape, second: Shape) -> Shape:
        pairs = list(zip(first, second, strict=False))
        if len(first) != len(second) or any(a != b and 1 not in (a, b) for a, b in pairs):
            raise Unsupported(f"its {self.name} has rows of {list(first)} and {list(second)}")
        return tuple(map(max, pairs))


class Add(OfTwo, name="add"):
    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return first + second


class Subtract(OfTwo, name="subtract"):
    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return first - second


class Multiply(OfTwo, name="multiply"):
    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return first * second


class Divide(OfTwo, name="divide"):
    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return first / second


class Maximum(OfTwo, name="maximum"):
    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return torch.maximum(first, second)


class Minimum(OfTwo, name="minimum"):
    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return torch.minimum(first, second)


class MatrixProduct(OfTwo, name="matrix_product"):
    """Of the last two axes; those before them are broadcast."""

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return first @ second

    def output_shape(self, first: Shape, second: Shape) -> Shape:
        if not len(first) == len(second) >= 2 or first[-1] != second[-2]:
            raise Unsupported(f"it multiplies matrices of {list(first)} and {list(second)}")
        return super().output_shape((*first[:-1], 1), (*second[:-2], 1, second[-1]))


class Constant(Op, name="constant"):
    """The same row for each of its input's, such as a learned token or a first state."""

    value: Tensor

    def forward(self, x: Tensor) -> Tensor:
        return self.value.expand(len(x), *self.value.shape)

    def output_shape(self, row: Shape) -> Shape:
        if not self.value.numel():
            raise Unsupported("it has an empty constant")
        return tuple(self.value.shape)


class WithConstant(Op):
    other: Tensor | float

    def output_shape(self, row: Shape) -> Shape:
        _check_per_feature(self.other, row)
        return row


class AddConstant(WithConstant, name="add_constant", function="add"):
    def forward(self, x: Tensor) -> Tensor:
        return x + self.other


class SubtractConstant(WithConstant, name="subtract_constant", function="sub"):
    def forward(self, x: Tensor) -> Tensor:
        return x - self.other


class MultiplyByConstant(WithConstant, name="multiply_by_constant", function="mul"):
    def forward(self, x: Tensor) -> Tensor:
        return x * self.other


class DivideByConstant(WithConstant, name="divide_by_constant", function="div"):
    def forward(self, x: Tensor) -> Tensor:
        return x / self.other


WITH_CONSTANT: dict[type[OfTwo], type[WithConstant]] = {
    Add: AddConstant,
    Subtract: SubtractConstant,
    Multiply: MultiplyByConstant,
    Divide: DivideByConstant,
}
"""The op that stands for each when its second operand is a constant."""


class Affine(Op, name="affine", layer=layers.Affine):
    """Its parts have one shape: `[width]`, `[1]` for any width, or any that broadcasts to a row."""

    centre: Tensor
    scale: Tensor
    shift: Tensor

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.centre) * self.scale + self.shift

    def output_shape(self, row: Shape) -> Shape:
        check_axes(self.input_shape() or (), row)
        for part in self.centre, self.scale, self.shift:
            _check_per_feature(part, row)
        return row

    def input_shape(self) -> Shape | None:
        return tuple(self.centre.shape) if self.centre.ndim == 1 < len(self.centre) else None

    def layer_arguments(self) -> dict[str, Any]:
        return {"width": len(self.centre) if self.centre.ndim == 1 else tuple(self.centre.shape)}


def _check_per_feature(constant: Tensor | float, row: Shape) -> None:
    if isinstance(constant, (int, float)):
        return
    sizes = zip(constant.shape[::-1], (*row[::-1], 1), strict=False)
    if constant.ndim > len(row) + 1 or any(size not in (1, wanted) for size, wanted in sizes):
        raise Unsupported(
            f"its constant of shape {list(constant.shape)} is not one for each feature"
        )
