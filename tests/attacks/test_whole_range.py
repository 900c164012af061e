"""`auto` on three numbers or fewer, against a far finer grid."""

import pytest
import torch
from torch import nn

from advmimo import attacks
from advmimo.attacks import automatic
from advmimo.objectives import SquaredError, SumAbove
from advmimo.threats import Threat, Through
from tests.support import linear, mlp, seeded

ROWS = 12


def total(outputs):
    return outputs.sum(1)


class Bumps(nn.Module):
    """Hills of many heights, a cell or two of the grid wide, with a plain between them."""

    def __init__(self, numbers, width):
        super().__init__()
        self.centres = 3 * torch.rand(40, numbers, generator=seeded(1)) - 1.5
        self.heights, self.width = 1 + torch.rand(40, generator=seeded(2)), width

    def forward(self, x):
        squares = (x[:, None, : self.centres.shape[1]] - self.centres).square().sum(-1)
        return (self.heights * (-squares / self.width**2).exp()).amax(1, keepdim=True)


def offsets(numbers, side, norm="linf"):
    grid = torch.cartesian_prod(*[torch.linspace(-1, 1, side)] * numbers).view(-1, numbers)
    return grid[grid.norm(dim=1) <= 1] if norm == "l2" else grid


@torch.no_grad()
def brute_force(model, x, moves):
    return torch.stack([model(row + moves).max() for row in x])


@pytest.mark.parametrize(
    ("numbers", "width", "side", "norm"),
    [
        pytest.param(1, 0.005, 4001, "linf", marks=pytest.mark.slow),
        (2, 0.1, 151, "linf"),
        pytest.param(2, 0.1, 151, "l2", marks=pytest.mark.slow),
        pytest.param(3, 0.25, 41, "linf", marks=pytest.mark.slow),
    ],
)
def test_it_finds_the_highest_of_many_hills(numbers, width, side, norm, monkeypatch):
    model, x = Bumps(numbers, width), torch.rand(ROWS, numbers, generator=seeded()) - 0.5
    best = brute_force(model, x, offsets(numbers, side, norm))
    attack = attacks.Auto(eps=1, norm=norm, restarts=0, samples=1)
    found = attack(model, x, total)
    # Two hills of one block can swap places on the coarse grid.
    assert (found.value >= best - 1e-2).double().mean() >= 0.75
    assert (found.value >= 0.9 * best).all()
    assert ((found.x_adv - x).double().norm(2 if norm == "l2" else torch.inf, 1) <= 1).all()
    monkeypatch.setattr(automatic, "whole_range", lambda problem, so_far: so_far)
    without = attack(model, x, total).value
    assert (found.value >= without).all()
    assert (without >= best - 1e-2).double().mean() < 0.5


def test_the_corners_are_on_the_grid():
    def model(x):
        return (x[:, :1] >= 1).float() * (x[:, 1:] <= -0.25).float() + 0 * x[:, :1]

    found = attacks.auto(model, torch.zeros(2, 2), SumAbove(0.5), eps=1, bounds=(-0.25, 5))
    assert found.success.all()
    assert found.x_adv.tolist() == [[1, -0.25]] * 2


def test_each_row_has_its_own_free_numbers_and_the_loop_kernel_runs():
    torch.manual_seed(0)
    model, x = mlp(6, 32, 32, 1, activation=nn.Tanh), torch.randn(5, 6)
    model[0].weight.data *= 12
    free = torch.zeros(5, 6)
    for row, features in enumerate([(0, 1), (1, 4), (2, 5), (3,), range(6)]):
        free[row, list(features)] = 1
    objective, threat = SquaredError(torch.full((5, 1), -3.0)), Threat(eps=1, free=free)
    attack = attacks.Auto(threat=threat, restarts=0, samples=1)
    found = attack(model, x, objective)
    assert found.kernel == "loop"
    assert torch.equal(found.x_adv[free == 0], x[free == 0])
    for row in range(4):
        grid = offsets(int(free[row].sum()), 201)
        moves = torch.zeros(len(grid), 6).index_copy(1, free[row].nonzero()[:, 0], grid)
        assert found.value[row] >= (brute_force(model, x[[row]], moves) + 3) ** 2 - 2e-3
        alone = attack.under(threat.select(x, slice(row, row + 1)))
        value = alone(model, x[[row]], objective.select(slice(row, row + 1))).value
        assert value == pytest.approx(float(found.value[row]), abs=1e-4)


@pytest.mark.slow
def test_under_chance_it_finds_the_best_mean():
    def front(x, u, data, noise):
        return x + torch.stack([(-((u[:, 0] - 0.75 + noise) / 0.05).square()).exp()], 1)

    def draw(x, generator):
        return 0.01 * torch.randn(len(x), generator=generator)

    attack = attacks.Auto(
        eps=1, threat=Through(front, 1, draw=draw), restarts=0, samples=1, generator=seeded()
    )
    found = attack(linear([[1.0]]), torch.zeros(4, 1), total)
    assert (found.variable - 0.75).abs().max() < 0.02
