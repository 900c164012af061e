"""The call into the compiled search that cuts neurons and features (csrc/cpu/bound/branching.h)."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from advmimo.backends import extensions
from advmimo.backends.curves import curve_of
from advmimo.backends.extensions import CPU
from advmimo.backends.pointers import Pointers, addresses
from advmimo.graph.relaxation import Boundable


class Variable(NamedTuple):
    """A region as the points centre + scale · v, for v from `low` to `high`; `[n, d]` each."""

    centre: Tensor
    scale: Tensor
    low: Tensor
    high: Tensor
    has_ball: bool
    """The L2 norm of v is at most 1 too."""


class SearchNode(NamedTuple):
    op: Boundable
    inputs: tuple[int, ...]
    interval: tuple[Tensor, Tensor, Tensor]
    """Its low and high end before the activation, and its rounding allowance; `[n, width]` each."""


class SearchGoal(NamedTuple):
    weights: Tensor
    """`[n or 1, functions, outputs]`."""
    allowance: Tensor
    """`[n, functions]`."""
    needs_all: bool
    thresholds: Tensor
    """`[n]`."""


class Searched(NamedTuple):
    """`[n]` each, but for the point."""

    limit: Tensor
    """Infinite for a row that was not reached in time."""
    score: Tensor
    """About the goal's at the point; or -inf, if none was tried."""
    point: Tensor
    """`[n, d]`, as v."""
    cases: Tensor
    """How many were bounded."""

    @classmethod
    def nothing(cls, variable: Variable) -> "Searched":
        point = torch.zeros_like(variable.centre, memory_format=torch.contiguous_format)
        limit = point.new_full((len(point),), torch.inf)
        return cls(limit, -limit, point, torch.zeros_like(limit, dtype=torch.int64))


def search_cases(
    nodes: Sequence[SearchNode],
    variable: Variable,
    goal: SearchGoal,
    most_open: int,
    deadline: float,
) -> Searched:
    """Rows in order, each until it is decided or has `most_open` cases open. All is on the CPU."""
    pointers = Pointers(CPU, torch.float64)
    # The table points into their arrays.
    curves = [curve_of(node.op.activation) for node in nodes]

    def address(tensor: Tensor, *shape: int, dtype: torch.dtype | None = None) -> int:
        return pointers.readable(tensor, shape, dtype)

    def matrix_fields(value: int, matrix: Tensor, outputs: int) -> tuple[int, ...]:
        if matrix.layout is torch.strided:
            return value, address(matrix, outputs, widths[value]), 0, 0, 0
        assert matrix.shape == (outputs, widths[value])
        terms = len(matrix.values())
        starts = address(matrix.crow_indices(), outputs + 1, dtype=torch.int64)
        columns = address(matrix.col_indices(), terms, dtype=torch.int64)
        return value, address(matrix.values(), terms), starts, columns, 0

    rows, features = variable.centre.shape
    widths = [features, *(len(node.op.constant) for node in nodes)]
    ends = (address(end, rows, features) for end in (variable.low, variable.high))
    table: list[tuple[object, ...]] = [(features, None, [], 0, *ends, 0, 0, 0)]
    for (op, inputs, interval), width, curve in zip(nodes, widths[1:], curves, strict=True):
        pairs = zip(inputs, op.matrices(), strict=True)
        matrices = [matrix_fields(value, matrix, width) for value, matrix in pairs]
        after = op.activation.interval(*interval[:2])
        arrays = (address(each, rows, width) for each in (*interval, *after))
        table.append((width, curve.fields, matrices, address(op.constant, width), *arrays))

    functions, is_shared = goal.weights.shape[1], len(goal.weights) == 1
    weights = address(goal.weights, 1 if is_shared else rows, functions, widths[-1])
    matrices = [(len(nodes), weights, 0, 0, 0 if is_shared else functions * widths[-1])]
    constant = address(goal.weights.new_zeros(functions), functions)
    allowance = address(goal.allowance, rows, functions)
    table.append((functions, None, matrices, constant, 0, 0, allowance, 0, 0))

    result = Searched.nothing(variable)
    job = (
        rows,
        *(address(each, rows, features) for each in (variable.centre, variable.scale)),
        variable.has_ball,
        goal.needs_all,
        address(goal.thresholds, rows),
        most_open,
        deadline - time.monotonic(),
        *addresses(*result),
    )
    extensions.kernels(CPU).call("search_cases", table, job)
    return result
