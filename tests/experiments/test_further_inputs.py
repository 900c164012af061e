"""Runs on models that take more than x, or complex x, against closed forms."""

import numpy as np
import pytest
import torch
from torch import nn

from advmimo import InputError
from advmimo.experiments import AttackRun, CertifyRun, run_attacks, run_certify, train_model
from advmimo.tasks.classify import ClassifyTask

ROWS = 2600  # More than an attack takes at once.
RANDOM = np.random.default_rng(0)
X, GAIN = RANDOM.normal(size=(ROWS, 4)), RANDOM.uniform(0.5, 2, ROWS)
SIGN = RANDOM.choice([-1, 1], ROWS)
SCORES = X.sum(1) * GAIN * SIGN + 0.5
LABELS = (SCORES > 0).astype(int)


class Detector(nn.Module):
    def forward(self, x, gain, *, sign):
        return x.sum(1) * gain * sign + 0.5


def run(kind=AttackRun, fixed=(GAIN, SIGN), **fields):
    settings = {"fixed_input": fixed, "fixed_keyword": "sign"}
    defaults = {"task": "classify", "model": Detector(), "data": (X, LABELS), "eps": 0.1}
    return kind(**defaults | {"task_settings": settings, "samples": ROWS} | fields)


def test_a_classifier_meets_each_rows_own():
    rows = run_attacks(run(attacks=["fgsm", "universal"])).rows
    assert rows[0]["clean_accuracy"] == 1
    assert rows[0]["accuracy"] == (abs(SCORES) > 0.4 * GAIN).mean() < rows[1]["accuracy"]


def test_they_come_from_a_tables_columns_and_follow_the_rows_that_are_drawn(tmp_path):
    table = np.column_stack([X, GAIN, SIGN, SCORES])
    file = tmp_path / "rows.csv"
    np.savetxt(file, table[:200], delimiter=",", header="a,b,c,d,gain,sign,y", comments="")
    options = {"task": "regress", "data": (file, f"{file}:y"), "samples": 50, "attacks": "pgd"}
    found = run_attacks(run(fixed=("gain", f"{file}:sign"), **options), keep_inputs=True)
    assert found.rows[0]["clean_mse"] < 1e-10
    assert found.rows[0]["mse"] == pytest.approx(((0.4 * GAIN[found.inputs["row"]]) ** 2).mean())


def test_what_cannot_work_is_named():
    with pytest.raises(InputError, match=r"missing .* 'gain'.*--fixed-input"):
        run_attacks(run(task_settings={}))
    with pytest.raises(InputError, match="a row for each of the 2,600 samples"):
        run_attacks(run(fixed=(GAIN[:4], SIGN)))
    with pytest.raises(InputError, match="no bound for a model with further inputs"):
        run_certify(run(CertifyRun))
    with pytest.raises(InputError, match="not trained here"):
        train_model(ClassifyTask(data=(X, LABELS), fixed_input=GAIN))


class Equaliser(nn.Module):
    def __init__(self):
        super().__init__()
        self.tap = nn.Parameter(torch.tensor(2j))

    def forward(self, x):
        return x * self.tap


def test_a_complex_model_passes_on_the_power_of_its_attack():
    x = X[:40] + 1j * X[40:80]
    options = {"task_settings": {"iq": "complex"}, "norm": "l2", "attacks": "pgd", "eps": "-20dB"}
    found = run_attacks(AttackRun(task="regress", model=Equaliser(), data=(x, 2j * x), **options))
    assert found.rows[0]["nmse_db"] == pytest.approx(-20, abs=1e-3)
