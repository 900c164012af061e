"""Ops that bring values to a set size."""

from typing import Any, Self

from torch import Tensor, nn
from torch.nn import functional as F

from advmimo.graph.ops.base import Op, Shape, Unsupported, check_axes
from advmimo.models import layers


class BatchNorm(Op, name="batch_norm", layer=nn.BatchNorm1d, function="batch_norm"):
    """Along a row's first axis. With no running statistics it takes the batch's, so joins rows."""

    num_features: int
    eps: float
    momentum: float | None
    weight: Tensor | None = None
    bias: Tensor | None = None
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    num_batches_tracked: Tensor | None = None

    @classmethod
    def from_call(cls, mean: Tensor, variance: Tensor, *, training: bool, **others: Any) -> Self:
        if training:
            raise Unsupported("it takes statistics from the batch")
        return cls(len(mean), running_mean=mean, running_var=variance, **others)

    def forward(self, x: Tensor) -> Tensor:
        mean, variance = self.running_mean, self.running_var
        return F.batch_norm(x, mean, variance, self.weight, self.bias, mean is None, eps=self.eps)

    def output_shape(self, row: Shape) -> Shape:
        check_axes(self.input_shape(), row[:1])
        return row

    def input_shape(self) -> Shape:
        return (self.num_features,)

    def layer_arguments(self) -> dict[str, Any]:
        has = {
            "affine": self.weight is not None,
            "track_running_stats": self.running_mean is not None,
        }
        return {"num_features": self.num_features, "eps": self.eps, "momentum": self.momentum} | has


class LayerNorm(Op, name="layer_norm", layer=nn.LayerNorm, function="layer_norm"):
    normalized_shape: Shape
    weight: Tensor | None = None
    bias: Tensor | None = None
    eps: float = 1e-5

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)

    def output_shape(self, row: Shape) -> Shape:
        check_axes(self.normalized_shape, row)
        return row

    def input_shape(self) -> Shape:
        return tuple(self.normalized_shape)

    def layer_arguments(self) -> dict[str, Any]:
        return {"normalized_shape": self.normalized_shape, "eps": self.eps}


class SumLimit(Op, name="sum_limit", layer=layers.SumLimit):
    count: int
    total: float

    def forward(self, x: Tensor) -> Tensor:
        return layers.SumLimit(self.count, self.total).forward(x)

    def output_shape(self, row: Shape) -> Shape:
        *others, width = row or (1,)
        return (*others, min(width, self.count) + (width != self.count))
