"""Ops that move a row's numbers, and leave each as it is."""

import math
from dataclasses import replace
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from advmimo.graph.ops.base import Op, Shape, Unsupported, axis_of, batch_dim, row_axis


class Rearrangement(Op):
    """Its `forward` only moves, repeats or leaves out numbers, and takes any dtype."""


class View(Rearrangement):
    """Its result may share its input's memory."""


class Reshape(View, name="reshape"):
    shape: Shape
    """One size may be -1, for what is left."""

    def settled(self, row: Shape) -> Self:
        if self.shape.count(-1) != 1 or 0 in self.shape:
            return self
        left = math.prod(row) // -math.prod(self.shape)
        return replace(self, shape=tuple(left if size == -1 else size for size in self.shape))

    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(len(x), *self.shape)

    def output_shape(self, row: Shape) -> Shape:
        if math.prod(row) != math.prod(self.shape) or min(self.shape, default=1) < 1:
            raise Unsupported(f"it reshapes rows of shape {list(row)} to {list(self.shape)}")
        return tuple(self.shape)

    def module(self) -> nn.Module:
        # A single number may come from a row of no axes, which `nn.Flatten` does not take.
        return nn.Flatten() if len(self.shape) == 1 < self.shape[0] else super().module()


class Flatten(View, layer=nn.Flatten):
    """Joins the axes from `first` to `last`. In a graph it is a `Reshape`."""

    first: int = 0
    last: int = -1

    @classmethod
    def from_module(cls, layer: Any) -> Self:
        return cls(row_axis(layer.start_dim), row_axis(layer.end_dim))

    def settled(self, row: Shape) -> Reshape:
        start, end = axis_of(self.first, row), axis_of(self.last, row) + 1
        if start >= end:
            raise Unsupported("it flattens from an axis to an earlier one")
        return Reshape((*row[:start], math.prod(row[start:end]), *row[end:]))


class Unflatten(View, layer=nn.Unflatten):
    """Splits an axis. In a graph it is a `Reshape`."""

    axis: int
    sizes: Shape

    @classmethod
    def from_module(cls, layer: Any) -> Self:
        if not isinstance(layer.dim, int):
            raise Unsupported("it names its axes")
        return cls(row_axis(layer.dim), tuple(layer.unflattened_size))

    def settled(self, row: Shape) -> Reshape:
        axis = axis_of(self.axis, row)
        return Reshape((*row[:axis], *self.sizes, *row[axis + 1 :])).settled(row)


class Permute(View, name="permute"):
    order: tuple[int, ...]
    """The input's axis for each of the result's."""

    def settled(self, row: Shape) -> Self:
        return replace(self, order=tuple(axis_of(axis, row) for axis in self.order))

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, *map(batch_dim, self.order))

    def output_shape(self, row: Shape) -> Shape:
        if sorted(self.order) != list(range(len(row))):
            raise Unsupported(f"it puts rows of shape {list(row)} in the order {list(self.order)}")
        return tuple(row[axis] for axis in self.order)


class AlongAxis(Op):
    axis: int
    """Of a row. A negative one counts from the end, until a graph settles it."""

    @property
    def dim(self) -> int:
        return batch_dim(self.axis)

    def settled(self, row: Shape, *others: Shape) -> Self:
        return replace(self, axis=axis_of(self.axis, row))

    def _resized(self, row: Shape, size: int) -> Shape:
        if size < 1:
            raise Unsupported(f"a {self.name} layer leaves nothing of rows of shape {list(row)}")
        return (*row[: self.axis], size, *row[self.axis + 1 :])


