"""Layers that merge several tensors."""

from advmimo.graph.ops import arithmetic as ops
from advmimo.graph.ops.base import Unsupported
from advmimo.graph.ops.pooling import Sum
from advmimo.io.keras.arithmetic import of_all, of_two, unit_length
from advmimo.io.keras.calls import Call, converts
from advmimo.io.keras.indexing import concatenate
from advmimo.io.keras.values import Value, joined

_OPS: dict[str, type[ops.OfTwo]] = {
    "Add": ops.Add,
    "Average": ops.Add,
    "Subtract": ops.Subtract,
    "Multiply": ops.Multiply,
    "Maximum": ops.Maximum,
    "Minimum": ops.Minimum,
}


@converts(" ".join(_OPS))
def _elementwise(call: Call) -> Value:
    rank = max(x.rank for x in call.inputs if isinstance(x, Value))
    # Unlike the functions, the layers put missing axes after the batch's.
    inputs = [
        x.reshaped((1,) * (rank - x.rank) + x.shape) if isinstance(x, Value) else x
        for x in call.inputs
    ]
    total = of_all(_OPS[call.layer.kind], inputs)
    return of_two(ops.Divide, total, len(inputs)) if call.layer.kind == "Average" else total


@converts("Concatenate", "axis")
def _concatenate(call: Call) -> Value:
    return concatenate(call.inputs, call.config.get("axis", -1))


@converts("Dot", "axes normalize")
def _dot(call: Call) -> Value:
    given = call.config["axes"]
    factors = []
    for x, own in zip(call.inputs, given if isinstance(given, list) else [given] * 2, strict=True):
        if x.rank > 2:
            raise Unsupported(f"it multiplies rows of shape {list(x.shape)}, which are no matrices")
        axis = x.axis(own)
        x = unit_length(x, [axis], 1e-12) if call.config.get("normalize") else x
        factors.append(x.transposed([1, 0]) if axis < x.rank - 1 else x)
    first, second = factors
    if first.rank == second.rank == 1:
        return of_two(ops.Multiply, first, second).reduced(Sum, [0], keep=True)
    left, right = (x.reshaped([-1, x.shape[-1]]) for x in factors)
    product = joined(ops.MatrixProduct(), left, right.transposed([1, 0]))
    return product.reshaped(first.shape[:-1] + second.shape[:-1])
