"""A row moves wherever it can, and is counted apart where it cannot; on every backend."""

import math

import pytest
import torch
from torch import nn

from advmimo import attacks
from advmimo.backends.search import fixed_shares
from advmimo.io import load_model
from advmimo.models.layers import Affine
from advmimo.objectives import SquaredError, SumAbove
from tests.support import GRADIENT_ATTACKS, linear, mlp, seeded

every_attack = pytest.mark.parametrize("attack", GRADIENT_ATTACKS)


def dead_below(edge):
    """The sum of max(feature - edge, 0) over four features."""
    return nn.Sequential(linear(torch.eye(4), -edge), nn.ReLU(), linear(torch.ones(1, 4)))


@pytest.mark.parametrize("attack", [attacks.fgsm, attacks.pgd])
def test_a_stationary_start_is_left_for_the_optimum(path, attack):
    # Whole numbers, so that the error at x is exactly 0 on every backend.
    model, x = linear([[1.0, -2.0, 3.0]]), torch.randint(-9, 9, (70, 3)).float()
    result = path(attack, model, x, SquaredError(model(x).detach(), threshold=8.9), eps=0.5)
    assert torch.allclose(result.value, torch.tensor(9.0))
    assert result.success.all()
    assert not result.stuck.any()


def test_the_spare_start_is_the_same_on_every_backend(path):
    x = torch.zeros(3, 19)
    options = {"eps": 1.0, "steps": 1, "step_size": 0}
    result = path(attacks.pgd, linear(torch.eye(19)), x, SquaredError(0.0), **options)
    assert torch.allclose(result.x_adv, 2 * fixed_shares(1, 19, x.device) - 1)


@every_attack
def test_only_rows_with_nowhere_to_go_are_stuck(path, attack):
    # Far from the slope, near it, on it, past the threshold, and with no budget.
    x = torch.tensor([-9.0, -0.1, 0.1, 9.0, -9.0])[:, None].expand(5, 4)
    eps = torch.tensor([1.0, 1, 1, 1, 0])[:, None]
    result = path(attack, dead_below(0.0), x, SumAbove(20.0), eps=eps)
    assert result.stuck.tolist() == [True, False, False, False, False]
    assert torch.equal(result.x_adv[0], x[0])
    assert result.value[1] > 0.89
    assert not path(attack, dead_below(0.0), x, SumAbove(20.0), eps=0).stuck.any()


@every_attack
def test_a_row_that_the_spare_start_breaks_is_not_stuck(path, attack):
    ramp = nn.Sequential(linear([[-9.0], [-9.0]], -1.0), nn.ReLU(), linear([[1.0, -1.0]]))
    ramp[0].bias.data[1] = -2.0
    result = path(attack, ramp, torch.zeros(2, 1), SumAbove(0.5), eps=1.0)
    assert result.success.all()
    assert not result.stuck.any()


def test_a_gradient_on_frozen_features_is_no_direction(path):
    x = torch.tensor([[1.0, 1.0, -0.1, -0.1], [1.0, 1.0, -9.0, -9.0]])
    result = path(attacks.pgd, dead_below(0.0), x, SumAbove(3.0), eps=[0, 0, 1, 1])
    assert result.success.tolist() == [True, False]
    assert result.stuck.tolist() == [False, True]


def test_a_row_at_its_best_corner_is_not_stuck(path):
    x = torch.ones(2, 4)
    result = path(attacks.pgd, dead_below(0.0), x, SumAbove(9.0), eps=1.0, bounds=(0, 1))
    assert torch.equal(result.x_adv, x)
    assert not result.stuck.any()


@pytest.mark.parametrize(
    ("attack", "options"),
    [
        (attacks.pgd, {"steps": 6, "early_stop": True}),
        (attacks.mi_fgsm, {}),
        (attacks.auto, {"restarts": 1, "steps": 3, "samples": 9}),
    ],
)
def test_flat_rows_depend_on_no_other_row_or_thread(loop, attack, options):
    model = nn.Sequential(dead_below(0.8)[0], nn.ReLU(), *mlp(4, 900, 1))
    x = torch.randn(150, 4) - 0.5
    objective = SumAbove(model(x).max().item() - 0.05)
    whole = loop(attack, [model, model], x, objective, eps=0.7, **options)
    assert 0.1 < whole.stuck.double().mean() < 0.9
    for rows, threads in [(torch.randperm(150), 3), (whole.stuck[0].nonzero()[0], 1)]:
        torch.set_num_threads(threads)
        part = loop(attack, model, x[rows], objective, eps=0.7, **options)
        for field in ("x_adv", "value", "stuck"):
            assert torch.equal(getattr(part, field), getattr(whole, field)[1, rows])


