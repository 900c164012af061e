"""A user's regression or autoencoder, against closed forms."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from advmimo import attacks
from advmimo.attacks.testbed import Findings
from advmimo.errors import InputError
from advmimo.experiments import evaluate
from advmimo.io import save_checkpoint
from advmimo.results.metrics import flattened
from advmimo.tasks.protocol import Sampling
from advmimo.tasks.regress import RegressTask
from advmimo.tasks.supervised.groups import Groups
from advmimo_cli.main import main

RNG = np.random.default_rng(0)
SIGNALS = RNG.normal(size=(60, 2, 8)) * RNG.uniform(0.005, 0.1, (60, 1, 1))
GAIN = 0.9


def shrinking(width, offset=0.0):
    """Its error is a tenth of the signal, so its NMSE is -20 dB."""
    layer = nn.Linear(width, width)
    layer.weight.data = GAIN * torch.eye(width)
    layer.bias.data.fill_((1 - GAIN) * offset)
    return layer


@pytest.fixture
def autoencoder(run):
    np.save("csi.npy", SIGNALS.reshape(60, -1) + 0.5)
    model = nn.Sequential(nn.Flatten(), shrinking(16, 0.5))
    save_checkpoint("net.safetensors", model, {}, input_shape=(2, 8))
    line = "--task regress --model net.safetensors --data csi.npy --shape 2,8"
    return lambda more, verb="attack", status=0: run(f"{verb} {line} {more}", status)


def scored(model, x, targets, **settings):
    np.savez("set.npz", x=x, y=targets)
    task = RegressTask(data=["set.npz:x", "set.npz:y"], **settings)
    return evaluate(task, model, [("fgsm", attacks.FGSM(eps=0.01))]).rows[0]


def test_db_and_nmse_are_of_each_signal_without_its_offset(autoencoder):
    (row,) = autoencoder("--offset 0.5 --eps -20dB --norm l2 --attack pgd --json")["rows"]
    assert row["clean_nmse_db"] == pytest.approx(-20, abs=0.01)
    assert row["clean_mse"] == pytest.approx(0.01 * np.mean(SIGNALS**2), rel=1e-3)
    # The attack adds to the error in amplitude, and noise in power.
    assert row["nmse_db"] == pytest.approx(20 * np.log10(0.1 + GAIN * 0.1), abs=0.01)
    assert row["noise_nmse_db"] == pytest.approx(10 * np.log10(0.01 + GAIN**2 * 0.01), abs=0.4)
    assert row["noise_nmse_db_low"] < row["noise_nmse_db"] < row["noise_nmse_db_high"]


def test_an_offset_never_counts_as_power_in_silence(autoencoder, capsys):
    line = "attack --task regress --model net.safetensors --data csi.npy --json"
    assert main(line.split()) == 0
    said = capsys.readouterr()
    (warning,) = said.err.splitlines()
    assert "lie about 0.5" in warning
    assert "give --offset 0.5" in warning
    shares = np.sum(0.01 * SIGNALS**2, (1, 2)) / np.sum((SIGNALS + 0.5) ** 2, (1, 2))
    found = json.loads(said.out)["rows"][0]["clean_nmse_db"]
    assert found == pytest.approx(10 * np.log10(shares.mean()), abs=0.01)


@pytest.mark.parametrize("stored", [np.asarray, np.transpose])
def test_the_model_tells_which_axis_holds_the_samples(run, stored):
    x = RNG.normal(size=(9, 16)) if stored is np.asarray else RNG.normal(size=(20, 16))
    row = scored(shrinking(16), stored(x), stored(x))
    assert (row["samples"], row["clean_nmse_db"]) == (len(x), pytest.approx(-20))


def test_magnitudes_have_their_zero_at_0(run, recwarn):
    assert scored(shrinking(8), abs(SIGNALS), abs(SIGNALS))["clean_nmse_db"] == pytest.approx(-20)
    assert not recwarn


def test_a_certificate_meets_the_exact_error(autoencoder):
    (row,) = autoencoder("--offset 0.5 --eps -20dB --json", "certify")["rows"]
    rms = np.sqrt(np.mean(SIGNALS**2, (1, 2), keepdims=True))
    exact = np.mean((0.1 * np.abs(SIGNALS) + GAIN * 0.1 * rms) ** 2)
    assert (row["mse"], row["value_bound"]) == pytest.approx((exact, exact), rel=2e-3)


def test_the_two_nmses_weigh_samples_differently(run):
    x, targets = np.array([1.0, 10.0]), np.array([1.8, 9.0])
    row = scored(shrinking(1), x, targets, target_offset=0)
    assert row["clean_nmse_db"] == pytest.approx(10 * np.log10((0.25 + 0) / 2))
    assert row["clean_pooled_nmse_db"] == pytest.approx(10 * np.log10(0.81 / (1.8**2 + 81)))
    assert "nmse_db" not in scored(shrinking(1), x, np.array([0.0, 9.0]), target_offset=0)


def test_complex_targets_take_the_layout_of_the_outputs(run):
    targets = SIGNALS[:, 0] + 1j * SIGNALS[:, 1]
    assert scored(shrinking(8), SIGNALS, targets)["clean_nmse_db"] == pytest.approx(-20, abs=0.01)
    flat = shrinking(16), SIGNALS.reshape(60, -1), targets
    with pytest.raises(InputError, match="--target-iq stacked or --target-iq interleaved"):
        scored(*flat)
    assert scored(*flat, target_iq="stacked")["clean_nmse_db"] == pytest.approx(-20, abs=0.01)


@pytest.mark.parametrize("targets", [SIGNALS.transpose(0, 2, 1), SIGNALS[:, :1], SIGNALS[:, 0, 0]])
def test_targets_of_another_shape_are_never_broadcast(run, targets):
    with pytest.raises(InputError, match=r"gives real of shape \[2, 8\], but a target is"):
        scored(shrinking(8), SIGNALS, targets)


def test_many_numbers_are_grouped_in_round_ranges():
    groups = Groups.of(np.linspace(-9.9, 29.9, 200), "snr")
    assert groups.values[:3] == ["-10 to -5", "-5 to 0", "0 to 5"]
    assert [len(each) for each in groups.split(torch.arange(200))] == [25] * 8
    assert Groups.of(np.float32([0.2, 0.1, 0.2]), "speed").values == [0.1, 0.2]


def test_a_private_models_results_single_out_no_record(run):
    np.savez("set.npz", x=SIGNALS, many=np.arange(60) % 2, few=np.arange(60) == 0)
    np.save("secret_site.npy", np.arange(60) % 2)

    def measured(by, withholds):
        task, model = RegressTask(data=["set.npz:x"], by=by), shrinking(8)
        test_set = task.test_set(model, Sampling(withholds=withholds))
        found = Findings.of([test_set.x], replace(test_set.threat, eps=0.1))
        return flattened(test_set.measure(found)[0])

    assert measured("few", False)["samples_by_group"] == [59, 1]
    with pytest.raises(InputError, match=r"only 1 test samples.*--disclose"):
        measured("few", True)
    assert measured("secret_site.npy", False)["grouping"] == "secret_site"
    assert "secret" not in str(measured("secret_site.npy", True))
