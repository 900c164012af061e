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
    needed = {len(graph.nodes)}
    for value, node in reversed([*enumerate(graph.nodes, 1)]):
        needed.update(node.inputs if value in needed else ())
    writer, source = Writer(), Buffer(math.prod(graph.input_shape))
    values = {0: Value(source, row_major(graph.input_shape))}
    for value, node in enumerate(graph.nodes, 1):
        if value in needed:
            is_unknown = isinstance(node.op, Activation) and node.op.name not in known_activations
            write = ops.refuse if is_unknown else ops.write
            values[value] = write(
                node.op, writer, node.shape, *map(values.__getitem__, node.inputs)
            )
    result = writer.arranged(values[len(graph.nodes)], row_major(graph.shape()))
    return Stretch(source, writer.instructions, result.buffer)
