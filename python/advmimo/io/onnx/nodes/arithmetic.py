"""Arithmetic on each number of two tensors, either of which may be a constant."""

import functools
import math
from dataclasses import replace

import torch
from torch import Tensor

from advmimo.graph.ops import arithmetic as ops
from advmimo.graph.ops.activations import Clamp, Exp, Reciprocal, Sqrt, Square
from advmimo.io.onnx.builder import Builder
from advmimo.io.onnx.calls import Call, converts
from advmimo.io.onnx.values import Refusal, Rows, Value

_OF_TWO: dict[str, type[ops.OfTwo]] = {
    "Add": ops.Add,
    "Sub": ops.Subtract,
    "Mul": ops.Multiply,
    "Div": ops.Divide,
    "Max": ops.Maximum,
    "Min": ops.Minimum,
}
_HIGHEST_POWER = 8


def combined(builder: Builder, kind: str, first: Value | float, second: Value | float) -> Value:
    """`kind` is ONNX's name: Add, Sub, Mul, Div, Max or Min."""
    a, b = (_as_value(x) for x in (first, second))
    shape = builder.broadcast_shape(a, b)
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        builder.allowance.spend(math.prod(shape))
        if kind == "Div" and not a.is_floating_point():
            return a.div(b, rounding_mode="trunc")
        return _OF_TWO[kind]().forward(a, b)
    if isinstance(a, Tensor):
        if kind == "Sub":
            return combined(builder, "Add", combined(builder, "Mul", b, -1.0), a)
        if kind == "Div":
            return combined(builder, "Mul", builder.elementwise(Reciprocal(), b), a)
        a, b = b, a
    if isinstance(a, Rows) and isinstance(b, Tensor) and (made := _with(builder, kind, a, b)):
        return made
    if kind == "Mul" and a == b:
        return builder.elementwise(Square(), a)
    inputs = [builder.computed(x) for x in builder.aligned(a, b)]
    return builder.apply(_OF_TWO[kind], inputs, [])


def _as_value(x: Value | float) -> Value:
    return x if isinstance(x, Value) else torch.tensor(x, dtype=torch.float32)


def _with(builder: Builder, kind: str, x: Rows, constant: Tensor) -> Rows | None:
    """None if only an op of two values does it."""
    if kind == "Add":
        constant = finite_mask(constant)
    make = ops.WITH_CONSTANT.get(_OF_TWO[kind])
    if constant.numel() > 1:
        return builder.with_constants(make, x, constant) if make else None
    x, number = builder.computed(builder.aligned(x, constant)[0]), float(constant)
    if make:
        return replace(x, value=builder.add(make(number), x.value))
    clamp = Clamp(low=number) if kind == "Max" else Clamp(high=number)
    return replace(x, value=builder.add(clamp, x.value))


def finite_mask(constant: Tensor) -> Tensor:
    """Attention hides a score by adding -∞. To a softmax the lowest float is the same."""
    hidden = torch.atleast_1d(constant.isneginf())
    if not hidden.any():
        return constant
    if hidden.all(-1).any():
        raise Refusal("with a mask that hides a whole axis")
    return constant.clamp_min(torch.finfo(torch.float32).min)


@converts(*_OF_TWO, "Sum", "Mean")
def _arithmetic(call: Call) -> Value:
    kind = call.kind if call.kind in _OF_TWO else "Add"
    total = functools.reduce(lambda a, b: combined(call.builder, kind, a, b), call.values())
    return combined(call.builder, "Div", total, len(call.inputs)) if call.kind == "Mean" else total


@converts("Neg")
def _negative(call: Call) -> Value:
    x = call.value()
    return -x if isinstance(x, Tensor) else combined(call.builder, "Mul", x, -1.0)


@converts("Pow")
def _power(call: Call) -> Value:
    builder, x = call.builder, call.value()
    if isinstance(x, Tensor) and isinstance(call.value(1), Rows) and (x > 0).all():
        # As in 10 ** (dB / 10).
        return builder.elementwise(Exp(), combined(builder, "Mul", call.value(1), x.float().log()))
    exponents = call.constant(1)
    if isinstance(x, Tensor):
        builder.allowance.spend(math.prod(builder.broadcast_shape(x, exponents)))
        return x.pow(exponents).to(x.dtype)
    if exponents.numel() > 1:
        raise Refusal("with several exponents")
    exponent, x = float(exponents), builder.aligned(x, exponents)[0]
    if not (2 * exponent).is_integer() or not 0 < abs(exponent) <= _HIGHEST_POWER:
        raise Refusal(f"with the exponent {exponent:g}")
    factors = [x] * int(abs(exponent))
    if not exponent.is_integer():
        factors.append(builder.elementwise(Sqrt(), x))
    power = functools.reduce(lambda a, b: combined(builder, "Mul", a, b), factors)
    return power if exponent > 0 else builder.elementwise(Reciprocal(), power)
