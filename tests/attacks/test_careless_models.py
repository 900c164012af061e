"""Models that squeeze away a single row's axis, or write to their input."""

import pytest
import torch
from torch import nn

from advmimo import Joint, attacks
from advmimo.objectives import Margin, SumAbove


class Squeezing(nn.Module):
    def forward(self, x):
        return x.softmax(1).squeeze()


class Shifting(nn.Module):
    def forward(self, x):
        x -= 1
        return x * x


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("rows", [1, 2])
def test_the_last_unbroken_row_keeps_its_axis(backend, rows):
    x = torch.tensor([[3.0, 0, 1], [0, 2, 0]])[:rows]
    result = attacks.pgd(Squeezing(), x, Margin(0), eps=0.5, early_stop=True, backend=backend)
    assert result.value.tolist() == pytest.approx([-1, 2][:rows], abs=1e-5)


def test_a_joint_keeps_one_rows_axis():
    joint, x = Joint([Squeezing(), Squeezing()]), torch.randn(2, 3)
    torch.testing.assert_close(joint(x[:1]), joint(x)[:1])


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_each_network_of_a_joint_sees_the_input_as_it_was(backend):
    joint = Joint([Shifting(), Shifting()])
    result = attacks.fgsm(joint, torch.zeros(2, 1), SumAbove(0.0), eps=0.5, backend=backend)
    assert result.value.tolist() == [2 * 1.5**2] * 2
