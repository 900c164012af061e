"""The L2 norm, the universal and black-box attacks, and physical threats."""

import numpy as np
import pytest
import safetensors.torch
import torch

from advmimo import attacks
from advmimo.objectives import SquaredError, SumAbove
from advmimo.tasks import beam, power
from tests.support import ALL_ATTACKS, GRADIENT_ATTACKS, linear, mlp, seeded

SUM = SumAbove(1e9)


@pytest.mark.parametrize("attack", [*GRADIENT_ATTACKS, attacks.auto, attacks.universal])
def test_l2_reaches_the_optimum_of_a_linear_model(attack):
    model, x = linear([[3.0, -4.0, 12.0]]), torch.randn(9, 3)
    for eps, gain in ((0.5, 6.5), ([0.5, 0.5, 0.0], 2.5)):
        result = attack(model, x, SUM, eps=eps, norm="l2")
        assert torch.allclose(result.value, model(x)[:, 0] + gain, atol=1e-4)


@pytest.mark.parametrize("attack", [*ALL_ATTACKS, attacks.auto, attacks.spsa, attacks.universal])
@pytest.mark.parametrize(("norm", "order"), [("l2", 2), ("linf", torch.inf)])
def test_budget_and_bounds_hold_in_float64(attack, norm, order):
    x = 500 + torch.rand(30, 7)
    result = attack(mlp(7, 9, 2), x, SUM, eps=0.2, norm=norm, bounds=(500, None))
    assert 0.15 < (result.x_adv.double() - x.double()).norm(order, 1).max() <= 0.2
    assert result.x_adv.min() >= 500
    assert attack(mlp(7, 2), x[:0], SUM, eps=0.2, norm=norm).x_adv.shape == (0, 7)


def test_l2_min_eps_is_the_euclidean_distance():
    result = attacks.min_eps(
        linear([[3.0, 4.0]]), np.zeros((2, 2)), SumAbove(1.0), eps=1.0, norm="l2"
    )
    assert result.eps == pytest.approx([0.2, 0.2], rel=0.02)


def test_universal_perturbation_is_one_and_carries_over_to_unseen_drops():
    networks, objective = list(power.load_networks("model1", "mmmse")), SumAbove(500, slice(5))
    seen, unseen = power.to_inputs(
        power.draw_positions(power.System(), 6000, seeded()), power.System()
    ).chunk(2)
    result = attacks.universal(networks, unseen, objective, eps=0.3, fit_on=(seen, objective))
    assert torch.allclose(
        result.x_adv - unseen, result.delta[:, None].expand(-1, 3000, -1), atol=1e-6
    )
    assert torch.equal(result.delta, attacks.universal(networks, seen, objective, eps=0.3).delta)
    noise = attacks.random_sign(networks, unseen, objective, eps=0.3, generator=seeded())
    assert result.broken.sum() > 1.1 * noise.broken.sum()


def test_spsa_needs_no_gradient_and_counts_what_it_asks():
    weight, asked = np.array([1.0, -2.0, 0.5, 3.0], np.float32), []

    def outside_torch(rows):
        asked.append(rows.clone())
        return torch.from_numpy(rows.numpy() @ weight)[:, None]

    x = torch.tensor([[0.0, 0, 0, 1], [0, 0, 0, 0], [0, 0, 0, -9]])
    result = attacks.spsa(outside_torch, x, SumAbove(2.0), eps=0.5, generator=seeded())
    assert result.success.tolist() == [True, True, False]
    assert result.queries.sum() == sum(map(len, asked))
    assert 1 == result.queries[0] < result.queries[1] < result.queries[2] == 1 + 30 * 21
    assert result.value[2].item() == pytest.approx(-27 + 3.25, abs=0.05)
    assert (torch.cat(asked)[:, :3].abs() <= 0.5).all()
    whole = attacks.spsa(outside_torch, x, lambda y: SquaredError(x[:, :1])(y), eps=0.5, steps=2)
    assert whole.queries.tolist() == [43] * 3


@pytest.fixture
def rows(run):

    def command(options):
        return run(f"attack --arch model1 --precoder mmmse --samples 100 --json {options}")["rows"]

    return command


@pytest.mark.slow
def test_the_other_attacks_are_choices_of_the_command(rows):
    names = ["pgd", "auto", "min_eps", "universal", "spsa"]
    found = rows(" ".join(f"--attack {name}" for name in names) + " --eps 0.05 --eps 0.2")
    small, large = (
        {row["attack"]: row["success_rate"] for row in found[at : at + 5]} for at in (0, 5)
    )
    assert large["universal"] < large["spsa"] <= large["auto"] > large["pgd"]
    assert large["min_eps"] == pytest.approx(large["auto"], abs=0.02)
    assert small["min_eps"] == pytest.approx(small["auto"], abs=0.02)
    assert 21 < found[-1]["queries"] < 631


def test_physical_threats(rows):
    (free,) = rows("--attack pgd --eps 1")
    (limited,) = rows(
        "--attack pgd --eps 1 --spoofed-users 0,7 --stay-in-cell --save a.safetensors"
    )
    assert 0 < limited["success_rate"] < free["success_rate"]
    saved = safetensors.torch.load_file("a.safetensors")
    moved = (saved["positions_m_adv"] != saved["positions_m"]).flatten(0, 2).any(0).any(-1)
    assert moved.nonzero().tolist() == [[0, 0], [1, 2]]
    offsets = saved["positions_m_adv"] - power.geometry.base_stations(power.System())[:, None]
    assert 249.99 < offsets.abs().max() <= 250
    rows("--attack pgd --eps 30m --norm l2 --save b.safetensors")
    saved = safetensors.torch.load_file("b.safetensors")
    assert (saved["positions_m_adv"] - saved["positions_m"]).flatten(3).norm(
        dim=-1
    ).max() == pytest.approx(30)


def test_l2_decibels_are_the_perturbation_to_signal_ratio():
    task = beam.BeamTask(rows="1-3")
    eps = task.threat_model.parse("-20dB", "l2")
    assert eps**2 == pytest.approx(task.users.inputs.square().sum(1).mean().item() / 100, rel=1e-4)
    assert task.threat_model.unit.physical_eps(eps, "l2")["eps_db"] == pytest.approx(-20)
