"""The networks that ship are what the default settings train, and serve no other settings."""

import json
from dataclasses import asdict

import pytest
import torch

from advmimo import InputError
from advmimo.experiments import TrainingRun, default_model, parse_study, plan_for, run_sweep
from advmimo.experiments.sweeps import jobs
from advmimo.io.checkpoints import load_checkpoint
from advmimo.settings import stored_settings
from advmimo.tasks import beam
from advmimo.tasks.beam.pretrained import FILE, pretrained_file
from advmimo.tasks.beam.settings import Settings

OTHER_WEIGHTS = {
    "scenario": "room",
    "antennas_y": 16,
    "beams": 256,
    "tilt_deg": 1.0,
    "paths": 4,
    "rows": "1-100",
    "base_stations": "1",
    "inputs": "positions",
    "input_scale": 1e-6,
    "target": "rate",
    "split": "area",
    "recipe": "paper",
    "data": ["x.npy", "y.npy"],
}
SAME_WEIGHTS = {
    "speed_mph": 10.0,
    "perturbation": "separate",
    "budget_against": "user",
    "threat": "over_the_air",
}


def as_stored(value):
    return json.loads(json.dumps(value))


def test_it_belongs_to_the_default_settings():
    task = beam.BeamTask()
    (plan, source), shipped = plan_for(task, TrainingRun()), load_checkpoint(FILE)
    model, info = shipped.model, shipped.info
    assert info["settings"] == as_stored(stored_settings(task.settings))
    assert info["recipe"] == as_stored(asdict(plan.recipe))
    assert (info["seed"], info["defenses"], info["privacy"]) == (0, [], None)
    assert info["advmimo"]
    assert info["data"]["records"] == len(plan.records.inputs)
    assert info["data"]["split"] == source["split"]
    assert info["data"]["input_rms"] == pytest.approx(source["input_rms"], rel=1e-5)
    assert [each.shape for each in model.parameters()] == [
        each.shape for each in plan.network.parameters()
    ]
    # Other inputs, targets or users would leave it no better on these than on the test users.
    users = task.users
    with torch.no_grad():
        trained, tested = (
            (model(users.inputs[rows]) - users.targets(rows)).square().mean()
            for rows in (users.train[:2000], users.test[:2000])
        )
    assert trained < 0.97 * tested < 5e-4


def test_the_first_attack_trains_nothing(run, tmp_path):
    (row,) = run("attack --task beam --attack fgsm --json")["rows"]
    assert row["clean_rate_ratio"] == pytest.approx(0.98, abs=0.003)
    assert not list(tmp_path.glob("cache/*"))


@pytest.mark.parametrize(("name", "value"), [*OTHER_WEIGHTS.items(), *SAME_WEIGHTS.items()])
def test_which_settings_it_serves(name, value):
    assert pretrained_file(Settings(**{name: value})) == (FILE if name in SAME_WEIGHTS else None)


def test_a_subclass_may_train_otherwise_and_does_not_get_it():
    class Own(beam.BeamTask):
        pass

    assert beam.BeamTask().model_source.pretrained() == FILE
    assert Own().model_source.pretrained() is None


def test_each_caller_gets_a_model_of_its_own():
    next(default_model(beam.BeamTask()).parameters()).data.zero_()
    assert next(default_model(beam.BeamTask()).parameters()).any()


@pytest.mark.slow
def test_a_study_takes_it_for_the_undefended_model_of_seed_0_alone(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise InputError("trained")

    monkeypatch.setattr(jobs, "train_defended", refuse)
    study = parse_study(
        'task = "beam"\nattack = "fgsm"\neps = 0.01\nsamples = 20\nmap = false\n'
        'seed = [0, 1]\ndefense = ["none", "adversarial"]'
    )
    results = run_sweep(study, tmp_path / "out", workers=1)
    (row,), (file,) = results["rows"], (tmp_path / "out" / "models").iterdir()
    assert (row["seed"], row["defense"], row["training_records"]) == (0, None, 16_016)
    assert [each["error"] for each in results["failures"]] == ["trained"] * 3
    assert file.read_bytes() == FILE.read_bytes()
