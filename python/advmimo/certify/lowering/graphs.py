"""Lowering a whole graph, if it is small enough."""

import math
from collections import Counter

import numpy as np
import torch

from advmimo.certify.lowering.building import Builder
from advmimo.certify.lowering.rules import Site, has_rule, lowered
from advmimo.graph.core import Graph
from advmimo.graph.ops.base import Op, Shape, Unsupported
from advmimo.graph.ops.convolution import Filters
from advmimo.graph.ops.dense import Linear
from advmimo.graph.ops.normalisation import Exponentiating
from advmimo.graph.ops.pooling import Pool

MOST_ENTRIES = 2**23
"""Of all matrices together: about the products that a row takes."""


def relaxed(graph: Graph, device: torch.device) -> Graph:
    """The same function as `AffineMap` nodes; or `Unsupported`, before any work is done."""
    for op in graph.ops:
        if not has_rule(op):
            raise Unsupported(f"its {type(op).__name__} has no bound")
    entries = sum(
        _entries(node.op, graph.shape(node.inputs[0]), node.shape) for node in graph.nodes
    )
    if entries > MOST_ENTRIES:
        raise Unsupported(f"a row takes {entries:,} products, and the limit is {MOST_ENTRIES:,}")
    builder = Builder(graph.input_shape, device)
    readers = Counter(value for node in graph.nodes for value in set(node.inputs))
    forms = {0: builder.form_of(0)}
    # A weight that is not finite, as after a division by 0, leaves its node with no bound.
    with np.errstate(all="ignore"):
        for value, node in enumerate(graph.nodes, 1):
            site = Site(builder, [graph.shape(at) for at in node.inputs], node.shape)
            form = lowered(node.op, site, *(forms[at] for at in node.inputs))
            forms[value] = builder.lightened(form) if readers[value] > 1 else form
            readers.subtract(set(node.inputs))
            forms = {at: own for at, own in forms.items() if readers[at] or at == value}
        return builder.finished(forms[len(graph.nodes)], graph.shape())


def _entries(op: Op, row: Shape, result: Shape) -> int:
    each = 1
    if isinstance(op, Linear):
        each = row[-1]
    elif isinstance(op, Filters):
        each = op.weight.numel() // op.channels[1]
    elif isinstance(op, Pool):
        each = math.prod(op.kernel_size)
    elif isinstance(op, Exponentiating):
        each = 3 * row[op.axis]
    return max(each * math.prod(result), math.prod(row))
