"""Lowering a whole graph, if it is small enough."""

import math
from collections import Counter

import numpy as np
import torch
from torch import Tensor

from advmimo.certify.cones import Cones
from advmimo.certify.lowering.building import Builder
from advmimo.certify.lowering.rules import Site, has_rule, lowered
from advmimo.graph.core import Graph
from advmimo.graph.ops.arithmetic import Divide, Multiply
from advmimo.graph.ops.base import Op, Shape, Unsupported
from advmimo.graph.ops.convolution import Filters
from advmimo.graph.ops.dense import Linear
from advmimo.graph.ops.normalisation import Exponentiating, GroupNorm, LayerNorm
from advmimo.graph.ops.pooling import AdaptivePool, Pool

MOST_PRODUCTS = 2**25
"""For a row. Each is an entry of a matrix, and takes about 80 bytes while that is built."""
MOST_DEEP_PRODUCTS = 2**27
"""Those of the convolutions, times their number: each one's bound goes through all before it."""
MOST_PAIRS = 2**30
"""Of a neuron and an earlier one that it sees. A row's bound takes time in proportion to them."""
_SAMPLES = 8


def relaxed(graph: Graph, inputs: Tensor) -> Graph:
    """The same function as `AffineMap` nodes; or `Unsupported`.

    It holds for any input. Those given, `[n, ...]`, only set the scales at which it is tightest.
    """
    for op in graph.ops:
        if not has_rule(op):
            raise Unsupported(f"its {type(op).__name__} has no bound")
    _check_size(graph)
    builder = Builder(inputs[:: max(len(inputs) // _SAMPLES, 1)])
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
        result = builder.finished(forms[len(graph.nodes)], graph.shape())
    _check_pairs(result, inputs.device)
    return result


def _check_size(graph: Graph) -> None:
    each = [_products(node.op, graph.shape(node.inputs[0]), node.shape) for node in graph.nodes]
    if sum(each) > MOST_PRODUCTS:
        raise Unsupported(f"a row takes {sum(each):,} products, and the limit is {MOST_PRODUCTS:,}")
    deep = [count for count, op in zip(each, graph.ops, strict=True) if isinstance(op, Filters)]
    if sum(deep) * len(deep) > MOST_DEEP_PRODUCTS:
        raise Unsupported(
            f"its {len(deep)} convolutions take {sum(deep):,} products a row, and the limit for so "
            f"many is {MOST_DEEP_PRODUCTS // len(deep):,}"
        )


def _check_pairs(graph: Graph, device: torch.device) -> None:
    """Behind a normalisation or a bottleneck, each neuron of a wide layer sees all before it."""
    widths = [math.prod(graph.shape(value)) for value in range(len(graph.nodes) + 1)]
    if sum(widths) ** 2 <= 2 * MOST_PAIRS:
        return
    cones = Cones(graph, device)
    pairs = sum(width * cones.neurons_seen(value) for value, width in enumerate(widths) if value)
    if pairs > MOST_PAIRS:
        raise Unsupported(
            f"{pairs:,} pairs of its neurons depend on each other, and the limit is {MOST_PAIRS:,}"
        )


def _products(op: Op, row: Shape, result: Shape) -> int:
    each = 1
    if isinstance(op, Linear):
        each = row[-1]
    elif isinstance(op, Filters):
        each = op.weight.numel() // op.channels[1]
    elif isinstance(op, Pool):
        each = math.prod(op.kernel_size)
    elif isinstance(op, AdaptivePool):
        each = math.prod(size // count + 2 for size, count in zip(row[1:], result[1:], strict=True))
    elif isinstance(op, LayerNorm | GroupNorm | Multiply | Divide):
        each = 8
    elif isinstance(op, Exponentiating):
        each = 3 * row[op.axis]
    return max(each * math.prod(result), math.prod(row))
