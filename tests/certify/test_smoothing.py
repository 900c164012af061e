"""Against closed forms: a half-space meets the Neyman-Pearson bound with equality."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.special import ndtr

from advmimo import InputError, Smoothed, attacks, certify
from advmimo.certify.reach import l2_reach
from advmimo.certify.smoothing import mean_ceiling
from advmimo.objectives import SumAbove
from advmimo.threats import Baseband, Rayleigh, Threat, Through, TimeShift, UnknownPhase
from tests.support import linear, seeded

DIRECTION = torch.tensor([0.6, -0.8, 0.0])
DEPTHS = torch.tensor([-3.0, -1.0, -0.4, 0.0, 0.7])
X = DEPTHS[:, None] * DIRECTION


def depth(x):
    return x @ DIRECTION.to(x)


def is_past(depths):
    return (depths > 0).float()


def bound(model=depth, x=X, objective=is_past, **options):
    defaults = {"eps": 0.3, "noise": 0.5, "limits": (0, 1), "generator": seeded()}
    return certify.smoothed_bound(model, x, objective, **defaults | options)


def assert_just_above(found, exact, slack):
    assert (found >= exact).all()
    assert (found <= exact + slack).all()


@pytest.mark.parametrize("eps", [0.0, 0.3, 0.6])
def test_a_half_space_meets_the_bound(eps):
    assert_just_above(bound(eps=eps, samples=20_000), ndtr((DEPTHS + eps) / 0.5), 0.03)


def test_a_continuous_objective_meets_it_within_any_limits():
    found = bound(objective=lambda depths: 5 * ndtr(depths) - 7, limits=(-7, -2), samples=20_000)
    # E Φ(a + σz) = Φ(a / √(1 + σ²))
    assert_just_above(found, 5 * ndtr((DEPTHS + 0.3) / math.sqrt(1.25)) - 7, 0.06)


def test_each_part_of_a_complex_number_gets_the_whole_noise():
    x = torch.complex(0.6 * DEPTHS, -0.8 * DEPTHS)[:, None]
    found = bound(lambda x: 0.6 * x.real[:, 0] - 0.8 * x.imag[:, 0], x, samples=20_000)
    assert_just_above(found, ndtr((DEPTHS + 0.3) / 0.5), 0.03)


@pytest.mark.parametrize("objective", [is_past, ndtr])
def test_the_confidence_is_for_all_rows_at_once(objective):
    """Were it for each row, nearly every one of these results would hold a wrong number."""
    x, results = X[2:4].repeat(25, 1), 60
    spread = 0.5 if objective is is_past else math.sqrt(1.25)
    exact = ndtr((depth(x) + 0.3) / spread)
    options = {"samples": 200, "confidence": 0.8, "generator": seeded()}
    wrong = sum((bound(x=x, objective=objective, **options) < exact).any() for _ in range(results))
    assert wrong <= 0.2 * results


@pytest.mark.parametrize("draws", [2, 10, 100])
def test_the_mean_over_rows_is_covered(draws):
    depths, shifts = torch.linspace(-3, 0, 200).double(), torch.linspace(1.2, 0, 200).double()
    exact, generator = float(ndtr(depths + shifts).mean()), seeded()
    noise = (torch.randn(200, draws, generator=generator) for _ in range(100))
    found = np.array(
        [mean_ceiling(is_past(depths[:, None] + z), shifts, (0, 1), 0.2) for z in noise]
    )
    assert (found < exact).mean() <= 0.2


def test_it_is_far_tighter_than_the_mean_of_each_rows_bound():
    x, shifts = X.repeat(100, 1), torch.full((500,), 0.6, dtype=torch.float64)
    exact = float(ndtr((DEPTHS + 0.3) / 0.5).mean())
    values = is_past(depth(x)[:, None] + 0.5 * torch.randn(500, 300))
    gap = mean_ceiling(values, shifts, (0, 1), 0.001) - exact
    assert 0 < gap < (bound(x=x, samples=300).mean() - exact) / 5


def test_a_few_bad_draws_are_allowed_for_though_none_was_seen():
    assert 1 - 0.001 ** (1 / 1000) < bound(x=10 * X[:1], eps=0.0, samples=1000) < 0.02


def test_a_move_far_past_the_noise_leaves_the_limit():
    assert (bound(eps=1e6, samples=50) == 1).all()


def test_a_box_is_held_by_the_ball_round_it():
    same = bound(eps=0.3, samples=100)
    assert torch.allclose(bound(eps=0.3 / math.sqrt(3), norm="linf", samples=100), same)
    frozen = Threat(free=[True, False, False])
    assert torch.allclose(bound(threat=frozen, samples=100), same)
    assert torch.allclose(bound(eps=[0.1, 0.3, 0.2], samples=100), same)
    reach = l2_reach(Threat(eps=5.0, bounds=(0, 1)), torch.tensor([[0.4, 0.2]]))
    assert reach.item() == pytest.approx(1.0)


@pytest.mark.parametrize("relative", [True, False])
def test_a_transmitter_reaches_as_far_as_its_waveform_arrives(relative):
    x, u = torch.randn(4, 3, 2, 8), torch.randn(4, 2, 8)
    threat = Baseband([UnknownPhase(), TimeShift()], eps=0.1, relative=relative, time_axis=2)
    heard = threat.drawn(x, seeded()).inputs(x, 0.1 * u / u.norm(dim=(1, 2), keepdim=True))
    assert torch.allclose((heard - x).flatten(1).norm(dim=1).double(), l2_reach(threat, x))


def test_models_rows_and_data_as_attacks_take_them():
    model = Smoothed(linear(DIRECTION[None].tolist()), 0.5)
    found = bound([model, model], X.numpy(), lambda out: is_past(out[:, 0]), noise=None)
    assert isinstance(found, np.ndarray)
    assert_just_above(found, ndtr((DEPTHS + 0.3) / 0.5).numpy()[None], 0.08)
    lifted = bound(lambda x, lift: depth(x) + lift[:, 0], fixed_inputs=-DEPTHS[:, None])
    closed_over = bound(objective=lambda depths: is_past(depths - DEPTHS), samples=500)
    assert_just_above(torch.stack([lifted, closed_over]), ndtr(torch.tensor(0.6)), 0.12)
    assert bound(x=X[:0]).shape == (0,)


def test_a_model_may_have_chance_of_its_own():
    found = bound(lambda x: depth(x) + torch.randn(len(x)))
    assert (found >= ndtr((DEPTHS + 0.3) / math.sqrt(1.25))).all()


def test_nan_counts_as_the_worst():
    assert (bound(objective=lambda depths: depths * math.nan, samples=20) == 1).all()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"objective": lambda depths: depths}, "outside its limits"),
        ({"limits": (0, math.inf)}, "the most must be finite"),
        ({"limits": (1, 0)}, "limits must be two numbers"),
        ({"noise": 0}, "noise must be finite and above 0"),
        ({"noise": None}, "give noise"),
        ({"model": Smoothed(depth, 0.2)}, "has its own noise"),
        ({"confidence": 99.9}, "between 0 and 1"),
        ({"samples": 1}, "samples"),
        ({"model": lambda x: depth(x - x.mean(0))}, "other rows of its batch"),
        ({"x": X.half()}, "round the noise"),
        ({"threat": Through(lambda x, u, _: x + u.exp(), 3)}, "none is known"),
        ({"x": torch.ones(1, 2, 4), "threat": Baseband(Rayleigh())}, "none is known"),
    ],
)
def test_bad_input_is_named(options, cause):
    with pytest.raises(InputError, match=cause):
        bound(**options)


def test_a_smoothed_model_gets_no_proof():
    with pytest.raises(InputError, match="smoothed_bound"):
        certify.upper_bound(Smoothed(nn.Linear(3, 1), 0.5), X, SumAbove(0.0), eps=0.1)


class Rippled(nn.Module):
    """Its own slope points away from that of its mean under noise."""

    def forward(self, x):
        return (depth(x) - 0.1 * torch.sin(20 * depth(x)))[:, None]


@pytest.mark.parametrize(
    "attack", [attacks.pgd, attacks.universal, pytest.param(attacks.auto, marks=pytest.mark.slow)]
)
def test_attacks_follow_the_mean_over_the_noise(attack):
    x, options = torch.zeros(200, 3), {"eps": 0.05, "norm": "l2", "generator": seeded()}
    assert depth(attack(Rippled(), x, SumAbove(9.0), **options).x_adv).mean() < -0.03
    result = attack(Smoothed(Rippled(), 0.5), x, SumAbove(9.0), **options)
    assert depth(result.x_adv).mean() > 0.025
    assert result.x_adv.norm(dim=1).max() <= 0.05 + 1e-6


def test_an_attack_is_scored_on_noise_that_it_never_met():
    model, x = Smoothed(linear(DIRECTION[None].tolist()), 0.5), X[2:3].repeat(4000, 1)
    result = attacks.pgd(model, x, SumAbove(0.0), eps=0.3, norm="l2", generator=seeded())
    assert result.success.float().mean() == pytest.approx(0.4207, abs=0.025)  # Φ(-0.2)
    assert (result.value - depth(result.x_adv)).std() == pytest.approx(0.5, abs=0.02)


def test_the_noise_comes_after_a_threats_map():
    threat = Through(lambda x, u, _: x + 2 * u * DIRECTION, 1, eps=0.1)
    model, x = Smoothed(linear(DIRECTION[None].tolist()), 0.5), X.repeat(400, 1)
    result = attacks.pgd(model, x, SumAbove(9.0), threat=threat, steps=10, generator=seeded())
    assert torch.allclose(depth(result.x_adv), depth(x) + 0.2, atol=1e-4)
    assert (result.value - depth(result.x_adv)).std() == pytest.approx(0.5, abs=0.03)
