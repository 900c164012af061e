"""Someone else's networks: their precoder, their order, and how they take their input."""

import numpy as np
import pytest
import torch
from torch import nn

from advmimo import InputError, Joint, attacks
from advmimo.experiments import evaluate, open_subject
from advmimo.graph.weights import affine, linear
from advmimo.io import load_checkpoint, load_model, save_checkpoint
from advmimo.tasks import power
from advmimo.tasks.power.user_data import flat_positions

QUICK = "--samples 20 --attack fgsm --json"
FGSM = [("fgsm", 0.1, attacks.FGSM(eps=0.1))]


def as_files(networks, before=()):
    """As --model options."""
    for index, network in enumerate(networks):
        save_checkpoint(f"n{index + 1}.safetensors", nn.Sequential(*before, *network))
    return " ".join(f"--model n{index + 1}.safetensors" for index in range(len(networks)))


def shipped(precoder, order=(1, 2, 3, 4)):
    networks = power.load_networks("model1", precoder)
    return [networks[cell - 1] for cell in order]


@pytest.mark.parametrize(
    ("precoder", "other"), [pytest.param("mr", "mmmse", marks=pytest.mark.slow), ("mmmse", "mr")]
)
def test_precoder_is_found_and_stored(run, caplog, precoder, other):
    models = as_files(shipped(precoder))
    found = run(f"attack {models} {QUICK}")
    expected = run(f"attack --arch model1 --precoder {precoder} {QUICK}")
    assert found["settings"]["precoder"] == precoder
    assert ("Taking --precoder mmmse" in caplog.text) == (precoder == "mmmse")
    assert found["rows"] == expected["rows"]
    wrong = f"trained with precoder {precoder}, not {other}"
    assert wrong in run(f"attack {models} --precoder {other}", 1)
    run(f"train {models} --defense projection --out p.safetensors")
    assert load_checkpoint("p.safetensors").info["settings"]["precoder"] == precoder
    for model in (Joint(shipped(precoder)), power.load_networks("model1", precoder)):
        with pytest.raises(InputError, match=wrong):
            evaluate(power.PowerTask(precoder=other), model, FGSM, samples=5)


@pytest.mark.slow
def test_precoder_that_0_1_0_stored_wrongly_is_put_right(run):
    info = {"advmimo": "0.1.0", "settings": {"precoder": "mr"}, "defenses": ["BackOff(1.0)"]}
    save_checkpoint("old.safetensors", Joint(shipped("mmmse")), info)
    for given in ({}, {"precoder": "mmmse"}):
        assert open_subject("power", given, "old.safetensors").task.settings.precoder == "mmmse"
    run("train --model old.safetensors --defense projection --out p.safetensors")
    assert load_checkpoint("p.safetensors").info["settings"]["precoder"] == "mmmse"


def mixed(share):
    """Networks whose powers are partly those for MR, and for the rest those for M-MMSE."""

    class Mixed(nn.Module):
        def __init__(self, ones, others):
            super().__init__()
            self.ones, self.others = ones, others

        def forward(self, x):
            return share * self.ones(x) + (1 - share) * self.others(x)

    return Joint(map(Mixed, shipped("mr"), shipped("mmmse")))


def test_precoder_is_asked_for_where_the_fit_only_leans():
    task, leaning = power.PowerTask(), mixed(0.4)
    with pytest.raises(InputError, match="give --precoder"):
        task.fitted_to(leaning, [])
    assert task.fitted_to(leaning, ["precoder"]).settings.precoder == "mr"


@pytest.mark.parametrize(
    ("order", "message"),
    [
        ((1, 3, 2, 4), "n2.safetensors is given for cell 2, but its powers are those of cell 3"),
        ((2, 3, 4, 1), "in the order 4, 1, 2, 3"),
        ((1, 1, 1, 1), "n2.safetensors is given for cell 2, but its powers are those of cell 1"),
    ],
)
def test_cells_out_of_order_are_named(run, order, message):
    assert message in run(f"attack {as_files(shipped('mr', order))}", 1)


@pytest.mark.slow
def test_networks_of_two_precoders_are_refused(run):
    models = as_files(shipped("mr")[:2] + shipped("mmmse")[2:])
    assert "not all for one precoder" in run(f"attack {models}", 1)


IN_TURN = torch.arange(40).view(20, 2).T.flatten()


@pytest.mark.parametrize(
    ("before", "options", "message"),
    [
        ([], "--scaling zscore_db", "with --scaling zscore"),
        ([], "--scaling metres", "with --scaling zscore"),
        ([affine(scale=250 / 145.445).module()], "", "from the base station over 250 m"),
        ([linear(torch.eye(40)[IN_TURN]).module()], "", "with x and y in turn"),
        ([linear(torch.eye(40).roll(1, 0)).module()], "", "nothing to do with the optimum"),
    ],
)
def test_wrong_scaling_is_named(run, before, options, message):
    assert message in run(f"attack {as_files(shipped('mr'), before)} {options} --eps 5m", 1)


