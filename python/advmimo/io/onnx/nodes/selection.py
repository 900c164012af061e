"""Comparisons and `Where`. A graph has no op that jumps, so only those that need none are read."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from advmimo.graph.ops.activations import Softplus
from advmimo.graph.ops.normalisation import Softmax
from advmimo.io.onnx.builder import Builder
from advmimo.io.onnx.calls import Call, Result, converts
from advmimo.io.onnx.moves import expanded
from advmimo.io.onnx.nodes.arithmetic import combined, finite_mask
from advmimo.io.onnx.terms import Term, is_close
from advmimo.io.onnx.values import Condition, Refusal, Rows, Value

_COMPARISONS: dict[str, Callable[..., Tensor]] = {
    "Equal": torch.eq,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "IsNaN": torch.isnan,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
}
# From here on a softplus is its input, in float32.
_SOFTPLUS_IS_LINEAR = 20


@converts(*_COMPARISONS)
def _compare(call: Call) -> Result:
    operands = call.values()
    if any(isinstance(x, Rows) for x in operands):
        return Condition(call.kind, tuple(operands))
    call.builder.allowance.spend(math.prod(call.builder.broadcast_shape(*operands)))
    return _COMPARISONS[call.kind](*operands)


@converts("Where")
def _where(call: Call) -> Value:
    builder, chosen, other = call.builder, call.value(1), call.value(2)
    if isinstance(condition := call.inputs[0], Condition):
        if _is_idle_guard(builder, condition, chosen, other):
            return other
        raise Refusal(f"on the result of {condition.kind}")
    mask = call.constant(0)
    shape = builder.broadcast_shape(mask, chosen, other)
    if isinstance(chosen, Tensor) and isinstance(other, Tensor):
        builder.allowance.spend(math.prod(shape))
        return torch.where(mask, chosen, other)
    if mask.all() or not mask.any():
        return expanded(builder, chosen if mask.all() else other, shape)
    return combined(builder, "Add", _masked(builder, chosen, mask), _masked(builder, other, ~mask))


def _masked(builder: Builder, x: Value, mask: Tensor) -> Value:
    if isinstance(x, Rows):
        return combined(builder, "Mul", x, mask.float())
    builder.allowance.spend(math.prod(builder.broadcast_shape(x, mask)))
    return finite_mask(torch.where(mask, x, 0))


def _is_idle_guard(builder: Builder, condition: Condition, chosen: Value, other: Value) -> bool:
    """torch guards a softplus against overflow, and a softmax against a mask that hides all."""
    tested, *limits = condition.operands
    if not (isinstance(tested, Rows) and isinstance(other, Rows)):
        return False
    guarded = Term(builder.graph, other.value)
    if condition.kind == "IsNaN":
        is_number = isinstance(chosen, Tensor) and not chosen.shape
        return is_number and tested == other and type(guarded.op) is Softmax
    if condition.kind != "Greater" or not isinstance(limit := limits[0], Tensor) or limit.shape:
        return False
    if not (isinstance(chosen, Rows) and chosen.shape == tested.shape == other.shape):
        return False
    scaled, (factor, softplus) = Term(builder.graph, tested.value), guarded.unscaled()
    (beta, base), (own, x) = scaled.unscaled(), Term(builder.graph, chosen.value).unscaled()
    is_softplus = softplus.of(Softplus) == scaled and base == x and is_close(factor * beta, own)
    return is_softplus and float(limit) >= _SOFTPLUS_IS_LINEAR