class Slice(AlongAxis, View, name="slice"):
    """As Python slices, with a step above 0. In a graph both ends lie within the axis."""

    start: int
    stop: int
    step: int = 1

    def settled(self, row: Shape, *others: Shape) -> Self:
        if self.step < 1:
            raise Unsupported(f"the step of a slice layer cannot be {self.step}")
        axis = axis_of(self.axis, row)
        start, stop, _ = slice(self.start, self.stop).indices(row[axis])
        return type(self)(axis, start, stop, min(self.step, row[axis]))

    def forward(self, x: Tensor) -> Tensor:
        return x[(slice(None),) * (self.dim % x.ndim) + (slice(self.start, self.stop, self.step),)]

    def output_shape(self, row: Shape) -> Shape:
        return self._resized(row, -((self.start - self.stop) // self.step))


class Take(AlongAxis, Rearrangement, name="take"):
    indices: tuple[int, ...]

    def settled(self, row: Shape, *others: Shape) -> Self:
        axis = axis_of(self.axis, row)
        size = row[axis]
        if not all(-size <= index < size for index in self.indices):
            raise Unsupported(f"a take layer has an index past an axis of {size}")
        return type(self)(axis, tuple(index % size for index in self.indices))

    def forward(self, x: Tensor) -> Tensor:
        return x.index_select(self.dim, torch.tensor(self.indices, device=x.device))

    def output_shape(self, row: Shape) -> Shape:
        return self._resized(row, len(self.indices))


class Flip(AlongAxis, Rearrangement, name="flip"):
    def forward(self, x: Tensor) -> Tensor:
        return x.flip(self.dim)


class Concatenate(AlongAxis, Rearrangement, name="concatenate"):
    def forward(self, *inputs: Tensor) -> Tensor:
        return torch.cat(inputs, self.dim)

    def output_shape(self, *rows: Shape) -> Shape:
        if len({(len(row), self._resized(row, 1)) for row in rows}) > 1:
            shapes = " and ".join(str(list(row)) for row in dict.fromkeys(rows))
            raise Unsupported(f"it joins rows of shapes {shapes} along their axis {self.axis}")
        return self._resized(rows[0], sum(row[self.axis] for row in rows))


class Repeat(Rearrangement, name="repeat"):
    """Tiles a row."""

    counts: Shape
    """One for each axis."""

    def forward(self, x: Tensor) -> Tensor:
        return x.repeat(1, *self.counts)

    def output_shape(self, row: Shape) -> Shape:
        if len(self.counts) != len(row) or min(self.counts, default=1) < 1:
            raise Unsupported(f"it repeats rows of shape {list(row)} {list(self.counts)} times")
        return tuple(size * count for size, count in zip(row, self.counts, strict=True))


_PADDING_MODES: dict[type[nn.Module], str] = {
    **dict.fromkeys((nn.ConstantPad1d, nn.ConstantPad2d, nn.ZeroPad1d, nn.ZeroPad2d), "constant"),
    **dict.fromkeys((nn.ReflectionPad1d, nn.ReflectionPad2d), "reflect"),
    **dict.fromkeys((nn.ReplicationPad1d, nn.ReplicationPad2d), "replicate"),
    **dict.fromkeys((nn.CircularPad1d, nn.CircularPad2d), "circular"),
}


class Pad(Rearrangement, name="pad", also=_PADDING_MODES, function="pad"):
    """In the mode "constant" it also brings in `value`, and a negative side crops."""

    sides: tuple[int, ...]
    """Before and after the last axis, then the one before it, and so on."""
    mode: Literal["constant", "reflect", "replicate", "circular"] = "constant"
    value: float = 0.0

    may_be_infinite = ("value",)

    @classmethod
    def from_module(cls, layer: nn.Module) -> Self:
        mode = _PADDING_MODES[type(layer)]
        return cls.from_call(layer.padding, mode, getattr(layer, "value", None))

    @classmethod
    def from_call(cls, pad: Any, mode: Any = "constant", value: float | None = None) -> Self:
        return cls(tuple(map(int, pad)), mode, float(value or 0))

    def settled(self, row: Shape) -> Self:
        count = 2 * len(row)
        return self if any(self.sides[count:]) else replace(self, sides=self.sides[:count])

    def forward(self, x: Tensor) -> Tensor:
        if self.mode == "constant" or not self.sides:
            return F.pad(x, self.sides, value=self.value)
        # torch's other modes take only two axes before the padded ones.
        first = x.ndim - len(self.sides) // 2
        planes = x.reshape(len(x), math.prod(x.shape[1:first]), *x.shape[first:])
        padded = F.pad(planes, self.sides, self.mode)
        return padded.reshape(*x.shape[:first], *padded.shape[2:])

    def output_shape(self, row: Shape) -> Shape:
        pairs = list(zip(self.sides[::2], self.sides[1::2], strict=False))
        most_axes = len(row) if self.mode == "constant" else min(len(row), 3)
        fits = len(self.sides) % 2 == 0 and len(pairs) <= most_axes
        if not (fits and all(map(self._fits, row[::-1], pairs))):
            raise Unsupported(
                f"rows of shape {list(row)} cannot have the {self.mode} padding {list(self.sides)}"
            )
        sizes = [size + sum(pair) for size, pair in zip(row[::-1], pairs, strict=False)]
        return (*row[: len(row) - len(pairs)], *sizes[::-1])

    def _fits(self, size: int, pair: tuple[int, int]) -> bool:
        if self.mode == "constant":
            return size + sum(min(side, 0) for side in pair) > 0
        most = {"reflect": size - 1, "circular": size, "replicate": math.inf}.get(self.mode, -1)
        return 0 <= min(pair) <= max(pair) <= most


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

    def output_shape(self, row: Shape) -> Shape:
        self.check_share("p")
        return row


class Dropout1d(Dropout, name="dropout1d", layer=nn.Dropout1d, function="dropout1d"):
    """Of whole channels."""


class Dropout2d(Dropout, name="dropout2d", layer=nn.Dropout2d, function="dropout2d"):
    """Of whole channels."""


class AlphaDropout(Dropout, name="alpha_dropout", layer=nn.AlphaDropout, function="alpha_dropout"):
    """It keeps the mean and the variance of what `SELU` gives."""
