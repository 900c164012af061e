"""Sums, means, extremes and norms over whole axes."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from advmimo.graph.ops.activations import Abs, Exp, Log, Sqrt, Square
from advmimo.graph.ops.pooling import Max, Mean, Sum
from advmimo.io.onnx.builder import Builder
from advmimo.io.onnx.calls import Call, converts
from advmimo.io.onnx.moves import reshaped
from advmimo.io.onnx.nodes.arithmetic import combined
from advmimo.io.onnx.values import Refusal, Value

_OPS = {"Sum": Sum, "Mean": Mean, "Max": Max}
_FOLDS: dict[str, Callable[..., Tensor]] = {
    "Sum": torch.sum,
    "Mean": torch.mean,
    "Max": torch.amax,
    "Min": torch.amin,
}
_KINDS = (*_FOLDS, "Prod", "L1", "L2", "SumSquare", "LogSumExp")


def reduced(builder: Builder, kind: str, x: Value, axes: Sequence[int]) -> Value:
    """`kind` is what follows Reduce in ONNX's name. The axes stay, with a length of 1."""
    if kind == "LogSumExp":
        top = reduced(builder, "Max", x, axes)
        total = reduced(
            builder, "Sum", builder.elementwise(Exp(), combined(builder, "Sub", x, top)), axes
        )
        return combined(builder, "Add", builder.elementwise(Log(), total), top)
    if kind == "L2":
        return builder.elementwise(Sqrt(), reduced(builder, "SumSquare", x, axes))
    if kind in ("L1", "SumSquare"):
        kind, x = "Sum", builder.elementwise(Abs() if kind == "L1" else Square(), x)
    if not axes:
        return x
    if isinstance(x, Tensor):
        if kind == "Prod":
            for axis in axes:
                x = x.prod(axis, keepdim=True)
            return x
        return _FOLDS[kind](x, list(axes), keepdim=True)
    if kind == "Min":
        highest = reduced(builder, "Max", combined(builder, "Mul", x, -1.0), axes)
        return combined(builder, "Mul", highest, -1.0)
    if kind not in _OPS:
        raise Refusal
    return builder.apply(lambda *own: _OPS[kind](own, True), [x], axes)


@converts(*(f"Reduce{kind}" for kind in _KINDS), options="axes keepdims noop_with_empty_axes")
def _reduce(call: Call) -> Value:
    shape = call.shape()
    every = [] if call.options.get("noop_with_empty_axes") else range(len(shape))
    axes = sorted(set(call.axes(call.setting("axes", 1) or every)))
    x = reduced(call.builder, call.kind.removeprefix("Reduce"), call.value(), axes)
    if call.options.get("keepdims", 1):
        return x
    return reshaped(call.builder, x, [size for axis, size in enumerate(shape) if axis not in axes])


@converts("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(call: Call) -> Value:
    kind = "Max" if "Max" in call.kind else "Mean"
    return reduced(call.builder, kind, call.rows(), range(2, len(call.shape())))
