"""Smoothed models through the commands, for every task."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.special import ndtr

from advmimo import InputError, Joint, Smoothed, attacks, defenses
from advmimo.attacks.testbed import Findings
from advmimo.experiments import CertifyRun, evaluate
from advmimo.experiments.certify_run import certify_model
from advmimo.experiments.smoothed_test_set import SmoothedTestSet
from advmimo.io import load_checkpoint, save_checkpoint
from advmimo.objectives import SquaredError, SumAbove
from advmimo.results.metrics import CLEAN, VALUE
from advmimo.tasks import SimpleTask
from advmimo.tasks.power import PowerTask
from advmimo.tasks.protocol import Sampling
from advmimo.training import Plan, Recipe, Records, train
from tests.own_models import Spectral
from tests.support import linear, mlp

POWER = "--task power --precoder mmmse --arch model1"


@dataclass(frozen=True, kw_only=True)
class Edge(SimpleTask):
    """Every input lies 0.5 short of a line."""

    name = "edge"

    def draw(self, count, generator):
        return Records(torch.tensor([[-0.5, 0.0]]).repeat(count, 1), torch.zeros(count, 1))

    def training_objective(self, targets):
        return SumAbove(0.0)


@dataclass(frozen=True, kw_only=True)
class Unbounded(Edge):
    def training_objective(self, targets):
        return SquaredError(targets)


def phi(value):
    return float(ndtr(torch.tensor(value)))


@pytest.fixture
def signals(tmp_path):
    """Two classes, whose means lie 1 to either side of the first number's zero."""
    labels = np.arange(600) % 2
    x = np.random.default_rng(0).normal(0, 0.01, (600, 2, 4)).astype(np.float32)
    x[:, 0, 0] += 2 * labels - 1
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "labels.npy", labels)
    return "--data x.npy --data labels.npy"


def test_a_checkpoint_keeps_the_noise_and_all_networks_share_a_draw(tmp_path):
    network = linear([[1.0, 0.0]])
    save_checkpoint(tmp_path / "m.safetensors", Smoothed(Joint([network, network]), 0.3))
    outputs = load_checkpoint(tmp_path / "m.safetensors").model(torch.zeros(4000, 2))
    assert outputs.std().item() == pytest.approx(0.3, abs=0.02)
    assert torch.equal(outputs[:, 0], outputs[:, 1])


def test_a_module_that_is_no_graph_keeps_it_too(tmp_path):
    save_checkpoint(tmp_path / "m.safetensors", Smoothed(Spectral(), 0.3))
    model = load_checkpoint(tmp_path / "m.safetensors", Spectral).model
    assert (model.noise, type(model.network)) == (0.3, Spectral)


@pytest.mark.parametrize(
    "others",
    [
        [],
        [defenses.AdversarialTraining(attacks.FGSM(eps=1e-3))],
        pytest.param([defenses.DifferentialPrivacy(50.0)], marks=pytest.mark.slow),
    ],
    ids=["alone", "adversarial", "private"],
)
def test_training_under_noise_finds_the_wiener_gain(others):
    x = torch.randn(4000, 1)
    recipe = Recipe(steps=40, batch_size=500, optimiser="sgd", learning_rate=0.05, clip_norm=30.0)
    plan = Plan(network=nn.Linear(1, 1), records=Records(x, x), recipe=recipe)
    nn.init.ones_(plan.network.weight)
    for defense in (*others, defenses.Smoothing(2.0)):
        plan = defense.apply(plan)
    model = train(plan)
    assert model.noise == 2.0
    assert model.network.weight.item() == pytest.approx(1 / (1 + 2.0**2), abs=0.06)


def test_attack_and_ceiling_close_on_the_exact_share():
    model = Smoothed(linear([[1.0, 0.0]]), 0.5)
    run = CertifyRun(eps=[0.1, 0.4], norm="l2", samples=400, draws=200)
    for row in certify_model(run, Edge(), model).rows:
        exact = phi((row["eps"] - 0.5) / 0.5)
        assert row["success_rate"] == pytest.approx(exact, abs=0.02)
        assert row["clean_success_rate"] == pytest.approx(phi(-1.0), abs=0.02)
        assert exact < row["expected_success_rate_ceiling"] < exact + 0.03
        assert "certified_rate" not in row


@pytest.mark.slow
@pytest.mark.parametrize("kind", [attacks.PGD, attacks.Auto, attacks.MinEps])
def test_no_attack_profits_from_lucky_noise(kind):
    model = Smoothed(linear([[1.0, 0.0]]), 0.5)
    (row,) = evaluate(Edge(), model, [("any", kind(eps=0.2))], samples=300).rows
    assert row["success_rate"] == pytest.approx(phi(-0.6), abs=0.025)
    assert row["smoothing_noise"] == 0.5


def test_nor_does_the_choice_among_aims():
    test_set = SmoothedTestSet(Edge(), Smoothed(linear([[1.0, 0.0]]), 0.5), Sampling(50))
    moves = [torch.tensor([step, 0.0]) for step in (0.1, 0.3, -0.2)]
    findings = Findings.of([test_set.x + move for move in moves], test_set.threat)
    found, x_adv = test_set.measure(findings)
    assert torch.equal(x_adv, test_set.x + moves[1])
    assert found[VALUE].value - found[CLEAN.of(VALUE)].value == pytest.approx(0.3)


def test_an_objective_with_no_worst_value_is_refused():
    with pytest.raises(InputError, match="worst_value"):
        certify_model(CertifyRun(), Unbounded(), Smoothed(mlp(2, 1), 0.5))


