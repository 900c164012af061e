"""A result says why the whole-loop kernel did not run."""

from functools import partial

import pytest
import torch
from rich.console import Console

from advmimo import attacks
from advmimo.experiments import TrainingRun, evaluate, train_model
from advmimo.objectives import SumAbove
from advmimo.report.terminal import print_evaluation
from advmimo.results import Run
from advmimo.tasks.beam import BeamTask
from tests.graph.test_lowering import Custom
from tests.support import mlp

pytestmark = pytest.mark.usefixtures("needs_kernels")
SUM, X = SumAbove(0.0), torch.linspace(-1, 1, 24).view(4, 6)
ATTACKS = [
    partial(attacks.fgsm, eps=0.1),
    partial(attacks.pgd, eps=0.1, steps=2),
    partial(attacks.mi_fgsm, eps=0.1, steps=2),
    partial(attacks.auto, eps=0.1, restarts=0, samples=0),
    partial(attacks.min_eps, eps=1e-6, bisections=0),
    partial(attacks.universal, eps=0.1, steps=1),
    partial(attacks.success_curve, budgets=[0.1]),
]


@pytest.mark.parametrize("attack", ATTACKS, ids=lambda attack: attack.func.__name__)
def test_each_attack_names_the_function_that_has_no_op(attack):
    model = Custom(lambda m, x: m.b(torch.fft.fft(x).real))
    model.b.bias.data += 100  # Every row is broken at once.
    assert "it calls fft" in attack(model, X, SUM).reason
    assert attack(model, X, SUM, backend="torch").reason is None
    assert attack(mlp(6, 3), X, SUM).reason is None


def test_reasons_that_are_not_the_models():
    assert "objective" in attacks.fgsm(mlp(6, 3), X, lambda y: y.sum(1), eps=0.1).reason
    assert "bfloat16" in attacks.fgsm(mlp(6, 3).bfloat16(), X.bfloat16(), SUM, eps=0.1).reason
    assert "black box" in attacks.spsa(mlp(6, 3), X, SUM, eps=0.1, steps=1).reason


def test_reason_is_printed_and_stored_only_where_there_is_one():
    task = BeamTask(rows="40-60", antennas_y=4, antennas_z=2, used_subcarriers=16)
    model = train_model(task, TrainingRun(recipe={"steps": 1, "batch_size": 32})).model
    planned, console = [("fgsm", attacks.FGSM(eps=0.05))], Console(record=True, width=200)
    assert "reason" not in evaluate(task, model, planned, samples=8).rows[0]
    model.register_forward_hook(lambda module, inputs, output: output)
    evaluation = evaluate(task, model, planned, samples=8)
    (run,), (row,) = evaluation.runs, evaluation.rows
    assert "has a hook" in row["reason"]
    assert Run.from_row(row).reason == run.reason
    print_evaluation(evaluation, console)
    assert f"kernel ({run.reason})." in console.export_text()
