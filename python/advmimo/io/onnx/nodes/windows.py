"""Convolutions and pooling."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from advmimo.graph.ops import convolution, pooling
from advmimo.graph.ops.base import Op, Shape
from advmimo.graph.ops.layout import Concatenate, Slice
from advmimo.graph.ops.windows import positions
from advmimo.io.onnx import moves
from advmimo.io.onnx.builder import Builder
from advmimo.io.onnx.calls import Call, converts
from advmimo.io.onnx.nodes.arithmetic import combined
from advmimo.io.onnx.nodes.products import product
from advmimo.io.onnx.values import MixesRows, Refusal, Rows, Value

_WINDOW = "auto_pad dilations kernel_shape pads strides"


class Span(NamedTuple):
    """A window along one axis of `size` numbers."""

    size: int
    width: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def reach(self) -> int:
        return self.dilation * (self.width - 1) + 1

    @property
    def sides(self) -> tuple[int, int]:
        return self.before, self.after

    def count_windows(self, ceil: bool = False) -> int:
        return positions(self.size, self.sides, self.width, self.stride, self.dilation, ceil)

    def padded_by(self, total: int, is_odd_one_after: bool) -> "Span":
        before = (max(total, 0) + (not is_odd_one_after)) // 2
        return self._replace(before=before, after=max(total, 0) - before)


def for_each_image(builder: Builder, op: Op, x: Rows, row: Shape) -> Rows:
    """`op` takes what lies after the first axis, as rows of the shape `row`."""
    if x.batch and x.batch.axis:
        raise MixesRows
    if (count := x.shape[0]) == 1:
        value = image = builder.add(op, builder.as_row(x, row))
    else:
        # Keras's TimeDistributed merges an axis of time with the batch's.
        stack, images = builder.as_row(x, (count * row[0], *row[1:])), []
        for start in range(0, count * row[0], row[0]):
            images.append(builder.add(op, builder.add(Slice(0, start, start + row[0]), stack)))
        value, image = builder.add(Concatenate(0), *images), images[0]
    return Rows(value, (count, *builder.graph.shape(image)), x.batch)


def _spans(call: Call, widths: Shape) -> list[Span]:
    """With the padding that the node lists."""
    sizes, rank = call.shape()[2:], len(widths)
    strides, dilations = (call.options.get(name) or [1] * rank for name in ("strides", "dilations"))
    pads = call.options.get("pads") or [0] * 2 * rank
    if not 0 < rank == len(sizes) == len(strides) == len(dilations) == len(pads) / 2:
        raise Refusal(f"with a window of {list(widths)} on the shape {list(call.shape())}")
    if min(*widths, *strides, *dilations) < 1 or min(pads) < 0:
        raise Refusal("with an empty window or step, or a negative padding")
    return list(map(Span, sizes, widths, strides, dilations, pads[:rank], pads[rank:]))


def _auto_pad(call: Call) -> str:
    return str(call.choice("auto_pad", "NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"))


def _sliding(call: Call, widths: Shape) -> list[Span]:
    spans, mode = _spans(call, widths), _auto_pad(call)
    if mode == "VALID":
        return [span.padded_by(0, True) for span in spans]
    if mode.startswith("SAME"):
        totals = ((s.size - 1) // s.stride * s.stride + s.reach - s.size for s in spans)
        return [s.padded_by(n, mode == "SAME_UPPER") for s, n in zip(spans, totals, strict=True)]
    return spans


def _active(spans: list[Span]) -> list[int]:
    """The axes that matter. tf2onnx writes a 1-D layer as a 2-D one of height 1."""
    axes = [at for at, s in enumerate(spans) if (s.size, s.width, *s.sides) != (1, 1, 0, 0)]
    if len(axes) > 2:
        raise Refusal(f"along {len(axes)} axes")
    return axes or [len(spans) - 1]


def _applied(builder: Builder, op: Op, x: Value, axes: list[int]) -> Rows:
    """`op` has only these of the spatial axes."""
    rows = builder.computed(x)
    _, channels, *sizes = rows.shape
    y = for_each_image(builder, op, rows, (channels, *(sizes[axis] for axis in axes)))
    results = dict(zip(axes, y.shape[2:], strict=True))
    return replace(y, shape=(*y.shape[:2], *(results.get(axis, 1) for axis in range(len(sizes)))))


def _filters(call: Call, axes: list[int]) -> tuple[Tensor, Tensor | None]:
    weight = call.constant(1)
    weight = weight.reshape(*weight.shape[:2], *(weight.shape[2 + axis] for axis in axes))
    return nn.Parameter(weight), nn.Parameter(call.constant(2)) if call.has(2) else None


@converts("Conv", options=f"{_WINDOW} group")
def _convolution(call: Call) -> Value:
    builder, x, weight = call.builder, call.value(), call.constant(1)
    spans, groups = _sliding(call, weight.shape[2:]), call.options.get("group", 1)
    covers_all = all(s.size == s.width == s.reach and not any(s.sides) for s in spans)
    if covers_all and groups == 1:
        # MATLAB writes a fully connected layer so.
        flat = moves.reshaped(builder, x, (call.shape()[0], -1))
        y = product(builder, flat, weight.flatten(1).t())
        y = combined(builder, "Add", y, call.value(2)) if call.has(2) else y
        return moves.reshaped(builder, y, (*builder.shape(y), *[1] * len(spans)))
    axes = _active(spans)
    _, _, strides, dilations, before, after = zip(*(spans[axis] for axis in axes), strict=True)
    kind = (convolution.Conv1d, convolution.Conv2d)[len(axes) - 1]
    op = kind(*_filters(call, axes), strides, before, dilations, groups)
    if before != after:
        op = replace(op, padding="same")
        if max(strides) > 1 or op.sides != tuple(zip(before, after, strict=True)):
            x = moves.padded(builder, x, [span.sides for span in spans], 0.0)
            op = replace(op, padding=(0,))
    return _applied(builder, op, x, axes)


@converts("ConvTranspose", options=f"{_WINDOW} group output_padding output_shape")
def _transposed_convolution(call: Call) -> Value:
    spans, mode = _spans(call, call.constant(1).shape[2:]), _auto_pad(call)
    extras = call.options.get("output_padding") or [0] * len(spans)
    wanted = call.options.get("output_shape", [])[-len(spans) :]
    for at, (span, extra) in enumerate(zip(spans, extras, strict=True)):
        whole = (span.size - 1) * span.stride + span.reach + extra
        if wanted or mode.startswith("SAME"):
            total = whole - (wanted[at] if wanted else span.size * span.stride)
            span = span.padded_by(total, mode == "SAME_UPPER")
            extra += max(-total, 0) if wanted else 0
        # From here a negative `after` lengthens the result.
        spans[at] = span._replace(after=span.after - extra)
    axes = _active(spans)
    own = [spans[axis] for axis in axes]
    cuts, added = zip(*map(_torchs_padding, own), strict=True)
    _, _, strides, dilations, _, _ = zip(*own, strict=True)
    kind = (convolution.ConvTranspose1d, convolution.ConvTranspose2d)[len(axes) - 1]
    op = kind(*_filters(call, axes), strides, cuts, added, dilations, call.options.get("group", 1))
    y: Value = _applied(call.builder, op, call.value(), axes)
    for axis, span, cut, extra in zip(axes, own, cuts, added, strict=True):
        kept = range(span.before - cut, y.shape[2 + axis] - (span.after - cut + extra))
        y = moves.sliced(call.builder, y, 2 + axis, kept)
    return y


def _torchs_padding(span: Span) -> tuple[int, int]:
    """The `padding` and `output_padding` that cut as much of the span's sides as they can."""
    cut = min(span.before, max(span.after + max(span.stride, span.dilation) - 1, 0))
    return cut, max(cut - span.after, 0)


