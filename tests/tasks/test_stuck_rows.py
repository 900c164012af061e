"""Rows that an attack could not move, in an evaluation's rows and tables."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn

from advmimo import Joint, attacks
from advmimo.experiments import evaluate
from advmimo.objectives import ChoiceCost
from advmimo.report import print_evaluation, print_sweep
from advmimo.results.layouts import results_table
from advmimo.results.metrics import STUCK
from advmimo.tasks import SimpleTask, power
from advmimo.training import Records
from tests.report.support import typed
from tests.support import linear

PLANNED = [("pgd", attacks.PGD(eps=0.01, steps=2)), ("random_sign", attacks.RandomSign(eps=0.01))]


def hinged(offset):
    """Each cell's powers rise with the first user's x, but only where x + offset is positive."""
    first = linear(torch.eye(40)[:1], offset)
    return Joint([nn.Sequential(first, nn.ReLU(), linear(torch.ones(5, 1), 90.0))] * 4)


def test_stuck_rows_are_counted_and_shown(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    evaluation = evaluate(power.PowerTask(), hinged(0.0), PLANNED, samples=100, keep_inputs=True)
    flat = (evaluation.inputs["x"][:, 0] < 0).double().mean().item()
    assert [row["stuck_rate"] for row in evaluation.rows] == pytest.approx([flat, 0])
    print_evaluation(evaluation)
    screen = capsys.readouterr().out.splitlines()
    assert [line.split()[-1] for line in screen if line.startswith(("pgd", "random_sign "))] == [
        f"{100 * flat:.1f}",
        "0.0",
    ]
    print_sweep(evaluation.as_json())
    assert "no evidence of robustness" in " ".join(capsys.readouterr().out.split())
    headers, (lines,), _ = results_table(typed(evaluation.as_json()))
    assert lines[0][headers.index("Stuck (% never moved)")] == f"{100 * flat:.1f}"


def test_the_stuck_column_wraps_no_line_of_the_table(capsys, monkeypatch):
    planned = [("pgd", attacks.PGD(eps=0.0344)), ("random_sign", attacks.RandomSign(eps=0.0344))]
    evaluation = evaluate(power.PowerTask(), hinged(0.0), planned, samples=20)
    tables = []
    for columns in ("80", "200"):
        monkeypatch.setenv("COLUMNS", columns)
        print_evaluation(evaluation)
        tables.append(capsys.readouterr().out.split("\n\n")[1])
    assert "stuck" in tables[0]
    assert tables[0] == tables[1]


def test_tables_are_silent_where_none_is_stuck_or_results_do_not_say(capsys):
    evaluation = evaluate(power.PowerTask(), hinged(5.0), PLANNED, samples=20)
    for _ in range(2):
        print_evaluation(evaluation)
        print_sweep(evaluation.as_json())
        assert "stuck" not in capsys.readouterr().out.lower()
        assert not any(row.pop("stuck_rate", 0) for row in evaluation.rows)
        for each in evaluation.runs:
            each.measurements.pop(STUCK, None)


def test_min_eps_breaks_all_that_pgd_does_at_each_budget():
    model = power.load_networks("model1", "mr")
    smallest = attacks.MinEps(eps=0.2, restarts=0, samples=0, bisections=1)
    planned = [("min_eps", 0.1, smallest), ("pgd", attacks.PGD(eps=0.1))]
    inputs = evaluate(power.PowerTask(), model, planned, samples=60, keep_inputs=True).inputs
    found, by_pgd = inputs["powers_mw_adv"].sum(-1) > 500
    assert by_pgd.any()
    assert (found >= by_pgd).all()
    assert (inputs["x_adv"] - inputs["x"]).abs().max() < 0.1 + 1e-6


@dataclass(frozen=True, kw_only=True)
class Sides(SimpleTask):
    """Every input lies left of 0, and calling it right costs 1."""

    name = "sides"

    def draw(self, count, generator):
        return Records(-torch.linspace(0.05, 1.95, count)[:, None], torch.zeros(count, 1))

    def training_objective(self, targets):
        return ChoiceCost([0.0, 1.0], threshold=0.5)


@pytest.mark.parametrize("scale", [0.01, 1, 1e4])
def test_an_own_task_breaks_the_same_choices_at_any_scale(scale):
    planned = [("pgd", attacks.PGD(eps=1.0))]
    (row,) = evaluate(Sides(), linear([[-scale], [scale]]), planned, samples=20).rows
    assert (row["success_rate"], row["stuck_rate"]) == (0.5, 0)
