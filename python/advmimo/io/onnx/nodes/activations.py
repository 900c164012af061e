"""Functions of each number alone."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from advmimo.graph.ops import activations as ops
from advmimo.graph.ops.base import Op
from advmimo.io.onnx.calls import Call, converts
from advmimo.io.onnx.nodes.arithmetic import combined
from advmimo.io.onnx.terms import is_close
from advmimo.io.onnx.values import Refusal, Value

_SELU_ALPHA, _SELU_GAMMA = 1.6732632423543772, 1.0507009873554805


def _register(kind: str, make: Callable[..., Op], options: str = "") -> None:
    """`make` takes the node's one attribute, if it has one."""

    @converts(kind, options=options)
    def convert(call: Call) -> Value:
        given = [call.options[options]] if options in call.options else []
        return call.builder.elementwise(make(*given), call.value())


for _kind in (
    *("Abs", "Erf", "Exp", "HardSwish", "Log", "Mish", "Reciprocal", "Relu", "Sigmoid"),
    *("Softplus", "Softsign", "Sqrt", "Tanh"),
):
    _register(_kind, ops.activation_named(_kind) or ops.Activation)
_register("Elu", ops.ELU, "alpha")
_register("LeakyRelu", ops.LeakyReLU, "alpha")
_register("Gelu", ops.GELU.from_call, "approximate")


@converts("Swish", options="alpha")
def _swish(call: Call) -> Value:
    call.choice("alpha", 1.0)
    return call.builder.elementwise(ops.SiLU(), call.value())


@converts("Selu", options="alpha gamma")
def _selu(call: Call) -> Value:
    alpha, gamma = call.options.get("alpha", _SELU_ALPHA), call.options.get("gamma", _SELU_GAMMA)
    if is_close(alpha, _SELU_ALPHA) and is_close(gamma, _SELU_GAMMA):
        return call.builder.elementwise(ops.SELU(), call.value())
    elu = call.builder.elementwise(ops.ELU(alpha), call.value())
    return combined(call.builder, "Mul", elu, gamma)


@converts("Celu", options="alpha")
def _celu(call: Call) -> Value:
    builder, alpha = call.builder, call.options.get("alpha", 1.0)
    if alpha <= 0:
        raise Refusal(f"with alpha={alpha}")
    elu = builder.elementwise(ops.ELU(), combined(builder, "Div", call.value(), alpha))
    return combined(builder, "Mul", elu, alpha)


@converts("HardSigmoid", options="alpha beta")
def _hard_sigmoid(call: Call) -> Value:
    builder, x = call.builder, call.value()
    slope, offset = call.options.get("alpha", 0.2), call.options.get("beta", 0.5)
    if offset == 0.5:
        return builder.elementwise(ops.HardSigmoid(1 / 6 if is_close(slope, 1 / 6) else slope), x)
    line = combined(builder, "Add", combined(builder, "Mul", x, slope), offset)
    return builder.elementwise(ops.Clamp(0.0, 1.0), line)


@converts("Clip", options="min max")
def _clip(call: Call) -> Value:
    x, low, high = call.value(), call.number("min", 1, -math.inf), call.number("max", 2, math.inf)
    if isinstance(x, Tensor):
        return x.double().clamp(low, high).to(x.dtype)
    op = ops.ReLU() if (low, high) == (0, math.inf) else ops.Clamp(low, high)
    return call.builder.elementwise(op, x)


@converts("PRelu")
def _prelu(call: Call) -> Value:
    def make(slopes: Tensor) -> Op:
        is_by_channel = slopes.numel() == len(slopes)
        return ops.PReLU(nn.Parameter(slopes.flatten() if is_by_channel else slopes))

    slopes = call.constant(1)
    if call.opset < 7 and slopes.ndim == 1:
        slopes = torch.reshape(slopes, (-1, *[1] * (len(call.shape()) - 2)))
    return call.builder.with_constants(make, call.rows(), slopes)
