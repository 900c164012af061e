"""The beam task's users, metrics, cache and command."""

import json
import math
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch import nn

import advmimo
from advmimo import InputError, Joint, attacks
from advmimo.attacks.testbed import Findings
from advmimo.experiments import TrainingRun, cached_model, evaluate, train_model
from advmimo.io import rays as ray_files
from advmimo.tasks import beam
from advmimo.tasks.beam.measures import MSE, RATE
from advmimo.tasks.protocol import Sampling
from advmimo_cli.main import main
from tests.support import linear

SMALL = {"rows": "40-60", "antennas_y": 4, "antennas_z": 2, "used_subcarriers": 16}
SMALL_OPTIONS = [f"--{key.replace('_', '-')}={value}" for key, value in SMALL.items()]
QUICK = {"steps": 3, "batch_size": 32}


@pytest.mark.parametrize("name", beam.SHIPPED)
def test_shipped_scenario_is_what_its_name_says(name):
    scenario, recipe = beam.load_scenario(name), beam.load_recipe(name)
    rays, served = scenario.rays, scenario.served(beam.Radio())
    assert served.sum() >= 8000
    assert len(rays.users) == math.prod(recipe.users.shape)
    assert rays.info["recipe"]["boxes"] == [vars(box) for box in recipe.boxes]
    distance = torch.cdist(rays.bs_positions_m.double(), rays.user_positions_m.double())
    length = rays.paths.delay_s.double() * ray_files.SPEED_OF_LIGHT
    direct = (length / distance[..., None] - 1).abs() < 1e-5
    in_sight = direct.any(-1)[:, served].double().mean()
    low, high = {"street": (1, 1), "room": (1, 1)}.get(
        name, (0, 0.05) if "blocked" in name else (0.4, 0.9)
    )
    assert low <= in_sight <= high
    # Each direct path has the free-space amplitude, and the carrier's phase.
    wavelengths = (distance[..., None] * rays.carrier_hz / ray_files.SPEED_OF_LIGHT).expand_as(
        direct
    )[direct]
    gain = torch.polar(rays.paths.amplitude, rays.paths.phase_deg.deg2rad())[direct]
    free_space = torch.polar(1 / (4 * math.pi * wavelengths), -math.tau * wavelengths)
    assert ((gain / free_space - 1).abs() < 0.02).all()


def test_shipped_scenarios_fit_in_10_mb():
    assert sum(file.stat().st_size for file in beam.scenario.FOLDER.iterdir()) <= 10e6


@pytest.mark.parametrize("split", ["random", "area"])
def test_split_is_disjoint_and_leaves_out_users_with_no_path(split):
    users = beam.BeamTask(scenario="street_vehicles", split=split).users
    assert sorted([*users.train.tolist(), *users.test.tolist()]) == list(range(len(users.served)))
    assert len(users.test) / len(users.served) == pytest.approx(0.2, abs=0.03)
    assert len(users.served) < len(users.scenario.rays.users)
    assert (users.targets(users.test).amax((1, 2)) == 1).all()
    y = users.scenario.rays.user_positions_m[users.served, 1]
    assert torch.isin(y[users.test], y[users.train]).any() == (split == "random")


def test_input_scale_does_not_depend_on_the_users():
    scales = {beam.BeamTask(rows=rows).users.scale for rows in ("1-5", "100-120")}
    (scale,) = scales
    assert scale == pytest.approx(299_792_458 / 28e9 / (4 * math.pi * 6) / 32)
    doubled = beam.BeamTask(rows="1-5", input_scale=2 * scale).users.inputs
    assert torch.allclose(doubled, beam.BeamTask(rows="1-5").users.inputs / 2, atol=1e-6)


class Oracle(nn.Module):
    """Knows the targets of one base station's test users; `shift` makes it pick wrongly."""

    def __init__(self, users, station, shift=0):
        super().__init__()
        self.keys = users.inputs[users.test]
        self.values = users.targets(users.test)[:, station].roll(shift, -1)

    def forward(self, x):
        return self.values[torch.cdist(x, self.keys).argmin(1)] + 0 * x.sum(1, keepdim=True)


def clean_row(task, model):
    return evaluate(task, model, [("none", 0.0, attacks.FGSM(eps=0.0))], samples=200).rows[0]


def test_metrics_of_an_oracle_and_of_a_constant_beam():
    task = beam.BeamTask(**SMALL, speed_mph=2000)
    assert isinstance(task, advmimo.Task)
    row = clean_row(task, Joint([Oracle(task.users, 0), Oracle(task.users, 1)]))
    assert (row["mse"], row["top1"], row["top3"], row["rate_ratio"]) == (0, 1, 1, 1)
    assert row["effective_rate"] == pytest.approx(row["genie_rate"] * (1 - 40e-2 / 14.45))
    assert row["exhaustive_effective_rate"] == pytest.approx(
        row["genie_rate"] * (1 - 16 * 40e-2 / 14.45)
    )
    assert row["eps_db"] is None

    wrong = clean_row(task, Joint([Oracle(task.users, 0), Oracle(task.users, 1, shift=4)]))
    assert wrong["top1_by_station"] == [1, 0]
    assert wrong["rate_ratio"] < 0.99

    networks = [nn.Sequential(linear(torch.zeros(16, 64))) for _ in range(2)]
    for network, mean in zip(networks, task.users.train_targets.mean(0), strict=True):
        network[0].bias.data = mean
    constant = clean_row(task, Joint(networks))
    for key in ("mse", "top1", "rate", "rate_ratio"):
        assert constant[key] == pytest.approx(constant[f"constant_{key}"])


