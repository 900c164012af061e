"""Whatever a checkpoint says of an op, it is refused by name or gives the shape that it states."""

import json
import math

import pytest
import torch
from torch import nn

from advmimo import InputError
from advmimo.graph.core import chain
from advmimo.graph.ops.base import OPS_BY_FUNCTION
from advmimo.graph.storing import describe, graph_of_layers, restore
from advmimo.graph.twin import twin
from tests.graph.ops.support import attention_op, of_one_input, recurrent_op
from tests.graph.ops.test_layers import CALLS, OWN

ARGUMENTS = [None, "x", -1, 0, 3, 10**30, 0.5, math.nan, True, [], [0], [-1, -1], [9, 0], [[1]]]
TENSORS = [torch.ones(()), torch.ones(0), torch.ones(5), torch.ones(4, 2), torch.ones(2, 2, 2)]


def graphs():
    for function, args, kwargs in CALLS:
        yield chain([OPS_BY_FUNCTION[function.__name__].from_call(*args, **kwargs)], (4, 7))
    for (op, *before), _ in OWN:
        yield of_one_input(op, (3, 5, 4), *before)
    for layer in nn.PixelShuffle(2), nn.Dropout2d(), nn.Upsample(3, mode="bicubic"):
        yield graph_of_layers(layer, (4, 2, 2))
    yield chain([recurrent_op(nn.LSTM(2, 3, bidirectional=True))], (4, 2))
    yield chain([recurrent_op(nn.GRU(2, 3, 2), "hidden")], (4, 2))
    yield chain([attention_op(nn.MultiheadAttention(2, 2), torch.eye(4))], (4, 2))


def changed(graph):
    """Descriptions and tensors, in which one thing about the last node is something else."""
    names = {}
    whole = json.loads(json.dumps(describe(graph, names, "0")))
    tensors, (*nodes, node) = {name: tensor for tensor, name in names.items()}, whole["nodes"]
    changes = [
        {"arguments": node["arguments"] | {k: v}} for k in node["arguments"] for v in ARGUMENTS
    ]
    changes += [{"inputs": node["inputs"] * 2}, {"inputs": node["inputs"][:1]}]
    for change in changes:
        yield whole | {"nodes": [*nodes, node | change]}, tensors
    for name in node["tensors"].values():
        own = tensors[name].detach()
        for tensor in *TENSORS, own.long(), own.double(), own * math.nan, own.cfloat():
            yield whole, tensors | {name: tensor}
    for shape in [], [4], [1, 1], [*graph.input_shape, 2]:
        yield whole | {"input_shape": shape}, tensors


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("graph", [*graphs()], ids=lambda graph: graph.ops[-1].name)
def test_changed_op_is_refused_or_runs(graph):
    for description, tensors in changed(graph):
        try:
            restored = restore(description, tensors)
            model = twin(restored)
        except InputError:
            continue
        if restored.activations < 10**6:
            x = torch.randn(2, *restored.input_shape)
            assert model.float()(x).shape[1:] == restored.shape(), description
