"""The largest or the mean of each window, and of whole axes."""

from dataclasses import replace
from typing import Any, Self, cast

from torch import Tensor, nn
from torch.nn import functional as F

from advmimo.graph.ops.base import Deferred, Op, Shape, Unsupported, axis_of, batch_dim
from advmimo.graph.ops.windows import Sides, Windowed, padded_count, positions


class Pool(Windowed):
    kernel_size: Shape
    stride: Shape = ()
    """By default the kernel's size."""
    padding: Shape = (0,)
    """On both sides of each axis, and at most half of the kernel."""

    def _per_axis(self, name: str, given: Any) -> Shape | str:
        is_default = name == "stride" and given in (None, (), [])
        return self.kernel_size if is_default else super()._per_axis(name, given)

    @property
    def sides(self) -> Sides:
        return tuple((size, size) for size in self.padding)

    def workspace(self, row: Shape) -> int:
        return padded_count(row, self.sides)

    def _pooled(self, row: Shape, dilation: Shape, ceil_mode: bool) -> Shape:
        if any(2 * pad > width for pad, width in zip(self.padding, self.kernel_size, strict=True)):
            raise Unsupported(f"the padding of a {self.name} layer is over half of its window")
        windows = self.spatial(row), self.sides, self.kernel_size, self.stride, dilation
        return self.result(row, row[0], list(map(positions, *windows, [ceil_mode] * self.rank)))


class MaxPool(Pool):
    dilation: Shape = (1,)
    ceil_mode: bool = False

    @classmethod
    def from_module(cls, layer: nn.Module) -> Op:
        _check_no_indices(layer.return_indices)
        return super().from_module(layer)

    @classmethod
    def from_call(cls, *args: Any, return_indices: bool = False, **kwargs: Any) -> Self:
        _check_no_indices(return_indices)
        return cls(*args, **kwargs)

    def forward(self, x: Tensor) -> Tensor:
        pool = F.max_pool1d if self.rank == 1 else F.max_pool2d
        return pool(x, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode)

    def output_shape(self, row: Shape) -> Shape:
        return self._pooled(row, self.dilation, self.ceil_mode)


class MaxPool1d(MaxPool, name="max_pool1d", layer=nn.MaxPool1d, function="max_pool1d"):
    rank = 1


class MaxPool2d(MaxPool, name="max_pool2d", layer=nn.MaxPool2d, function="max_pool2d"):
    rank = 2


class AvgPool(Pool):
    ceil_mode: bool = False
    count_include_pad: bool = True

    @classmethod
    def from_module(cls, layer: nn.Module) -> Op:
        options = (getattr(layer, name) for name in cls.field_names)
        return cls.from_call(*options, getattr(layer, "divisor_override", None))

    @classmethod
    def from_call(cls, *args: Any, divisor_override: int | None = None, **kwargs: Any) -> Self:
        count = len(cls.field_names)
        if divisor_override or any(args[count:]):
            raise Unsupported("its average has a divisor_override")
        return cls(*args[:count], **kwargs)

    def forward(self, x: Tensor) -> Tensor:
        pool = F.avg_pool1d if self.rank == 1 else F.avg_pool2d
        window = self.kernel_size, self.stride, self.padding
        return pool(x, *window, self.ceil_mode, self.count_include_pad)

    def output_shape(self, row: Shape) -> Shape:
        return self._pooled(row, (1,) * self.rank, self.ceil_mode)


class AvgPool1d(AvgPool, name="avg_pool1d", layer=nn.AvgPool1d, function="avg_pool1d"):
    rank = 1


class AvgPool2d(AvgPool, name="avg_pool2d", layer=nn.AvgPool2d, function="avg_pool2d"):
    rank = 2


class AdaptivePool(Windowed):
    """Window i of n, on an axis of `size`, is from ⌊i · size / n⌋ up to ⌈(i + 1) · size / n⌉."""

    output_size: Shape

    @classmethod
    def from_module(cls, layer: nn.Module) -> Op:
        return cls.from_call(layer.output_size, getattr(layer, "return_indices", False))

    @classmethod
    def from_call(cls, output_size: Any, return_indices: bool = False) -> Op:
        _check_no_indices(return_indices)
        if not isinstance(output_size, tuple | list) or None not in output_size:
            return cls(cast(Shape, output_size))

        def keeping_the_rest(row: Shape) -> Op:
            sizes = zip(output_size, row[1:], strict=False)
            return cls(tuple(own if size is None else size for size, own in sizes))

        return Deferred(keeping_the_rest)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = getattr(F, self.name)(x, self.output_size)
        return result

    def output_shape(self, row: Shape) -> Shape:
        self.spatial(row)
        return (row[0], *self.output_size)


class AdaptiveMaxPool(AdaptivePool):
    """The largest of each window."""


class AdaptiveMaxPool1d(
    AdaptiveMaxPool,
    name="adaptive_max_pool1d",
    layer=nn.AdaptiveMaxPool1d,
    function="adaptive_max_pool1d",
):
    rank = 1


class AdaptiveMaxPool2d(
    AdaptiveMaxPool,
    name="adaptive_max_pool2d",
    layer=nn.AdaptiveMaxPool2d,
    function="adaptive_max_pool2d",
):
    rank = 2


class AdaptiveAvgPool(AdaptivePool):
    """The mean of each window."""


class AdaptiveAvgPool1d(
    AdaptiveAvgPool,
    name="adaptive_avg_pool1d",
    layer=nn.AdaptiveAvgPool1d,
    function="adaptive_avg_pool1d",
):
    rank = 1


class AdaptiveAvgPool2d(
    AdaptiveAvgPool,
    name="adaptive_avg_pool2d",
    layer=nn.AdaptiveAvgPool2d,
    function="adaptive_avg_pool2d",
):
    rank = 2


class Reduction(Op):
    """Over whole axes of a row, as in global pooling."""

    axes: tuple[int, ...]
    keepdim: bool = False

    @property
    def dims(self) -> list[int]:
        return list(map(batch_dim, self.axes))

    def settled(self, row: Shape) -> Self:
        axes = tuple(sorted({axis_of(axis, row) for axis in self.axes}))
        if not axes or len(axes) < len(self.axes):
            raise Unsupported(f"a {self.name} layer cannot have the axes {list(self.axes)}")
        return replace(self, axes=axes)

    def output_shape(self, row: Shape) -> Shape:
        if self.keepdim:
            return tuple(1 if axis in self.axes else size for axis, size in enumerate(row))
        return tuple(size for axis, size in enumerate(row) if axis not in self.axes)


class Mean(Reduction, name="mean"):
    def forward(self, x: Tensor) -> Tensor:
        return x.mean(self.dims, self.keepdim)


class Sum(Reduction, name="sum"):
    def forward(self, x: Tensor) -> Tensor:
        return x.sum(self.dims, self.keepdim)


class Max(Reduction, name="max"):
    def forward(self, x: Tensor) -> Tensor:
        return x.amax(self.dims, self.keepdim)


def _check_no_indices(return_indices: object) -> None:
    if return_indices:
        raise Unsupported("its pooling returns indices")