@every_attack
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("eps", [0.5, 4.0, 7.0])
def test_utm_metres_reach_the_edge_of_the_box(path, attack, dtype, eps):
    # Float32 has a northing every half metre; the height beside it is far finer.
    x, centring = torch.tensor([[5.4e6, -5.4e6, 1.5]] * 3, dtype=dtype), Affine(3)
    centring.centre.copy_(x[0])
    model = nn.Sequential(centring, linear([[1.0, 1.0, -1.0]]))
    result = path(attack, model, x, SumAbove(99.0), eps=eps)
    assert result.value.tolist() == pytest.approx([3 * eps] * 3, rel=1e-5)


def test_a_budget_below_the_inputs_precision_leaves_rows_stuck(path):
    x = torch.tensor([[5.4e6], [1.0]])
    result = path(attacks.pgd, linear([[1e-6]]), x, SumAbove(9.0), eps=0.2)
    assert result.stuck.tolist() == [True, False]


@pytest.mark.parametrize("attack", [*GRADIENT_ATTACKS, attacks.spsa, attacks.universal])
@pytest.mark.parametrize("norm", ["linf", "L2"])
@pytest.mark.parametrize(("dtype", "centre"), [(torch.bfloat16, 1.0), (torch.float16, 8.0)])
def test_half_precision_reaches_the_edge(attack, norm, dtype, centre):
    x, edge = torch.full((3, 1), centre, dtype=dtype), 6 * 2**-7
    result = attack(lambda rows: rows.float(), x, SumAbove(99.0), eps=0.05, norm=norm)
    assert (result.x_adv == centre + edge).all()


def test_auto_finds_a_corner_that_no_gradient_leads_to(path):
    # A slope leads away from the 1% of the box where x0 + x1 < -1.717, and the sum jumps.
    first = linear([[-50.0, -50.0, 0.0], [0.1, 0.1, 0.1]], 1.0)
    first.bias.data[0] = -50 * 1.717
    case = nn.Sequential(first, nn.ReLU()), torch.zeros(2, 3), SumAbove(14.0)
    options = {"eps": 1.0, "restarts": 2, "steps": 20}
    assert path(attacks.auto, *case, samples=0, **options).broken == 0
    assert path(attacks.auto, *case, **options).broken == 2


@pytest.mark.slow
def test_auto_finds_the_violations_of_acas_xu(reference_data):
    model = load_model(reference_data / "networks/acasxu/2_2.onnx")
    low = torch.tensor([0.6, -0.5, -0.5, 0.45, -0.5])
    high = torch.tensor([0.6798, 0.5, 0.5, 0.5, -0.45])

    def lead(outputs):
        return outputs[:, 0] - outputs[:, 1:].amax(1)

    lead.threshold = 0.0
    result = attacks.auto(model, (low + high)[None] / 2, lead, eps=(high - low) / 2)
    assert lead(model(result.x_adv)) > 0


def test_fixed_samples_fill_the_box_evenly():
    cells = (fixed_shares(8000, 3, torch.device("cpu")) * 4).long() @ torch.tensor([16, 4, 1])
    assert (cells.bincount() - 125).abs().max() < 4 * math.sqrt(125)


@pytest.mark.parametrize("attack", [attacks.auto, attacks.min_eps, attacks.spsa, attacks.universal])
def test_every_attack_leaves_a_stationary_start_and_reports_a_constant(attack):
    model, x = linear([[1.0, -2.0]]), torch.ones(3, 2)
    moving = attack(model, x, SquaredError(-1.0, threshold=2.0), eps=0.5, generator=seeded())
    assert moving.success.all()
    assert not moving.stuck.any()
    flat = attack(dead_below(9.0), torch.ones(3, 4).numpy(), SumAbove(1.0), eps=0.5)
    assert flat.stuck.tolist() == [True] * 3


def test_the_curve_goes_on_where_pgd_is_stuck(loop):
    x = torch.tensor([[0.0] * 4, [-9.0] * 4])
    result = loop(attacks.success_curve, dead_below(0.9), x, SumAbove(0.05), budgets=[1])
    assert loop(attacks.pgd, dead_below(0.9), x, SumAbove(0.05), eps=1).stuck.all()
    assert result.success.tolist() == [True, False]
    assert result.stuck.tolist() == [False, True]


@pytest.mark.parametrize("moving", [1, 2, 8])
def test_a_random_start_is_uniform_in_the_ball(moving):
    eps = torch.tensor([0.5] + [2.0] * (moving - 1) + [0.0])
    options = {"norm": "l2", "random_start": True, "steps": 0, "generator": seeded()}
    x = torch.zeros(4000, moving + 1)
    units = attacks.pgd(mlp(moving + 1, 1), x, SumAbove(9), eps=eps, **options).x_adv / eps
    volumes = units[:, :-1].norm(dim=1) ** moving
    assert torch.histc(volumes, 4, 0, 1).tolist() == pytest.approx([1000] * 4, abs=110)
    second_moments = units[:, :-1].T @ units[:, :-1] / 4000
    assert torch.allclose(second_moments, torch.eye(moving) / (moving + 2), atol=0.02)
