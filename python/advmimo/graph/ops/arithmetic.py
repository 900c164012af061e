"""Arithmetic with constants that are the same for every row."""

from typing import Any

from torch import Tensor

from advmimo.graph.ops.base import Op, Shape, Unsupported, check_axes
from advmimo.models import layers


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


class Affine(Op, name="affine", layer=layers.Affine):
    """Each part is `[width]`, or `[1]` for any width."""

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
        return {"width": self.centre.numel()}


def _check_per_feature(constant: Tensor | float, row: Shape) -> None:
    if isinstance(constant, (int, float)):
        return
    sizes = zip(constant.shape[::-1], (*row[::-1], 1), strict=False)
    if constant.ndim > len(row) + 1 or any(size not in (1, wanted) for size, wanted in sizes):
        raise Unsupported(
            f"its constant of shape {list(constant.shape)} is not one for each feature"
        )
