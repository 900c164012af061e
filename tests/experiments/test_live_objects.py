"""Runs on a module and arrays in memory give what their files give, and leave them alone."""

import copy
import json
import pickle

import numpy as np
import pytest
import torch
from torch import nn

from advmimo import InputError
from advmimo.experiments import AttackRun, CertifyRun, run_attacks, run_certify
from advmimo.io import Checkpoint, save_checkpoint

OPTIONS = {"task": "classify", "eps": ["-20dB", "-10dB"], "attacks": "fgsm"}


@pytest.fixture
def case():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))
        x = torch.randn(60, 6) * torch.rand(60, 1) * 9
    labels = model.eval()(x).argmax(1)
    assert len(labels.unique()) == 3
    return model.train(), x, labels


def accuracies(**fields):
    return [row["accuracy"] for row in run_attacks(AttackRun(**OPTIONS, **fields)).rows]


def test_every_kind_of_array_gives_what_the_files_give(case, tmp_path):
    model, x, labels = case
    save_checkpoint(tmp_path / "model.safetensors", model)
    np.savez(tmp_path / "data.npz", x=x, y=labels)
    files = [f"{tmp_path}/data.npz:{name}" for name in "xy"]
    expected = accuracies(model=tmp_path / "model.safetensors", task_settings={"data": files})
    assert 1 > expected[0] > expected[1]
    assert accuracies(model=model, task_settings={"data": (x, labels)}) == expected
    assert accuracies(model=model, data=(x.double().numpy(), labels.tolist())) == expected
    assert accuracies(model=Checkpoint(model, {}), data=[files[0], labels]) == expected


def test_a_frame_gives_its_columns_by_name(case):
    pandas, (model, x, labels) = pytest.importorskip("pandas"), case
    frame = pandas.DataFrame(x.numpy(), columns=list("abcdef")).assign(snr=np.arange(60) % 2)
    data = frame, pandas.Series(labels.numpy())
    rows = run_attacks(AttackRun(**OPTIONS, model=model, data=data, task_settings={"by": "snr"}))
    assert [row["accuracy"] for row in rows.rows] == accuracies(model=model, data=(x, labels))


def test_the_module_and_the_arrays_come_back_unchanged(case):
    model, x, labels = case
    model.double()[0].weight.grad = torch.ones(8, 6, dtype=torch.float64)
    before, rows = copy.deepcopy(model.state_dict()), x.clone()
    accuracies(model=model, data=(x.requires_grad_(), labels))
    assert all(each.training for each in model.modules())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert [each.grad is None for each in model.parameters()] == [False] + [True] * 5
    assert torch.equal(x, rows)
    assert x.grad is None


def test_results_describe_them_without_holding_them(case):
    model, x, labels = case
    settings = {"by": labels.numpy() > 0}
    run = AttackRun(**OPTIONS, model=model, data=(x, labels), task_settings=settings)
    results = run_attacks(run).as_json()
    assert results["settings"] == json.loads(json.dumps(results["settings"]))
    assert results["settings"]["data"] == ["<in memory: float32[60, 6]>", "<in memory: int64[60]>"]
    assert "--model '<in memory: Sequential>'" in results["settings"]["command"]
    assert b"advmimo.live" not in pickle.dumps(dict(results))


def test_a_run_sees_what_has_changed_since_its_last_time(case):
    model, x, labels = case
    run = AttackRun(**OPTIONS, model=model, data=(x, labels))

    def clean():
        return run_attacks(run).rows[0]["clean_accuracy"]

    assert clean() == 1
    labels.copy_((labels + 1) % 3)
    assert clean() == 0
    for part in model[3].parameters():
        part.data = part.data.roll(1, 0)
    assert clean() == 1
    assert run != AttackRun(**OPTIONS, model=model, data=(x.clone(), labels))


def test_a_certificate_stays_below_the_attack(case):
    model, x, labels = case
    run = CertifyRun(task="classify", model=model, data=(x, labels), eps="-30dB")
    (row,) = run_certify(run).rows
    assert 0.5 < row["certified_rate"] <= row["accuracy"] < 1


def test_a_surrogate_may_be_a_module(case):
    model, x, labels = case
    other = copy.deepcopy(model)
    other[3].weight.data *= -1
    assert accuracies(model=model, surrogate=other, data=(x, labels)) > accuracies(
        model=model, data=(x, labels)
    )


def test_data_in_two_places_and_mixed_budgets_are_refused(case):
    model, x, labels = case
    with pytest.raises(InputError, match="in one place"):
        AttackRun(task="classify", data=x, task_settings={"data": x})
    with pytest.raises(InputError, match="every --eps in dB"):
        run_attacks(AttackRun(task="classify", model=model, data=(x, labels), eps=[0.1, "-3dB"]))
