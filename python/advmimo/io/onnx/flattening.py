"""A dense network on flat rows, as tasks, bounds and the dense kernels take it."""

import math

import torch
from torch import Tensor

from advmimo.graph.core import Graph, Node, chain
from advmimo.graph.ops.activations import Activation
from advmimo.graph.ops.arithmetic import Affine, WithConstant
from advmimo.graph.ops.base import Op
from advmimo.graph.ops.dense import Linear
from advmimo.graph.ops.layout import Permute, Reshape
from advmimo.graph.weights import parameter
from advmimo.io.limits import Allowance


def flattened(graph: Graph, allowance: Allowance) -> Graph:
    """With each permutation in the order of the weights. Any other graph stays as it is."""
    is_dense = graph.is_chain and all(map(_takes_flat_rows, graph.nodes))
    if not (is_dense and any(type(op) is Linear for op in graph.ops)):
        return graph
    width = math.prod(graph.input_shape)
    allowance.spend(
        width + sum(math.prod(node.shape) * (1 + len(node.op.tensors())) for node in graph.nodes)
    )
    ops: list[Op] = [Reshape((width,))] * (len(graph.input_shape) > 1)
    orders = _orders(graph)
    for node, before, after in zip(graph.nodes, orders, orders[1:], strict=False):
        if type(node.op) is Linear:
            ops.append(_reordered(node.op, before, after, allowance))
        elif not isinstance(node.op, Reshape | Permute):
            ops.append(_flat(node, after))
    return chain(ops, graph.input_shape)


def _takes_flat_rows(node: Node) -> bool:
    if type(node.op) is Linear:
        return math.prod(node.shape[:-1]) == 1
    return isinstance(node.op, Reshape | Permute | Activation | WithConstant | Affine)


def _orders(graph: Graph) -> list[Tensor]:
    """For each value, which of its numbers lies at each place of the flat row."""
    places = [torch.arange(math.prod(graph.input_shape))]
    for value, node in enumerate(graph.nodes):
        if type(node.op) is Linear:
            last_layer = value + 1
            places.append(torch.arange(node.shape[-1]))
        elif isinstance(node.op, Permute):
            places.append(node.op.forward(places[-1].view(1, *graph.shape(value))).flatten())
        else:
            places.append(places[-1])
    # No layer follows the last to undo a permutation, so it gives the outputs' order itself.
    final = places[-1].argsort()
    places[last_layer:] = [final[each] for each in places[last_layer:]]
    return [each.argsort() for each in places]


def _reordered(op: Linear, inputs: Tensor, outputs: Tensor, allowance: Allowance) -> Linear:
    if all((order.diff() == 1).all() for order in (inputs, outputs)):
        return op
    allowance.spend(op.weight.numel())
    bias = None if op.bias is None else parameter(op.bias[outputs], op.bias.requires_grad)
    return Linear(parameter(op.weight[outputs[:, None], inputs], op.weight.requires_grad), bias)


def _flat(node: Node, order: Tensor) -> Op:
    op = node.op
    constants = {
        name: each.expand(node.shape).flatten()[order] for name, each in op.tensors().items()
    }
    return op.from_parts(constants, op.arguments())
