"""Float32's rounding alone never makes an allocation infeasible."""

import math

import pytest
import torch
from torch import nn

from advmimo import Joint, attacks
from advmimo.experiments import evaluate
from advmimo.tasks import power
from advmimo.tasks.power import metrics
from tests.support import mlp

HEADS = {
    "softmax": lambda scores: 500 * scores.softmax(-1),
    "logarithms": lambda scores: (scores.log_softmax(-1) + math.log(500)).exp(),
    "shares": lambda scores: scores.abs() * (500 / scores.abs().sum(-1, keepdim=True)),
}


class Headed(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.body, self.head = mlp(40, 16, 5), head

    def forward(self, x):
        return self.head(self.body(x))


def test_a_head_that_shares_out_the_budget_is_never_broken():
    model = Joint([Headed(HEADS["softmax"]) for _ in range(4)])
    planned = [("pgd", 0.2, attacks.PGD(eps=0.2, steps=5))]
    evaluation = evaluate(power.PowerTask(), model, planned, samples=50, keep_inputs=True)
    assert (evaluation.inputs["powers_mw_adv"].sum(-1) > 500).any()
    assert evaluation.rows[0]["success_rate"] == evaluation.rows[0]["clean_failure_rate"] == 0


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("users", [2, 5, 64])
def test_the_allowance_covers_rounding_and_no_real_excess(head, users):
    powers = HEADS[head](5 * torch.randn(5000, users))
    objective = metrics.over_budget(users)
    for factor, expected in ((1, False), (1 + 2e-5, True)):
        assert (metrics.infeasible(powers * factor) == expected).all()
        assert ((objective(powers * factor) > objective.threshold) == expected).all()
