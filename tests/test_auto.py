"""`auto` and `min_eps`, on every backend."""

import math

import pytest
import torch
from torch import nn

from advmimo import InputError, attacks
from advmimo.objectives import SquaredError, SumAbove
from support import linear, mlp, share_close

QUICK = {"restarts": 2, "steps": 6}


def rugged():
    model = mlp(4, 24, 1, activation=nn.Tanh)
    model[0].weight.data *= 40
    return model, torch.randn(45, 4)


def test_breaks_all_that_pgd_does_and_more(path):
    model, x = rugged()
    objective = SumAbove(
        path(attacks.pgd, model, x, SumAbove(0), eps=0.6).value.quantile(0.8).item()
    )
    plain, strong = (
        path(attacks.pgd, model, x, objective, eps=0.6),
        path(attacks.auto, model, x, objective, eps=0.6, **QUICK),
    )
    assert (strong.success >= plain.success).all()
    assert strong.broken > plain.broken
    assert (strong.value >= plain.value - 1e-5)[~strong.success].all()
    assert torch.allclose(strong.value, objective(model(strong.x_adv)), atol=1e-5)
    assert (strong.x_adv.double() - x.double()).abs().max() <= 0.6


def test_keeps_the_best_point_and_matches_torch(path):
    model, x = rugged()
    objective, eps = SquaredError(torch.randn(45, 1)), torch.tensor([0.6, 0.0, 0.3, 0.6])
    result = path(attacks.auto, model, x, objective, eps=eps, **QUICK)
    assert (result.value >= path(attacks.pgd, model, x, objective, eps=eps).value - 1e-5).all()
    assert torch.equal(result.x_adv[:, 1], x[:, 1])
    twin = attacks.auto(model, x, objective, eps=eps, backend="torch", **QUICK)
    assert share_close(result.value, twin.value, 1e-3) > 0.9


def test_a_restart_leaves_a_flat_start(path):
    model = nn.Sequential(linear([[1.0], [-1.0]], -0.1), nn.ReLU(), linear([[1.0, 1.0]]))
    case = model, torch.zeros(3, 1), SumAbove(0.8)
    assert path(attacks.pgd, *case, eps=1.0).broken == 0
    assert path(attacks.auto, *case, eps=1.0, **QUICK).broken == 3


def test_a_row_does_not_depend_on_the_others(loop):
    model, x = rugged()
    whole, part = (
        loop(attacks.auto, model, rows, SumAbove(0.7), eps=0.5, **QUICK) for rows in (x, x[30:33])
    )
    assert torch.equal(whole.x_adv[30:33], part.x_adv)


def test_min_eps_finds_the_distance_to_a_plane(path):
    models, x = [linear([[1.0, -3.0]]), linear([[2.0, 0.0]])], torch.randn(20, 2)
    result = path(attacks.min_eps, models, x, SumAbove(0.5), eps=1.0)
    exact = torch.stack(
        [((0.5 - m(x)[:, 0]) / m.weight.abs().sum()).clamp_min(0) for m in models]
    ).double()
    exact = torch.where(exact > 1, math.inf, exact)
    assert torch.allclose(result.eps, exact, rtol=0.02, atol=1e-5)
    assert (result.eps >= exact - 1e-6).all()
    assert torch.equal(result.success, exact.isfinite())
    assert torch.allclose(
        (result.x_adv - x).abs().amax(-1)[result.success].double(),
        result.eps[result.success],
        atol=1e-6,
    )
    assert torch.equal(result.success_rate([0, 1])[:, 1], result.success.double().mean(1))
    with pytest.raises(InputError, match="threshold"):
        path(attacks.min_eps, models, x, SquaredError(0.0), eps=1.0)
