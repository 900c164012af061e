"""The linear bound and its search over the input, on the CPU kernels (csrc/cpu/bound)."""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from advmimo.backends import extensions
from advmimo.backends.curves import curve_of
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


class _Addresses:
    """Gives the address of a contiguous copy of a tensor, and keeps that alive."""

    def __init__(self) -> None:
        self._kept: list[Tensor] = []

    def __call__(self, values: Tensor | None, dtype: torch.dtype = torch.float64) -> int:
        if values is None:
            return 0
        self._kept.append(values.to(dtype).contiguous())
        return self._kept[-1].data_ptr()


class BoundKernel:
    """A graph of `Boundable` nodes, packed in float32; or `Unsupported`."""

    def __init__(self, graph: Graph) -> None:
        self._kernels = extensions.kernels(torch.device("cpu"))
        self._inputs, *self.widths = (
            math.prod(graph.shape(value)) for value in range(len(graph.nodes) + 1)
        )
        ops = [cast(Boundable, op) for op in graph.ops]
        # The packed network points into their tables.
        self._curves = [curve_of(op.activation) for op in ops]
        address, nodes = _Addresses(), []
        for op, node, width, curve in zip(ops, graph.nodes, self.widths, self._curves, strict=True):
            shares, constant, underflow, bulk_weights, bulk = op.rounding
            parts = zip(node.inputs, op.matrices(), shares, bulk_weights, strict=True)
            links = [_link(address, *part) for part in parts]
            arrays = (address(each.expand(width)) for each in (op.constant, constant, underflow))
            nodes.append((width, *arrays, bulk, curve.fields, links))
        self._packed = self._kernels.call("pack_network", self._inputs, nodes)

    def intervals(self, regions: Regions) -> Tensor:
        """Float32 `[3, n, neurons]`: low, high and rounding before each node's activation.

        The nodes lie side by side. A row in which float32 may overflow is NaN.
        """
        found = torch.empty(3, len(regions.centre), sum(self.widths), dtype=torch.float32)
        nothing = Functions(regions.centre.new_empty(1, 0, self.widths[-1]))
        outputs = [each.data_ptr() for each in found]
        self._call("bound_rows", regions, nothing, [*outputs, False, 0, 0, 0])
        return found

    def planes(self, regions: Regions, functions: Functions, known: Tensor | None) -> RowPlanes:
        """With `known`, the `intervals` of the same regions, it costs little."""
        rows, count, address = len(regions.centre), functions.weights.shape[1], _Addresses()
        shapes = [(rows, count, self._inputs), (rows, count), (rows, count)]
        found = RowPlanes(*(torch.empty(shape, dtype=torch.float64) for shape in shapes))
        ends = [0, 0, 0] if known is None else [address(each, torch.float32) for each in known]
        outputs = [each.data_ptr() for each in found]
        self._call("bound_rows", regions, functions, [*ends, known is not None, *outputs])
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
        cases, address = torch.empty(len(limits), dtype=torch.int64), _Addresses()
        outputs = [each.data_ptr() for each in (limits, points, cases)]
        self._call("search_inputs", regions, functions, [address(thresholds), seconds, *outputs])
        return limits, points, cases

    def _call(self, name: str, regions: Regions, goal: Functions, rest: Sequence[float]) -> None:
        rows, (copies, count, outputs), address = len(regions.centre), goal[0].shape, _Addresses()
        assert copies in (1, rows)
        assert outputs == self.widths[-1]
        assert all(each is None or each.shape == (rows, self._inputs) for each in regions)
        weights = (address(goal.weights), count * outputs * (copies > 1), count)
        fields = (*map(address, regions), rows, *weights, goal.needs_all, goal.relative_error)
        self._kernels.call(name, self._packed, (*fields, *rest))


def _link(
    address: _Addresses, value: int, matrix: Tensor, shares: Tensor, bulk_weights: Tensor
) -> tuple[int, ...]:
    if matrix.layout is torch.strided:
        return value, address(matrix), address(shares), address(bulk_weights), 0, 0
    assert shares.values().shape == matrix.values().shape
    entries = map(address, (matrix.values(), shares.values(), bulk_weights))
    pattern = (address(each, torch.int64) for each in (matrix.crow_indices(), matrix.col_indices()))
    return value, *entries, *pattern
