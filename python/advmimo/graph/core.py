"""The graph itself, and building one."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from advmimo.graph.ops.base import Op, Shape, Unsupported

Wiring = list[tuple[Op, tuple[int, ...]]]
"""Ops in order, each with the values that it reads."""


@dataclass(slots=True)
class Node:
    op: Op
    inputs: tuple[int, ...]
    """The values that it reads."""
    shape: Shape
    """Of a row of its result."""


class Graph(NamedTuple):
    """Value 0 is the input. Node i reads earlier values and makes value i + 1.

    The last value is the output.
    """

    input_shape: Shape
    nodes: list[Node]

    def shape(self, value: int = -1) -> Shape:
        """Of a row of a value; by default, of the output."""
        if value == 0 or not self.nodes:
            return self.input_shape
        return self.nodes[value - (value > 0)].shape

    @property
    def ops(self) -> list[Op]:
        return [node.op for node in self.nodes]

    @property
    def is_chain(self) -> bool:
        """Whether each node reads the result before it, and nothing else."""
        return all(node.inputs == (value,) for value, node in enumerate(self.nodes))

    @property
    def activations(self) -> int:
        """The numbers that one row takes: its input, every result, and what ops hold meanwhile."""
        return math.prod(self.input_shape) + sum(
            math.prod(node.shape) + node.op.workspace(*map(self.shape, node.inputs))
            for node in self.nodes
        )

    def up_to(self, output: int) -> "Graph":
        """With only the nodes that the value `output` needs; itself if that is all of them."""
        needed = {0, output}
        for value in range(output, 0, -1):
            if value in needed:
                needed.update(self.nodes[value - 1].inputs)
        if len(needed) > len(self.nodes):
            return self
        places = {value: place for place, value in enumerate(sorted(needed))}
        kept = (self.nodes[value - 1] for value in places if value)
        moved = [Node(n.op, tuple(places[value] for value in n.inputs), n.shape) for n in kept]
        return Graph(self.input_shape, moved)

    def add(self, op: Op, *inputs: int) -> int:
        """Appends a node that reads `inputs`, or else the last value, and returns its value.

        The node has the op as `settled` gives it. Raises `Unsupported` if the shapes do not fit.
        """
        last = len(self.nodes)
        inputs = inputs or (last,)
        if not 0 <= min(inputs) <= max(inputs) <= last:
            raise Unsupported(f"node {last} reads {list(inputs)}, not all made before it")
        rows = [self.shape(value) for value in inputs]
        op = op.settled(*rows)
        self.nodes.append(Node(op, inputs, op.output_shape(*rows)))
        return last + 1


def wired(wiring: Wiring, input_shape: Shape | None = None) -> Graph:
    """By default a row has the first shape that an op asks for, and any axes that others add."""
    if input_shape is None:
        asked = [shape for op, _ in wiring if (shape := op.input_shape())]
        if not asked:
            raise Unsupported("the network has no dense layer, so its input's shape must be given")
        input_shape = (*max(asked, key=len)[: -len(asked[0])], *asked[0])
    graph = Graph(input_shape, [])
    for op, inputs in wiring:
        graph.add(op, *inputs)
    return graph


def chain(ops: Iterable[Op], input_shape: Shape | None = None) -> Graph:
    """One op after another."""
    return wired([(op, (value,)) for value, op in enumerate(ops)], input_shape)
