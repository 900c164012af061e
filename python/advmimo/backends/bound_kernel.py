"""The linear bound and its search over the input, on the CPU kernels (csrc/cpu/bound)."""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from advmimo.backends import extensions
from advmimo.backends.curves import curve_of
from advmimo.backends.extensions import CPU
from advmimo.backends.pointers import Pointers, addresses
from advmimo.graph.core import Graph
from advmimo.graph.relaxation import Boundable


class Regions(NamedTuple):
    """Float64 `[n, d]` each: a box for each row, and an ellipsoid that it may be cut down to."""

    centre: Tensor
    radius: Tensor
    ball_centre: Tensor | None = None
    ball_radius: Tensor | None = None


class Functions(NamedTuple):
    """Linear functions of a graph's outputs, as a `Goal` has them."""

    weights: Tensor
    """Float64 `[n or 1, functions, outputs]`."""
    needs_all: bool = True
    relative_error: float = 0.0
    """Of the float32 sum in which the objective computes one."""


class RowPlanes(NamedTuple):
    """slopes · input + constants is above each function. Float64, and infinite with no bound."""

    slopes: Tensor
    """`[n, functions, d]`."""
    constants: Tensor
    """`[n, functions]`."""
    limits: Tensor
    """`[n, functions]`: the most of each function over the region."""


class BoundKernel:
    """A graph of `Boundable` nodes, packed in float32; or `Unsupported`."""

    def __init__(self, graph: Graph) -> None:
        self._kernels = extensions.kernels(CPU)
        self._inputs, *self.widths = (
            math.prod(graph.shape(value)) for value in range(len(graph.nodes) + 1)
        )
        ops = [cast(Boundable, op) for op in graph.ops]
        # The packed network points into their tables.
        self._curves = [curve_of(op.activation) for op in ops]
        pointers, nodes = Pointers(CPU, torch.float64), []
        for op, node, width, curve in zip(ops, graph.nodes, self.widths, self._curves, strict=True):
            shares, constant, underflow, bulk_weights, bulk = op.rounding
            parts = zip(node.inputs, op.matrices(), shares, bulk_weights, strict=True)
            links = [_link(pointers, *part) for part in parts]
            arrays = (each.expand(width) for each in (op.constant, constant, underflow))
            nodes.append((width, *map(pointers.readable, arrays), bulk, curve.fields, links))
        self._packed = self._kernels.call("pack_network", self._inputs, nodes)

    def intervals(self, regions: Regions) -> Tensor:
        """Float32 `[3, n, neurons]`: low, high and rounding before each node's activation.

        The nodes lie side by side. A row in which float32 may overflow is NaN.
        """
        found = torch.empty(3, len(regions.centre), sum(self.widths), dtype=torch.float32)
        nothing = Functions(regions.centre.new_empty(1, 0, self.widths[-1]))
        self._call("bound_rows", regions, nothing, [*addresses(*found), False, 0, 0, 0])
        return found

    def planes(self, regions: Regions, functions: Functions, known: Tensor | None) -> RowPlanes:
        """With `known`, the `intervals` of the same regions, it costs little."""
        rows, count = len(regions.centre), functions.weights.shape[1]
        shapes = [(rows, count, self._inputs), (rows, count), (rows, count)]
        found = RowPlanes(*(torch.empty(shape, dtype=torch.float64) for shape in shapes))
        pointers = Pointers(CPU, torch.float32)
        ends = [0, 0, 0] if known is None else map(pointers.readable, known)
        self._call("bound_rows", regions, functions, [*ends, known is not None, *addresses(*found)])
        return found

    def search_inputs(
        self,
        regions: Regions,
        functions: Functions,
        thresholds: Tensor,
        limits: Tensor,
        seconds: float,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`limits` `[n]` made lower; the worst points met `[n, d]`; and the cases it took `[n]`."""
        limits, points = (
            each.double().clone(memory_format=torch.contiguous_format)
            for each in (limits, regions.centre)
        )
        assert thresholds.shape == limits.shape == points.shape[:1]
        cases, pointers = torch.empty(len(limits), dtype=torch.int64), Pointers(CPU, torch.float64)
        rest = pointers.readable(thresholds), seconds, *addresses(limits, points, cases)
        self._call("search_inputs", regions, functions, rest)
        return limits, points, cases

    def _call(self, name: str, regions: Regions, goal: Functions, rest: Sequence[float]) -> None:
        rows, (copies, count, outputs) = len(regions.centre), goal.weights.shape
        assert copies in (1, rows)
        assert outputs == self.widths[-1]
        pointers = Pointers(CPU, torch.float64)
        arrays = (pointers.readable(each, (rows, self._inputs)) for each in regions)
        weights = (pointers.readable(goal.weights), count * outputs * (copies > 1), count)
        fields = (*arrays, rows, *weights, goal.needs_all, goal.relative_error)
        self._kernels.call(name, self._packed, (*fields, *rest))


def _link(
    pointers: Pointers, value: int, matrix: Tensor, shares: Tensor, bulk_weights: Tensor
) -> tuple[int, ...]:
    if matrix.layout is torch.strided:
        return value, *map(pointers.readable, (matrix, shares, bulk_weights)), 0, 0
    assert shares.values().shape == matrix.values().shape
    entries = map(pointers.readable, (matrix.values(), shares.values(), bulk_weights))
    pattern = matrix.crow_indices(), matrix.col_indices()
    return value, *entries, *(pointers.readable(each, dtype=torch.int64) for each in pattern)
