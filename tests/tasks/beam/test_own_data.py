"""Labels, measured powers, codebooks and budgets, on a user's arrays."""

from pathlib import Path

import numpy as np
import pytest
import scipy.io
import torch
from torch import nn

from advmimo import attacks
from advmimo.errors import InputError
from advmimo.experiments.evaluation import evaluate
from advmimo.experiments.subjects import open_subject
from advmimo.io import load_model
from advmimo.tasks import beam
from tests.io.test_state_dicts import Drone

RANDOM = np.random.default_rng(0)
WEIGHTS = RANDOM.normal(size=(10, 12))
INPUTS = RANDOM.normal(0, 0.1, (200, 12)) * np.logspace(0, -1, 200)[:, None]
POWERS_DB = -70 + 30 * INPUTS @ WEIGHTS.T
LABELS = POWERS_DB.argmax(1)


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def files(targets, inputs=INPUTS):
    np.savez("d.npz", x=inputs, y=targets)
    return ["d.npz:x", "d.npz:y"]


def network(layer=None):
    layer = layer or nn.Linear(12, 10, bias=False)
    layer.weight.data = torch.tensor(WEIGHTS).float().view_as(layer.weight)
    return layer


def attacked(data, model=None, eps=0.01, norm="linf", **settings):
    task, joint, _ = open_subject(
        "beam", {"data": data, "split": "all"} | settings, model or network()
    )
    pgd = attacks.PGD(eps=task.threat_model.parse(eps, norm), norm=norm, steps=3)
    return evaluate(task, joint, [("pgd", pgd)], keep_inputs=True)


@pytest.mark.parametrize(
    ("targets", "kind"),
    [
        (POWERS_DB, "auto"),
        (POWERS_DB + 100, "db"),
        (10 ** (POWERS_DB / 10), "auto"),
        (10 ** (POWERS_DB / 10 + 10), "linear"),
    ],
)
def test_powers_in_any_unit_give_the_loss_in_db(targets, kind):
    evaluation = attacked(files(targets), targets_are=kind)
    (row,), kept = evaluation.rows, evaluation.inputs
    clean, chosen = (each.double().numpy() @ WEIGHTS.T for each in (kept["x"], kept["x_adv"][0]))
    lost = 30 * (clean.max(1) - clean[np.arange(200), chosen.argmax(1)])
    assert row["power_lost_db"] == pytest.approx(lost.mean(), rel=1e-4)
    assert row["power_lost_db"] > 0.5
    assert row["clean_power_lost_db"] == 0


@pytest.mark.parametrize("first", [0, 1])
def test_labels_give_an_accuracy_and_no_power(first):
    (row,) = attacked((INPUTS, LABELS + first), first_beam=first).rows
    assert row["clean_accuracy"] == 1 > row["accuracy_high"]
    assert row["constant_accuracy"] == pytest.approx(np.bincount(LABELS).max() / 200)
    assert not {"power_lost_db", "gain_ratio", "mse"} & row.keys()


def test_labels_that_may_count_from_1_are_never_guessed():
    inner = (LABELS > 0) & (LABELS < 9)
    assert attacked(files(LABELS[inner], INPUTS[inner])).rows[0]["clean_accuracy"] == 1
    with pytest.raises(InputError, match="0% of users if they count from 0 and 100% if from 1"):
        attacked(files(LABELS[inner] + 1, INPUTS[inner]))


@pytest.mark.parametrize(
    ("targets", "settings", "message"),
    [
        (LABELS + 1, {}, "from 1 to 10, .* 0 to 9; if they count from 1, give --first-beam 1"),
        (LABELS + 0.5, {}, "a label must be a beam's number"),
        (LABELS, {"beams": 16}, "width is 10, but there are 16 beams; .* --beams 10"),
        (POWERS_DB + 100, {}, "give --targets-are linear, db or labels"),
        (POWERS_DB, {"beams": 4}, "10 powers a sample, which is no multiple of --beams 4"),
        (POWERS_DB[:, :9], {}, "width is 10, but there are 9 beams"),
        (np.where(POWERS_DB > -50, -9999, POWERS_DB), {}, "within ±300 dB, but sample"),
        (LABELS[1:], {}, "must hold the same samples"),
    ],
)
def test_wrong_targets_are_named(targets, settings, message):
    with pytest.raises(InputError, match=message):
        attacked(files(targets), **settings)


