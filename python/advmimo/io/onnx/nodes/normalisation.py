"""Normalisations, softmax and dropout."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from advmimo.graph.ops.activations import Clamp, Sqrt, Square
from advmimo.graph.ops.arithmetic import Affine
from advmimo.graph.ops.base import Unsupported
from advmimo.graph.ops.normalisation import GroupNorm, LayerNorm, LogSoftmax, Softmax
from advmimo.io.onnx.builder import Builder
from advmimo.io.onnx.calls import Call, converts
from advmimo.io.onnx.moves import reshaped, taken
from advmimo.io.onnx.nodes.arithmetic import combined
from advmimo.io.onnx.nodes.reductions import reduced
from advmimo.io.onnx.nodes.windows import for_each_image
from advmimo.io.onnx.values import Rows, Value

_EPSILON = 1e-5


def rescaled(builder: Builder, x: Rows, centre: Tensor, scale: Tensor, shift: Tensor) -> Rows:
    """(x - centre) · scale + shift."""
    return builder.with_constants(
        lambda *parts: Affine(*torch.broadcast_tensors(*parts)), x, centre, scale, shift
    )


def of_unit_norm(builder: Builder, x: Value, norm: str, axes: Sequence[int]) -> Value:
    """`norm` is L1 or L2. Zeros stay as they are."""
    floor = Clamp(low=torch.finfo(torch.float32).tiny)
    total = builder.elementwise(floor, reduced(builder, norm.replace("L2", "SumSquare"), x, axes))
    return combined(
        builder, "Div", x, builder.elementwise(Sqrt(), total) if norm == "L2" else total
    )


def _check_eval_mode(call: Call, is_training: bool) -> None:
    """Successive versions of ONNX say so in four ways."""
    if is_training or call.options.get("training_mode") or call.options.get("is_test") == 0:
        raise Unsupported(
            "is in training mode, so its outputs are random or depend on the batch; "
            "export the model in eval mode"
        )


def _by_channel(call: Call, x: Value) -> Value:
    return reshaped(call.builder, x, (-1, *[1] * (len(call.shape()) - 2)))


def _deviation(call: Call, variance: Value) -> Value:
    floored = combined(call.builder, "Add", variance, call.options.get("epsilon", _EPSILON))
    return call.builder.elementwise(Sqrt(), floored)


@converts("Dropout", options="ratio seed is_test")
def _dropout(call: Call) -> Value:
    mode = call.value(2) if call.has(2) else None
    _check_eval_mode(call, isinstance(mode, Rows) or bool(mode))
    return call.value()


@converts("BatchNormalization", options="epsilon momentum spatial is_test training_mode")
def _batch_norm(call: Call) -> Value:
    _check_eval_mode(call, any(call.outputs[1:]))
    builder, x = call.builder, call.rows()
    statistics = call.values()[1:]
    gain, bias, mean, variance = (
        _by_channel(call, s) if len(s.shape) == 1 else s for s in statistics
    )
    scale = combined(builder, "Div", gain, _deviation(call, variance))
    if isinstance(mean, Tensor) and isinstance(scale, Tensor) and isinstance(bias, Tensor):
        return rescaled(builder, x, mean, scale, bias)
    # tf2onnx writes a LayerNorm so, with statistics that it computes.
    scaled = combined(builder, "Mul", combined(builder, "Sub", x, mean), scale)
    return combined(builder, "Add", scaled, bias)


@converts("LayerNormalization", "RMSNormalization", options="axis epsilon stash_type")
def _layer_norm(call: Call) -> Value:
    builder, x = call.builder, call.rows()
    axes = range(call.axis(-1), len(x.shape))
    if call.kind == "RMSNormalization":
        power = reduced(builder, "Mean", builder.elementwise(Square(), x), axes)
        y = combined(builder, "Div", x, _deviation(call, power))
    else:
        op = LayerNorm(x.shape[axes[0] :], eps=call.options.get("epsilon", _EPSILON))
        y = builder.apply(lambda *_: op, [x], axes)
    y = combined(builder, "Mul", y, call.value(1))
    return combined(builder, "Add", y, call.value(2)) if call.has(2) else y


@converts("InstanceNormalization", "GroupNormalization", options="epsilon num_groups stash_type")
def _group_norm(call: Call) -> Value:
    builder, x = call.builder, call.rows()
    channels = x.shape[1]
    groups = call.options.get("num_groups", channels)
    op = GroupNorm(groups, eps=call.options.get("epsilon", _EPSILON))
    y: Value = for_each_image(builder, op, x, x.shape[1:])
    gain, bias = call.value(1), call.value(2)
    # Inside a GroupNorm torch writes these, and the real ones after it.
    if (
        isinstance(gain, Tensor)
        and isinstance(bias, Tensor)
        and (gain == 1).all()
        and not bias.any()
    ):
        return y
    for kind, part in ("Mul", gain), ("Add", bias):
        if part.shape[0] == groups < channels:
            # Opset 18 has one for each group.
            builder.allowance.spend(channels)
            part = taken(builder, part, 0, torch.arange(channels) // (channels // groups))
        y = combined(builder, kind, y, _by_channel(call, part))
    return y


@converts("LpNormalization", options="axis p")
def _lp_norm(call: Call) -> Value:
    return of_unit_norm(call.builder, call.value(), f"L{call.choice('p', 2, 1)}", [call.axis(-1)])


@converts("Softmax", "LogSoftmax", options="axis")
def _softmax(call: Call) -> Value:
    builder, shape, kind = call.builder, call.shape(), call.kind
    make = Softmax if kind == "Softmax" else LogSoftmax
    axis = call.axis(-1 if call.opset >= 13 else 1)
    after = math.prod(shape[axis + 1 :])
    if call.opset >= 13 and after > 1:
        return builder.apply(make, [call.rows()], [axis])
    # Before opset 13 it runs over all the axes from this one on.
    flat = reshaped(builder, call.value(), (*shape[:axis], -1))
    return reshaped(builder, builder.apply(make, [builder.computed(flat)], [axis]), shape)
