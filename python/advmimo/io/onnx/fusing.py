"""Putting together the layers that exporters spell out, so that they run and train as layers."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from advmimo.graph.core import Graph
from advmimo.graph.ops import activations as act
from advmimo.graph.ops import arithmetic
from advmimo.graph.ops.base import Op
from advmimo.graph.ops.convolution import Filters
from advmimo.graph.ops.dense import Linear
from advmimo.graph.ops.layout import Permute, Reshape
from advmimo.graph.ops.normalisation import GroupNorm, LayerNorm
from advmimo.graph.ops.pooling import Mean
from advmimo.io.onnx.terms import Term, is_close

_CUBIC = 0.044715


class Fusion(NamedTuple):
    """A term is also these ops, one after another, of `source`."""

    source: Term
    ops: list[Op]


def fused(graph: Graph, last: int) -> Graph:
    """The function that `graph` has at the value `last`."""
    for rules in _RULES:
        graph = _rewritten(graph.up_to(last), rules)
        last = len(graph.nodes)
    return graph


def _rewritten(graph: Graph, rules: Sequence[Callable[[Term], Fusion | None]]) -> Graph:
    readers = Counter(value for node in graph.nodes for value in node.inputs)
    made, values, shared = Graph(graph.input_shape, []), [0], set[int]()
    for old, node in enumerate(graph.nodes, 1):
        made.nodes.append(replace(node, inputs=tuple(values[each] for each in node.inputs)))
        value = len(made.nodes)
        if fusion := next(filter(None, (rule(Term(made, value, shared)) for rule in rules)), None):
            value = fusion.source.value
            for op in fusion.ops:
                value = made.add(op, value)
        values.append(value)
        if readers[old] > 1:
            shared.add(value)
    return made.up_to(values[-1])


def _times(factor: float) -> list[Op]:
    return [] if is_close(factor, 1) else [arithmetic.MultiplyByConstant(factor)]


def _cancelled(term: Term) -> Fusion | None:
    """Factors that make 1, and reshapes or permutations in a row."""
    factor, base = term.unscaled()
    if base != term and is_close(factor, 1):
        return Fusion(base, [])
    if inner := term.of(Reshape):
        source = inner.of(Reshape) or inner
        return Fusion(source, [] if source.shape == term.shape else [term.op])
    if (inner := term.of(Permute)) and (unmoved := inner.of(Permute)):
        order = tuple(inner.op.order[axis] for axis in term.op.order)
        return Fusion(unmoved, [] if list(order) == sorted(order) else [Permute(order)])
    return None


def _gated(term: Term) -> Fusion | None:
    """x times a function of x."""
    for first, second in term.pairs(arithmetic.Multiply):
        (weight, x), (other_weight, gate) = first.unscaled(), second.unscaled()
        if found := _gate_of(x, gate):
            before, op, after = found
            return Fusion(x, [*_times(before), op, *_times(weight * other_weight * after / before)])
    return None


def _gate_of(x: Term, gate: Term) -> tuple[float, Op, float] | None:
    """a, f and b such that a · x · gate = b · f(a · x)."""
    if (inner := gate.of(act.Sigmoid)) and (factor := inner.multiple_of(x)):
        return factor, act.SiLU(), 1
    if gate.of(act.HardSigmoid) == x and is_close(gate.op.slope, 1 / 6):
        return 1, act.HardSwish(), 1
    if (inner := gate.of(act.Tanh)) and inner.op == act.Softplus() and inner.of(act.Softplus) == x:
        return 1, act.Mish(), 1
    offset, curve = gate.unshifted()
    height, curve = curve.unscaled()
    if not is_close(offset, height):
        return None
    if (inner := curve.of(act.Erf)) and (factor := inner.multiple_of(x)):
        return factor * math.sqrt(2), act.GELU(), 2 * height
    if (inner := curve.of(act.Tanh)) and _is_gelus_cubic(inner, x):
        return 1, act.TanhGELU(), 2 * height
    return None


def _is_gelus_cubic(term: Term, x: Term) -> bool:
    factor, total = term.unscaled()
    for linear, cubic in total.pairs(arithmetic.Add):
        weight, cube = cubic.unscaled()
        if linear == x and is_close(factor, math.sqrt(2 / math.pi)) and is_close(weight, _CUBIC):
            return any(a == b.of(act.Square) == x for a, b in cube.pairs(arithmetic.Multiply))
    return False


def _layer_norm(term: Term) -> Fusion | None:
    """(x - mean) / √(variance + eps), over the last axes."""
    quotients = [(a, b.of(act.Reciprocal)) for a, b in term.pairs(arithmetic.Multiply)]
    for centred, deviation in [*term.pairs(arithmetic.Divide)[:1], *quotients]:
        if not (deviation and (floored := deviation.of(act.Sqrt))):
            continue
        eps, variance = floored.unshifted()
        squares = variance.of(Mean)
        again = squares and squares.of(act.Square)
        if not (centred and again and eps >= 0 and (x := _centred(centred, variance.op))):
            continue
        first, rank = min(variance.op.axes), len(x.shape)
        if x == _centred(again, variance.op) and len(variance.op.axes) == rank - first:
            return Fusion(x, [LayerNorm(x.shape[first:], eps=eps)])
    return None


def _centred(term: Term, mean: Op) -> Term | None:
    """x, if the term is x less this mean of it."""
    for x, centre in term.pairs(arithmetic.Subtract)[:1]:
        if centre.of(Mean) == x and centre.op == mean:
            return x
    return None


def _group_norm(term: Term) -> Fusion | None:
    """An instance norm of a row that is reshaped to `[groups, -1]` and back."""
    norm = term.of(Reshape)
    grouped = norm and norm.of(GroupNorm)
    x = grouped and grouped.of(Reshape)
    if not (norm and x) or x.shape != term.shape or norm.op.tensors():
        return None
    return None if x.shape[0] % norm.op.num_groups else Fusion(x, [norm.op])


def _absorbed(term: Term) -> Fusion | None:
    """A constant that is the bias of the layer before it, or a normalisation's gain."""
    is_bias = type(term.op) is arithmetic.AddConstant
    layer = term.of(arithmetic.AddConstant if is_bias else arithmetic.MultiplyByConstant)
    if layer is None or layer.is_shared:
        return None
    op: Any = layer.op
    takes_gain = isinstance(op, LayerNorm | GroupNorm) and op.weight is None
    takes_bias = isinstance(op, Linear | Filters | LayerNorm | GroupNorm) and not takes_gain
    if not (takes_bias if is_bias else takes_gain) or op.bias is not None:
        return None
    rank = len(layer.shape)
    count = len(op.normalized_shape) if isinstance(op, LayerNorm) else 1
    first = 0 if isinstance(op, Filters | GroupNorm) else rank - count
    sizes = layer.shape[first : first + count]
    constant = torch.as_tensor(term.op.other, dtype=torch.float32)
    shape = (1,) * (rank - constant.ndim) + constant.shape
    if shape[first : first + count] != sizes or constant.numel() != math.prod(sizes):
        return None
    part = {"bias" if is_bias else "weight": nn.Parameter(constant.reshape(sizes))}
    return Fusion(layer.inputs[0], [replace(op, **part)])


def _reordered(term: Term) -> Fusion | None:
    """A dense layer on a flattened permutation, whose weights can have that order instead."""
    flat = term.of(Linear)
    moved = flat and flat.of(Reshape)
    x = moved and moved.of(Permute)
    if not (flat and moved and x) or len(flat.shape) > 1:
        return None
    back = [1 + moved.op.order.index(axis) for axis in range(len(x.shape))]
    weight: Tensor = term.op.weight.detach().unflatten(1, moved.shape).permute(0, *back)
    return Fusion(x, [flat.op, Linear(nn.Parameter(weight.flatten(1)), term.op.bias)])


_RULES = (
    [_cancelled, _gated, _layer_norm, _group_norm],
    [_absorbed],
    [_reordered],
)
