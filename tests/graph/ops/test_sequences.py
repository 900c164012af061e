"""Recurrent and attention ops against torch's layers and Keras's."""

import itertools
import random
from dataclasses import replace

import pytest
import torch
from torch import nn

from advmimo.graph.core import chain
from advmimo.graph.ops.activations import HardSigmoid, Identity, LeakyReLU, Tanh
from advmimo.graph.ops.attention import Attention
from advmimo.graph.ops.layout import Reshape, Slice
from advmimo.graph.ops.recurrent import GRU, LSTM
from advmimo.graph.twin import twin
from tests.graph.ops.support import attention_op, check_same, of_one_input, recurrent_op, stored

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


def results(layer, x, *state):
    sequence, end = layer(x, *state)
    hidden, *cell = (end,) if isinstance(layer, nn.GRU) else end
    last = torch.cat(list(hidden[-1 - layer.bidirectional :]), 1)
    ends = zip(("hidden", "cell"), (part.transpose(0, 1) for part in (hidden, *cell)), strict=False)
    return {"sequence": sequence, "last": last, **dict(ends)}


@pytest.mark.parametrize("is_fused", [True, False])
@pytest.mark.parametrize("seed", range(8))
def test_recurrent_op_is_torchs_layer(seed, is_fused, tmp_path, monkeypatch):
    rng, (kind, make) = random.Random(seed), [(LSTM, nn.LSTM), (GRU, nn.GRU)][seed % 2]
    options = {"bias": rng.random() < 0.7, "bidirectional": seed % 4 < 2, "batch_first": True}
    layer = make(3, 5, rng.randint(1, 3), **options, **({"proj_size": 2} if seed in (0, 6) else {}))
    monkeypatch.setattr(kind, "_is_torchs", is_fused)
    for returns in results(layer, torch.zeros(1, 4, 3)):
        graph = chain([recurrent_op(layer, returns)], (4, 3))
        check_same(graph, lambda x, returns=returns: results(layer, x)[returns], tmp_path)


def test_first_state_can_be_an_input(tmp_path):
    layer = nn.LSTM(3, 3, 2, batch_first=True)
    graph = of_one_input(recurrent_op(layer), (4, 3), Identity(), Slice(0, 0, 2), Slice(0, 2, 4))
    check_same(graph, lambda x: layer(x, x.transpose(0, 1).contiguous().chunk(2))[0], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["LSTM", "GRU", "GRU resetting before"])
def test_recurrent_op_is_kerass_layer(name, tmp_path):
    keras = pytest.importorskip("keras")
    options = {"activation": "leaky_relu", "bias_initializer": "normal", "unit_forget_bias": False}
    options["recurrent_activation"] = lambda x: (0.2 * x + 0.5).clamp(0, 1)
    own = {} if name == "LSTM" else {"reset_after": name == "GRU"}
    if own:
        del options["unit_forget_bias"]
    for backwards, whole in itertools.product([False, True], repeat=2):
        make = keras.layers.GRU if own else keras.layers.LSTM
        layer = make(5, go_backwards=backwards, return_sequences=whole, **options, **own)
        layer.build((None, 4, 3))
        kernel, recurrent, bias = map(torch.tensor, layer.get_weights())
        weights = [kernel.T, recurrent.T, *(bias if bias.ndim == 2 else (bias, 0 * bias))]
        order = [*range(5, 10), *range(5), *range(10, 15)] if own else [*range(20)]
        op = (GRU if own else LSTM)(
            tuple(weight[order] for weight in weights),
            returns="sequence" if whole else "last",
            reverse=backwards,
            activation=LeakyReLU(0.2),
            gate_activation=HardSigmoid(0.2),
            **own,
        )
        dims = [1] * (backwards and whole)
        check_same(chain([op], (4, 3)), lambda x, f=layer, dims=dims: f(x).flip(dims), tmp_path)


@pytest.mark.parametrize("widths", [{}, {"kdim": 3, "vdim": 3}])
@pytest.mark.parametrize("mask", [None, "added", "forbidding"])
def test_attention_is_torchs_layer(widths, mask, tmp_path):
    layer = nn.MultiheadAttention(6, 2, bias=mask != "added", batch_first=True, **widths).eval()
    for weight in layer.parameters():
        weight.data.normal_(std=0.5)
    other = Reshape((8, 3)) if widths else Tanh()
    hidden = torch.ones(4, 8 if widths else 4).triu(1).bool()
    masks = {
        "forbidding": hidden,
        "added": torch.randn(hidden.shape).masked_fill(hidden, -torch.inf),
    }

    def expected(x):
        return layer(x, other.forward(x), other.forward(x), attn_mask=masks.get(mask))[0]

    op = attention_op(layer, masks.get(mask))
    check_same(of_one_input(op, (4, 6), Identity(), other), expected, tmp_path)


def test_attention_alone_is_its_formula(tmp_path):
    def expected(x):
        scores = (0.3 * x @ x.mT).masked_fill(torch.ones(4, 4).triu(1).bool(), -torch.inf)
        return scores.softmax(-1) @ x

    check_same(chain([Attention(is_causal=True, scale=0.3)], (2, 4, 3)), expected, tmp_path)


def test_stored_layers_train_as_torchs_do(tmp_path):
    x, recurrent = torch.randn(5, 4, 6), nn.GRU(6, 6, 2, batch_first=True, dropout=0.5)
    attention = nn.MultiheadAttention(6, 3, dropout=0.5, batch_first=True)
    cases = [
        (recurrent, recurrent_op(recurrent), lambda x: recurrent(x)[0]),
        (attention, attention_op(attention), lambda x: attention(x, x, x, need_weights=False)[0]),
    ]
    for layer, op, function in cases:
        loaded = stored(twin(chain([op], (4, 6))), tmp_path)
        assert torch.equal(loaded(x), replace(op, dropout=0.0).forward(x))
        for each in function, loaded.train():
            torch.manual_seed(0)
            each(x).square().sum().backward()
        gradients = ([weight.grad for weight in each.parameters()] for each in (layer, loaded))
        torch.testing.assert_close(*gradients)
