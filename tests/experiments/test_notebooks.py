"""Results as tables, figures and DataFrames."""

import json
import sys

import numpy as np
import pytest
import torch
from torch import nn

from advmimo import InputError, attacks
from advmimo.experiments import AttackRun, load_results, run_attacks
from advmimo.objectives import SumAbove

NAME = "<script>$x$"
X = torch.linspace(-0.95, 0.95, 20)[:, None]
LABELS = (X[:, 0] > 0).long()


@pytest.fixture(scope="module")
def evaluation():
    model = nn.Linear(1, 2, bias=False)
    model.weight.data = torch.tensor([[-1.0], [1.0]])
    settings = {"by": np.where(X[:, 0].abs() < 0.5, NAME, "far")}
    options = {"attacks": "fgsm", "eps": [0.1, 0.3], "task_settings": settings}
    return run_attacks(AttackRun(task="classify", model=model, data=(X, LABELS), **options))


def test_an_evaluation_shows_its_table_in_which_names_stay_text(evaluation):
    page, text = evaluation._repr_html_(), repr(evaluation)
    assert ">90.0</td>" in page
    assert "&lt;script&gt;$x$" in page
    assert "<script" not in page
    assert any(line.split()[:3] == ["fgsm", "0.3", "70.0"] for line in text.splitlines())
    assert "Accuracy (%) by group" in text


def test_frames_have_a_line_for_each_run_or_group(evaluation):
    pytest.importorskip("pandas")
    assert evaluation.to_pandas()[["eps", "accuracy"]].values.tolist() == [[0.1, 0.9], [0.3, 0.7]]
    groups = evaluation.to_pandas(by="group").set_index(["eps", "grouping"]).accuracy
    assert groups.to_dict() == {
        (0.1, NAME): 0.8,
        (0.1, "far"): 1,
        (0.3, NAME): 0.4,
        (0.3, "far"): 1,
    }
    with pytest.raises(InputError, match="group"):
        evaluation.to_pandas(by="cell")


def test_without_pandas_the_extra_is_named(evaluation, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(InputError, match=r"advmimo\[pandas\]"):
        evaluation.to_pandas()


def test_plot_draws_the_curve_and_names_the_other_figures(evaluation):
    figure = evaluation.plot()
    (line,) = (each for each in figure.axes[0].lines if each.get_gid() == "FGSM")
    assert line.get_xydata().tolist() == [[0.1, 90], [0.3, 70]]
    assert figure._repr_png_()[0].startswith(b"\x89PNG")
    with pytest.raises(InputError, match="accuracy_by_group"):
        evaluation.plot("rate")


def test_stored_results_are_a_dict_that_shows_too(evaluation, tmp_path):
    (file := tmp_path / "results.json").write_text(json.dumps(evaluation.as_json()))
    results = load_results(file)
    assert results == json.loads(json.dumps(results)) == json.loads(file.read_text())
    assert ">70.0" in results._repr_html_()
    assert results.plot().axes[0].get_ylabel() == "Accuracy (%)"


def test_a_result_sums_itself_up_for_each_model():
    pytest.importorskip("pandas")
    result = attacks.fgsm([nn.Identity(), lambda x: x - 9], X.numpy(), SumAbove(0.0), eps=0.2)
    assert "12 (60.0%)" in repr(result)
    assert ">0 (0.0%)</td>" in result._repr_html_()
    frame = result.to_pandas()
    assert frame.groupby("model").success.sum().tolist() == [12, 0]
    assert frame.query("model == 1 and row == 3").value.item() == result.value[1, 3]
    assert "of 0 rows" in repr(attacks.fgsm(nn.Identity(), X[:0], lambda y: y[:, 0], eps=0.2))


def test_curves_show_each_budgets_rate():
    pytest.importorskip("pandas")
    curve = attacks.success_curve(nn.Identity(), X, SumAbove(0.0), budgets=[0.5, 0.1])
    assert curve.to_pandas().values.tolist() == [[0.5, 0.75], [0.1, 0.55]]
    assert "75.0%" in repr(curve)
    assert np.allclose(curve.plot().axes[0].lines[0].get_xydata(), [[0.1, 55], [0.5, 75]])
    smallest = attacks.MinEps(eps=0.5, restarts=0, samples=0)(nn.Identity(), X, SumAbove(0.0))
    budgets, shares = smallest.plot().axes[0].lines[0].get_data()
    assert np.allclose(shares, 100 * smallest.success_rate(budgets))