@pytest.mark.parametrize("threat", ["--norm l2", "--threat asynchronous"])
def test_a_classifiers_floor_is_that_of_its_half_space(run, signals, threat):
    network = nn.Sequential(nn.Flatten(), linear([[-1.0] + [0.0] * 7, [1.0] + [0.0] * 7]))
    save_checkpoint("m.safetensors", Smoothed(network, 0.5), input_shape=(2, 4))
    line = f"certify --task classify {signals} --model m.safetensors {threat} --eps -6dB"
    (row,) = run(f"{line} --draws 300 --json")["rows"]
    exact = phi((1 - 10 ** (-6 / 20)) / 0.5)
    assert exact - 0.04 < row["expected_accuracy_floor"] < exact < row["accuracy"] + 0.03
    assert row["clean_accuracy"] == pytest.approx(phi(2.0), abs=0.015)


@pytest.mark.slow
def test_a_regression_is_trained_bounded_and_gated(run, signals):
    data = "--task regress --data x.npy"
    run(f"train {data} --defense smoothing --noise 0.2 --steps 20 --out m.safetensors")
    line = f"certify {data} --model m.safetensors --eps 0.02 --draws 100"
    (row,) = run(f"{line} --json")["rows"]
    assert row["clean_capped_mse"] < row["capped_mse"] < row["expected_capped_mse_ceiling"] < 0.13
    screen = run(line)
    assert "99.9% confidence" in screen
    assert "proven" not in screen.lower()
    assert "Failed" in run(f"{line} --fail-if 'expected_capped_mse_ceiling > 0'", status=3)


@pytest.fixture
def smoothed_power(run):
    task = PowerTask(precoder="mmmse", arch="model1")
    save_checkpoint("m.safetensors", Smoothed(task.model_source.shipped(None), 0.1))
    return f"certify {POWER} --model m.safetensors --samples 20 --draws 100 --eps 1m"


@pytest.mark.parametrize(
    ("options", "key", "side"),
    [
        ("--aim sum_se --solver-drops 0", "sum_se", "floor"),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [
                ("", "success_rate", "ceiling"),
                ("--aim weakest_user --threat offset", "weakest_user_se", "floor"),
                ("--aim own_se --spoofed-users 3", "own_se", "ceiling"),
            ]
        ),
    ],
)
def test_each_aim_of_power_has_its_bound(run, smoothed_power, options, key, side):
    (row,) = run(f"{smoothed_power} {options} --json")["rows"]
    bound = row[f"expected_{key}_{side}"]
    assert 0.7 * row[key] < bound < row[key] if side == "floor" else row[key] < bound
    moving = 2 if "spoofed" in options else 40
    assert row["smoothing_reach"] == pytest.approx(row["eps"] * math.sqrt(moving))


@pytest.mark.slow
def test_options_that_would_mislead_are_refused(run, smoothed_power):
    assert "same noise" in run(f"{smoothed_power} --aim sum_se --threat per_cell", status=1)
    assert "between 0 and 1" in run(f"{smoothed_power} --confidence 99", status=1)
    assert "--defense smoothing" in run(f"certify {POWER} --draws 10", status=1)
    train = f"train {POWER} --out new.safetensors"
    assert "needs --noise" in run(f"{train} --defense smoothing", status=1)
    assert "needs --defense smoothing" in run(f"{train} --noise 0.1", status=1)
    assert "above 0" in run(f"{train} --defense smoothing --noise 0", status=1)
    two = "--model m.safetensors --model m.safetensors"
    assert "one draw of noise" in run(f"attack {POWER} {two}", status=1)


@pytest.mark.slow
def test_a_last_layer_leaves_the_noise_in_front(run, smoothed_power):
    run(f"train {POWER} --model m.safetensors --defense projection --out p.safetensors")
    model = load_checkpoint("p.safetensors").model
    assert model.noise == 0.1
    assert model(torch.randn(50, 40))[..., :5].sum(-1).max() <= 500


def test_a_trained_model_is_smoothed_as_it_is(run, signals):
    network = nn.Sequential(nn.Flatten(), linear([[-1.0] + [0.0] * 7, [1.0] + [0.0] * 7]))
    save_checkpoint("bare.safetensors", network, input_shape=(2, 4))
    task, smoothing = f"--task classify {signals}", "--defense smoothing --noise 1"
    run(f"train {task} --model bare.safetensors {smoothing} --out m.safetensors")
    (row,) = run(f"attack {task} --model m.safetensors --attack fgsm --eps 0.5 --json")["rows"]
    assert row["undefended_accuracy"] == 1
    assert row["clean_accuracy"] == pytest.approx(phi(1.0), abs=0.03)
    assert row["accuracy"] == pytest.approx(phi(0.5), abs=0.03)
    again = f"train {task} --model m.safetensors {smoothing} --out twice.safetensors"
    assert "smoothed already" in run(again, status=1)


@pytest.mark.slow
def test_beams_in_a_sweep(run, tmp_path):
    (tmp_path / "study.toml").write_text(
        'task = "beam"\n[[grid]]\nscenario = "room"\ndefense = "smoothing"\nnoise = 0.1\n'
        'training_steps = 20\nsamples = 20\nattack = ["certify", "fgsm"]\nnorm = "l2"\n'
        "eps = [0.02, 0.1]\ndraws = 100\n"
    )
    rows = run("sweep study.toml --json")["rows"]
    small, large = (row for row in rows if row["attack"] == "certify")
    assert 0 < large["expected_rate_ratio_floor"] < small["expected_rate_ratio_floor"]
    assert all(row["expected_rate_ratio_floor"] < row["rate_ratio"] for row in (small, large))
    assert not any("rate_floor_ratio" in row for row in rows)
