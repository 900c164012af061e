"""Programs for graphs, unless torch runs their layers faster."""

import math
from collections.abc import Sequence

from advmimo.backends.program.compiled import Program
from advmimo.graph.core import Graph
from advmimo.graph.ops.base import Unsupported
from advmimo.graph.ops.convolution import Filters
from advmimo.graph.ops.dense import Linear

# Past this, neither a layer's weights nor one pixel's inputs stay in a core's cache.
WIDE_CONVOLUTION_WEIGHTS = 2**22


def programs_of(graphs: Sequence[Graph], only_if_faster: bool) -> list[Program]:
    """The choice is by the graphs alone, so that no row's result depends on how many there are."""
    if only_if_faster and any(map(_is_mostly_wide_convolutions, graphs)):
        raise Unsupported("torch is faster on such wide convolutions")
    return [Program(graph) for graph in graphs]


def _is_mostly_wide_convolutions(graph: Graph) -> bool:
    wide = others = 0
    for node in graph.nodes:
        if isinstance(node.op, Linear):
            others += node.op.weight.numel() * math.prod(node.shape[:-1])
        elif isinstance(node.op, Filters):
            weights = node.op.weight.numel()
            is_wide, work = weights >= WIDE_CONVOLUTION_WEIGHTS, weights * math.prod(node.shape[1:])
            wide, others = wide + is_wide * work, others + (not is_wide) * work
    return wide > others
