"""Products of matrices: dense layers, and attention."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from advmimo.graph.ops.arithmetic import MatrixProduct
from advmimo.graph.ops.dense import Linear
from advmimo.graph.ops.normalisation import Softmax
from advmimo.io.onnx.builder import Builder, extent
from advmimo.io.onnx.calls import Call, converts
from advmimo.io.onnx.moves import permuted, reshaped, transposed
from advmimo.io.onnx.nodes.arithmetic import combined
from advmimo.io.onnx.nodes.reductions import reduced
from advmimo.io.onnx.values import Misfit, MixesRows, Refusal, Rows, Value

# A product of constants does this many multiplications in the time that it takes to copy a number.
_PRODUCTS_PER_COPY = 64


def product(builder: Builder, first: Value, second: Value) -> Value:
    """As `numpy.matmul`."""
    left, right = builder.shape(first), builder.shape(second)
    if not (left and right) or left[-1] != right[-min(len(right), 2)]:
        raise Misfit(f"of the shapes {list(left)} and {list(right)}")
    if len(right) == 1:
        column = product(builder, first, reshaped(builder, second, (-1, 1)))
        return reshaped(builder, column, left[:-1])
    if len(left) == 1:
        row = product(builder, reshaped(builder, first, (1, -1)), second)
        return reshaped(builder, row, (*right[:-2], right[-1]))
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        count = extent(left) * extent(right) // max(left[-1], 1) ** 2
        builder.allowance.spend(count * (1 + left[-1] // _PRODUCTS_PER_COPY))
        return first @ second
    first, second = (_with_axes(builder, x, max(len(left), len(right))) for x in (first, second))
    if isinstance(first, Rows) and isinstance(second, Tensor) and math.prod(right[:-2]) == 1:
        return _dense(builder, first, second.reshape(right[-2:]).t())
    if isinstance(first, Tensor) and math.prod(left[:-2]) == 1:
        flipped = product(builder, transposed(builder, second), transposed(builder, first))
        return transposed(builder, flipped)
    inputs = [builder.computed(x) for x in builder.aligned(first, second)]
    rank = len(first.shape)
    return builder.apply(lambda *_: MatrixProduct(), inputs, [rank - 2, rank - 1])


def _with_axes(builder: Builder, x: Value, rank: int) -> Value:
    return reshaped(builder, x, (1,) * (rank - len(x.shape)) + builder.shape(x))


def _dense(builder: Builder, x: Rows, weight: Tensor) -> Rows:
    """`weight` is `[outputs, inputs]`."""
    *others, width = x.shape
    if x.batch and x.batch.axis == len(others):
        raise MixesRows
    row = builder.graph.shape(x.value)
    if math.prod(others) == 1:
        row = (width,)
    elif row[-1] != width:
        row = (*(size for size in others if size > 1), width)
    value = builder.add(Linear(nn.Parameter(weight.float())), builder.as_row(x, row))
    return Rows(value, (*others, len(weight)), x.batch)


@converts("MatMul")
def _matmul(call: Call) -> Value:
    return product(call.builder, call.value(0), call.value(1))


@converts("Gemm", options="alpha beta transA transB")
def _gemm(call: Call) -> Value:
    def operand(x: Value, flip: str = "", factor: str = "") -> Value:
        x = transposed(builder, x) if call.options.get(flip) else x
        weight = call.options.get(factor, 1.0)
        return x if weight == 1 else combined(builder, "Mul", x, weight)

    # Early exporters give it more than two axes, and mean them to be flattened.
    builder, first = call.builder, reshaped(call.builder, call.value(), (call.shape()[0], -1))
    y = product(builder, operand(first, "transA"), operand(call.value(1), "transB", "alpha"))
    return combined(builder, "Add", y, operand(call.value(2), factor="beta")) if call.has(2) else y


@converts("Einsum", options="equation")
def _einsum(call: Call) -> Value:
    builder, equation = call.builder, call.options["equation"].replace(" ", "")
    given, arrow, result = equation.partition("->")
    terms, values = given.split(","), call.values()
    # Digits name the axes that an ellipsis stands for.
    spans = [len(x.shape) - len(term) + 3 for term, x in zip(terms, values, strict=True)]
    dots = "".join(
        map(str, range(max(n * ("..." in t) for n, t in zip(spans, terms, strict=True))))
    )
    terms = [t.replace("...", dots[len(dots) - n :]) for n, t in zip(spans, terms, strict=True)]
    result = result.replace("...", dots)
    if not arrow or len(terms) != 2 or any(len(set(t)) < len(t) for t in (*terms, result)):
        raise Refusal(f"with the equation {equation!r}")
    (left, right), sizes = terms, dict[str, int]()
    for place, term in enumerate(terms):
        for letter, size in zip(term, call.shape(place), strict=True):
            if sizes.setdefault(letter, size) != size:
                raise Refusal(f"with two lengths for the axis {letter!r}")
    both = [c for c in result if c in left and c in right]
    summed = [c for c in left if c in right and c not in result]
    rows, columns = ([c for c in result if c in term and c not in both] for term in terms)

    def arranged(x: Value, term: str, *groups: Sequence[str]) -> Value:
        kept = [*both, *groups[0], *groups[1]]
        alone = [at for at, letter in enumerate(term) if letter not in kept]
        x = permuted(builder, reduced(builder, "Sum", x, alone), [*map(term.index, kept), *alone])
        matrix = (math.prod(map(sizes.__getitem__, group)) for group in groups)
        return reshaped(builder, x, (*map(sizes.__getitem__, both), *matrix))

    first, second = (
        arranged(values[0], left, rows, summed),
        arranged(values[1], right, summed, columns),
    )
    order = [*both, *rows, *columns]
    y = reshaped(builder, product(builder, first, second), [sizes[letter] for letter in order])
    return permuted(builder, y, [order.index(letter) for letter in result])


@converts(
    "Attention", options="is_causal q_num_heads kv_num_heads scale softcap qk_matmul_output_mode"
)
def _attention(call: Call) -> Value:
    def by_head(place: int, heads: str) -> Value:
        if len(shape := call.shape(place)) == 4:
            return call.value(place)
        split = reshaped(builder, call.value(place), (*shape[:2], call.options[heads], -1))
        return permuted(builder, split, (0, 2, 1, 3))

    builder = call.builder
    call.choice("softcap", 0.0)
    if any(x is not None for x in call.inputs[4:]):
        raise Refusal("with a cache of keys")
    query, key, value = map(by_head, range(3), ("q_num_heads", "kv_num_heads", "kv_num_heads"))
    scale = call.options.get("scale", query.shape[-1] ** -0.5)
    scores = combined(builder, "Mul", product(builder, query, transposed(builder, key)), scale)
    masks = [call.value(3)] if call.has(3) else []
    if call.options.get("is_causal"):
        builder.allowance.spend(math.prod(scores.shape[2:]))
        masks.append(torch.ones(scores.shape[2:], dtype=torch.bool).tril())
    for mask in masks:
        if isinstance(mask, Tensor) and mask.dtype == torch.bool:
            mask = mask.float().log()
        scores = combined(builder, "Add", scores, mask)
    y = product(builder, builder.apply(Softmax, [builder.computed(scores)], [3]), value)
    if len(call.shape()) == 4:
        return y
    return reshaped(builder, permuted(builder, y, (0, 2, 1, 3)), (*call.shape()[:2], -1))
