"""Where a graph's values lie in buffers. A change of layout costs nothing until an op needs it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from advmimo.backends.program.instructions import (
    Buffer,
    Constants,
    Instruction,
    Kind,
    Offsets,
)
from advmimo.graph.ops.base import Shape

Given = Tensor | Constants | float | None


class Value(NamedTuple):
    buffer: Buffer
    offsets: Offsets
    """In the value's shape: where each number lies in the buffer, or -1 for `fill`."""
    is_whole: bool = True
    """It has each number of the buffer once."""
    fill: float | None = None
    """None if no offset is -1."""

    def in_buffer_order(self, constants: Tensor | Constants | float) -> Constants:
        """Of a whole value: a constant for each number, from any that broadcast to its shape."""
        ordered = np.empty(self.buffer.size)
        ordered[self.offsets] = as_constants(constants)
        return ordered

    def windows(self, axes: Sequence[int]) -> Offsets:
        """`[entries, window]`, where a window runs along these axes."""
        moved = np.moveaxis(self.offsets, axes, range(-len(axes), 0))
        return moved.reshape(-1, math.prod(self.offsets.shape[axis] for axis in axes))


def as_constants(values: Tensor | Constants | float) -> Constants:
    numbers = values.double().numpy(force=True) if isinstance(values, Tensor) else values
    return np.asarray(numbers, np.float64)


def row_major(shape: Shape) -> Offsets:
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)


def channels_last(shape: Shape) -> Offsets:
    """With the first axis innermost, as a product has it."""
    return np.moveaxis(row_major((*shape[1:], shape[0])), -1, 0)


def layout_like(value: Value, shape: Shape) -> Offsets:
    """The one of those two that keeps the value's neighbours together."""
    offsets = value.offsets
    has_channels_inside = len(shape) > 1 and (np.diff(offsets[:2], axis=0) == 1).any()
    return channels_last(shape) if has_channels_inside else row_major(shape)


class Writer:
    """The instructions so far."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []

    def write(self, kind: Kind, source: Buffer, layout: Offsets, **fields: Any) -> Value:
        """Adds an instruction, whose result has this layout."""
        self.instructions.append(Instruction(kind, source, Buffer(layout.size), **fields))
        return Value(self.instructions[-1].result, layout)

    def elementwise(self, kind: Kind, value: Value, **fields: Any) -> Value:
        whole = self.whole(value)
        return self.write(kind, whole.buffer, whole.offsets, **fields)

    def pool(
        self, kind: Kind, source: Buffer, windows: Offsets, layout: Offsets, **fields: Any
    ) -> Value:
        """`windows` has the layout's axes, or one for all of them, and then the window's."""
        table = np.empty((layout.size, windows.shape[-1]), np.int32)
        table[layout.ravel()] = windows.reshape(table.shape)
        return self.write(kind, source, layout, table=table, **fields)

    def affine(
        self, value: Value, scale: Given = None, shift: Given = None, centre: Given = None
    ) -> Value:
        """(value - centre) · scale + shift, with constants that broadcast to its shape."""
        value = self.whole(value)
        given = {"centre": centre, "scale": 1.0 if scale is None else scale, "shift": shift}
        ordered = {k: value.in_buffer_order(each) for k, each in given.items() if each is not None}
        return self.elementwise(Kind.MAP, value, **ordered)

    def affine_by_channel(self, value: Value, *constants: Given) -> Value:
        """`affine`, with a constant for each place along the first axis."""
        shape = (-1, *[1] * (value.offsets.ndim - 1))
        spread = (None if each is None else as_constants(each).reshape(shape) for each in constants)
        return self.affine(value, *spread)

    def arranged(self, value: Value, layout: Offsets) -> Value:
        """In a buffer of this layout, to whose shape it broadcasts."""
        if value.buffer.size == layout.size and np.array_equal(value.offsets, layout):
            return Value(value.buffer, layout)
        offsets = np.broadcast_to(value.offsets, layout.shape)
        moved = self.pool(Kind.GATHER, value.buffer, offsets[..., None], layout)
        if not value.fill:
            return moved
        return self.affine(moved, shift=np.where(offsets < 0, value.fill, 0))

    def whole(self, value: Value) -> Value:
        if value.is_whole:
            return value
        return self.arranged(value, layout_like(value, value.offsets.shape))

    def filled(self, value: Value, allowed: float | None = None) -> Value:
        """With no offset of -1, unless that stands for `allowed`."""
        return value if value.fill in (None, allowed) else self.whole(value)
