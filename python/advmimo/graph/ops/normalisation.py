"""Ops that bring values to a set size."""

from dataclasses import field, replace
from typing import Any, Self

from torch import Tensor, nn
from torch.nn import functional as F

from advmimo.graph.ops.base import Deferred, Op, Shape, Unsupported, axis_of, check_axes, row_axis
from advmimo.graph.ops.layout import AlongAxis
from advmimo.models import layers

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_INSTANCE_NORMS: dict[type[nn.Module], int] = {nn.InstanceNorm1d: 1, nn.InstanceNorm2d: 2}


class BatchNorm(
    Op, name="batch_norm", layer=nn.BatchNorm1d, also=_BATCH_NORMS, function="batch_norm"
):
    """Along a row's first axis. With no running statistics it takes the batch's, so joins rows."""

    num_features: int
    eps: float
    momentum: float | None
    weight: Tensor | None = None
    bias: Tensor | None = None
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    num_batches_tracked: Tensor | None = None
    rank: int = 1
    """Which of torch's layers it is. A graph settles that."""

    @classmethod
    def from_module(cls, layer: nn.Module) -> Self:
        own = {name: getattr(layer, name) for name in cls.field_names if name != "rank"}
        return cls(**own, rank=1 + _BATCH_NORMS.index(type(layer)))

    @classmethod
    def from_call(cls, mean: Tensor, variance: Tensor, *, training: bool, **others: Any) -> Self:
        if training:
            raise Unsupported("it takes statistics from the batch")
        return cls(len(mean), running_mean=mean, running_var=variance, **others)

    def settled(self, row: Shape) -> Self:
        rank = max(len(row) - 1, 1)
        return self if rank == self.rank else replace(self, rank=rank)

    def forward(self, x: Tensor) -> Tensor:
        mean, variance = self.running_mean, self.running_var
        return F.batch_norm(x, mean, variance, self.weight, self.bias, mean is None, eps=self.eps)

    def output_shape(self, row: Shape) -> Shape:
        if not 0 < len(row) <= 1 + len(_BATCH_NORMS):
            raise Unsupported(f"a batch_norm layer cannot take rows of shape {list(row)}")
        check_axes(self.input_shape(), row[:1])
        self.check_tensors(row[:1], "weight", "bias", "running_mean", "running_var")
        if (self.running_mean is None) != (self.running_var is None):
            raise Unsupported("a batch_norm layer has only one of its two running statistics")
        _check_eps(self.eps, self.name)
        return row

    def input_shape(self) -> Shape:
        return (self.num_features,)

    def layer_type(self) -> type[nn.Module]:
        return _BATCH_NORMS[self.rank - 1]

    def layer_arguments(self) -> dict[str, Any]:
        has = {
            "affine": self.weight is not None or self.bias is not None,
            "track_running_stats": self.running_mean is not None,
        }
        return {"num_features": self.num_features, "eps": self.eps, "momentum": self.momentum} | has


class LayerNorm(Op, name="layer_norm", layer=nn.LayerNorm, function="layer_norm"):
    normalized_shape: Shape
    weight: Tensor | None = None
    bias: Tensor | None = None
    eps: float = 1e-5

    @classmethod
    def from_call(cls, normalized_shape: Shape, *args: Any, **kwargs: Any) -> Self:
        return cls(tuple(normalized_shape), *args, **kwargs)

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)

    def output_shape(self, row: Shape) -> Shape:
        if not 0 < len(self.normalized_shape) <= len(row):
            shape = list(self.normalized_shape)
            raise Unsupported(f"it normalises rows of shape {list(row)} over {shape}")
        check_axes(self.normalized_shape, row)
        self.check_tensors(self.normalized_shape, "weight", "bias")
        _check_eps(self.eps, self.name)
        return row

    def input_shape(self) -> Shape:
        return tuple(self.normalized_shape)

    def layer_arguments(self) -> dict[str, Any]:
        return {"normalized_shape": self.normalized_shape, "eps": self.eps}


