"""Backward linear bounds (CROWN) for a graph on a box around each row."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple, cast

import torch
from torch import Tensor

from advmimo.certify.cones import Cone, Cones
from advmimo.graph.core import Graph
from advmimo.graph.ops.activations import Identity, ReLU
from advmimo.graph.relaxation import Boundable, Relaxation
from advmimo.graph.rounding import Magnitude, times

# Float64 numbers in a chunk's largest temporary.
_CHUNK_ELEMENTS = 2**21
_WHOLE = Cone({}, {})


class Ball(NamedTuple):
    """The points centre + radius · v with ‖v‖₂ ≤ 1; `[n, d]` each. A radius may be 0."""

    centre: Tensor
    radius: Tensor


class Box(NamedTuple):
    """`[n, d]` each. With a `ball`, the region is what lies in both; the box alone holds it too."""

    centre: Tensor
    radius: Tensor
    ball: Ball | None = None

    def select(self, rows: Tensor | slice) -> "Box":
        ball = self.ball and Ball(self.ball.centre[rows], self.ball.radius[rows])
        return Box(self.centre[rows], self.radius[rows], ball)

    @classmethod
    def joined(cls, boxes: Sequence["Box"]) -> "Box":
        """Of all their rows."""
        centres, radii, balls = zip(*boxes, strict=True)
        ball = balls[0] and Ball(*map(torch.cat, zip(*balls, strict=True)))
        return cls(torch.cat(centres), torch.cat(radii), ball)

    def features(self, chosen: Tensor) -> "Box":
        ball = self.ball and Ball(self.ball.centre[:, chosen], self.ball.radius[:, chosen])
        return Box(self.centre[:, chosen], self.radius[:, chosen], ball)

    def beside(self, fixed: Tensor) -> "Box":
        """With further features `[n, more]`, which cannot move."""

        def longer(centre: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
            return torch.cat([centre, fixed], 1), torch.cat([radius, torch.zeros_like(fixed)], 1)

        return Box(*longer(self.centre, self.radius), self.ball and Ball(*longer(*self.ball)))

    def moved(self, shift: Tensor) -> "Box":
        ball = self.ball and Ball(self.ball.centre + shift, self.ball.radius)
        return Box(self.centre + shift, self.radius, ball)

    def most(self, weights: Tensor) -> Tensor:
        """`[n, k]`: at least the most of `weights` `[k, d]` or `[n, k, d]` times a point."""
        most = _dot(weights, self.centre) + _dot(weights.abs(), self.radius)
        if self.ball is None:
            return most
        spread = _dot(weights.square(), self.ball.radius.square()).sqrt()
        return torch.minimum(most, _dot(weights, self.ball.centre) + spread)


class Activated(NamedTuple):
    """Of a node after its activation, `[n, width]` each."""

    least: Tensor
    most: Tensor
    error: Tensor
    """How far float32's activation may be from the exact one."""

    @classmethod
    def of(cls, activation: Relaxation, low: Tensor, high: Tensor) -> "Activated":
        return cls(*activation.interval(low, high), activation.rounding_error(low, high))

    @property
    def magnitude(self) -> Magnitude:
        return Magnitude(torch.maximum(-self.least, self.most), self.error)

    @property
    def box(self) -> Box:
        return Box((self.least + self.most) / 2, (self.most - self.least) / 2)


class Interval(NamedTuple):
    """Of a node before its activation, `[n, width]` each."""

    low: Tensor
    high: Tensor
    rounding: Tensor
    """How far float32 may put a value from the exact sum of its terms."""

    def own_rounding(self) -> Tensor:
        """What float64 may lose of a line over this interval, for each unit of its slope.

        `rounding` covers that for the line in use, but not for terms that cancel on the way to it.
        """
        reach = torch.maximum(-self.low, self.high) + self.rounding * 2**24
        return (self.low.shape[1] + 64) * 2.0**-50 * reach


class Coefficients(dict[int, Tensor]):
    """A linear function of a graph's values: the weights on each, `[..., width]`."""

    def add(self, values: Sequence[int], weights: Sequence[Tensor]) -> "Coefficients":
        for value, own in zip(values, weights, strict=True):
            self[value] = self[value] + own if value in self else own
        return self


def nodes_of(graph: Graph) -> list[tuple[Boundable, tuple[int, ...]]]:
    """Each node's op and the values that it reads, for a graph that the bounds have accepted."""
    return [(cast(Boundable, node.op), node.inputs) for node in graph.nodes]


