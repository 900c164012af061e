"""Graphs that are no chain, the twin, and what one definition of an op is enough for."""

import copy

import pytest
import torch
from torch import Tensor, nn

from advmimo import InputError, attacks, certify
from advmimo.backends import extensions
from advmimo.graph.core import Graph, chain
from advmimo.graph.folding import fold
from advmimo.graph.ops import arithmetic
from advmimo.graph.ops.activations import Activation, ReLU, Tanh, activation_named, activations
from advmimo.graph.ops.base import OPS, Op, OpModule, Unsupported
from advmimo.graph.ops.dense import Dense, Linear
from advmimo.graph.ops.layout import Reshape
from advmimo.graph.reading import graphs_of
from advmimo.graph.twin import twin
from advmimo.models.layers import Affine, SumLimit
from advmimo.objectives import SumAbove
from tests.graph.test_lowering import GRAPHS, Custom
from tests.support import BOUNDED, batch_norm

CPU, SUM = torch.device("cpu"), SumAbove(0.0)


class Gate(Op):
    """gain · first · second."""

    gain: Tensor

    def forward(self, first, second):
        return self.gain * first * second

    def output_shape(self, first, second):
        if first != second:
            raise Unsupported(f"it gates {first} with {second}")
        return first


class Cube(Activation):
    def forward(self, x):
        return x**3


def graph_of(model, *shape):
    (graph,) = graphs_of(model, (5, *shape), CPU, torch.float32)
    return graph


def dense(inputs, outputs):
    return Linear.from_module(nn.Linear(inputs, outputs))


def gated():
    """A graph on rows of [2, 3] whose branches part in the middle of what could be folded."""
    first, second, last, gain = dense(6, 4), dense(4, 4), dense(2, 3), nn.Parameter(torch.randn(2))
    graph = Graph((2, 3), [])
    graph.add(Reshape((6,)))
    shared = graph.add(first)
    for op in arithmetic.MultiplyByConstant(3.0), Tanh(), second, Reshape((2, 2)):
        one = graph.add(op)
    other = graph.add(Reshape((2, 2)), graph.add(ReLU(), shared))
    graph.add(last, graph.add(Gate(gain), one, other))

    def by_hand(x):
        hidden = x.flatten(1) @ first.weight.T + first.bias
        gate = (3 * hidden).tanh() @ second.weight.T + second.bias
        return (gain * (gate * hidden.relu()).view(-1, 2, 2)) @ last.weight.T + last.bias

    return graph, by_hand, gain


def test_twin_of_a_branching_graph_runs_trains_and_is_read_back():
    (graph, by_hand, gain), x = gated(), torch.randn(7, 2, 3)
    model = twin(graph)
    assert graph.shape() == (2, 3)
    torch.testing.assert_close(model(x), by_hand(x))
    (expected,), before = torch.autograd.grad(by_hand(x).sum(), gain), gain.detach().clone()
    model(x).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    torch.testing.assert_close(gain, before - 0.1 * expected)
    again = graph_of(model, 2, 3)
    assert [(n.inputs, n.shape) for n in again.nodes] == [(n.inputs, n.shape) for n in graph.nodes]
    assert torch.equal(twin(again)(x), model(x))
    torch.testing.assert_close(copy.deepcopy(model).double()(x.double()).float(), by_hand(x))


def test_folding_keeps_a_value_that_two_branches_read():
    (graph, by_hand, _), x = gated(), torch.randn(7, 2, 3)
    folded = fold(graph, CPU, torch.float32)
    assert type(folded.ops[0]) is Dense
    torch.testing.assert_close(twin(folded)(x), by_hand(x))


def test_what_an_op_lacks_is_refused_by_name(needs_kernels):
    for graph, name in (gated()[0], "Gate"), (chain([dense(6, 3), Cube()]), "Cube"):
        model, x = twin(graph), torch.randn(7, *graph.input_shape)
        result = attacks.fgsm(model, x, SUM, eps=0.1)
        assert (result.kernel, result.reason) == ("step", f"its {name} has no kernel")
    with pytest.raises(InputError, match="Cube"):
        certify.upper_bound(model, x, SUM, eps=0.1)


def test_nodes_that_do_not_fit_are_refused():
    graph = chain([dense(6, 4)])
    with pytest.raises(InputError, match="a layer of 4 outputs feeds one of 5 inputs"):
        graph.add(dense(5, 2))
    with pytest.raises(InputError, match=r"gates \(6,\) with \(4,\)"):
        graph.add(Gate(torch.ones(1)), 0, 1)
    with pytest.raises(InputError, match="not all made before it"):
        graph.add(ReLU(), 2)
    assert len(graph.nodes) == 1


def test_branch_that_writes_over_a_shared_value_is_no_graph():
    graph = Graph((4,), [])
    graph.add(Gate(torch.ones(1)), graph.add(ReLU()), 0)
    model = twin(graph)
    model.layers[0].inplace = True
    with pytest.raises(Unsupported, match="changed in place"):
        graph_of(model, 4)


def test_twin_of_a_chain_is_the_same_sequential():
    model = nn.Sequential(
        *(Affine(6), nn.Linear(6, 4, bias=False).requires_grad_(False), batch_norm(4)),
        *(nn.Dropout(0.3), nn.LayerNorm(4, 1e-3), nn.BatchNorm1d(4, affine=False), nn.ELU(0.7)),
        *(kind().module() for kind in BOUNDED if kind.layer),
        *(nn.Linear(4, 3), SumLimit(2, 0.1)),
    ).eval()
    model[0].scale.normal_()
    graph, state, x = (
        graph_of(model, 6),
        torch.get_rng_state(),
        torch.linspace(-3, 3, 30).view(5, 6),
    )
    made = twin(graph)
    assert torch.equal(torch.get_rng_state(), state)
    assert repr(made) == repr(model)
    assert list(map(id, made.parameters())) == list(map(id, model.parameters()))
    assert torch.equal(made(x), model(x))
    for node, layer in zip(graph.nodes, model, strict=True):
        torch.testing.assert_close(node.op.forward(x), x := layer(x), rtol=0, atol=1e-7)
        assert x.shape[1:] == node.shape


@pytest.mark.parametrize("name", GRAPHS)
def test_traced_and_folded_graphs_are_the_models_function(name):
    model, x = Custom(GRAPHS[name]).eval(), torch.randn(5, 6)
    graph = graph_of(model, 6)
    for each in graph, fold(graph, CPU, torch.float32):
        torch.testing.assert_close(twin(each)(x), model(x))


@pytest.mark.parametrize("kind", activations(), ids=lambda kind: kind.name)
def test_each_activation_is_traced_and_found_by_its_names(kind):
    model, layer = Custom(lambda m, x: m.b(m.activation(m.a(x)))), kind().module()
    if type(layer) is OpModule:
        function = getattr(torch, kind.name)
        layer = Custom(lambda m, x: function(x))
    model.activation = layer
    assert kind() in graph_of(model, 6).ops or kind.name == "identity"
    for name in kind.name, *kind.aliases, *([kind.layer.__name__] if kind.layer else []):
        assert activation_named(name) is (None if kind.name == "hard_sigmoid" else kind)


def test_kernels_and_ops_have_the_same_activations(needs_kernels):
    names = extensions.kernels(CPU).module.activations
    assert {OPS[name] for name in names} == set(activations())
