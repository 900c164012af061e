"""Moving the numbers of a constant or of computed rows. Shapes and axes are the file's."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from advmimo.graph.ops.base import Shape
from advmimo.graph.ops.layout import Concatenate, Pad, Permute, Slice, Take
from advmimo.io.onnx.builder import Builder, long_sizes, resized
from advmimo.io.onnx.values import BatchAxis, Misfit, Refusal, Rows, SplitsRows, Value

MOST_AXES = 32
# An index in a tuple costs as much time as this many numbers in a tensor.
INDEX_COST = 32


def reshaped(builder: Builder, x: Value, sizes: Sequence[int]) -> Value:
    """One size may be -1, for what is left."""
    given, count = list(builder.shape(x)), math.prod(builder.shape(x))
    if len(sizes) > MOST_AXES:
        raise Refusal(f"with over {MOST_AXES} axes")
    shape = tuple(count // max(-math.prod(sizes), 1) if n == -1 else n for n in sizes)
    if math.prod(shape) != count or min(shape, default=0) < 0:
        raise Misfit(f"from the shape {given} to {list(sizes)}")
    if isinstance(x, Tensor):
        builder.allowance.spend(0 if x.is_contiguous() else count)
        return x.reshape(shape)
    if x.batch is None:
        return replace(x, shape=shape)
    step = x.batch.inner * math.prod(x.shape[x.batch.axis + 1 :])
    for axis, size in enumerate(shape):
        inner, rest = divmod(step, math.prod(shape[axis + 1 :]))
        if not rest and size % (inner * builder.batch_size) == 0:
            for_one = resized(shape, axis, size // builder.batch_size)
            return Rows(x.value, for_one, BatchAxis(axis, inner))
    raise SplitsRows(f"from the shape {given} to {list(sizes)}, which splits the batch,")


def permuted(builder: Builder, x: Value, order: Sequence[int]) -> Value:
    if sorted(order) != list(range(len(x.shape))):
        raise Refusal(f"with the order {list(order)} for {len(x.shape)} axes")
    if isinstance(x, Tensor):
        return x.permute(*order) if order else x
    value, moved = x.value, [axis for axis in order if x.shape[axis] > 1]
    if moved != sorted(moved):
        op = Permute(tuple(map(sorted(moved).index, moved)))
        value = builder.add(op, builder.as_row(x, long_sizes(x.shape)))
    batch = x.batch and x.batch._replace(axis=order.index(x.batch.axis))
    return Rows(value, tuple(x.shape[axis] for axis in order), batch)


def transposed(builder: Builder, x: Value) -> Value:
    """With its last two axes swapped."""
    rank = len(x.shape)
    return permuted(builder, x, [*range(rank - 2), rank - 1, rank - 2])


def sliced(builder: Builder, x: Value, axis: int, kept: range) -> Value:
    if kept == range(builder.shape(x)[axis]):
        # What keeps all of this batch may not keep all of another.
        builder.saw_batch_size |= isinstance(x, Rows) and bool(x.batch and x.batch.axis == axis)
        return x
    if kept.step < 0 or isinstance(x, Tensor):
        builder.allowance.spend(len(kept))
        places = kept.start + kept.step * torch.arange(len(kept))
        return taken(builder, x, axis, places)
    return builder.apply(lambda own: Slice(own, kept.start, kept.stop, kept.step), [x], [axis])


def taken(builder: Builder, x: Value, axis: int, indices: Tensor) -> Value:
    """`indices` has one axis; a negative one counts from the end."""
    size = builder.shape(x)[axis]
    if ((indices < -size) | (indices >= size)).any():
        raise Misfit(f"with an index past an axis of {size}")
    indices = indices % max(size, 1)
    if isinstance(x, Tensor):
        builder.allowance.spend(math.prod(resized(tuple(x.shape), axis, len(indices))))
        return x.index_select(axis, indices)
    builder.allowance.spend(INDEX_COST * len(indices))
    places = indices.tolist()
    if places and places == list(kept := range(places[0], places[0] + len(places))):
        return sliced(builder, x, axis, kept)
    return builder.apply(lambda own: Take(own, tuple(places)), [x], [axis])


def joined(builder: Builder, parts: Sequence[Value], axis: int) -> Value:
    parts = [x for x in parts if x.shape[axis]] or parts[:1]
    if len({resized(builder.shape(x), axis, 1) for x in parts}) > 1:
        raise Misfit(f"of the shapes {[list(builder.shape(x)) for x in parts]}")
    if len(parts) == 1:
        return parts[0]
    if len(constants := [x for x in parts if isinstance(x, Tensor)]) == len(parts):
        return torch.cat(constants, axis)
    return builder.apply(Concatenate, list(map(builder.computed, builder.aligned(*parts))), [axis])


def tiled(builder: Builder, x: Value, counts: Shape) -> Value:
    if len(counts) != len(x.shape) or min(counts, default=0) < 0:
        raise Misfit(f"with the counts {list(counts)} for {len(x.shape)} axes")
    shape = tuple(size * count for size, count in zip(x.shape, counts, strict=True))
    if isinstance(x, Rows):
        return builder.repeated(x, shape)
    if shape == x.shape:
        return x
    builder.allowance.spend(math.prod(shape))
    return x.repeat(counts)


def expanded(builder: Builder, x: Value, sizes: Sequence[int]) -> Value:
    """Broadcast against a tensor of this shape."""
    rank = max(len(x.shape), len(sizes))
    own, wanted = ((1,) * (rank - len(each)) + tuple(each) for each in (builder.shape(x), sizes))
    if any(1 != a != b != 1 for a, b in zip(own, wanted, strict=True)):
        raise Misfit(f"from the shape {list(own)} to {list(sizes)}")
    counts = tuple(b if a == 1 else 1 for a, b in zip(own, wanted, strict=True))
    return tiled(builder, reshaped(builder, x, own), counts)


def padded(builder: Builder, x: Value, sides: Sequence[tuple[int, int]], fill: float) -> Value:
    """`sides` has what comes before and after each of the last axes."""
    first = len(x.shape) - len(sides)
    axes = [axis for axis, pair in enumerate(sides, first) if any(pair)]
    if not axes:
        return x
    op = Pad(tuple(n for pair in sides[axes[0] - first :][::-1] for n in pair), value=fill)
    if isinstance(x, Rows):
        return builder.apply(lambda *_: op, [x], axes)
    builder.allowance.spend(math.prod(op.output_shape(tuple(x.shape))))
    return op.forward(x)