def outputs_of(nodes: Iterable[tuple[Boundable, Sequence[int]]], points: Tensor) -> Tensor:
    """`[n, outputs]` of the last of the `nodes`, at `points` `[n, d]`."""
    values = [points]
    for op, inputs in nodes:
        before = op.product(*(values[at] for at in inputs)) + op.constant
        values.append(op.activation.forward(before))
    return values[-1]


def chunks(graph: Graph, box: Box) -> Iterator[Box]:
    widths = _widths(graph)
    size = max(_CHUNK_ELEMENTS // (sum(widths) if is_wide(graph) else 2 * max(widths) ** 2), 1)
    return (box.select(slice(at, at + size)) for at in range(0, max(len(box.centre), 1), size))


def node_intervals(graph: Graph, box: Box) -> list[Interval]:
    parts = []
    for chunk in chunks(graph, box):
        crown = Crown(graph, chunk)
        parts.append([*crown.intervals, crown.last_interval])
    return [Interval(*map(torch.cat, zip(*same, strict=True))) for same in zip(*parts, strict=True)]


class _Lines(NamedTuple):
    """Below and above a node's value, in its `product`: slopes and intercepts, `[n, width]`."""

    below: Tensor
    above: Tensor
    lower: Tensor
    upper: Tensor


class Crown:
    """Lines around each node but the `last`, in order, each from the lines of those before it.

    `known` has the intervals of the first nodes, or of all, if they have been found already.
    """

    def __init__(self, graph: Graph, box: Box, known: Sequence[Interval] = ()) -> None:
        self._graph, self._nodes, self._box, self._known = graph, nodes_of(graph), box, known
        self._magnitudes = [Magnitude(box.centre.abs() + box.radius)]
        self._ranges, self._lines = [box], list[_Lines]()
        self.last, self.intervals = self._nodes[-1], list[Interval]()
        for value in range(1, len(self._nodes)):
            self.intervals.append(self._interval(value))
            self._relax(value, self.intervals[-1])

    @cached_property
    def last_interval(self) -> Interval:
        return self._interval(len(self._nodes))

    def rounding(self, op: Boundable, inputs: Sequence[int]) -> Tensor:
        """The allowance for a node, and for the activations that it reads."""
        return op.allowance(*(self._magnitudes[value] for value in inputs))

    def upper_bound(self, values: Sequence[int], weights: Sequence[Tensor]) -> Tensor:
        """`[n, k]`: the most of `weights` times `values`, each `[k, width]` or `[n, k, width]`."""
        plain = sum(self._ranges[at].most(own) for at, own in zip(values, weights, strict=True))
        return torch.fmin(self._most(values, weights, _WHOLE), cast(Tensor, plain))

    def above(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """An affine function of the input that is at least `weights` times the graph's outputs.

        `weights` is `[k, outputs]` or `[n, k, outputs]`. The function has slopes `[n, k, d]` and a
        constant `[n, k]`, which is not finite where there is no bound.
        """
        last = len(self._nodes)
        if len(self._lines) < last:
            self._relax(last, self.last_interval)
        parts = [function for _, *function in self._backward([last], [weights], _WHOLE)]
        slopes, constant = map(torch.cat, zip(*parts, strict=True))
        return slopes, constant + _dot(weights.abs(), cast(Tensor, self._magnitudes[-1].error))

    def _interval(self, value: int) -> Interval:
        """The tighter of plain interval arithmetic and of a backward bound."""
        if value <= len(self._known):
            return self._known[value - 1]
        (op, inputs), box = self._nodes[value - 1], self._box
        middle = op.product(*(self._ranges[at].centre for at in inputs))
        spread = sum(map(times, op.sizes, (self._ranges[at].radius for at in inputs)))
        highs = torch.stack([spread + middle, spread - middle], 1)
        if not is_wide(self._graph):
            both = [torch.cat([weight, -weight]) for weight in op.bound_backward(None)]
            highs = torch.fmin(highs, self._most(inputs, both, _WHOLE).unflatten(1, (2, -1)))
        elif box.ball or any(inputs):
            for cone in self._cones.of(value, self._in_need(value, highs)):
                tips = [each.to_dense().T for each in cone.transposed[value]]
                most = self._most(inputs, [torch.cat([tip, -tip]) for tip in tips], cone)
                kept = cone.kept[value]
                highs[..., kept] = torch.fmin(highs[..., kept], most.unflatten(1, (2, -1)))
        (high, negated), rounding = highs.unbind(1), self.rounding(op, inputs)
        return Interval(op.constant - negated - rounding, op.constant + high + rounding, rounding)

    def _in_need(self, value: int, highs: Tensor) -> Tensor:
        """The neurons that a backward bound may give closer lines, in some row; or all outputs."""
        op = self._nodes[value - 1][0]
        is_straight = torch.zeros_like(highs[:, 0], dtype=torch.bool)
        if value < len(self._nodes) and isinstance(op.activation, Identity):
            is_straight = ~is_straight
        elif value < len(self._nodes) and isinstance(op.activation, ReLU):
            # One that is surely on still has a range, which the next node's plain interval reads.
            is_straight = op.constant + highs[:, 0] < 0
        return (~is_straight).any(0).nonzero()[:, 0]

    @cached_property
    def _cones(self) -> Cones:
        return Cones(self._graph, self._box.centre.device)

    def _most(self, values: Sequence[int], weights: Sequence[Tensor], cone: Cone) -> Tensor:
        box = self._box.features(cone.kept[0]) if 0 in cone.kept else self._box
        functions = self._backward(values, weights, cone)
        return torch.cat([rest + box.select(rows).most(slopes) for rows, slopes, rest in functions])

    def _backward(
        self, values: Sequence[int], weights: Sequence[Tensor], cone: Cone
    ) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Some rows at a time: the slopes in the input, and the constant, of a function above."""
        count, functions = len(self._box.centre), weights[0].shape[-2]
        reached, widths = {*values}, _widths(self._graph)
        for value in range(max(values), 0, -1):
            reached.update(self._nodes[value - 1][1] if value in reached else ())
        widest = max(len(cone.kept[at]) if at in cone.kept else widths[at] for at in reached)
        size = max(_CHUNK_ELEMENTS // max(functions * widest, 1), 1)
        for rows in (slice(at, min(at + size, count)) for at in range(0, max(count, 1), size)):
            own_weights = [each[rows] if each.ndim == 3 else each for each in weights]
            pending = Coefficients().add(values, own_weights)
            total = weights[0].new_zeros(rows.stop - rows.start, functions)
            while value := max(pending):
                (op, inputs), kept = self._nodes[value - 1], cone.kept.get(value, slice(None))
                below, above, lower, upper = (each[rows, kept] for each in self._lines[value - 1])
                own = pending.pop(value)
                rising = own.clamp_min(0)
                total = total + _dot(own, lower) + _dot(rising, upper - lower)
                own = (own * below[:, None]).addcmul_(rising, (above - below)[:, None])
                if value in cone.transposed:
                    pending.add(inputs, [times(matrix, own) for matrix in cone.transposed[value]])
                else:
                    pending.add(inputs, op.bound_backward(own))
            yield rows, pending[0], total

    def _relax(self, value: int, known: Interval) -> None:
        op = self._nodes[value - 1][0]
        (low, high, rounding), activation, bias = known, op.activation, op.constant
        below, above = activation.first_slopes(low, high)
        lower = activation.intercepts(low, high, below)[0] + below * bias - below.abs() * rounding
        upper = activation.intercepts(low, high, above)[1] + above * bias + above.abs() * rounding
        margin = (below.abs() + above.abs()) * known.own_rounding()
        self._lines.append(_Lines(below, above, lower - margin, upper + margin))
        activated = Activated.of(activation, low, high)
        self._magnitudes.append(activated.magnitude)
        self._ranges.append(activated.box)


def _widths(graph: Graph) -> list[int]:
    return [math.prod(graph.shape(value)) for value in range(len(graph.nodes) + 1)]


def is_wide(graph: Graph) -> bool:
    """Then its nodes are bounded a few neurons at a time, each on the part that those see."""
    matrices = (matrix for op, _ in nodes_of(graph) for matrix in op.matrices())
    is_sparse = any(matrix.layout is not torch.strided for matrix in matrices)
    return is_sparse or max(_widths(graph)[1:]) * max(_widths(graph)) > 2 * _CHUNK_ELEMENTS


def _dot(weights: Tensor, values: Tensor) -> Tensor:
    return values @ weights.T if weights.ndim == 2 else (weights @ values[..., None])[..., 0]
