"""Arithmetic of traced tensors with each other and with constants, and products of matrices."""

import math
from functools import partial
from numbers import Real

import torch
from torch import Tensor

from advmimo.graph.ops import arithmetic as ops
from advmimo.graph.ops.activations import Exp, Log, Reciprocal, Sigmoid, Sqrt, Square
from advmimo.graph.ops.base import Unsupported
from advmimo.graph.ops.dense import Linear
from advmimo.graph.ops.normalisation import Exponentiating, LogSoftmax, Softmax
from advmimo.graph.tracing.layout import expanded, narrowed, squeezed, transposed, with_ndim
from advmimo.graph.tracing.recording import JOINS_THE_BATCH, Traced
from advmimo.graph.tracing.rules import RULES, Operand, first_traced, row_of, rule, traced

Term = Operand | float

_MOST_FACTORS = 16


def _of_two(kind: type[ops.OfTwo], first: Term, second: Term) -> Traced:
    x = first_traced((first, second))
    if x is first and not isinstance(second, Traced) and kind in ops.WITH_CONSTANT:
        return _with_constant(ops.WITH_CONSTANT[kind], x, second)
    assert isinstance(first, Operand)
    assert isinstance(second, Operand)
    left, right = _aligned(first, second)
    return left.then(kind(), right)


def _aligned(first: Operand, second: Operand) -> tuple[Traced, Traced]:
    """Both as values of the graph, with equally many axes and the batch's in one place."""
    ndim = max(first.ndim, second.ndim)
    pair = [
        with_ndim(each, ndim) if isinstance(each, Traced) else each[(None,) * (ndim - each.ndim)]
        for each in (first, second)
    ]
    like = first_traced(pair)
    if any(isinstance(each, Traced) and each.is_joined for each in pair) and not all(
        isinstance(each, Traced) and each.is_joined and each.row == like.row for each in pair
    ):
        raise Unsupported(JOINS_THE_BATCH)
    return traced(pair[0], like, like.batch), traced(pair[1], like, like.batch)


def _with_constant(kind: type[ops.WithConstant], x: Traced, other: Tensor | float) -> Traced:
    if not isinstance(other, Tensor):
        return x.then(kind(_number(other)))
    x = with_ndim(x, max(x.ndim, other.ndim))
    if other.ndim >= x.ndim - x.batch:
        if x.is_joined:
            raise Unsupported(JOINS_THE_BATCH)
        # Where it can be, the op's tensor is the model's own, which then trains with the twin.
        if x.batch or len(other) != 1:
            other = row_of(other, x)
    sizes = list(zip(x.row[::-1], other.shape[::-1], strict=False))
    if any(own < size for own, size in sizes):
        row = [*x.row[: -len(sizes)], *map(max, reversed(sizes))]
        x = expanded(x, [*row[: x.batch], -1, *row[x.batch :]])
    return x.then(kind(other if other.is_floating_point() else other.to(x.recording.dtype)))


def _number(given: object) -> float:
    if not isinstance(given, Real) and not (isinstance(given, Tensor) and given.ndim == 0):
        raise Unsupported(f"it needs a real number, and has a {type(given).__name__}")
    return float(given.detach() if isinstance(given, Tensor) else given)


def _scaled(term: Term, factor: float) -> Term:
    if factor == 1:
        return term
    # torch does not round that product, which a bound on a large shift would have to know.
    if not isinstance(term, Traced):
        raise Unsupported("it adds a constant with an alpha")
    return multiply(term, factor)


@rule("add", takes_joined=True)
def add(x: Term, other: Term, *, alpha: float = 1) -> Traced:
    other = _scaled(other, alpha)
    return _of_two(ops.Add, *((x, other) if isinstance(x, Traced) else (other, x)))


@rule("sub", "subtract", takes_joined=True)
def subtract(x: Term, other: Term, *, alpha: float = 1) -> Traced:
    if isinstance(x, Traced):
        return _of_two(ops.Subtract, x, _scaled(other, alpha))
    return add(_scaled(other, -alpha), x)


@rule("mul", "multiply", takes_joined=True)
def multiply(x: Term, other: Term) -> Traced:
    if x is other and isinstance(x, Traced):
        return x.then(Square())
    return _of_two(ops.Multiply, *((x, other) if isinstance(x, Traced) else (other, x)))


