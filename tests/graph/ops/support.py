"""What holds for every graph, against a function written in plain torch."""

import torch
from torch import nn

from advmimo.graph.core import Graph
from advmimo.graph.ops.attention import MultiheadAttention
from advmimo.graph.ops.recurrent import GRU, LSTM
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


def recurrent_op(layer, returns="sequence"):
    weights = tuple(weight for cell in layer.all_weights for weight in cell)
    options = bool(layer.bias), layer.num_layers, bool(layer.bidirectional), returns
    return (GRU if isinstance(layer, nn.GRU) else LSTM)(weights, *options, dropout=layer.dropout)


def attention_op(layer, attn_mask=None):
    """`attn_mask` is `[queries, keys]`, as the layer takes it."""
    mask = attn_mask if attn_mask is None or attn_mask.is_floating_point() else ~attn_mask
    tensors = {name.replace(".", "_"): tensor for name, tensor in layer.named_parameters()}
    return MultiheadAttention(layer.num_heads, mask, dropout=layer.dropout, **tensors)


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
