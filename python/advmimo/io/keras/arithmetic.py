"""Arithmetic on Keras's tensors, which both layers and functions do."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from advmimo.graph.ops import arithmetic as ops
from advmimo.graph.ops.activations import Clamp, Reciprocal, Sqrt, Square
from advmimo.graph.ops.base import Unsupported
from advmimo.graph.ops.layout import Repeat
from advmimo.graph.ops.pooling import Sum
from advmimo.io.keras.values import Value, combined

_NEGATED = ops.MultiplyByConstant(-1.0)


def of_two(kind: type[ops.OfTwo], x: Any, y: Any) -> Value:
    """Broadcasting as NumPy does. One of the two may be a number, or lists of numbers."""
    if isinstance(x, Value) and isinstance(y, Value):
        return combined(lambda order: kind(), [x, y])
    if not isinstance(x, Value):
        if not isinstance(y, Value):
            raise Unsupported("it has no tensor among its operands")
        if kind is ops.Subtract:
            return of_two(ops.Add, negative(y), x)
        if kind is ops.Divide:
            return of_two(ops.Multiply, y.apply(Reciprocal()), x)
        x, y = y, x
    return _with_constant(kind, x, constant(y, x))


def _with_constant(kind: type[ops.OfTwo], x: Value, values: Tensor) -> Value:
    if values.numel() == 1 and kind in ops.WITH_CONSTANT:
        return x.apply(ops.WITH_CONSTANT[kind](values.item()))
    if values.numel() == 1:
        limit = values.item()
        return x.apply(Clamp(limit, math.inf) if kind is ops.Maximum else Clamp(-math.inf, limit))
    x = x.settled()
    values = x.placed(values).contiguous()
    if kind not in ops.WITH_CONSTANT:
        return of_two(kind, x, x.apply(ops.Constant(values)))
    sizes = zip(x.stored_shape, values.shape, strict=True)
    counts = tuple(size if own == 1 else 1 for own, size in sizes)
    x = x.apply(Repeat(counts)) if max(counts) > 1 else x
    return x.apply(ops.WITH_CONSTANT[kind](values))


def of_all(kind: type[ops.OfTwo], values: Sequence[Value]) -> Value:
    return functools.reduce(functools.partial(of_two, kind), values)


def negative(x: Value) -> Value:
    return x.apply(_NEGATED)


def constant(given: Any, x: Value) -> Tensor:
    """From a number or lists of them, for each row of `x` alike; it has at most a row's axes."""
    try:
        values = torch.tensor(given, dtype=torch.float32)
    except (TypeError, ValueError, RuntimeError):
        raise Unsupported("its operand is neither a tensor nor a constant") from None
    if values.ndim == x.rank + 1 and len(values) == 1:
        return values[0]
    if values.ndim > x.rank:
        raise Unsupported(f"its constant of shape {list(values.shape)} spans the batch's axis")
    return values


def unit_length(x: Value, axes: Sequence[int], least_square: float) -> Value:
    """x / √max(Σx², least_square)."""
    squares = x.apply(Square()).reduced(Sum, axes, keep=True)
    return of_two(ops.Divide, x, squares.apply(Clamp(least_square, math.inf), Sqrt()))
