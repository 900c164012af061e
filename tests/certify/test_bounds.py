"""Bounds are sound, and tight enough to decide."""

import itertools
import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from advmimo import InputError, Joint, attacks, certify
from advmimo.experiments import TrainingRun, train_model
from advmimo.io import load_model
from advmimo.models.layers import SumLimit
from advmimo.objectives import ChoiceCost, SquaredError, SumAbove
from advmimo.tasks import beam
from advmimo.tasks.beam import features
from advmimo_cli.main import main
from tests.support import ACTIVATIONS, batch_norm, linear, mlp

CURVES = ACTIVATIONS | {"bent back": lambda: nn.LeakyReLU(-0.5), "shallow elu": lambda: nn.ELU(0.3)}
GRID = torch.cartesian_prod(*[torch.linspace(-1, 1, 61)] * 2).double()


def on_grid(model, x, eps):
    """`[point, row, ...]`: the float32 outputs all over each row's box."""
    points = (x + eps * GRID[:, None]).float()
    points = torch.where((points - x.double()).abs() > eps, points.nextafter(x), points)
    return model(points.flatten(0, 1)).detach().unflatten(0, points.shape[:2])


@st.composite
def cases(draw):
    torch.manual_seed(draw(st.integers(0, 2**31)))
    gain = draw(st.sampled_from([1.0, 5.0]))

    def network():
        layers, width = [batch_norm(2)] if draw(st.booleans()) else [], 2
        for after in [*draw(st.lists(st.integers(1, 12), max_size=3)), 3]:
            layers += [nn.Linear(width, after), CURVES[draw(st.sampled_from(list(CURVES)))]()]
            layers[-2].weight.data *= gain
            width = after
        return nn.Sequential(*layers).eval()

    model = Joint([network(), network()]) if draw(st.integers(0, 3)) == 0 else network()
    return model, torch.randn(4, 2), draw(st.sampled_from([0.0, 1e-7, 1e-3, 0.1, 1.0, 30.0, 1e5]))


@settings(max_examples=120)
@given(case=cases())
def test_no_grid_point_and_no_attack_passes_a_bound(case):
    model, x, eps = case
    outputs = on_grid(model, x, eps)
    data = torch.randn(outputs.shape[1:])
    # Just above the worst row's true maximum, so that slopes and branching have work to do.
    tight = SumAbove(outputs.flatten(2).sum(2).max().item() + 1e-3)
    for objective in (tight, SquaredError(data), ChoiceCost(data)):
        bound = certify.upper_bound(model, x, objective, eps=eps, time_limit_s=0.1)
        assert bound.isfinite().all()
        assert (torch.vmap(objective)(outputs).amax(0) <= bound).all()
        assert (attacks.auto(model, x, objective, eps=eps, restarts=2).value <= bound).all()
    possible = certify.possible_choices(model, x, eps=eps)
    assert possible.expand_as(outputs).gather(-1, outputs.argmax(-1, keepdim=True)).all()


@pytest.mark.parametrize("name", [name for name in CURVES if name != "identity"])
def test_branching_closes_in_on_the_true_maximum(name):
    model, x = mlp(2, 8, 8, 1, activation=CURVES[name]), torch.randn(1, 2)
    for layer in model[::2]:
        layer.weight.data *= 4
    most = on_grid(model, x, 1.0).max().item()
    linear_bound = certify.upper_bound(model, x, SumAbove(most), eps=1.0, time_limit_s=0).item()
    goal = most + (linear_bound - most) / 4
    assert most < certify.upper_bound(model, x, SumAbove(goal), eps=1.0).item() <= goal


def test_branching_on_neurons_is_sound_and_tighter_with_many_features():
    model, x = mlp(12, 16, 16, 1, activation=nn.ReLU), torch.randn(20, 12)
    found = attacks.auto(model, x, SumAbove(1e9), eps=0.5).value
    for row, most in zip(x[:, None], found.tolist(), strict=True):
        loose = certify.upper_bound(model, row, SumAbove(most), eps=0.5, time_limit_s=0).item()
        goal = (most + loose) / 2
        assert most <= certify.upper_bound(model, row, SumAbove(goal), eps=0.5).item() <= goal


@pytest.mark.parametrize("place", [0, 1, 2])
def test_rounding_before_a_folded_cancellation_is_allowed_for(place):
    norm = nn.BatchNorm1d(1).eval()
    norm.running_mean.fill_(1000), norm.running_var.fill_(0.01)
    before = [[], [linear([[1.0]], 1000.0)], [linear([[1.0]], 1000.0), nn.ReLU()]][place]
    model = nn.Sequential(*before, norm, linear([[1.0]]))
    x = torch.linspace(-1, 1, 201)[:, None] + (0 if place else 1000)
    assert (model(x)[:, 0] <= certify.upper_bound(model, x, SumAbove(1e9), eps=0)).all()


def test_linear_model_has_an_exact_bound_for_any_box():
    models, x = [linear([[1.0, -3.0]]), linear([[2.0, 2.0]])], np.array([[1.0, 2.0]])
    bound = certify.upper_bound(models, x, SumAbove(0.0), eps=[0.5, 1.0], bounds=([0, 1.5], None))
    assert bound == pytest.approx(np.array([[1.5 - 4.5], [9.0]]), abs=1e-4)
    assert certify.upper_bound(models[0], torch.empty(0, 2), SumAbove(0.0), eps=1).shape == (0,)
    with torch.inference_mode():
        assert certify.upper_bound(mlp(2, 5, 1), torch.zeros(3, 2), SumAbove(0.0), eps=1).shape == (
            3,
        )