@pytest.mark.parametrize("perturbation", ["joint", "separate"])
def test_each_user_is_scored_by_the_worse_objective(perturbation):
    task = beam.BeamTask(**SMALL, perturbation=perturbation)
    model = train_model(task, TrainingRun(recipe={"steps": 40, "batch_size": 128})).model
    test_set = task.test_set(model, Sampling(200))
    found = [
        attacks.pgd(test_set.threat.targets(model), test_set.x, aim.objective, eps=0.02, steps=5)
        for aim in test_set.aims(model)
    ]
    assert found[0].x_adv.ndim == (2 if perturbation == "joint" else 3)
    alone = [test_set.measure(Findings.of([result.x_adv], test_set.threat))[0] for result in found]
    both, x_adv = test_set.measure(Findings.of([result.x_adv for result in found], test_set.threat))
    assert both[RATE].value < min(row[RATE].value for row in alone)
    assert both[MSE].value >= max(row[MSE].value for row in alone)
    assert test_set.measure(Findings.of([x_adv], test_set.threat))[0][RATE].value == pytest.approx(
        both[RATE].value
    )


def test_paper_recipe_trains_batch_norm_that_runs_on_the_kernel(needs_kernels):
    task = beam.BeamTask(**SMALL, recipe="paper")
    recipe = task.training_setup.recipe(35_000, False)
    assert (recipe.steps, recipe.batch_size, recipe.optimiser) == (3500, 100, "rmsprop")
    assert recipe.rate_at(0) == recipe.rate_at(3499) == 0.25
    state = torch.get_rng_state()
    first, second = (train_model(task, TrainingRun(recipe=QUICK)).model for _ in range(2))
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(first.state_dict(), second.state_dict())
    assert [type(layer) for layer in first[0][:4]] == [
        nn.Linear,
        nn.BatchNorm1d,
        nn.ReLU,
        nn.Dropout,
    ]
    assert clean_row(task, first)["kernel"] == "loop"


def test_cache_key_covers_data_settings_and_version(tmp_path, monkeypatch):
    trained = []

    def use(run=None, **changes):
        def note(label, done, total):
            trained.append(done)

        trained.clear()
        cached_model(
            beam.BeamTask(**SMALL | changes), run or TrainingRun(recipe=QUICK), progress=note
        )
        return bool(trained)

    assert use()
    assert not use(speed_mph=10)
    assert use(target="rate")
    assert use(TrainingRun(recipe=QUICK, seed=1))
    rays, path = beam.load_scenario().rays, tmp_path / "copy.safetensors"
    ray_files.save_rays(path, rays, beam.load_recipe("street").users.shape[1])
    assert not use(scenario=str(path))
    louder = replace(rays, paths=rays.paths._replace(amplitude=2 * rays.paths.amplitude))
    ray_files.save_rays(path, louder, beam.load_recipe("street").users.shape[1])
    assert use(scenario=str(path))
    for file in (tmp_path / "cache").glob("*.safetensors"):
        file.write_bytes(b"damaged")
    assert use()
    monkeypatch.setattr(advmimo.experiments.training_run, "__version__", "99")
    assert use()


@pytest.mark.slow
def test_two_processes_share_the_cache():
    program = (
        "from advmimo.experiments import TrainingRun, cached_model\n"
        "from advmimo.tasks.beam import BeamTask\n"
        "report = lambda label, done, total: print('trained') if done == 0 else None\n"
        "run = TrainingRun(recipe={'steps': 30, 'batch_size': 64})\n"
        f"model = cached_model(BeamTask(**{SMALL}), run, progress=report).model\n"
        "print(model[0][0].weight.sum().item())"
    )
    started = [
        subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) for _ in "ab"
    ]
    short, long = sorted((process.communicate()[0].split() for process in started), key=len)
    assert long == [b"trained", *short]


def test_train_then_attack(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    out = str(tmp_path / "m.safetensors")
    train = ["train", "--task=beam", *SMALL_OPTIONS, "--steps=60", "--batch-size=256"]
    assert main([*train, "--out", out]) == 0
    capsys.readouterr()
    command = ["attack", "--task", "beam", "--model", out, "--samples", "150", "--steps", "10"]
    assert main([*command, "--eps", "-20dB", "--json"]) == 0
    noise, fgsm, _, pgd = json.loads(capsys.readouterr().out)["rows"]
    assert pgd["eps"] == pytest.approx(0.1 * pgd["input_rms"])
    assert pgd["eps_db"] == pytest.approx(-20)
    assert pgd["eps_noise_db"] == pytest.approx(
        20 * math.log10(pgd["eps"] * pgd["input_scale"]) + 152.1, abs=0.02
    )
    assert pgd["rate"] < fgsm["rate"] < noise["rate"]
    assert pgd["clean_rate"] > pgd["constant_rate"]
    assert main([*command, "--speed-mph", "10"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= 80
    assert (
        sum(
            line.startswith(("no attack", "genie", "exhaustive", "constant beam")) for line in lines
        )
        == 4
    )
    assert main([*command, "--split", "area"]) == 1
    assert "trained with split random, not area" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"scenario": "o1_60"}, "give the folder of your download"),
        ({"scenario": "."}, "is no DeepMIMO scenario"),
        ({"rows": "3"}, "write rows like 100-300"),
        ({"base_stations": "3"}, "the valid ones are 1 to 2"),
        ({"bandwidth_hz": 0.5}, "write 0.5 GHz as 0.5e9"),
        ({"preset": "o9"}, "unknown preset"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(InputError, match=message):
        beam.BeamTask(**settings).users  # noqa: B018
