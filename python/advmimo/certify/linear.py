"""Backward linear bounds (CROWN) for a graph on a box around each row."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from advmimo.graph.core import Graph
from advmimo.graph.relaxation import Boundable
from advmimo.graph.rounding import Magnitude

# Float64 numbers in a chunk's largest temporary.
_CHUNK_ELEMENTS = 2**21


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

    def most(self, weights: Tensor) -> Tensor:
        """`[n, k]`: at least the most of `weights` `[k, d]` or `[n, k, d]` times a point."""
        most = _dot(weights, self.centre) + _dot(weights.abs(), self.radius)
        if self.ball is None:
            return most
        spread = _dot(weights.square(), self.ball.radius.square()).sqrt()
        return torch.minimum(most, _dot(weights, self.ball.centre) + spread)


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


def chunks(graph: Graph, box: Box) -> Iterator[Box]:
    widest = max(math.prod(graph.shape(value)) for value in range(len(graph.nodes) + 1))
    size = max(_CHUNK_ELEMENTS // (2 * widest**2), 1)
    return (box.select(slice(at, at + size)) for at in range(0, max(len(box.centre), 1), size))


def node_intervals(graph: Graph, box: Box) -> list[Interval]:
    parts = []
    for chunk in chunks(graph, box):
        crown = Crown(graph, chunk)
        parts.append([*crown.intervals, crown.interval(*crown.last)])
    return [Interval(*map(torch.cat, zip(*same, strict=True))) for same in zip(*parts, strict=True)]


class Crown:
    """Lines around each node but the `last`, in order, each from the lines of those before it."""

    def __init__(self, graph: Graph, box: Box) -> None:
        *self._hidden, self.last = nodes_of(graph)
        self._box, self.intervals = box, list[Interval]()
        self._magnitudes = [Magnitude(box.centre.abs() + box.radius)]
        self._lines: list[tuple[Tensor, Tensor, Tensor, Tensor]] = []
        for op, inputs in self._hidden:
            self._relax(op, self.interval(op, inputs))

    def interval(self, op: Boundable, inputs: Sequence[int]) -> Interval:
        both = [torch.cat([weight, -weight]) for weight in op.bound_backward(None)]
        high, negated = self.upper_bound(inputs, both).chunk(2, 1)
        rounding = self.rounding(op, inputs)
        return Interval(op.constant - negated - rounding, op.constant + high + rounding, rounding)

    def rounding(self, op: Boundable, inputs: Sequence[int]) -> Tensor:
        """The allowance for a node, and for the activations that it reads."""
        return op.allowance(*(self._magnitudes[value] for value in inputs))

    def upper_bound(self, values: Sequence[int], weights: Sequence[Tensor]) -> Tensor:
        """`[n, k]`: the most of `weights` times `values`, each `[k, width]` or `[n, k, width]`."""
        pending, centre = Coefficients().add(values, weights), self._box.centre
        total = centre.new_zeros(len(centre), weights[0].shape[-2])
        while value := max(pending):
            op, inputs = self._hidden[value - 1]
            below, above, lower, upper = self._lines[value - 1]
            own = pending.pop(value)
            rising = own.clamp_min(0)
            total = total + _dot(own, lower) + _dot(rising, upper - lower)
            own = torch.addcmul(own * below[:, None], rising, (above - below)[:, None])
            pending.add(inputs, op.bound_backward(own))
        return total + self._box.most(pending[0])

    def _relax(self, op: Boundable, known: Interval) -> None:
        """Keeps the slopes below and above the node, and their intercepts, in its `product`."""
        (low, high, rounding), activation, bias = known, op.activation, op.constant
        below, above = activation.first_slopes(low, high)
        lower = activation.intercepts(low, high, below)[0] + below * bias - below.abs() * rounding
        upper = activation.intercepts(low, high, above)[1] + above * bias + above.abs() * rounding
        margin = (below.abs() + above.abs()) * known.own_rounding()
        self._lines.append((below, above, lower - margin, upper + margin))
        least, most = activation.interval(low, high)
        error = activation.rounding_error(low, high)
        self._magnitudes.append(Magnitude(torch.maximum(-least, most), error))
        self.intervals.append(known)


def _dot(weights: Tensor, values: Tensor) -> Tensor:
    return values @ weights.T if weights.ndim == 2 else (weights @ values[..., None])[..., 0]
