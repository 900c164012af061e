"""Bounds follow a graph's nodes, whatever their ops, and take the attacks' threats."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from advmimo import InputError, Joint, attacks, certify
from advmimo.graph.core import Graph
from advmimo.graph.ops.activations import Activation, Identity, Tanh
from advmimo.graph.ops.arithmetic import Add, AddConstant
from advmimo.graph.ops.dense import Linear
from advmimo.graph.twin import twin
from advmimo.objectives import SquaredError, SumAbove
from advmimo.threats.threat import Threat
from tests.support import BOUNDED, linear, mlp

NEVER = SumAbove(1e30)


def residual(*first):
    graph, value = Graph((6,), []), 0
    for op in (*first, Linear(torch.randn(6, 6))):
        graph.add(op)
    for _ in range(2):
        value = graph.add(Add(), value, graph.add(Tanh()))
        graph.add(Linear(torch.randn(6, 6), torch.randn(6)))
    graph.add(Add(), value, len(graph.nodes))
    graph.add(Linear(torch.randn(3, 6)))
    return twin(graph)


def check_sound_and_tightened(model, x, eps):
    found = attacks.auto(model, x, NEVER, eps=eps)
    loose = certify.upper_bound(model, x, NEVER, eps=eps)
    assert (found.value <= loose).all()
    row = int((loose - found.value).argmax())
    goal = SumAbove((found.value[row] + loose[row]).item() / 2)
    tight = certify.upper_bound(model, x[row, None], goal, eps=eps)
    assert found.value[row] <= tight <= goal.threshold
    error = SquaredError(torch.randn(len(x), 3))
    most = certify.upper_bound(model, x, error, eps=eps)
    assert (attacks.pgd(model, x, error, eps=eps).value <= most).all()
    possible = certify.possible_choices(model, x, eps=eps)
    assert possible.gather(1, model(found.x_adv).argmax(1, keepdim=True)).all()


@pytest.mark.parametrize(
    "kind", [kind for kind in BOUNDED if kind is not Identity], ids=lambda kind: kind.name
)
def test_auto_stays_below_the_bound_for_each_activation(kind):
    model = mlp(6, 12, 12, 3, activation=kind().module)
    for layer in model[::2]:
        layer.weight.data *= 4
    check_sound_and_tightened(model, torch.randn(20, 6), 0.3)


def test_search_over_cases_takes_a_graph_with_branches():
    check_sound_and_tightened(residual(AddConstant(1.0)), torch.randn(10, 6), 0.1)


def test_activation_with_no_relaxation_is_refused():
    class Mish(Activation):
        def forward(self, x):
            return F.mish(x)

    model = nn.Sequential(nn.Linear(2, 2), Mish().module())
    with pytest.raises(InputError, match="no bound for the activation Mish"):
        certify.possible_choices(model, torch.empty(0, 2), eps=0.0)


def test_threat_gives_the_budget_the_limits_and_the_targets():
    model, x = Joint([linear([[1.0, -3.0]]), linear([[-2.0, 2.0]])]), torch.tensor([[1.0, 2.0]])
    threat = Threat(free=[True, False], bounds=(0.75, None), per_network=True)
    bound = certify.upper_bound(model, x, NEVER, eps=0.5, threat=threat)
    assert bound[:, 0].tolist() == pytest.approx([1.5 - 6, -1.5 + 4], abs=1e-4)
    choice, x = linear([[1.0, 0.0], [0.0, 1.0]]), torch.tensor([[1.0, 2.0]])
    for free, possible in (([1, 0], [False, True]), ([1, 1], [True, True])):
        threat = Threat(eps=0.6, free=free)
        assert certify.possible_choices(choice, x, threat=threat)[0].tolist() == possible


def test_threat_needs_a_budget():
    with pytest.raises(InputError, match="no budget"):
        certify.upper_bound(mlp(2, 1), torch.zeros(1, 2), NEVER, threat=Threat())
