"""Nodes that move numbers."""

import math
from itertools import accumulate, pairwise

import numpy as np
import torch

from advmimo.io.onnx import moves
from advmimo.io.onnx.calls import Call, converts
from advmimo.io.onnx.values import Misfit, MixesRows, Refusal, Rows, Value

# What exporters write for "to the end".
_ENDLESS = 10**9


@converts("Identity")
def _identity(call: Call) -> Value:
    return call.value()


@converts("Reshape", options="allowzero shape")
def _reshape(call: Call) -> Value:
    sizes = call.setting("shape", 1)
    if not call.options.get("allowzero"):
        sizes = [size or call.shape()[axis] for axis, size in enumerate(sizes)]
    return moves.reshaped(call.builder, call.value(), sizes)


@converts("Flatten", options="axis")
def _flatten(call: Call) -> Value:
    shape, axis = call.shape(), call.options.get("axis", 1)
    sizes = math.prod(shape[:axis]), math.prod(shape[axis:])
    return moves.reshaped(call.builder, call.value(), sizes)


@converts("Squeeze", options="axes")
def _squeeze(call: Call) -> Value:
    shape = call.shape()
    axes = call.axes(call.setting("axes", 1) or [at for at, n in enumerate(shape) if n == 1])
    sizes = [size for axis, size in enumerate(shape) if axis not in axes]
    return moves.reshaped(call.builder, call.value(), sizes)


@converts("Unsqueeze", options="axes")
def _unsqueeze(call: Call) -> Value:
    sizes, given = list(call.shape()), call.setting("axes", 1)
    for axis in sorted(call.axes(given, added=len(given))):
        sizes.insert(axis, 1)
    return moves.reshaped(call.builder, call.value(), sizes)


@converts("Transpose", options="perm")
def _transpose(call: Call) -> Value:
    order = call.options.get("perm", range(len(call.shape()))[::-1])
    return moves.permuted(call.builder, call.value(), order)


@converts("Concat", options="axis")
def _concat(call: Call) -> Value:
    return moves.joined(call.builder, call.values(), call.axis(1))


@converts("Slice", options="starts ends axes")
def _slice(call: Call) -> Value:
    x, starts, ends = call.value(), call.setting("starts", 1), call.setting("ends", 2)
    axes = call.axes(call.setting("axes", 3, range(len(starts))))
    steps = call.setting("steps", 4, [1] * len(starts))
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = call.shape()[axis]
        if isinstance(x, Rows) and x.batch and x.batch.axis == axis and size < end < _ENDLESS:
            # It would keep all of this batch, but not of a larger one.
            raise MixesRows
        # Unlike Python, ONNX takes a start before the axis as its first place in either direction.
        x = moves.sliced(call.builder, x, axis, range(size)[max(start, -size) : end : step])
    return x


@converts("Split", options="axis split num_outputs")
def _split(call: Call) -> list[Value]:
    axis, count = call.axis(0), len(call.outputs)
    size = call.shape()[axis]
    even = -(-size // count)
    sizes = call.setting("split", 1) or [*[even] * (count - 1), size - even * (count - 1)]
    if sum(sizes) != size or min(sizes) < 0:
        raise Misfit(f"of {size} numbers into {sizes}")
    ends = pairwise(accumulate(sizes, initial=0))
    return [moves.sliced(call.builder, call.value(), axis, range(*pair)) for pair in ends]


@converts("Gather", options="axis")
def _gather(call: Call) -> Value:
    axis, shape, indices = call.axis(0), call.shape(), call.constant(1)
    taken = moves.taken(call.builder, call.value(), axis, indices.flatten())
    return moves.reshaped(call.builder, taken, (*shape[:axis], *indices.shape, *shape[axis + 1 :]))


@converts("Expand")
def _expand(call: Call) -> Value:
    return moves.expanded(call.builder, call.value(), call.setting("shape", 1))


@converts("Tile")
def _tile(call: Call) -> Value:
    return moves.tiled(call.builder, call.value(), tuple(call.setting("repeats", 1)))


@converts("ReverseSequence", options="batch_axis time_axis")
def _reverse_sequence(call: Call) -> Value:
    axis = call.choice("time_axis", 0, 1)
    size = call.shape()[axis]
    if (call.constant(1) != size).any():
        raise Refusal("with sequences of different lengths")
    return moves.sliced(call.builder, call.value(), axis, range(size)[::-1])


@converts("Pad", options="mode pads value")
def _pad(call: Call) -> Value:
    x, shape, pads = call.value(), call.shape(), call.setting("pads", 1)
    axes = call.axes(call.setting("axes", 3, range(len(shape))))
    pairs = zip(pads[: len(axes)], pads[len(axes) :], strict=True)
    sides = dict(zip(axes, pairs, strict=True))
    mode = call.choice("mode", "constant", "reflect", "edge", "wrap")
    if mode == "constant":
        every = [sides.get(axis, (0, 0)) for axis in range(len(shape))]
        return moves.padded(call.builder, x, every, call.number("value", 2, 0.0))
    for axis, pair in sides.items():
        if min(pair) < 0:
            raise Refusal(f"with mode={mode!r} and a negative side")
        if any(pair):
            call.builder.allowance.spend(moves.INDEX_COST * (shape[axis] + sum(pair)))
            places = torch.from_numpy(np.pad(np.arange(shape[axis]), pair, mode))
            x = moves.taken(call.builder, x, axis, places)
    return x


@converts("DepthToSpace", "SpaceToDepth", options="blocksize mode")
def _blocks(call: Call) -> Value:
    (count, channels, height, width), block = call.shape(), call.options["blocksize"]
    if call.kind == "SpaceToDepth":
        height, width = height // block, width // block
        split, order = (channels, height, block, width, block), (3, 5, 1, 2, 4)
    else:
        if call.choice("mode", "DCR", "CRD") == "DCR":
            split, order = (block, block, -1, height, width), (3, 4, 1, 5, 2)
        else:
            split, order = (-1, block, block, height, width), (1, 4, 2, 5, 3)
        height, width = height * block, width * block
    x = moves.reshaped(call.builder, call.value(), (count, *split))
    x = moves.permuted(call.builder, x, (0, *order))
    return moves.reshaped(call.builder, x, (count, -1, height, width))
