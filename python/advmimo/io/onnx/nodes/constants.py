"""Nodes that make constants, and those that are read only for constants, such as shapes."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from advmimo.io.onnx.calls import Call, converts
from advmimo.io.onnx.moves import expanded
from advmimo.io.onnx.values import Refusal, Rows, Value

# By their numbers in ONNX.
_WIDE_FLOATS = (1, 11)
_TYPES = {
    **dict.fromkeys(_WIDE_FLOATS, torch.float32),
    **dict.fromkeys((2, 3, 4, 5, 6, 7, 12, 13), torch.int64),
    9: torch.bool,
    10: torch.float16,
    16: torch.bfloat16,
}
_OF_CONSTANTS: dict[str, Callable[..., Tensor]] = {
    "And": torch.logical_and,
    "Ceil": torch.ceil,
    "Cos": torch.cos,
    "Floor": torch.floor,
    "Not": torch.logical_not,
    "Or": torch.logical_or,
    "Round": torch.round,
    "Sign": torch.sign,
    "Sin": torch.sin,
}


@converts("Constant", options="value value_float value_floats value_int value_ints")
def _constant(call: Call) -> Value:
    ((name, value),) = call.options.items()
    if isinstance(value, Tensor):
        return value
    return torch.tensor(value, dtype=torch.float32 if "float" in name else torch.int64)


@converts("Shape", "Size", options="start end")
def _shape(call: Call) -> Value:
    call.builder.saw_batch_size |= isinstance(call.value(), Rows)
    sizes = call.shape()[call.options.get("start") : call.options.get("end")]
    return torch.tensor(sizes if call.kind == "Shape" else math.prod(sizes), dtype=torch.int64)


@converts("ConstantOfShape", options="value")
def _constant_of_shape(call: Call) -> Value:
    value = call.options.get("value", torch.zeros(1, dtype=torch.float32))
    return expanded(call.builder, value.reshape(()), call.setting("shape", 0))


@converts("Range")
def _range(call: Call) -> Value:
    start, limit, step = (call.constant(place).reshape(()) for place in range(3))
    count = max(math.ceil((limit.item() - start.item()) / step.item()), 0)
    call.builder.allowance.spend(count)
    return start + step * torch.arange(count, dtype=start.dtype)


@converts("Cast", "CastLike", options="to saturate round_mode")
def _cast(call: Call) -> Value:
    x, wanted = call.value(), call.options.get("to", 1)
    like = call.value(1) if call.has(1) else None
    dtype = like.dtype if isinstance(like, Tensor) else _TYPES.get(wanted)
    if dtype is None or (isinstance(x, Rows) and dtype != torch.float32):
        raise Refusal
    if isinstance(x, Rows):
        return x
    return x.to(dtype).float() if dtype.is_floating_point else x.to(dtype)


@converts("Trilu", options="upper")
def _triangle(call: Call) -> Value:
    keep = torch.triu if call.options.get("upper", 1) else torch.tril
    return keep(call.constant(0), int(call.number("k", 1, 0)))


@converts(*_OF_CONSTANTS, "Mod", options="fmod")
def _of_constants(call: Call) -> Value:
    if not all(isinstance(x, Tensor) for x in call.values()):
        raise Refusal
    call.builder.allowance.spend(math.prod(call.builder.broadcast_shape(*call.values())))
    modulo: Callable[..., Tensor] = torch.fmod if call.options.get("fmod") else torch.remainder
    return _OF_CONSTANTS.get(call.kind, modulo)(*call.values())