@pytest.mark.slow
def test_training_targets_of_the_other_precoder_are_refused(run):
    drops = power.simulate(64, system=power.System(cells=2, users=3, antennas=8), realisations=50)
    table = flat_positions(drops.positions_m)
    np.savez("d.npz", positions_m=table, powers_mw=drops.powers_mw("mmmse"))
    train = "train --cells 2 --users 3 --antennas 8 --arch model1 --data d.npz --steps 1"
    assert "give --precoder mmmse" in run(f"{train} --out m.safetensors", 1)
    run(f"{train} --precoder mmmse --out m.safetensors")
    # It has learnt nothing, and is still the user's to test.
    assert run(f"attack --model m.safetensors {QUICK}")["settings"]["precoder"] == "mmmse"


@pytest.mark.slow
def test_published_networks(run, reference_data):
    def paths(kind, order="1234"):
        return [reference_data / f"power/keras/{kind}_maxprod_cell_{n}.h5" for n in order]

    assert open_subject("power", {}, paths("ORIG_NN_MR")).task.settings.precoder == "mr"
    assert open_subject("power", {}, paths("ORIG_NN_MMMSE")).task.settings.precoder == "mmmse"
    with pytest.raises(InputError, match="in the order 1, 3, 2, 4"):
        open_subject("power", {}, paths("ORIG_NN_MMMSE", "1324"))
    # Behind their autoencoders they correlate only 0.18 with the optimum.
    pairs = zip(paths("DAE_MR_PGD"), paths("ORIG_NN_MR"), strict=True)
    defended = as_files([[*load_model(first), *load_model(second)] for first, second in pairs])
    (row,) = run(f"attack {defended} {QUICK}")["rows"]
    assert row["clean_sum_se"] < row["equal_power_sum_se"]


BEAM = "attack --task beam --antennas-y 2 --antennas-z 2 --data d.npz --split all --attack fgsm"


@pytest.fixture
def beam_networks(run):
    """For two base stations, with data on which they are always right."""
    weights, inputs = torch.randn(2, 8, 12), 0.1 * torch.randn(300, 12)
    networks = [[linear(weight, 0.3 * torch.randn(8)).module()] for weight in weights]
    with torch.no_grad():
        scores = torch.stack([network[0](inputs) for network in networks], 1)
    np.savez("d.npz", inputs=inputs, targets=(10 * (scores - scores.amax(-1, True))).exp())
    return networks


def test_beam_networks_that_fit_run(run, beam_networks):
    assert run(f"{BEAM} {as_files(beam_networks)} --json")["rows"][0]["clean_top1"] == 1


@pytest.mark.parametrize(
    ("order", "before", "message"),
    [
        ((1, 0), [], "for base station 2 of 2, so check the networks' order"),
        ((0, 0), [], "n2.safetensors: "),
        ((0, 1), [affine(scale=1e-3).module()], "on inputs 1e+03 times as large"),
        ((0, 1), [affine(scale=100.0).module()], "on inputs 0.01 times as large"),
        ((0, 1), [linear(torch.eye(12)[[*range(0, 12, 2), *range(1, 12, 2)]]).module()], "in turn"),
        ((0, 1), [linear(torch.eye(12).roll(1, 0)).module()], "no better than one constant beam"),
    ],
)
def test_beam_networks_that_do_not_fit_are_named(run, beam_networks, order, before, message):
    models = as_files([beam_networks[station] for station in order], before)
    assert message in run(f"{BEAM} {models}", 1)


def test_weak_beam_network_that_was_trained_here_runs(run, beam_networks):
    options = "--task beam --antennas-y 2 --antennas-z 2 --data d.npz"
    run(f"train {options} --steps 1 --learning-rate 1e-9 --out m.safetensors")
    (row,) = run(f"attack {options} --model m.safetensors --attack fgsm --json")["rows"]
    assert row["clean_gain_ratio"] < row["constant_gain_ratio"]


def test_beam_network_that_does_not_fit_can_be_fine_tuned(run, beam_networks):
    options = f"--task beam --antennas-y 2 --antennas-z 2 {as_files(beam_networks[::-1])}"
    run(f"train {options} --data d.npz --fine-tune --steps 1 --out m.safetensors")
    assert load_checkpoint("m.safetensors").info["fine_tuned"]


@pytest.mark.slow
def test_beam_model_for_another_scenario_is_named(run):
    radio = "--antennas-y 4 --antennas-z 2 --used-subcarriers 4 --rows 1-8 --scenario room"
    run(f"train --task beam {radio} --steps 1 --learning-rate 1e-9 --out m.safetensors")
    attack = "attack --task beam --model m.safetensors --attack fgsm"
    assert "constant beam" in run(attack)
    assert "no better than one constant beam" in run(f"{attack} --scenario room_blocked", 1)
    assert "leave out --split all" in run(f"{attack} --split all", 1)


def test_network_that_returns_a_tuple_is_named():
    with pytest.raises(InputError, match="output is of type tuple"):
        evaluate(power.PowerTask(), Joint([nn.GRU(40, 5)] * 4), FGSM)
