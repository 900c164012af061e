"""Normalisation and rescaling."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from advmimo.graph.ops.arithmetic import AddConstant, Affine, MultiplyByConstant
from advmimo.graph.ops.base import Unsupported
from advmimo.graph.ops.normalisation import BatchNorm, GroupNorm, LayerNorm
from advmimo.io.keras.arithmetic import constant, unit_length
from advmimo.io.keras.calls import Call, converts
from advmimo.io.keras.values import Value
from advmimo.io.keras.weights import filled

_SCALED = "axis epsilon center scale"
_ZERO, _ONE = filled(0.0, ()), filled(1.0, ())


@converts("BatchNormalization", f"{_SCALED} momentum", spans_time=True)
def _batch_normalization(call: Call) -> Value:
    call.check_not_training()
    x, eps = call.x.settled(), float(call.config["epsilon"])
    axes = x.axes(call.config.get("axis", -1))
    # For several axes, Keras 2 stores weights with all of the input's.
    shape = (x.shape[axes[0]],) if len(axes) == 1 else (1, *_spread(x, axes))
    gamma, beta = _gamma_and_beta(call, shape)
    mean, variance = call.array("moving_mean", *shape), call.array("moving_variance", *shape)
    if call.layer.trainable and list(x.order[:1]) == axes and x.rank <= 3:
        momentum, count = 1 - call.config.get("momentum", 0.99), torch.tensor(0)
        own = _parameters(call, gamma, beta)
        return x.apply(BatchNorm(len(mean), eps, momentum, *own, mean, variance, count))

    # The op has only a row's first axis. Moving another there would cost each attack two copies,
    # so its statistics stay fixed, as Keras keeps those of a frozen layer.
    def spread(values: Tensor) -> Tensor:
        return values.reshape(_spread(x, axes))

    gamma, beta = _ONE if gamma is None else gamma, filled(0.0, shape) if beta is None else beta
    gain = call.weights.derived(shape, lambda: gamma / (variance.double() + eps).sqrt())
    if not call.layer.trainable:
        return _affine(call, x, spread(mean), spread(gain), spread(beta))
    shift = call.weights.derived(shape, lambda: beta - mean.double() * gain)
    return x.apply(
        MultiplyByConstant(call.parameter("moving_variance", x.placed(spread(gain)), x.order)),
        AddConstant(call.parameter("moving_mean", x.placed(spread(shift)), x.order)),
    )


@converts("LayerNormalization", _SCALED, spans_time=True)
def _layer_normalization(call: Call) -> Value:
    axes = call.x.axes(call.config.get("axis", -1))
    shape = tuple(call.x.shape[axis] for axis in axes)
    own = _parameters(call, *_gamma_and_beta(call, shape))
    return call.x.with_last(*axes).apply(LayerNorm(shape, *own, float(call.config["epsilon"])))


@converts("GroupNormalization", f"{_SCALED} groups")
def _group_normalization(call: Call) -> Value:
    x = call.x.settled()
    given = call.config.get("axis", -1)
    # Keras itself takes the statistics of other axes then.
    if given < -1:
        raise call.layer.refused("axis")
    axis, groups = x.axis(given), call.config["groups"]
    own = _parameters(call, *_gamma_and_beta(call, (x.shape[axis],)))
    op = GroupNorm(x.shape[axis] if groups == -1 else groups, *own, float(call.config["epsilon"]))
    return (x if x.order[0] == axis else x.with_first(axis)).apply(op)


@converts("UnitNormalization", "axis", spans_time=True)
def _unit_normalization(call: Call) -> Value:
    least = 1e-14 if call.layer.origin.is_keras_3 else 1e-12
    return unit_length(call.x, call.x.axes(call.config.get("axis", -1)), least)


@converts("Normalization", "axis mean variance invert", spans_time=True)
def _normalization(call: Call) -> Value:
    x, given = call.x.settled(), call.config.get("axis", -1)
    axes = x.axes([] if given is None else given)
    shape = tuple(x.shape[axis] for axis in axes)
    if call.config.get("mean") is None:
        mean, variance = call.array("mean", *shape), call.array("variance", *shape)
    else:
        mean, variance = (_stated(call, name, shape) for name in ("mean", "variance"))
    power = 1 if call.config.get("invert") else -1
    scale = call.weights.derived(shape, lambda: variance.double().sqrt().clamp_min(1e-7) ** power)
    mean, scale = mean.reshape(_spread(x, axes)), scale.reshape(_spread(x, axes))
    centre, shift = (_ZERO, mean) if call.config.get("invert") else (mean, _ZERO)
    return _affine(call, x, centre, scale, shift)


@converts("Rescaling", "scale offset", spans_time=True)
def _rescaling(call: Call) -> Value:
    scale, offset = (constant(call.config[name], call.x) for name in ("scale", "offset"))
    return _affine(call, call.x.settled(), _ZERO, scale, offset)


def _spread(x: Value, axes: Sequence[int]) -> tuple[int, ...]:
    """The shape in which a weight for those axes broadcasts to a row."""
    return tuple(size if axis in axes else 1 for axis, size in enumerate(x.shape))


def _stated(call: Call, name: str, shape: tuple[int, ...]) -> Tensor:
    """A statistic that the layer was given as an option."""
    values = torch.tensor(call.config[name], dtype=torch.float32)
    if values.numel() == math.prod(shape):
        return values.reshape(shape)
    try:
        return values.reshape(values.shape[-len(shape) :] if shape else ()).expand(shape)
    except RuntimeError:
        raise Unsupported(f"its {name} has shape {list(values.shape)}, not {list(shape)}") from None


def _gamma_and_beta(call: Call, shape: tuple[int, ...]) -> tuple[Tensor | None, Tensor | None]:
    gamma = call.array("gamma", *shape) if call.config.get("scale", True) else None
    return gamma, call.array("beta", *shape) if call.config.get("center", True) else None


def _parameters(
    call: Call, gamma: Tensor | None, beta: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    if beta is None:
        return None if gamma is None else call.parameter("gamma", gamma), None
    # Not all of torch's norms have a gradient with a bias and no weight.
    if gamma is None:
        ones = call.parameter("beta", filled(1.0, beta.shape), "gamma", frozen=True)
        return ones, call.parameter("beta", beta)
    return call.parameter("gamma", gamma), call.parameter("beta", beta)


def _affine(call: Call, x: Value, *parts: Tensor) -> Value:
    """(x - centre) · scale + shift, of a settled value; the parts broadcast to Keras's rows."""
    placed = torch.broadcast_tensors(*map(x.placed, parts))
    shape = tuple(placed[0].shape) or (1,)
    while len(shape) > 1 and shape[0] == 1:
        shape = shape[1:]
    return x.apply(Affine(*(call.weights.derived(shape, p.reshape(shape).clone) for p in placed)))
