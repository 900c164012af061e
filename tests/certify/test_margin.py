"""Bounds on a classifier's margin."""

import pytest
import torch
from torch import nn

from advmimo import attacks, certify
from advmimo.objectives import Margin
from advmimo.threats import Threat


@pytest.mark.parametrize("end", [nn.Identity(), nn.Softmax(1), nn.LogSoftmax(1)])
def test_it_is_exact_for_a_linear_classifier_with_a_budget_for_each_row(end):
    layer, x, labels = nn.Linear(5, 4), torch.randn(30, 5), torch.randint(4, (30,))
    scales = torch.rand(30, 1)
    bound = certify.upper_bound(
        nn.Sequential(layer, end), x, Margin(labels), eps=0.2, threat=Threat(free=scales)
    )
    spread = (layer.weight - layer.weight[labels, None]).abs().sum(2)
    leads = layer(x) - layer(x).gather(1, labels[:, None]) + 0.2 * scales * spread
    exact = leads.scatter(1, labels[:, None], -torch.inf).amax(1).double()
    assert (bound >= exact).all()
    assert torch.allclose(bound, exact, atol=1e-4)


@pytest.mark.parametrize("end", [nn.Softmax(1), nn.Sigmoid()])
def test_no_attack_passes_it(end):
    model = nn.Sequential(nn.Flatten(), nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3), end)
    x = 3 * torch.randn(200, 2, 3)
    objective = Margin(model(x).argmax(1))
    bound = certify.upper_bound(model, x, objective, eps=0.2)
    assert (attacks.pgd(model, x, objective, eps=0.2).value <= bound).all()
    assert 0.1 < (bound <= 0).double().mean() < 1
    assert certify.upper_bound(model, x[:0], objective.select(slice(0)), eps=0.2).shape == (0,)


def test_a_targeted_margin_is_safe_where_a_mixture_of_other_classes_leads():
    """|x| + 0.1 leads class 0 everywhere, though neither x + 0.1 nor 0.1 - x does."""
    model, x = nn.Linear(1, 3), torch.zeros(1, 1)
    model.weight.data, model.bias.data = (
        torch.tensor([[0.0], [1], [-1]]),
        torch.tensor([0, 0.1, 0.1]),
    )
    objective = Margin(0, targeted=True)
    assert certify.upper_bound(model, x, objective, eps=1, time_limit_s=0) > 0.89
    for backend in ("auto", "torch"):
        assert -0.1 <= certify.upper_bound(model, x, objective, eps=1, backend=backend) <= 0
