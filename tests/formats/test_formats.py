"""What each release stored still opens, with the meaning that it had."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

import advmimo
from advmimo.experiments import load_results, load_study
from advmimo.io import load_checkpoint, save_checkpoint
from advmimo.io.checkpoints import FORMAT
from advmimo.report import write_report
from advmimo.tasks import beam, power
from advmimo.training import train
from tests.formats.make import ERROR, Deciding, small_plan

RELEASES = sorted(file.parent for file in Path(__file__).parent.glob("*/expected.json"))
SINCE_0_2 = pytest.mark.parametrize(
    "release", [each for each in RELEASES if each.name != "0.1.0"], ids=lambda folder: folder.name
)


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def expected(release):
    return json.loads((release / "expected.json").read_text())


def assert_close(actual, expected, **tolerances):
    torch.testing.assert_close(actual, torch.tensor(expected, dtype=actual.dtype), **tolerances)


@pytest.mark.skipif(".dev" in advmimo.__version__, reason="samples are stored at a release")
def test_this_version_has_its_samples():
    assert advmimo.__version__ in [folder.name for folder in RELEASES]


def test_checkpoint(release, expected):
    loaded, known = load_checkpoint(release / "checkpoint.safetensors"), expected["checkpoint"]
    assert_close(loaded.model(torch.tensor(known["x"])), known["outputs"])
    assert loaded.info == known["info"]


def test_checkpoint_is_the_same_after_it_is_stored_anew(release, tmp_path):
    old = load_checkpoint(release / "checkpoint.safetensors")
    save_checkpoint(tmp_path / "m.safetensors", old.model, old.info)
    new = load_checkpoint(tmp_path / "m.safetensors")
    assert (repr(new.model), new.info) == (repr(old.model), old.info)
    assert all(layer in repr(new.model) for layer in ("BatchNorm1d(4", "Dropout(p=0.1"))
    torch.testing.assert_close(new.model.state_dict(), old.model.state_dict(), rtol=0, atol=0)


@SINCE_0_2
@pytest.mark.parametrize(("stored_as", "model_class"), [("graph", None), ("weights", Deciding)])
def test_checkpoint_of_any_module(release, expected, stored_as, model_class):
    model = load_checkpoint(release / f"{stored_as}.safetensors", model_class).model
    assert_close(model(torch.tensor(expected["modules"]["x"])), expected["modules"][stored_as])


def test_version_1_keeps_a_layer_frozen():
    with FORMAT.read(power.shipped.FOLDER / "model1_mr.safetensors") as (header, _):
        assert header["format_version"] == 1
    *trained, weight, bias = power.load_networks("model1", "mr")[0].parameters()
    assert all(each.requires_grad for each in trained)
    assert not weight.requires_grad
    assert not bias.requires_grad


def test_dataset(release, expected):
    loaded = power.load_dataset(release / "dataset.safetensors")
    assert loaded.header() == expected["dataset"]["header"]
    assert {k: v.tolist() for k, v in loaded.tensors.items()} == expected["dataset"]["tensors"]


def test_scenario(release, expected):
    loaded = beam.load_scenario(release / "scenario.safetensors")
    channels = loaded.channels(antennas_y=2, antennas_z=2, used_subcarriers=2)
    scale = float(channels.abs().max())
    known = expected["scenario"]
    assert_close(torch.view_as_real(channels), known["channels"], rtol=0, atol=1e-4 * scale)
    assert loaded.rays.user_positions_m.tolist() == known["users"]


def test_training_resumes(release, expected, tmp_path):
    state, steps = Path(shutil.copy(release / "state.safetensors", tmp_path)), []
    model = train(small_plan(), state_file=state, progress=lambda _, done, __: steps.append(done))
    assert steps == [10, 20]
    assert_close(model.weight.detach(), expected["training_state"])


def test_results_inputs_and_study(release, expected, tmp_path):
    known = expected["results"]
    for name, key in [
        ("attack.json", "attack"),
        ("inputs.safetensors", "attack"),
        ("sweep.json", "sweep"),
    ]:
        results = load_results(release / name)
        assert [row["sum_se"] for row in results["rows"]] == known[key]
    assert f"{known['sweep'][0]:.2f}" in write_report(results, tmp_path).read_text("utf-8")
    x_adv = safetensors.torch.load_file(release / "inputs.safetensors")["x_adv"]
    assert x_adv[0, 0, 0].tolist() == known["x_adv"]
    assert len(load_study(release / "study.toml").points) == len(known["sweep"])


@SINCE_0_2
def test_results_of_a_users_task_keep_its_metric(release, expected, tmp_path):
    page = write_report(load_results(release / "own_task.json"), tmp_path).read_text("utf-8")
    assert ERROR.name in page
    assert f"{expected['own_results']:.3f}" in page
