"""A dense network on flat rows, as tasks, bounds and the dense kernels take it."""

import math

from advmimo.graph.core import Graph, Node, chain
from advmimo.graph.ops.activations import Activation
from advmimo.graph.ops.arithmetic import Affine, WithConstant
from advmimo.graph.ops.base import Op
from advmimo.graph.ops.dense import Linear
from advmimo.graph.ops.layout import Reshape
from advmimo.io.limits import Allowance


def flattened(graph: Graph, allowance: Allowance) -> Graph:
    """Any other graph stays as it is. The output keeps several axes only if the input has some."""
    is_dense = graph.is_chain and all(map(_takes_flat_rows, graph.nodes))
    if not (is_dense and any(type(op) is Linear for op in graph.ops)):
        return graph
    allowance.spend(sum(math.prod(node.shape) * len(node.op.tensors()) for node in graph.nodes))
    ops = [_flat(node) for node in graph.nodes if type(node.op) is not Reshape]
    if len(graph.input_shape) > 1:
        ops.insert(0, Reshape((math.prod(graph.input_shape),)))
        ops += [Reshape(graph.shape())] * (len(graph.shape()) > 1)
    return chain(ops, graph.input_shape)


def _takes_flat_rows(node: Node) -> bool:
    if type(node.op) is Linear:
        return len(node.shape) == 1
    return isinstance(node.op, Reshape | Activation | WithConstant | Affine)


def _flat(node: Node) -> Op:
    op = node.op
    if type(op) is Linear:
        return op
    constants = {name: each.expand(node.shape).flatten() for name, each in op.tensors().items()}
    return op.from_parts(constants, op.arguments())
