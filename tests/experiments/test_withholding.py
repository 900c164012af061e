"""No position, map or path comes out of a private model's checkpoint or run unless asked for."""

import json
import shutil
from pathlib import Path

import pytest

from advmimo import attacks, defenses
from advmimo.experiments import (
    AttackRun,
    CertifyRun,
    TrainingRun,
    attack_run,
    evaluate,
    parse_study,
    run_attacks,
    run_certify,
    run_sweep,
    train_model,
)
from advmimo.io import load_model
from advmimo.results import curves
from advmimo.tasks import beam, power

SECRET = "hospital"
RADIO = {"rows": "1-20", "antennas_y": 2, "antennas_z": 2, "used_subcarriers": 4}
PRIVATE = TrainingRun(
    recipe={"steps": 2, "batch_size": 32}, defenses=[defenses.DifferentialPrivacy(1)]
)


@pytest.fixture(scope="module", autouse=True)
def _any_noise():
    """Finding the right noise takes seconds, and changes nothing that is tested here."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(defenses.privacy, "calibrate", lambda epsilon, *_: (1.0, epsilon))
        yield


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A user's rays, and a private model of them."""
    folder = tmp_path_factory.mktemp("own")
    rays, model = folder / f"{SECRET}.safetensors", folder / "dp.safetensors"
    shutil.copy(beam.scenario.FOLDER / "room.safetensors", rays)
    train_model(beam.BeamTask(scenario=str(rays), **RADIO), PRIVATE, model)
    return str(rays), str(model)


def disclosed(results):
    text = json.dumps(results)
    return {"map": "positions_m" in text, "path": SECRET in text}


def test_checkpoint_names_no_file(files, tmp_path):
    data, out = tmp_path / f"{SECRET}.safetensors", tmp_path / "m.safetensors"
    power.load_test_drops().select(slice(500)).save(data)
    train_model(power.PowerTask(arch="model1", data=data), PRIVATE, out)
    for model in (Path(files[1]), out):
        assert SECRET.encode() not in model.read_bytes()


def test_private_model_is_never_tested_on_the_default_data_instead(run, files):
    assert "give --scenario" in run(f"attack --task beam --model {files[1]}", status=1)


@pytest.mark.parametrize("disclose", [False, True])
def test_results_of_attack_certify_and_evaluate(files, disclose, monkeypatch):
    rays, model = files
    # The undefended model beside it would take a minute to train.
    monkeypatch.setattr(attack_run, "default_model", lambda *_, **__: load_model(model))
    shared = {"task": "beam", "task_settings": {"scenario": rays}, "model": model, "samples": 1}
    attacked = run_attacks(AttackRun(attacks="fgsm", disclose=disclose, **shared), keep_inputs=True)
    options = {"samples": 5, "keep_inputs": True, "disclose": disclose}
    for evaluation in (
        attacked,
        run_certify(CertifyRun(disclose=disclose, eps=0, **shared), keep_inputs=True),
        evaluate(attacked.task, load_model(model), [("fgsm", attacks.FGSM(eps=0.1))], **options),
    ):
        assert disclosed(evaluation.as_json()) == {"map": disclose, "path": disclose}


def test_private_checkpoint_that_has_lost_its_suffix(files, tmp_path, monkeypatch):
    rays, model = files[0], shutil.copy(files[1], tmp_path / "best")
    monkeypatch.setattr(attack_run, "default_model", lambda *_, **__: load_model(model))
    shared = {"task": "beam", "task_settings": {"scenario": rays}, "model": model, "samples": 5}
    attacked = run_attacks(AttackRun(attacks="fgsm", **shared), keep_inputs=True)
    text = f"task = 'beam'\nattack = 'fgsm'\nsamples = 5\nscenario = '{rays}'\nmodel = 'best'"
    swept = run_sweep(parse_study(text, tmp_path), tmp_path / "out", workers=1)
    for results in (attacked.as_json(), swept):
        assert len(results["rows"]) == 1
        assert disclosed(results) == {"map": False, "path": False}


def test_report_and_saved_inputs_of_a_private_model(run, files, tmp_path, monkeypatch):
    rays, model = files
    monkeypatch.setattr(attack_run, "default_model", lambda *_, **__: load_model(model))
    monkeypatch.setattr(curves, "curves", lambda _: ())
    line = f"attack --task beam --model {model} --scenario {rays} --attack fgsm --samples 5"
    run(f"{line} --report out --save inputs.safetensors")
    assert not list(tmp_path.glob("out/figures/*"))
    for file in [*tmp_path.glob("out/*"), tmp_path / "inputs.safetensors"]:
        assert SECRET.encode() not in file.read_bytes()


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("model = '{model}'", {"map": False, "path": False}),
        ("privacy_eps = 1\ntraining_steps = 2\nbatch_size = 32", {"map": False, "path": False}),
        ("model = '{model}'\nmap = true", {"map": True, "path": False}),
        ("model = '{model}'\ndisclose = true", {"map": False, "path": True}),
    ],
)
def test_results_of_a_sweep(files, tmp_path, lines, expected):
    rays, model = files
    study = f"task = 'beam'\nattack = 'fgsm'\nsamples = 5\nscenario = ['{rays}', '{rays}.gone']\n"
    study += "".join(f"{key} = {value!r}\n" for key, value in RADIO.items())
    results = run_sweep(parse_study(study + lines.format(model=model)), tmp_path, workers=1)
    assert disclosed(results) == expected
    (row,), (failure,) = results["rows"], results["failures"]
    assert row["scenario"] != failure["scenario"]
    for file in [*tmp_path.glob("models/*"), *tmp_path.glob("runs/*/*")]:
        assert SECRET.encode() not in file.read_bytes()
