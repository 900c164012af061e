"""Ops over windows of a value: pooling, reductions, normalisation and softmax."""

import math
from typing import Any

import numpy as np
import torch

from advmimo.backends.program.instructions import Buffer, Constants, Kind, Offsets, bits
from advmimo.backends.program.layout import Value, Writer, channels_last, layout_like, row_major
from advmimo.backends.program.ops.rearrangements import concatenate
from advmimo.backends.program.ops.registry import write
from advmimo.graph.ops import normalisation, pooling
from advmimo.graph.ops.arithmetic import Maximum, Minimum
from advmimo.graph.ops.base import Shape
from advmimo.graph.ops.layout import Concatenate


def _largest(writer: Writer, x: Value, windows: Offsets, layout: Offsets) -> Value:
    return writer.pool(Kind.MAX, x.buffer, windows, layout, saved=bits(windows.size))


def _sums(
    writer: Writer, x: Value, windows: Offsets, layout: Offsets, scale: Constants | float
) -> Value:
    scales = Value(Buffer(layout.size), layout).in_buffer_order(scale)
    return writer.pool(Kind.GATHER, x.buffer, windows, layout, scale=scales)


def _taps(op: pooling.Pool | pooling.AdaptivePool, axis: int, size: int, count: int) -> Offsets:
    """`[count, width]`: what each window reads along a spatial axis, or -1."""
    windows = np.arange(count, dtype=np.int32)[:, None]
    if isinstance(op, pooling.AdaptivePool):
        wide = windows.astype(np.int64)
        first, end = wide * size // count, -((wide + 1) * size // -count)
        taps = first + np.arange((end - first).max())
        return np.where(taps < end, taps, -1).astype(np.int32)
    dilation = op.dilation[axis] if isinstance(op, pooling.MaxPool) else 1
    taps = windows * op.stride[axis] - op.padding[axis] + np.arange(op.kernel_size[axis]) * dilation
    return np.where((taps >= 0) & (taps < size), taps, -1).astype(np.int32)


def _windows(op: pooling.Pool | pooling.AdaptivePool, x: Value, shape: Shape) -> Offsets:
    """`[*shape, window]`."""
    # A tap of -1 reads this further -1.
    offsets = np.pad(x.offsets, [(0, 0), *[(0, 1)] * op.rank], constant_values=-1)
    taps = [_taps(op, axis, x.offsets.shape[axis + 1], shape[axis + 1]) for axis in range(op.rank)]
    if op.rank == 2:
        taps = [taps[0][:, None, :, None], taps[1][None, :, None, :]]
    index: tuple[Any, ...] = (slice(None), *taps)
    return np.reshape(offsets[index], (*shape, -1))


@write.register
def _max_pool(
    op: pooling.MaxPool | pooling.AdaptiveMaxPool, writer: Writer, shape: Shape, x: Value
) -> Value:
    x = writer.filled(x, -math.inf)
    return _largest(writer, x, _windows(op, x, shape), channels_last(shape))


@write.register
def _average_pool(
    op: pooling.AvgPool | pooling.AdaptiveAvgPool, writer: Writer, shape: Shape, x: Value
) -> Value:
    x = writer.filled(x, 0)
    plane = row_major((1, *x.offsets.shape[1:]))
    counts = (_windows(op, Value(x.buffer, plane), (1, *shape[1:])) >= 0).sum(-1)
    # The op itself knows what it divides each window by.
    of_ones = op.forward(torch.from_numpy(np.ones((1, *plane.shape))))[0].numpy()
    return _sums(writer, x, _windows(op, x, shape), channels_last(shape), of_ones / counts)


@write.register
def _max(op: pooling.Max, writer: Writer, shape: Shape, x: Value) -> Value:
    x = writer.filled(x, -math.inf)
    return _largest(writer, x, x.windows(op.axes), row_major(shape))


@write.register
def _sum(op: pooling.Sum | pooling.Mean, writer: Writer, shape: Shape, x: Value) -> Value:
    x = writer.filled(x, 0)
    windows = x.windows(op.axes)
    scale = 1 / windows.shape[1] if isinstance(op, pooling.Mean) else 1
    return _sums(writer, x, windows, row_major(shape), scale)


@write.register
def _extreme(op: Maximum | Minimum, writer: Writer, shape: Shape, *inputs: Value) -> Value:
    layout = layout_like(inputs[0], shape)
    pair = [x._replace(offsets=np.broadcast_to(x.offsets, shape)[..., None]) for x in inputs]
    both = concatenate(Concatenate(len(shape)), writer, (*shape, 2), *pair)
    if isinstance(op, Maximum):
        return _largest(writer, both, both.offsets, layout)
    return writer.affine(_largest(writer, writer.affine(both, -1.0), both.offsets, layout), -1.0)


@write.register
def _softmax(
    op: normalisation.Softmax | normalisation.LogSoftmax, writer: Writer, shape: Shape, x: Value
) -> Value:
    x = writer.whole(x)
    kind = Kind.SOFTMAX if isinstance(op, normalisation.Softmax) else Kind.LOG_SOFTMAX
    return writer.elementwise(kind, x, table=x.windows([op.axis]))


def _normalised(writer: Writer, x: Value, windows: int, eps: float) -> Value:
    """Over each of that many runs of the value's numbers, in row-major order."""
    x = writer.whole(x)
    table = x.offsets.reshape(windows, -1)
    return writer.elementwise(Kind.NORMALISE, x, table=table, saved=Buffer(windows), parameter=eps)


@write.register
def _layer_norm(op: normalisation.LayerNorm, writer: Writer, shape: Shape, x: Value) -> Value:
    x = _normalised(writer, x, math.prod(shape) // math.prod(op.normalized_shape), op.eps)
    return writer.affine(x, op.weight, op.bias) if op.tensors() else x


@write.register
def _group_norm(op: normalisation.GroupNorm, writer: Writer, shape: Shape, x: Value) -> Value:
    x = _normalised(writer, x, op.num_groups, op.eps)
    return writer.affine_by_channel(x, op.weight, op.bias) if op.tensors() else x
