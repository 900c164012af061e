"""What holds for every graph, against a function written in plain torch."""

import torch

from advmimo.graph.core import Graph
from advmimo.graph.twin import twin
from advmimo.io import load_model, save_checkpoint


def stored(model, folder):
    save_checkpoint(folder / "m.safetensors", model)
    return load_model(folder / "m.safetensors")


def of_one_input(op, row, *before):
    """A graph in which `op` reads what each of `before` makes of the input, or else the input."""
    graph = Graph(tuple(row), [])
    graph.add(op, *[graph.add(each, 0) for each in before])
    return graph


def check_same(graph, function, folder):
    """The shape, values and gradients of its ops, of its twin and of that from a checkpoint."""

    def by_ops(x):
        values = [x]
        for node in graph.nodes:
            values.append(node.op.forward(*(values[value] for value in node.inputs)))
            assert values[-1].shape[1:] == node.shape
        return values[-1]

    x = torch.randn(3, *graph.input_shape, requires_grad=True)
    expected = function(x)
    weights = torch.randn_like(expected)
    gradient = torch.autograd.grad(expected, x, weights)
    for model in by_ops, twin(graph), stored(twin(graph), folder):
        torch.testing.assert_close(outputs := model(x), expected, rtol=1e-5, atol=1e-5)
        own = torch.autograd.grad(outputs, x, weights)
        torch.testing.assert_close(own, gradient, rtol=1e-4, atol=1e-4)