@pytest.mark.parametrize(
    ("model", "objective", "message"),
    [
        (mlp(2, 3, 1, activation=nn.Tanhshrink), SumAbove(0), "its Tanhshrink is not supported"),
        (nn.Sequential(nn.Linear(2, 4), SumLimit(4, 1.0)), SumAbove(0), "its SumLimit"),
        (torch.sin, SumAbove(0), "sin is no nn.Module"),
        (mlp(2, 1), torch.abs, "cannot bound the objective abs; .* certify.smoothed_bound"),
        (linear([[torch.nan, 1.0]]), SumAbove(0), "weight holds NaN"),
    ],
)
def test_what_cannot_be_bounded_is_refused_by_name(model, objective, message):
    with pytest.raises(InputError, match=message):
        certify.upper_bound(model, torch.zeros(1, 2), objective, eps=0.1)


@pytest.mark.parametrize(("precoder", "least"), [("MR", 85), ("MMMSE", 93)])
@pytest.mark.slow
def test_auto_on_the_published_networks(reference_data, needs_kernels, precoder, least):
    x = torch.from_numpy(np.load(reference_data / "power/drops.npz")["x"])
    models = [
        load_model(reference_data / f"power/keras/ORIG_NN_{precoder}_maxprod_cell_{n}.h5")
        for n in "1234"
    ]
    strong, plain = (
        run(models, x, SumAbove(500, slice(5)), eps=0.2) for run in (attacks.auto, attacks.pgd)
    )
    assert strong.broken.sum() / 20 >= least
    assert (strong.success >= plain.success).all()


@pytest.mark.slow
def test_published_network_at_two_metres(reference_data):
    x = torch.from_numpy(np.load(reference_data / "power/drops.npz")["x"])
    model, objective = (
        load_model(reference_data / "power/keras/ORIG_NN_MR_maxprod_cell_1.h5"),
        SumAbove(500, slice(5)),
    )
    found = attacks.auto(model, x, objective, eps=2 / 145.445)
    bound = certify.upper_bound(model, x, objective, eps=2 / 145.445)
    assert (found.value <= bound).all()
    assert ((bound > 500) & ~found.success).sum() <= 0.005 * 500


def test_rate_floor_is_the_worst_of_the_possible_beams():
    task = beam.BeamTask(rows="1-1", antennas_y=2, antennas_z=2)
    paths, possible = task.users.paths.of_users(slice(6)), torch.rand(6, 2, 8) < 0.4
    possible[..., 3], possible[:3, 1] = True, torch.arange(8) == 3
    worst = torch.full((6,), torch.inf)
    for pair in itertools.product(range(8), repeat=2):
        rate = beam.coordinated_rate(paths, task.settings, torch.tensor(pair).expand(6, 2))
        worst = torch.where(
            possible[:, 0, pair[0]] & possible[:, 1, pair[1]], worst.minimum(rate), worst
        )
    floor = features.rate_floor(paths, task.settings, possible)
    assert (floor <= worst + 1e-5).all()
    assert torch.allclose(floor[:3], worst[:3], atol=1e-5)


def test_power_command_gives_verdicts_along_the_budgets(capsys):
    command = "certify --arch model1 --precoder mmmse --samples 60 --time-limit 4"
    command += " --eps 5m --eps 0 --eps 1m"
    assert main([*command.split(), "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [row["eps_metres"] for row in rows] == pytest.approx([0, 1, 5])
    broken, safe = ([row[key] for row in rows] for key in ("success_rate", "certified_rate"))
    assert broken == sorted(broken)
    assert safe == sorted(safe, reverse=True)
    assert broken[0] == 0 < broken[2] <= 1 - safe[2] + 1e-9 < 0.6
    assert safe[0] > 0.99
    assert (
        main(["certify", "--arch", "model1", "--samples", "5", "--eps", "1m", "--stay-in-cell"])
        == 0
    )
    assert "proven safe" in capsys.readouterr().out


@pytest.mark.slow
def test_beam_command_gives_a_floor_under_the_attacked_rate(tmp_path, capsys):
    task, out = (
        beam.BeamTask(rows="40-60", antennas_y=4, antennas_z=2, used_subcarriers=16),
        tmp_path / "m.safetensors",
    )
    train_model(task, TrainingRun(recipe={"steps": 60, "batch_size": 128}), out)
    command = [
        "certify",
        "--task",
        "beam",
        "--model",
        str(out),
        "--samples",
        "25",
        "--eps",
        "1e-6",
        "--eps",
        "0.01",
    ]
    assert main([*command, "--json"]) == 0
    tiny, large = json.loads(capsys.readouterr().out)["rows"]
    assert tiny["rate_floor"] == pytest.approx(tiny["clean_rate"], rel=0.01)
    assert large["rate_floor"] < large["rate"] < large["clean_rate"]
    assert main(command) == 0
    assert "floor" in capsys.readouterr().out
