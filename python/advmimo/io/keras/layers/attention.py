"""Attention layers."""

import math

from advmimo.graph.ops.arithmetic import MultiplyByConstant
from advmimo.graph.ops.attention import Attention
from advmimo.graph.ops.base import Shape, Unsupported
from advmimo.graph.ops.dense import Linear
from advmimo.io.keras.calls import Call, converts
from advmimo.io.keras.values import Value, joined

_INPUTS = ("query", "value", "key")


@converts(
    "MultiHeadAttention",
    "num_heads key_dim value_dim dropout use_bias attention_axes flash_attention",
    "query value key use_causal_mask return_attention_scores",
)
def _multi_head_attention(call: Call) -> Value:
    config, args = call.config, [*call.inputs, *call.args[1:]] if call.args else []
    if len(args) > len(_INPUTS):
        raise Unsupported("it is given a mask")
    given = {**call.kwargs, **dict(zip(_INPUTS, args, strict=False))}
    query, value, key = given["query"], given["value"], given.get("key") or given["value"]
    if not all(isinstance(x, Value) for x in (query, value, key)):
        raise Unsupported("it is given a constant")
    axes = query.axes(config.get("attention_axes") or list(range(1, query.rank)))
    is_causal = bool(call.kwargs.get("use_causal_mask"))
    if not axes or axes != list(range(axes[0], query.rank - 1)) or (is_causal and query.rank > 2):
        raise call.layer.refused("attention_axes")
    heads, key_width = config["num_heads"], config["key_dim"]
    value_shape = heads, config.get("value_dim") or key_width

    def projected(name: str, x: Value, shape: Shape) -> Value:
        in_a_line = x.reshaped((*x.shape[: axes[0]], -1, x.shape[-1]))
        return _projected(call, name, in_a_line, x.shape[-1:], shape)

    mixed = joined(
        Attention(heads, is_causal=is_causal, dropout=_dropout(call)),
        projected("query", query, (heads, key_width)),
        projected("key", key, (heads, key_width)),
        projected("value", value, value_shape),
    )
    stated = config.get("output_shape") or query.shape[-1]
    shape = tuple(stated) if isinstance(stated, list) else (stated,)
    return _projected(call, "output", mixed, value_shape, shape).reshaped(query.shape[:-1] + shape)


@converts("Attention", "use_scale score_mode dropout causal", "use_causal_mask")
def _dot_product_attention(call: Call) -> Value:
    if call.config.get("score_mode", "dot") != "dot":
        raise call.layer.refused("score_mode")
    if len(call.args) > 1:
        raise Unsupported("it is given a mask")
    query, value, key = [*call.inputs, call.inputs[1]][:3]
    if call.config.get("use_scale"):
        query = query.apply(MultiplyByConstant(call.parameter("scale", call.array("scale"))))
    is_causal = bool(call.config.get("causal") or call.kwargs.get("use_causal_mask"))
    op = Attention(is_causal=is_causal, scale=1.0, dropout=_dropout(call))
    return joined(op, query, key, value)


def _projected(call: Call, name: str, x: Value, inputs: Shape, outputs: Shape) -> Value:
    """Along the last axis, which Keras's weights split into heads."""
    kernel, bias = f"{name}_dense/kernel", f"{name}_dense/bias"
    matrix = call.array(kernel, *inputs, *outputs).reshape(math.prod(inputs), -1)
    weights = [call.parameter(kernel, matrix.T)]
    if call.config.get("use_bias", True):
        weights.append(call.parameter(bias, call.array(bias, *outputs).flatten()))
    return joined(Linear(*weights), x)


def _dropout(call: Call) -> float:
    if rate := float(call.config.get("dropout") or 0):
        call.check_not_training()
    return rate
