"""`auto`, `min_eps` and `success_curve`, on every backend."""

import math

import pytest
import torch
from torch import nn

from advmimo import InputError, Joint, attacks
from advmimo.backends.dispatch import run_search
from advmimo.backends.search import Schedule, Search
from advmimo.objectives import SquaredError, SumAbove
from advmimo.threats.region import Region
from tests.support import linear, mlp, share_close

QUICK = {"restarts": 2, "steps": 6, "samples": 0}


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
    model = nn.Sequential(linear([[1.0], [-1.0]], -0.7), nn.ReLU(), linear([[1.0, 1.0]]))
    case = model, torch.zeros(3, 1), SumAbove(0.2)
    assert path(attacks.pgd, *case, eps=1.0).broken == 0
    result = path(attacks.auto, *case, eps=1.0, steps=6, samples=0)
    assert result.broken == 3
    assert not result.stuck.any()


def test_a_row_does_not_depend_on_the_others(loop):
    model, x = rugged()
    whole, part = (
        loop(attacks.auto, model, rows, SumAbove(0.7), eps=0.5, **QUICK) for rows in (x, x[30:33])
    )
    assert torch.equal(whole.x_adv[30:33], part.x_adv)


@pytest.mark.parametrize("size", [1e-15, 1.0, 1e15])
def test_coarse_restarts_follow_the_float32_gradient(loop, size):
    # Odd widths, like-signed terms that would overflow 32 bits, and two networks to be added.
    model, x = Joint([mlp(7, 301, 9, 3), mlp(7, 5, 3)]), torch.randn(29, 7)
    model[0][0].weight.data[:, 0] = 0.05
    model[0][2].weight.data.abs_()
    model[0][4].weight.data.abs_().mul_(size / 10)
    model[1][2].weight.data.mul_(size)
    for network in model:
        network[-1].bias.data.zero_()
    objective = SumAbove(math.inf)
    # A restart in the middle of the box, and one step from there.
    schedule = Schedule(torch.tensor([-1.0, 1.0]), torch.full((1, 7), 0.5), coarse_restarts=True)
    search = Search(Region(x, 0.01, row_shape=(7,)), 0.01, 2, schedule=schedule)
    found = run_search([model], [objective], search, "native").outcome
    leaf = x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(objective(model(leaf)).sum(), leaf)
    clear = gradient.abs() > 2e-3 * gradient.abs().amax(1, keepdim=True)
    assert torch.equal((found.points[0] - x).sign()[clear], gradient.sign()[clear])
    assert torch.allclose(
        found.value[0] / size, objective(model(found.points[0])) / size, atol=1e-4
    )


def test_restarts_do_not_depend_on_the_thread_count(loop):
    model, x = rugged()
    results = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        rows = x.repeat(40 if loop.target.threaded else 1, 1)
        results.append(loop(attacks.auto, model, rows, SumAbove(0.7), eps=0.5))
    assert torch.equal(results[0].x_adv, results[1].x_adv)
    assert results[1].broken == results[1].success.sum()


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


def test_curve_finds_the_first_budget_past_a_plane(path):
    models, x = [linear([[1.0, -3.0, 9.0]]), linear([[2.0, 0.0, 0.0]])], torch.randn(20, 3)
    x[:, 2], budgets, unit = 0, [0.5, 0.0, 1.0, 0.25, 0.5], torch.tensor([1.0, 0.5, 0.0])
    result = path(attacks.success_curve, models, x, SumAbove(0.5), budgets=budgets, unit=unit)
    needed = torch.stack([(0.5 - m(x)[:, 0]) / (m.weight.abs() * unit).sum() for m in models])
    breaks = needed[..., None] < torch.tensor(budgets)
    assert torch.equal(result.eps, torch.where(breaks, torch.tensor(budgets), math.inf).amin(-1))
    assert torch.equal(result.rates, breaks.double().mean(1))
    assert torch.equal(result.broken, breaks.any(-1).sum(1))
    assert ((result.x_adv.double() - x).abs() <= result.eps.clamp_max(1)[..., None] * unit).all()
    values = torch.stack([m(rows)[:, 0] for m, rows in zip(models, result.x_adv, strict=True)])
    assert torch.allclose(result.value, values, atol=1e-5)
    assert torch.equal(result.success, result.value > 0.5)


def test_a_row_that_the_curve_calls_unbroken_withstands_pgd(loop):
    model, x = rugged()
    budgets, objective = [0.02, 0.05, 0.1, 0.3], SumAbove(0.5)
    result = loop(attacks.success_curve, model, x, objective, budgets=budgets)
    assert len(result.eps.unique()) > 2
    for budget, above in zip(budgets, [*budgets[1:], math.inf], strict=True):
        plain = loop(attacks.pgd, model, x, objective, eps=budget, early_stop=True)
        assert not plain.success[result.eps == above].any()
    assert torch.equal(result.x_adv[~result.success], plain.x_adv[~result.success])


def test_curve_takes_numpy_l2_and_no_rows_and_refuses_bad_input():
    model, x, objective = linear([[3.0, 4.0]]), torch.zeros(2, 2), SumAbove(1.0)
    result = attacks.success_curve(
        model, x.double().numpy(), objective, budgets=[0.19, 0.21], norm="l2"
    )
    assert result.rates.tolist() == [0, 1]
    assert attacks.success_curve(model, x[:0], objective, budgets=[1]).x_adv.shape == (0, 2)
    for budgets in ([], 0.1, [-1], [math.nan]):
        with pytest.raises(InputError, match="budgets"):
            attacks.success_curve(model, x, objective, budgets=budgets)
    with pytest.raises(InputError, match="threshold"):
        attacks.success_curve(model, x, SquaredError(0.0), budgets=[1])
    with pytest.raises(InputError, match="not negative"):
        attacks.success_curve(model, x, objective, budgets=[1], unit=[1, -1])
