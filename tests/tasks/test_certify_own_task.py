"""What `certify` reports for a user's own task."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn

from advmimo import InputError, Joint
from advmimo.attacks.testbed import Aim
from advmimo.experiments import CertifyRun
from advmimo.experiments.attack_run import described
from advmimo.experiments.certify_run import certify_model
from advmimo.experiments.subjects import TaskAndModel
from advmimo.objectives import ChoiceCost, SquaredError, SumAbove
from advmimo.report import print_evaluation
from advmimo.results.curves import curves
from advmimo.results.metrics import plain
from advmimo.tasks import SimpleTask
from advmimo.tasks.protocol import Sampling
from advmimo.threats.threat import Threat
from advmimo.training import Records
from tests.report.support import typed
from tests.support import Foreign, linear


@dataclass(frozen=True, kw_only=True)
class Sum(SimpleTask):
    name = "sum"

    def draw(self, count, generator):
        x = torch.rand(count, 3, generator=generator)
        return Records(x, x.sum(1, keepdim=True))

    def training_objective(self, targets):
        return SquaredError(targets)


def certified(task, model, *eps):
    run = CertifyRun(eps=eps, samples=40)
    return described(certify_model(run, task, model), run, TaskAndModel(task, model, {}))


def with_objective(make):
    return type("Own", (Sum,), {"training_objective": lambda self, targets: make(targets)})()


def test_regression_gets_a_bound_on_its_error_and_no_verdict(capsys):
    evaluation = certified(Sum(), linear([[1.0, 1.0, 1.0]]), 0.1, 100.0)
    for row in evaluation.rows:
        assert "certified_rate" not in row
        assert row["value"] <= row["value_bound"] == pytest.approx((3 * row["eps"]) ** 2, rel=1e-4)
    print_evaluation(evaluation)
    assert "bound" in capsys.readouterr().out
    (picture,) = curves(typed(evaluation.as_json()))
    (ceiling,) = picture.figure.findobj(lambda part: part.get_gid() == "proven ceiling")
    assert list(ceiling.get_ydata()) == [row["value_bound"] for row in evaluation.rows]


def test_own_objective_with_no_threshold_is_refused():
    task = with_objective(lambda targets: Foreign(SquaredError(targets)))
    with pytest.raises(InputError, match="cannot bound the objective"):
        certified(task, linear([[1.0, 1.0, 1.0]]), 100.0)


def test_choice_is_certified_only_if_no_network_can_change_it():
    task = with_objective(lambda targets: ChoiceCost(torch.tensor([0.0, 1.0])))
    steady = linear([[0.0] * 3] * 2, 1.0)
    steady.bias.data[0] = 2.0
    model = Joint([steady, linear([[1.0, 0.0, 0.0], [0.0, 1.0, 0.0]])])
    x = task.test_set(model, Sampling(40)).x
    (row,) = certified(task, model, 0.1).rows
    assert row["certified_rate"] == pytest.approx(((x[:, 0] - x[:, 1]).abs() > 0.2).double().mean())


class EachNetworkTwice:
    """A test set with two aims, the second of which has an objective for each network."""

    threat = Threat(per_network=True)
    x = torch.linspace(0, 3.9, 40)[:, None]

    def aims(self, model):
        return [Aim(model, SumAbove(3.0)), Aim(model, [SumAbove(1.0), SumAbove(10.0)])]

    def measure(self, findings):
        candidates = findings.candidates
        assert [each.shape for each in candidates] == [(2, 40, 1)] * 2
        return {}, candidates[0]

    def certified(self, evidence):
        return plain(dict(zip(("first", "second"), evidence.sum(1).tolist(), strict=True)))


def test_a_row_is_safe_only_under_every_objective():
    task = type("Own", (Sum,), {"test_set": lambda *arguments: EachNetworkTwice()})()
    model = Joint([linear([[1.0]]), nn.Sequential(linear([[1.0]]))])
    (row,) = certified(task, model, 0.25).rows
    assert (row["first"], row["second"]) == (8, 28)
