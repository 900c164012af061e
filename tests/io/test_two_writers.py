"""Of two jobs for one file, the second is refused, and no finished work is replaced."""

import errno
import os

import pytest
import safetensors

from advmimo import InputError
from advmimo.experiments import TrainingRun, parse_study, run_sweep, train_model
from advmimo.io import load_checkpoint
from advmimo.io.destinations import reserved
from advmimo.report import report_file
from advmimo.report.writing import reserved_report
from advmimo.tasks import beam, power
from advmimo.tasks.beam import tracing

TASK = beam.BeamTask(rows="40-44", antennas_y=2, antennas_z=2, used_subcarriers=4)
STUDY = """
task = "beam"
rows = "40-44"
antennas_y = 2
antennas_z = 2
used_subcarriers = 4
training_steps = 2
batch_size = 32
samples = 10
attack = "fgsm"
"""
BEAM = "--task beam --rows 40-44 --antennas-y 2 --antennas-z 2 --used-subcarriers 4"
ATTACK = "--arch model1 --samples 2"


def brief(seed):
    return TrainingRun(recipe={"steps": 2, "batch_size": 8}, seed=seed)


@pytest.mark.parametrize("overwrite", [False, True])
def test_second_training_is_refused_while_the_first_runs(tmp_path, overwrite):
    out, refusals = tmp_path / "new" / "m.safetensors", []

    def train_another(*_):
        with pytest.raises(InputError, match="another run is writing") as refusal:
            train_model(TASK, brief(2), out, overwrite=overwrite)
        refusals.append(refusal)

    train_model(TASK, brief(1), out, progress=train_another)
    assert refusals
    assert load_checkpoint(out).info["seed"] == 1
    assert list(out.parent.iterdir()) == [out]


def test_file_that_appears_during_training_stays_and_so_does_the_model(tmp_path):
    out = tmp_path / "m.safetensors"
    with pytest.raises(InputError, match=r"result is in .*m\.new-1\.safetensors"):
        train_model(TASK, brief(1), out, progress=lambda *_: out.write_text("mine"))
    assert out.read_text() == "mine"
    assert load_checkpoint(tmp_path / "m.new-1.safetensors").info["seed"] == 1


@pytest.mark.parametrize(
    "line",
    [
        f"train {BEAM} --steps 1 --out",
        "train --arch model1 --defense projection --out",
        "simulate --cells 2 --users 2 --antennas 2 --drops 1 --out",
        "trace room --out",
        f"attack {ATTACK} --save",
    ],
    ids=lambda line: line[:14],
)
def test_every_command_leaves_a_reserved_file_alone(run, tmp_path, line):
    (tmp_path / "link.safetensors").symlink_to("taken.safetensors")
    with reserved(tmp_path / "link.safetensors", overwrite=False):
        assert "another run is writing" in run(f"{line} taken.safetensors --overwrite", status=1)
    assert not (tmp_path / "taken.safetensors").exists()


@pytest.mark.parametrize(
    "line",
    [f"attack {ATTACK} --report", f"certify {ATTACK} --report", "sweep study.toml --out"],
    ids=lambda line: line.split()[0],
)
def test_every_command_leaves_a_reserved_report_alone(run, tmp_path, line):
    (tmp_path / "study.toml").write_text(STUDY)
    with reserved_report(tmp_path / "out"):
        assert "is writing out" in run(f"{line} out", status=1)
    assert not (tmp_path / "out").exists()


def test_report_cannot_put_old_results_over_a_running_sweeps(tmp_path):
    refusals = []

    def report(*_):
        with pytest.raises(InputError, match="another run is writing") as refusal:
            report_file(tmp_path)
        refusals.append(refusal)

    run_sweep(parse_study(STUDY), tmp_path, workers=1, progress=report)
    assert refusals


def test_dataset_that_is_replaced_while_it_is_extended_stays(tmp_path):
    out, system = tmp_path / "d.safetensors", power.System(cells=2, users=2, antennas=2)
    power.simulate(2, out, system=system, realisations=2)
    with pytest.raises(InputError, match="another program"):
        power.simulate(
            3, out, system=system, realisations=2, progress=lambda *_: out.write_text("mine")
        )
    assert out.read_text() == "mine"
    assert len(power.load_dataset(tmp_path / "d.new-1.safetensors")) == 3


def contents(folder):
    files = [*folder.glob("models/*"), *folder.glob("runs/*/*")]
    return {file: file.read_bytes() for file in files}


def test_sweep_keeps_all_when_a_read_fails(tmp_path, monkeypatch):
    def fail(path, *options, real=safetensors.safe_open):
        if tmp_path in path.parents:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return real(path, *options)

    run_sweep(parse_study(STUDY), tmp_path, workers=1)
    before, more = contents(tmp_path), parse_study(STUDY + "eps = [0.01, 0.02]")
    with monkeypatch.context() as patch:
        patch.setattr(safetensors, "safe_open", fail)
        results = run_sweep(more, tmp_path, workers=1)
    assert [row["eps"] for row in results["rows"]] == [0.01]
    assert os.strerror(errno.EIO) in results["failures"][0]["error"]
    assert contents(tmp_path) == before
    assert len(run_sweep(more, tmp_path, workers=1)["rows"]) == 2


@pytest.mark.slow
def test_damaged_private_model_is_trained_again_only_once_it_is_deleted(tmp_path):
    study = STUDY + "privacy_eps = 1\n"
    (row,) = run_sweep(parse_study(study), tmp_path, workers=1)["rows"]
    (tmp_path / row["checkpoint"]).write_text("cut short")
    before, more = contents(tmp_path), parse_study(study + "eps = [0.01, 0.02]")
    (failure,) = run_sweep(more, tmp_path, workers=1)["failures"]
    assert "privacy budget again" in failure["error"]
    assert contents(tmp_path) == before

    (old_run,) = (content for file, content in before.items() if file.suffix == ".json")
    (tmp_path / row["checkpoint"]).unlink()
    again = run_sweep(more, tmp_path, workers=1)["rows"]
    assert again[0]["clean_mse"] == again[1]["clean_mse"] != row["clean_mse"]
    assert old_run in contents(tmp_path).values()


def test_unfinished_trace_is_known_by_its_scenes_files(tmp_path):
    (tmp_path / "scene.xml").write_text('<scene><include filename="part.xml"/></scene>')
    shape = '<shape type="ply"><string name="filename" value="wall.ply"/></shape>'
    (tmp_path / "part.xml").write_text(f"<scene>{shape}</scene>")
    digests = []
    for mesh in ("one", "other", "one"):
        (tmp_path / "wall.ply").write_text(mesh)
        digests.append(tracing._scene_digests(tmp_path / "scene.xml", set()))
    assert digests[0] == digests[2] != digests[1]