@rule("div", "divide", "true_divide", takes_joined=True)
def divide(x: Term, other: Term, *, rounding_mode: str | None = None) -> Traced:
    if rounding_mode is not None:
        raise Unsupported("it rounds a division")
    if isinstance(x, Traced):
        return _of_two(ops.Divide, x, other)
    return _product(first_traced([other]).then(Reciprocal()), x)


def _product(x: Traced, factor: Term) -> Traced:
    return x if isinstance(factor, Real) and factor == 1 else multiply(x, factor)


@rule("pow", takes_joined=True)
def power(x: Term, exponent: Term) -> Traced:
    if isinstance(exponent, Traced):
        if isinstance(x, Traced) or not _number(x) > 0:
            raise Unsupported("it has a power whose base is not a positive number")
        return multiply(exponent, math.log(_number(x))).then(Exp())
    assert isinstance(x, Traced)
    count = _number(exponent)
    if count < 0:
        return power(x, -count).then(Reciprocal())
    if count % 0.5 or not 0 < count <= _MOST_FACTORS:
        raise Unsupported(f"it raises to the power {count:g}")
    if count % 1:
        return power(x.then(Sqrt()), 2 * count)
    if count == 1:
        return x.copy()
    return multiply(power(x, count - 1), x) if count % 2 else power(x.then(Square()), count / 2)


rule("rsub", takes_joined=True)(lambda x, other: subtract(other, x))
rule("rdiv", takes_joined=True)(lambda x, other: divide(other, x))
rule("rpow", takes_joined=True)(lambda x, other: power(other, x))
rule("neg", "negative", takes_joined=True)(lambda x: multiply(x, -1.0))
rule("rsqrt", takes_joined=True)(lambda x: power(x, -0.5))
rule("log10", takes_joined=True)(lambda x: divide(x.then(Log()), math.log(10)))
rule("log2", takes_joined=True)(lambda x: divide(x.then(Log()), math.log(2)))
rule("maximum")(partial(_of_two, ops.Maximum))
rule("minimum")(partial(_of_two, ops.Minimum))


@rule("masked_fill")
def _filled(x: Traced, mask: Tensor, value: float) -> Traced:
    return add(multiply(x, ~mask), torch.where(mask, x.stand_in().new_full((), _number(value)), 0))


@rule("diff")
def _differences(x: Traced, n: int = 1, dim: int = -1) -> Traced:
    for _ in range(n):
        x = subtract(*(narrowed(x, dim, start, x.shape[dim] - 1) for start in (1, 0)))
    return x


@rule("glu")
def _gated(x: Traced, dim: int = -1) -> Traced:
    values, gates = RULES["chunk"](x, 2, dim)
    return multiply(values, gates.then(Sigmoid()))


def _exponentiated(
    kind: type[Exponentiating],
    x: Traced,
    dim: int | None = None,
    dtype: object = None,
    _stacklevel: int = 3,
) -> Traced:
    if dtype not in (None, x.recording.dtype):
        raise Unsupported(f"its {kind.name} changes the dtype")
    if dim is None or not x.batch:
        return x.through(kind.from_call(dim))
    return x.then(kind(x.axis(dim)))


rule("softmax")(partial(_exponentiated, Softmax))
rule("log_softmax")(partial(_exponentiated, LogSoftmax))


@rule("matmul", "mm", "bmm", "mv", takes_joined=True)
def _matrix_product(x: Operand, other: Operand) -> Traced:
    if isinstance(x, Traced) and isinstance(other, Tensor) and other.ndim <= 2:
        if other.ndim == 2:
            return x.through(Linear(other.mT))
        return squeezed(x.through(Linear(other[None])), -1)
    if any(isinstance(each, Traced) and each.is_joined for each in (x, other)):
        raise Unsupported(JOINS_THE_BATCH)
    if isinstance(x, Tensor) and isinstance(other, Traced) and x.ndim == 2 <= other.ndim:
        return transposed(transposed(other, -2, -1).through(Linear(x)), -2, -1)
    if any(isinstance(each, Traced) and each.batch >= each.ndim - 2 for each in (x, other)):
        raise Unsupported("it multiplies matrices along the batch's axis")
    if min(x.ndim, other.ndim) < 2:
        raise Unsupported("it multiplies a vector by matrices")
    return _of_two(ops.MatrixProduct, x, other)


rule("rmatmul")(lambda x, other: _matrix_product(other, x))
rule("addmm")(lambda bias, x, weight: add(_matrix_product(x, weight), bias))
