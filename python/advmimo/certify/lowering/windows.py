"""Which numbers of a flat row each output of a sliding window, or of a reduction, reads."""

import math

import numpy as np
from scipy.sparse import csr_array

from advmimo.certify.lowering.forms import Numbers, Places, picking
from advmimo.graph.ops.base import Shape
from advmimo.graph.ops.convolution import Convolution, TransposedConvolution
from advmimo.graph.ops.pooling import AdaptivePool, MaxPool, Pool, Reduction

Pooling = Pool | AdaptivePool | Reduction


def pooled_places(op: Pooling, row: Shape, result: Shape) -> Places:
    """`[outputs, taps]`, with -1 outside the row."""
    if isinstance(op, Reduction):
        places = np.arange(math.prod(row)).reshape(row)
        last = range(-len(op.axes), 0)
        return np.moveaxis(places, op.axes, last).reshape(math.prod(result), -1)
    if isinstance(op, AdaptivePool):
        axes = list(map(_adaptive, row[1:], result[1:]))
    else:
        dilation = op.dilation if isinstance(op, MaxPool) else (1,) * op.rank
        axes = list(map(_sliding, result[1:], op.kernel_size, op.stride, dilation, op.padding))
    places = _in_channels(np.arange(row[0])[:, None], _in_plane(axes, row), row)
    return places.reshape(math.prod(result), -1)


def filter_matrix(
    op: Convolution | TransposedConvolution, weight: Numbers, row: Shape, result: Shape
) -> csr_array:
    """Of the weights alone. A convolution's `row` has been padded already."""
    (inputs, outputs), groups = op.channels, op.groups
    windows = result[1:], op.kernel_size, op.stride, op.dilation
    if isinstance(op, Convolution):
        axes = list(map(_sliding, *windows))
    else:
        axes = list(map(_spreading, *windows, op.padding))
        weight = weight.reshape(groups, inputs // groups, outputs // groups, -1).swapaxes(1, 2)
    channels = np.arange(inputs).reshape(groups, -1).repeat(outputs // groups, 0)
    places = _in_channels(channels, _in_plane(axes, row), row)
    weights = weight.reshape(outputs, -1).repeat(math.prod(result[1:]), 0)
    return picking(places.reshape(weights.shape), math.prod(row), weights)


def _sliding(count: int, taps: int, stride: int, dilation: int, padding: int = 0) -> Places:
    return stride * np.arange(count)[:, None] + dilation * np.arange(taps) - padding


def _spreading(count: int, taps: int, stride: int, dilation: int, cut: int) -> Places:
    places, rest = np.divmod(np.arange(count)[:, None] + cut - dilation * np.arange(taps), stride)
    return np.where(rest == 0, places, -1)


def _adaptive(size: int, count: int) -> Places:
    starts, ends = np.arange(count) * size // count, -(-np.arange(1, count + 1) * size // count)
    places = starts[:, None] + np.arange((ends - starts).max())
    return np.where(places < ends[:, None], places, -1)


def _in_plane(axes: list[Places], row: Shape) -> Places:
    """`[pixels, taps]` in one channel, from `[count, taps]` along each axis."""
    places = np.zeros((1, 1), np.intp)
    for own, size in zip(axes, row[1:], strict=True):
        outer, inner = places[:, None, :, None], own[None, :, None, :]
        places = np.where((outer >= 0) & (inner >= 0) & (inner < size), outer * size + inner, -1)
        places = places.reshape(len(outer) * len(own), -1)
    return places


def _in_channels(channels: Places, plane: Places, row: Shape) -> Places:
    """`[outputs, pixels, channels, taps]`, for the `channels` that each output channel reads."""
    firsts, plane = (channels * math.prod(row[1:]))[:, None, :, None], plane[None, :, None, :]
    return np.where(plane >= 0, firsts + plane, -1)