@converts("MaxPool", "AveragePool", options=f"{_WINDOW} ceil_mode count_include_pad storage_order")
def _pool(call: Call) -> Value:
    builder, x, is_max = call.builder, call.value(), call.kind == "MaxPool"
    spans = _sliding(call, call.options["kernel_shape"])
    ceil, counts_pad = (bool(call.options.get(n)) for n in ("ceil_mode", "count_include_pad"))
    axes = _active(spans)
    _, widths, strides, dilations, padding, _ = zip(*(spans[axis] for axis in axes), strict=True)
    if any(max(span.sides) >= span.reach for span in spans):
        raise Refusal("with windows that lie wholly in the padding")
    if not is_max and max(dilations) > 1:
        raise Refusal(f"with dilations={call.options['dilations']}")
    is_torchs = all(span.before == span.after <= span.width // 2 for span in spans)
    if not is_torchs:
        # The padding goes first, up to where the last window ends.
        ends = ((s.count_windows(ceil) - 1) * s.stride + s.reach - s.before - s.size for s in spans)
        sides = [(span.before, max(end, 0)) for span, end in zip(spans, ends, strict=True)]
        x, padding = moves.padded(builder, x, sides, -math.inf if is_max else 0.0), (0,)
    window, overhangs = (widths, strides, padding), ceil and is_torchs
    if is_max:
        largest = (pooling.MaxPool1d, pooling.MaxPool2d)[len(axes) - 1]
        return _applied(builder, largest(*window, dilations, overhangs), x, axes)
    average = (pooling.AvgPool1d, pooling.AvgPool2d)[len(axes) - 1]
    y = _applied(builder, average(*window, overhangs, counts_pad), x, axes)
    return y if is_torchs else _without_padding(builder, y, spans, counts_pad)


def _without_padding(builder: Builder, means: Rows, spans: list[Span], counts_pad: bool) -> Value:
    """From means over whole windows, those over what the node counts."""
    builder.allowance.spend(4 * math.prod(means.shape[2:]))
    factors = torch.ones((), dtype=torch.float32)
    for span, count in zip(spans, means.shape[2:], strict=True):
        starts = torch.arange(count) * span.stride - span.before
        low, high = (-span.before, span.size + span.after) if counts_pad else (0, span.size)
        counted = (starts + span.width).clamp_max(high) - starts.clamp_min(low)
        factors = factors[..., None] * (span.width / counted.float())
    return means if (factors == 1).all() else combined(builder, "Mul", means, factors)
