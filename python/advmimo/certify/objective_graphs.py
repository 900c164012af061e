"""An objective's own arithmetic as further nodes, so that a bound sees through it.

A `Joint`'s networks become one graph, in which they meet the same point.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn.functional import pad

from advmimo.certify.linear import Box
from advmimo.certify.lowering.node import AffineMap
from advmimo.certify.matrices import as_scipy, as_torch
from advmimo.graph.core import Graph, Node
from advmimo.graph.ops.activations import Activation, Identity
from advmimo.graph.ops.base import Op
from advmimo.graph.relaxation import Boundable
from advmimo.graph.rounding import SMALLEST, RoundingModel, relative_error

_MOST_DENSE_ENTRIES = 2**18


def on_one_box(networks: Sequence[tuple[Graph, Box]]) -> list[Graph]:
    """The networks, each made to read the first one's box."""
    box, graphs = networks[0][1], []
    for graph, own in networks:
        if torch.equal(own.centre, box.centre):
            graphs.append(graph)
        else:
            first = Node(_shift(box, own), (0,), (box.centre.shape[1],))
            graphs.append(Graph(first.shape, [first, *_renumbered(graph, source=1, start=1)]))
    return graphs


def summed(graphs: Sequence[Graph], counts: Tensor) -> Graph:
    """Its one output adds their outputs in float32, each `counts` `[graphs, outputs]` times."""
    nodes: list[Node] = []
    lasts = []
    for graph in graphs:
        nodes += _renumbered(graph, source=0, start=len(nodes))
        lasts.append(len(nodes))
    nodes.append(Node(_sum(counts.double().expand(len(graphs), -1)), tuple(lasts), (1,)))
    return Graph(graphs[0].input_shape, nodes)


def against_fixed(
    graph: Graph, activation: Activation, features: int, first_target: int, scale: float = 1.0
) -> Graph:
    """activation(scale · output - target), of an input that is widened to so many `features`.

    The targets are those from `first_target` on, which the box holds fixed.
    """
    nodes = [replace(node, op=_widened(node, features)) for node in graph.nodes]
    outputs, like = math.prod(graph.shape()), cast(Boundable, graph.ops[0]).constant
    ones, zeros = like.new_ones(outputs), like.new_zeros(outputs)
    weights = [_diagonal(scale * ones, outputs), _diagonal(-ones, features, first_target)]
    # The target's cast or the scale's product, the difference, and float64's share.
    share = relative_error(3)
    errors = RoundingModel(
        shares=[
            _diagonal(share * scale * ones, outputs),
            _diagonal(share * ones, features, first_target),
        ],
        constant=zeros + 4 * SMALLEST,
        underflow=zeros,
        bulk_weights=[2 * scale * ones, like.new_full((features,), 2)],
        bulk_constant=1.0,
    )
    op = AffineMap(weights, zeros, activation, errors)
    return Graph((features,), [*nodes, Node(op, (len(nodes), 0), (outputs,))])


def _renumbered(graph: Graph, source: int, start: int) -> list[Node]:
    """Its nodes, to follow `start` others and read the value `source` for their input."""
    return [
        replace(node, inputs=tuple(start + at if at else source for at in node.inputs))
        for node in graph.nodes
    ]


def _widened(node: Node, features: int) -> Op:
    """The op, for an input with further features that it does not read."""
    if 0 not in node.inputs:
        return node.op
    op = cast(Boundable, node.op)

    def wide(arrays: list[Tensor]) -> list[Tensor]:
        pairs = zip(node.inputs, arrays, strict=True)
        return [array if at else _with_columns(array, features) for at, array in pairs]

    errors = op.rounding._replace(
        shares=wide(op.rounding.shares), bulk_weights=wide(op.rounding.bulk_weights)
    )
    return AffineMap(wide(op.matrices()), op.constant, cast(Activation, op.activation), errors)


def _with_columns(array: Tensor, count: int) -> Tensor:
    if array.layout is torch.strided:
        return pad(array, (0, count - array.shape[-1]))
    return as_torch(sparse.csr_array(_csr_parts(array), (len(array), count)), array.device, 0)


def _csr_parts(matrix: Tensor) -> tuple[Any, Any, Any]:
    own = as_scipy(matrix)
    return own.data, own.indices, own.indptr


def _diagonal(values: Tensor, columns: int, first: int = 0) -> Tensor:
    """`[len(values), columns]`, with the values from the column `first` on."""
    if len(values) * columns <= _MOST_DENSE_ENTRIES:
        return pad(values.diag(), (first, columns - first - len(values)))
    places = np.arange(len(values) + 1)
    parts = values.cpu().numpy(), places[:-1] + first, places
    return as_torch(sparse.csr_array(parts, (len(values), columns)), values.device, 0)


def _shift(box: Box, moved: Box) -> AffineMap:
    """From one network's box to another's, which differ by a shift and by float64's rounding."""
    shifts = moved.centre - box.centre
    shift, width = shifts[0], shifts.shape[1]
    sizes = moved.centre.abs() + box.centre.abs()
    off = (shifts - shift).abs() + (moved.radius - box.radius).abs() + 2.0**-50 * sizes
    ones, zeros = torch.ones_like(shift), torch.zeros_like(shift)
    weight, shares = _diagonal(ones, width), _diagonal(2.0**-50 * ones, width)
    errors = RoundingModel([shares], off.amax(0), zeros, [ones], 1.0)
    return AffineMap([weight], shift, Identity(), errors)


def _sum(counts: Tensor) -> AffineMap:
    terms = int(counts.sum())
    share, zero = relative_error(terms + 2), counts.new_zeros(1)
    errors = RoundingModel(
        shares=list(share * counts[:, None]),
        constant=zero + 4 * SMALLEST * terms,
        underflow=zero,
        bulk_weights=list((1 + share) * counts),
        bulk_constant=1.0,
    )
    return AffineMap(list(counts[:, None]), zero, Identity(), errors)
