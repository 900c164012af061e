"""Ops that leave a row's numbers as they are."""

import math
from typing import Self

from torch import Tensor, nn

from advmimo.graph.ops.base import Op, Shape, Unsupported


class View(Op):
    """Its result may share its input's memory."""


class Reshape(View, name="reshape"):
    shape: Shape

    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(len(x), *self.shape)

    def output_shape(self, row: Shape) -> Shape:
        if math.prod(row) != math.prod(self.shape):
            raise Unsupported(f"it reshapes rows of shape {list(row)} to {list(self.shape)}")
        return tuple(self.shape)

    def module(self) -> nn.Module:
        return nn.Flatten() if len(self.shape) == 1 else super().module()


class Dropout(View, name="dropout", layer=nn.Dropout, function="dropout"):
    """Only its layer drops anything, in training."""

    p: float

    @classmethod
    def from_call(cls, p: float, training: bool) -> Self:
        if training and p:
            raise Unsupported("its dropout stays on in eval mode, so it is random")
        return cls(p)

    def forward(self, x: Tensor) -> Tensor:
        return x
