"""Functions that sum up some axes of a row, and the norms and statistics made of them."""

import math
from functools import partial
from typing import Any

import torch

from advmimo.graph.ops.activations import Abs, Clamp, Sqrt, Square
from advmimo.graph.ops.base import Unsupported
from advmimo.graph.ops.pooling import Max, Mean, Reduction, Sum
from advmimo.graph.tracing.arithmetic import divide, multiply, subtract
from advmimo.graph.tracing.recording import Traced
from advmimo.graph.tracing.rules import RULES, Dims, listed, rule

# The least eps whose square is a normal float32.
_LEAST_SQUARED = 1e-18


def _axes(x: Traced, dim: Dims | None) -> tuple[int, ...]:
    if dim is None or not listed(dim):
        raise Unsupported("it reduces over the whole batch")
    return tuple(map(x.axis, listed(dim)))


def _reduced(
    kind: type[Reduction], x: Traced, dim: Dims | None = None, keepdim: bool = False
) -> Traced:
    axes = _axes(x, dim)
    lost = 0 if keepdim else sum(axis < x.batch for axis in axes)
    return x.then(kind(axes, bool(keepdim)), batch=x.batch - lost)


rule("mean")(partial(_reduced, Mean))
rule("sum")(partial(_reduced, Sum))
rule("amax")(partial(_reduced, Max))


@rule("amin")
def _least(x: Traced, dim: Dims | None = None, keepdim: bool = False) -> Traced:
    return multiply(_reduced(Max, multiply(x, -1.0), dim, keepdim), -1.0)


def _extreme(name: str, x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    """`torch.max` and `torch.min`, of two tensors or along an axis."""
    if isinstance(dim, (Traced, torch.Tensor)):
        return RULES[f"{name}imum"](x, dim)
    values = RULES[f"a{name}"](x, dim, keepdim)
    places = values.copy().unreadable(f"it uses the indices that {name} gives")
    return getattr(torch.return_types, name)((values, places))


rule("max")(partial(_extreme, "max"))
rule("min")(partial(_extreme, "min"))


@rule("var")
def _variance(
    x: Traced,
    dim: Dims | None = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Traced:
    # `x.var(True)` is of the whole batch.
    dim = None if isinstance(dim, bool) else dim
    lost = (unbiased is None or bool(unbiased)) if correction is None else correction
    count = math.prod(x.row[axis] for axis in _axes(x, dim))
    if count <= lost:
        raise Unsupported("it takes a variance of too few numbers")
    squares = subtract(x, _reduced(Mean, x, dim, True)).then(Square())
    mean = _reduced(Mean, squares, dim, keepdim)
    return multiply(mean, count / (count - lost)) if lost else mean


rule("std")(lambda *args, **kwargs: _variance(*args, **kwargs).then(Sqrt()))


@rule("linalg.vector_norm")
def _vector_norm(
    x: Traced, ord: float = 2, dim: Dims | None = None, keepdim: bool = False
) -> Traced:
    if ord == 2:
        return _reduced(Sum, x.then(Square()), dim, keepdim).then(Sqrt())
    if ord not in (1, math.inf):
        raise Unsupported(f"it takes a norm of order {ord}")
    return _reduced(Sum if ord == 1 else Max, x.then(Abs()), dim, keepdim)


@rule("norm")
def _norm(x: Traced, p: Any = "fro", dim: Dims | None = None, keepdim: bool = False) -> Traced:
    return _vector_norm(x, 2 if p in ("fro", None) else p, dim, keepdim)


@rule("linalg.norm")
def _linalg_norm(
    x: Traced, ord: Any = None, dim: Dims | None = None, keepdim: bool = False
) -> Traced:
    if len(_axes(x, dim)) > 1 and ord not in ("fro", None):
        raise Unsupported(f"it takes a matrix norm of order {ord}")
    return _norm(x, ord, dim, keepdim)


@rule("normalize")
def _normalised(x: Traced, p: float = 2, dim: Dims = 1, eps: float = 1e-12) -> Traced:
    if p == 2 and eps >= _LEAST_SQUARED:
        # The floor comes before the root, whose slope at 0 would make the gradient NaN.
        squares = _reduced(Sum, x.then(Square()), dim, True)
        return divide(x, squares.then(Clamp.from_call(eps**2)).then(Sqrt()))
    return divide(x, _vector_norm(x, p, dim, True).then(Clamp.from_call(eps)))
