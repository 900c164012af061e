"""The linear bound of a graph over a box, on the kernel or in torch."""

import copy
import math
from collections.abc import Iterator
from typing import Self, cast

import torch
from torch import Tensor

from advmimo.backends import extensions
from advmimo.backends.bound_kernel import BoundKernel, Functions, Regions
from advmimo.backends.dispatch import BACKENDS, Backend
from advmimo.backends.extensions import has_cpu_kernels
from advmimo.certify.goals import Goal
from advmimo.certify.linear import (
    Activated,
    Box,
    Crown,
    Interval,
    chunks,
    node_intervals,
    nodes_of,
    outputs_of,
)
from advmimo.errors import BackendError, choose
from advmimo.graph.core import Graph
from advmimo.graph.ops.activations import Identity
from advmimo.graph.ops.base import Unsupported
from advmimo.graph.rounding import relative_error

# Numbers in the weights, or the slopes, of one call of the kernel.
_ELEMENTS_AT_ONCE = 2**22


class Planes:
    """Lines around each neuron of a relaxed graph, and from them planes above its outputs.

    "auto" takes the CPU kernel wherever it can, and "native" raises a `BackendError` elsewhere.
    """

    def __init__(self, graph: Graph, box: Box, backend: Backend = "auto") -> None:
        self.graph, self.box, self.backend = graph, box, backend
        self.kernel = _kernel_for(graph, box.centre.device, backend)
        self._intervals: list[Interval] | None = None
        self._kernel_intervals: Tensor | None = None

    def over(self, box: Box) -> Self:
        """For another box, without packing the graph again."""
        other = copy.copy(self)
        other.box, other._intervals, other._kernel_intervals = box, None, None
        return other

    @property
    def intervals(self) -> list[Interval]:
        """Of each node. Where an inner activation is straight, they may be wider than need be."""
        if self._intervals is None and self.kernel is None:
            self._intervals = node_intervals(self.graph, self.box)
        elif self._intervals is None:
            assert self.kernel is not None
            by_node = self._known().double().split(self.kernel.widths, 2)
            self._intervals = [Interval(*each) for each in by_node]
        return self._intervals

    def output_interval(self) -> tuple[Tensor, Tensor]:
        """The least and the most of each output, `[n, outputs]` each."""
        activation = nodes_of(self.graph)[-1][0].activation
        lasts = [piece.intervals[-1] for _, piece in self.pieces()]
        low, high, _ = map(torch.cat, zip(*lasts, strict=True))
        least, most, error = Activated.of(activation, low, high)
        return least - error, most + error

    def above(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """An affine function of the input that is at least `weights` times the graph's outputs.

        `weights` is `[k, outputs]` or `[n, k, outputs]`. The function has slopes `[n, k, d]` and a
        constant `[n, k]`, which is not finite where there is no bound. Later calls cost little.
        """
        if self.kernel is None:
            return Crown(self.graph, self.box, self.intervals).above(weights)
        functions = Functions(weights if weights.ndim == 3 else weights[None])
        return self.kernel.planes(regions_of(self.box), functions, self._known())[:2]

    def limits(self, goal: Goal) -> Tensor:
        """`[n, functions]`: the most of each of the goal's functions; infinite with no bound."""
        parts = [
            piece._limits(goal.select(rows)) for rows, piece in self.pieces(goal.weights.shape[1])
        ]
        return torch.cat(parts).nan_to_num(math.inf, math.inf, math.inf)

    def limit_at(self, goal: Goal, points: Tensor) -> Tensor:
        """`[n]`: the score at `points` `[n, d]`, with its allowance for rounding.

        No case round a point gets below that.
        """
        return goal.combine(self.over(Box(points, torch.zeros_like(points))).limits(goal))

    def pieces(self, functions: int = 1) -> Iterator[tuple[slice, Self]]:
        """Few enough rows at a time for their intervals and so many planes to fit in memory."""
        count, inputs = self.box.centre.shape
        if self.kernel is None:
            size = len(next(chunks(self.graph, self.box)).centre)
        else:
            widths = self.kernel.widths
            size = _ELEMENTS_AT_ONCE // (sum(widths) + functions * (inputs + widths[-1]))
        size = max(size, 1)
        for start in range(0, max(count, 1), size):
            rows = slice(start, start + size)
            yield rows, self if count <= size else self.over(self.box.select(rows))

    def _known(self) -> Tensor:
        assert self.kernel is not None
        if self._kernel_intervals is None:
            self._kernel_intervals = self.kernel.intervals(regions_of(self.box))
        return self._kernel_intervals

    def _limits(self, goal: Goal) -> Tensor:
        if self.kernel is not None:
            regions, known = regions_of(self.box), self._kernel_intervals
            return self.kernel.planes(regions, functions_of(goal), known).limits
        crown = Crown(self.graph, self.box, self._intervals or ())
        last, inputs = crown.last
        low, high, rounding = crown.last_interval
        outputs = Activated.of(last.activation, low, high)
        weights = goal.weights.expand(len(low), -1, -1)
        if isinstance(last.activation, Identity):
            limit = crown.upper_bound(inputs, last.bound_backward(weights))
            limit += weights @ last.constant + (weights.abs() @ rounding[..., None])[..., 0]
        else:
            slopes, constant = crown.above(weights)
            limit = self.box.most(slopes) + constant
        return torch.fmin(limit, outputs.box.most(weights)) + goal.allowance(outputs.magnitude)


def outputs_at(graph: Graph, points: Tensor) -> Tensor:
    """`[n, outputs]` of a relaxed graph, at `points` `[n, d]`."""
    return outputs_of(nodes_of(graph), points)


def regions_of(box: Box) -> Regions:
    return Regions(box.centre, box.radius, *(box.ball or ()))


def functions_of(goal: Goal) -> Functions:
    return Functions(goal.weights, goal.needs_all, relative_error(goal.roundings))


def _kernel_for(graph: Graph, device: torch.device, backend: Backend) -> BoundKernel | None:
    backend = cast(Backend, choose("backend", backend, BACKENDS))
    if backend == "native" and not has_cpu_kernels(device):
        extensions.kernels(device)
        raise BackendError("the bounds' kernels run on the CPU; use the backend auto or torch")
    if backend == "torch" or not has_cpu_kernels(device):
        return None
    try:
        return BoundKernel(graph)
    except Unsupported as error:
        if backend == "native":
            raise BackendError(f"{error}; use the backend auto or torch") from error
        return None
