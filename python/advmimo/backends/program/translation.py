"""A graph as forward instructions."""

import math
from collections.abc import Collection

from advmimo.backends.program import ops
from advmimo.backends.program.instructions import Buffer, Stretch
from advmimo.backends.program.layout import Value, Writer, row_major
from advmimo.graph.core import Graph
from advmimo.graph.ops.activations import Activation


def translate(graph: Graph, known_activations: Collection[str]) -> Stretch:
    """From a row to its outputs, both flat. An op that the kernels lack is refused by name."""
    graph = graph.up_to(len(graph.nodes))
    writer, source = Writer(), Buffer(math.prod(graph.input_shape))
    values = [Value(source, row_major(graph.input_shape))]
    for node in graph.nodes:
        is_unknown = isinstance(node.op, Activation) and node.op.name not in known_activations
        write = ops.refuse if is_unknown else ops.write
        values.append(write(node.op, writer, node.shape, *(values[each] for each in node.inputs)))
    result = writer.arranged(values[-1], row_major(graph.shape()))
    return Stretch(source, writer.instructions, result.buffer)
