"""Keras's activation functions, by name and with its defaults."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from advmimo.graph.ops import activations as ops
from advmimo.graph.ops.base import Op, Unsupported
from advmimo.graph.ops.normalisation import LogSoftmax, Softmax
from advmimo.io.keras.arithmetic import negative
from advmimo.io.keras.description import Origin
from advmimo.io.keras.values import Value


def relu(
    x: Value, negative_slope: float = 0.0, max_value: float | None = None, threshold: float = 0.0
) -> Value:
    if threshold:
        raise Unsupported(f"threshold={threshold} makes it jump, which is not supported")
    if max_value is None:
        return x.apply(ops.LeakyReLU(float(negative_slope)) if negative_slope else ops.ReLU())
    if not negative_slope:
        return x.apply(ops.Clamp(0.0, float(max_value)))
    return x.apply(ops.Clamp(-math.inf, float(max_value)), ops.LeakyReLU(float(negative_slope)))


def softmax(x: Value, axis: Any = -1, kind: Callable[[int], Op] = Softmax) -> Value:
    axes = x.axes(axis)
    if len(axes) == 1:
        return x.along(axes[0], kind)
    order = [*(each for each in range(x.rank) if each not in axes), *axes]
    moved = x.transposed(order)
    flat = softmax(moved.reshaped((*moved.shape[: -len(axes)], -1)), -1, kind)
    return flat.reshaped(moved.shape).transposed([order.index(each) for each in range(x.rank)])


def _log_softmax(x: Value, axis: Any = -1) -> Value:
    return softmax(x, axis, LogSoftmax)


def _elu(x: Value, alpha: float = 1.0) -> Value:
    return x.apply(ops.ELU(float(alpha)))


def _gelu(x: Value, approximate: bool = False) -> Value:
    return x.apply(ops.TanhGELU() if approximate else ops.GELU())


_WITH_OPTIONS: dict[str, Callable[..., Value]] = {
    "relu": relu,
    "relu6": lambda x: relu(x, max_value=6),
    "leakyrelu": partial(relu, negative_slope=0.2),
    "elu": _elu,
    "gelu": _gelu,
    "hardtanh": lambda x: x.apply(ops.Clamp(-1.0, 1.0)),
    "logsigmoid": lambda x: negative(negative(x).apply(ops.Softplus())),
    "softmax": softmax,
    "softmaxv2": softmax,
    "logsoftmax": _log_softmax,
    "logsoftmaxv2": _log_softmax,
    "linear": lambda x: x,
}


def curve(name: str, origin: Origin) -> ops.Activation | None:
    """The elementwise op of that name, with Keras's parameter."""
    match name.lower().replace("_", ""):
        case "hardsigmoid":
            return ops.HardSigmoid(1 / 6 if origin.is_keras_3 else 0.2)
        case "leakyrelu":
            return ops.LeakyReLU(0.2)
    kind = ops.activation_named(name)
    return None if kind is None else kind()


def activation_function(name: str, origin: Origin) -> Callable[..., Value] | None:
    """It takes a value, and then the options of Keras 3's function."""
    if function := _WITH_OPTIONS.get(name.lower().replace("_", "")):
        return function
    op = curve(name, origin)
    return None if op is None else partial(_applied, op)


def _applied(op: Op, x: Value, /) -> Value:
    return x.apply(op)
