"""Choices are taken in any letter case, and are recorded in one."""

from dataclasses import fields
from pathlib import Path

import pytest
import torch

from advmimo import attacks
from advmimo.experiments import AttackRun, open_subject, paper_study, parse_study, run_attacks
from advmimo.io import save_checkpoint
from advmimo.tasks import beam, power
from advmimo.training import Recipe


@pytest.mark.parametrize("kind", [power.PowerTask, beam.BeamTask])
def test_every_setting_with_choices(kind):
    settings = {each.name: each.metadata["choices"] for each in fields(kind.settings_type)}
    assert sum(map(bool, settings.values())) >= 4
    for name, choices in settings.items():
        for choice in choices:
            needs = {"threat": "over_the_air"} if name == "knowledge" else {}
            if name == "links" or (kind is power.PowerTask and choice.startswith("db")):
                needs = {"inputs": "fading"}
            if kind is beam.BeamTask and name in ("inputs", "scaling", "targets_are"):
                needs = {"data": ["x.npy", "y.npy"], "inputs": "positions"}
            typed, plain = ({**needs, name: each} for each in (choice.upper(), choice))
            assert kind(**typed) == kind(**plain)


def test_command_line(run):
    line = (
        "attack --task {} --precoder {} --arch model1 --surrogate {} --attack {} --norm {} "
        "--eps {} --backend {} --device {} --samples 5 --json"
    )
    typed = run(line.format("Power", "M-MMSE", "Model2", "MI-FGSM", "L2", "5M", "Torch", "CPU"))
    plain = run(line.format("power", "mmmse", "model2", "mi_fgsm", "l2", "5m", "torch", "cpu"))
    assert typed["rows"] == plain["rows"]
    for key in ("task", "precoder", "attacks", "norm", "backend", "device"):
        assert typed["settings"][key] == plain["settings"][key]


def test_study():
    text = 'task = "{}"\nsplit = "{}"\nattack = "{}"\nnorm = "{}"\ndefense = "{}"'
    typed = parse_study(text.format("BEAM", "Area", "PGD", "L2", "Adversarial"))
    plain = parse_study(text.format("beam", "area", "pgd", "l2", "adversarial"))
    assert (typed.task, typed.points) == (plain.task, plain.points)
    assert paper_study("Power").points == paper_study("power").points


def test_python(tmp_path):
    typed = AttackRun(task="Power", attacks=["FGSM"], norm="L2", backend="Torch", samples=5)
    settings = run_attacks(typed).settings
    assert (settings["task"], settings["norm"], settings["backend"]) == ("power", "l2", "torch")
    assert attacks.PGD(eps=1, norm="L2", backend="Torch").norm == "l2"
    assert Recipe(steps=1, batch_size=1, optimiser="Adam").optimiser == "adam"
    drops, model = power.load_test_drops(), power.load_networks("Model1", "MMMSE")
    assert torch.equal(drops.powers_mw("MMMSE"), drops.powers_mw("mmmse"))
    solved = [power.optimal_powers(drops.positions_m[:1], p, 2, antennas=4) for p in ("MR", "mr")]
    assert torch.equal(*solved)
    save_checkpoint(tmp_path / "m.safetensors", model, {"settings": {"arch": "model1"}})
    assert (
        open_subject("POWER", {"arch": "MODEL1"}, tmp_path / "m.safetensors").task.settings.arch
        == "model1"
    )
    task = beam.BeamTask(rows="1-1")
    assert task.threat_model.parse("-20DB", "L2") == task.threat_model.parse("-20dB", "l2")
    assert beam.load_recipe("Room") == beam.load_recipe("room")


def test_folder_keeps_its_name_though_it_spells_a_shipped_scenario(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert beam.BeamTask(scenario="Street-Blocked").settings.scenario == "street_blocked"
    Path("Street-Blocked").mkdir()
    assert beam.BeamTask(scenario="Street-Blocked").settings.scenario == "Street-Blocked"