def test_base_stations_are_told_from_the_data_or_asked_for():
    both = np.stack([POWERS_DB, POWERS_DB[:, ::-1] - 20], 1)
    users = beam.BeamTask(data=files(both)).users
    assert (users.stations, users.beams) == (2, 10)
    assert (users.all_targets.amax(-1) == 1).all()
    with pytest.raises(InputError, match="2 base stations' side by side; give --beams 10"):
        _ = beam.BeamTask(data=files(users.all_targets.flatten(1))).users
    with pytest.raises(InputError, match="10 base stations with 2 beams"):
        _ = beam.BeamTask(data=files(both.transpose(0, 2, 1))).users


def test_inputs_of_several_axes_reach_a_convolution_also_from_matlab():
    cubes = INPUTS.reshape(-1, 3, 4)
    scipy.io.savemat("d.mat", {"x": np.moveaxis(cubes, 0, -1), "y": LABELS[None]})
    model = nn.Sequential(network(nn.Conv1d(3, 10, 4, bias=False)), nn.Flatten())
    (flat,) = attacked(files(LABELS, cubes)).rows
    for data in (files(LABELS, cubes), ["d.mat:x", "d.mat:y"]):
        (row,) = attacked(data, model).rows
        assert (row["clean_accuracy"], row["accuracy"]) == (1, flat["accuracy"])


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_db_is_against_the_mean_power_or_each_users_own(norm):
    for budget_against in ("all", "user"):
        evaluation = attacked(
            files(POWERS_DB), eps="-20dB", norm=norm, budget_against=budget_against
        )
        x, (x_adv,) = evaluation.inputs["x"], evaluation.inputs["x_adv"]
        power = x.square().mean(1) if budget_against == "user" else x.square().mean()
        ratios = (x_adv - x).square().mean(1) / power
        assert ratios.max() < 0.01001
        assert ratios.quantile(0.75) == pytest.approx(0.01, rel=0.01)
        assert evaluation.rows[0]["eps_db"] == pytest.approx(-20)


def test_a_scenarios_codebook_can_have_any_size():
    small = {"rows": "40-41", "antennas_y": 4, "antennas_z": 2, "used_subcarriers": 8}
    task = beam.BeamTask(beams=10, **small)
    users = task.users
    channels = users.scenario.channels(antennas_y=4, antennas_z=2, used_subcarriers=8)
    channels = channels[:, users.served[:5]]
    gains = (channels.mH @ beam.codebook(task)).abs().square().mean(-2).transpose(0, 1)
    expected = gains / gains.amax(-1, keepdim=True)
    assert expected.shape == (5, 2, 10)
    torch.testing.assert_close(users.targets(torch.arange(5)), expected, atol=1e-4, rtol=0)
    with pytest.raises(InputError, match="--beams 9 must be a multiple"):
        _ = beam.BeamTask(beams=9, **small).users


@pytest.mark.slow
def test_the_drone_network_keeps_what_a_grid_leaves(reference_data):
    folder = reference_data / "networks/drone"
    lines = (folder / "scenario23_pos_beam_test.csv").read_text().splitlines()
    Path("d.csv").write_text("\n".join(lines[:101]))
    model = load_model(folder / "2-layer_nn_beam_pred", Drone)
    (row,) = attacked(["d.csv:unit2_pos", "d.csv:unit1_beam"], model, eps=0.003).rows
    assert (row["clean_accuracy"], row["accuracy"]) == pytest.approx((0.54, 0.46))
