"""The part of a graph on which a few neighbouring neurons depend, as small matrices.

A neuron of a convolution sees a patch of each earlier layer. Going backward through the patches
alone takes time and memory in proportion to them, and not to the square of the layers' widths.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from torch import Tensor

from advmimo.certify.matrices import as_scipy, as_torch
from advmimo.graph.core import Graph
from advmimo.graph.relaxation import Boundable

_NEURONS_AT_ONCE = 128
# A dense product is about this many times as fast as a sparse one, for each entry.
_DENSE_SPEED = 24


class Cone(NamedTuple):
    """Values are numbered as in the graph. One that is left out of a field is taken whole."""

    kept: dict[int, Tensor]
    """The neurons of each value."""
    transposed: dict[int, list[Tensor]]
    """For each input of a value's node: the transpose of its matrix, between the kept neurons."""


class Cones:
    def __init__(self, graph: Graph, device: torch.device) -> None:
        self._graph, self._device = graph, device
        self._matrices = [[*map(as_scipy, cast(Boundable, op).matrices())] for op in graph.ops]
        # Neurons are neighbours if the first features of the input that they see are.
        self._places = [np.arange(self._width(0))]
        for node, matrices in zip(graph.nodes, self._matrices, strict=True):
            firsts = map(_least_in_rows, matrices, (self._places[at] for at in node.inputs))
            self._places.append(np.minimum.reduce(list(firsts)))

    def of(self, value: int, neurons: Tensor) -> Iterator[Cone]:
        """Cones that together have these neurons of a value, each once."""
        chosen = neurons.cpu().numpy()
        chosen = chosen[np.argsort(self._places[value][chosen], kind="stable")]
        for start in range(0, len(chosen), _NEURONS_AT_ONCE):
            yield self._cone(value, chosen[start : start + _NEURONS_AT_ONCE])

    def neurons_seen(self, value: int) -> int:
        """How many earlier neurons and inputs a cone in the middle of the value has."""
        order = np.argsort(self._places[value], kind="stable")
        start = max(len(order) - _NEURONS_AT_ONCE, 0) // 2
        kept, _, reached = self._reach(value, order[start : start + _NEURONS_AT_ONCE])
        return sum(len(kept[at]) if at in kept else self._width(at) for at in reached)

    def _reach(
        self, tip: int, neurons: NDArray[np.intp]
    ) -> tuple[dict[int, NDArray[np.intp]], dict[int, list[csr_array]], list[int]]:
        """The kept neurons, their rows of their node's matrices, and all values that are seen."""
        kept, rows = {tip: neurons}, dict[int, list[csr_array]]()
        is_seen: dict[int, NDArray[np.bool_]] = {}
        for value in range(tip, -1, -1):
            if value in is_seen and 2 * is_seen[value].sum() <= self._width(value):
                kept[value] = np.flatnonzero(is_seen[value])
            if value and (value in is_seen or value == tip):
                inputs, matrices = self._graph.nodes[value - 1].inputs, self._matrices[value - 1]
                if value in kept:
                    matrices = rows[value] = [matrix[kept[value]] for matrix in matrices]
                for at, matrix in zip(inputs, matrices, strict=True):
                    seen = is_seen.setdefault(at, np.zeros(self._width(at), bool))
                    seen[matrix.indices if value in kept else slice(None)] = True
        return kept, rows, list(is_seen)

    def _cone(self, tip: int, neurons: NDArray[np.intp]) -> Cone:
        kept, rows, _ = self._reach(tip, neurons)
        transposed = {
            value: [
                as_torch((own[:, kept[at]] if at in kept else own).T, self._device, _DENSE_SPEED)
                for at, own in zip(self._graph.nodes[value - 1].inputs, matrices, strict=True)
            ]
            for value, matrices in rows.items()
        }
        places = {value: torch.from_numpy(own).to(self._device) for value, own in kept.items()}
        return Cone(places, transposed)

    def _width(self, value: int) -> int:
        return math.prod(self._graph.shape(value))


def _least_in_rows(matrix: csr_array, of_columns: NDArray[np.intp]) -> NDArray[np.intp]:
    values = np.append(of_columns[matrix.indices], np.iinfo(np.intp).max)
    least = np.minimum.reduceat(values, matrix.indptr[:-1])
    return np.where(np.diff(matrix.indptr) > 0, least, values[-1])