class ContiguousGroupNorm(nn.GroupNorm):
    """Torch's own crashes on channels-last memory, as a `Permute` leaves it, when only its weights
    need a gradient."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.contiguous())


class GroupNorm(
    Op, name="group_norm", layer=ContiguousGroupNorm, function="group_norm", also=[nn.GroupNorm]
):
    """Over each group of channels, with all the axes after them."""

    num_groups: int
    weight: Tensor | None = None
    """`[channels]`, as is the bias."""
    bias: Tensor | None = None
    eps: float = 1e-5
    num_channels: int = 0
    """A graph settles it."""

    def settled(self, row: Shape) -> Self:
        return replace(self, num_channels=row[0]) if row else self

    def forward(self, x: Tensor) -> Tensor:
        return F.group_norm(x.contiguous(), self.num_groups, self.weight, self.bias, self.eps)

    def output_shape(self, row: Shape) -> Shape:
        if not row or self.num_groups < 1 or row[0] % self.num_groups:
            raise Unsupported(f"it splits rows of shape {list(row)} into {self.num_groups} groups")
        self.check_tensors(row[:1], "weight", "bias")
        _check_eps(self.eps, self.name)
        return row

    def layer_arguments(self) -> dict[str, Any]:
        sizes = {"num_groups": self.num_groups, "num_channels": self.num_channels}
        return sizes | {"eps": self.eps, "affine": bool(self.tensors())}


class InstanceNorm(Op, also=_INSTANCE_NORMS, function="instance_norm"):
    """In a graph it is a `GroupNorm` with a group for each channel."""

    weight: Tensor | None = None
    bias: Tensor | None = None
    eps: float = 1e-5
    rank: int | None = None
    """The axes after the channels, if it takes only so many."""

    @classmethod
    def from_module(cls, layer: Any) -> Self:
        op = cls.from_call(layer.running_mean, None, layer.weight, layer.bias, eps=layer.eps)
        return replace(op, rank=_INSTANCE_NORMS[type(layer)])

    @classmethod
    def from_call(
        cls,
        running_mean: Tensor | None = None,
        running_var: Tensor | None = None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        use_input_stats: bool = True,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Self:
        if running_mean is not None or not use_input_stats:
            raise Unsupported("its instance norm has running statistics")
        return cls(weight, bias, eps)

    def settled(self, row: Shape) -> GroupNorm:
        if len(row) < 2 or self.rank not in (None, len(row) - 1):
            raise Unsupported(f"its instance norm cannot take rows of shape {list(row)}")
        return GroupNorm(row[0], self.weight, self.bias, self.eps, row[0])


class Exponentiating(AlongAxis):
    is_last: bool = field(default=False, compare=False)
    """Whether the axis was given as -1. Its layer then still serves rows of more axes."""

    @classmethod
    def from_module(cls, layer: Any) -> Op:
        return cls.from_call(layer.dim)

    @classmethod
    def from_call(cls, dim: int | None = None, dtype: None = None, _stacklevel: int = 3) -> Op:
        if dtype is not None:
            raise Unsupported(f"its {cls.name} changes the dtype")
        if dim is None:
            return Deferred(lambda row: cls(row_axis(0 if len(row) in (0, 2) else 1)))
        return cls(row_axis(dim))

    def settled(self, row: Shape, *others: Shape) -> Self:
        is_last = self.is_last or self.axis == -1
        return type(self)(axis_of(-1 if is_last else self.axis, row), is_last)

    def layer_arguments(self) -> dict[str, Any]:
        return {"dim": -1 if self.is_last else self.dim}


class Softmax(Exponentiating, name="softmax", layer=nn.Softmax, function="softmax"):
    def forward(self, x: Tensor) -> Tensor:
        return x.softmax(self.dim)


class LogSoftmax(Exponentiating, name="log_softmax", layer=nn.LogSoftmax, function="log_softmax"):
    def forward(self, x: Tensor) -> Tensor:
        return x.log_softmax(self.dim)


class SumLimit(Op, name="sum_limit", layer=layers.SumLimit):
    count: int
    total: float

    def forward(self, x: Tensor) -> Tensor:
        return layers.SumLimit(self.count, self.total).forward(x)

    def output_shape(self, row: Shape) -> Shape:
        *others, width = row or (1,)
        return (*others, min(width, self.count) + (width != self.count))


def _check_eps(eps: float, name: str) -> None:
    if eps < 0:
        raise Unsupported(f"the eps of a {name} layer cannot be {eps}")
