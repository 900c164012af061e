"""Tasks of a user's own, with and without `SimpleTask`, and what is asked of a class."""

import pickle
import re
from dataclasses import dataclass, make_dataclass, replace
from pathlib import Path

import pytest
import torch
from torch import nn

from advmimo import InputError, Task
from advmimo.attacks import PGD
from advmimo.attacks.testbed import Aim
from advmimo.experiments import (
    AttackRun,
    TrainingRun,
    evaluate,
    load_results,
    run_attacks,
    train_model,
)
from advmimo.io import save_checkpoint
from advmimo.objectives import SquaredError
from advmimo.results.metrics import Metric, plain
from advmimo.results.reporting import Reporting
from advmimo.tasks import SimpleTask, beam, power
from advmimo.tasks.protocol import ModelSource, Training
from advmimo.tasks.registry import check_task
from advmimo.threats.threat import Threat
from advmimo.training import Recipe, Records
from tests.support import linear

ATTACKS = [("pgd", PGD(eps=0.1))]
ERROR = Metric("top1", "Error")
SUMMING = linear([[1.0, 1.0]])


@dataclass(frozen=True, kw_only=True)
class Sum(SimpleTask):
    name = "sum"
    samples: int = 2

    def draw(self, count, generator):
        x = torch.rand(count, self.samples, generator=generator)
        return Records(x, x.sum(1, keepdim=True))

    def training_objective(self, targets):
        return SquaredError(targets)

    def row_metrics(self, outputs, targets):
        return {ERROR: (outputs - targets).abs()[:, 0]}


def test_own_metric_and_setting_may_have_a_name_that_advmimo_uses():
    biased = linear([[1.0, 1.0]], 0.5)
    evaluation = evaluate(Sum(), biased, ATTACKS, undefended=SUMMING, samples=30)
    (row,) = evaluation.rows
    found = [row[key] for key in ("undefended_top1", "clean_top1", "top1", "top1_high")]
    assert found == pytest.approx([0, 0.5, 0.7, 0.7], abs=1e-5)
    assert (evaluation.settings["samples"], evaluation.settings["setting.samples"]) == (30, 2)


@pytest.mark.parametrize("scores", [{"top1": torch.zeros(5)}, {ERROR: torch.zeros(5, 1)}])
def test_own_metric_needs_a_value_for_each_row(scores):
    task = type("Own", (Sum,), {"row_metrics": lambda *_: scores})()
    with pytest.raises(InputError, match=r"tensor of shape \[5\].*'top1'"):
        evaluate(task, SUMMING, ATTACKS, samples=5)


@dataclass(frozen=True)
class Slope:
    slope: float = 1.0


class Line:
    """It inherits nothing, is its own test set, and lets only the first of two inputs move."""

    name, settings_type, default_eps = "line", Slope, 0.1
    reporting = Reporting(metrics=[ERROR])
    threat_model = threat = Threat(free=[True, False])
    model_source = ModelSource(assemble=lambda files: files[0][1].model, shipped=lambda name: None)
    x = torch.rand(64, 2, generator=torch.Generator().manual_seed(0)) - 0.5

    def __init__(self, **settings):
        self.settings = Slope(**settings)
        self.targets = self.settings.slope * self.x.sum(1, keepdim=True)
        self.training_setup = Training(
            records=lambda *_: (Records(self.x, self.targets), {"source": "a line"}),
            recipe=lambda *_: Recipe(steps=150, learning_rate=0.1),
            new_network=lambda *_: nn.Sequential(nn.Linear(2, 1)),
            objective=SquaredError,
            attack_steps=1,
        )

    def fitted_to(self, model, given):
        return self

    def test_set(self, model, sampling):
        self.model = model
        return self

    def search_aims(self, model):
        return [Aim(model, SquaredError(self.targets - 1))]

    def measure(self, findings):
        candidates = findings.candidates
        error = (self.model(candidates[0]) - self.targets).detach().mean()
        return plain({ERROR: float(error)}), candidates[0]


def test_a_task_with_no_base_class_is_trained_and_attacked():
    assert isinstance(Line(), Task)
    run = AttackRun(task=f"{__name__}:Line", task_settings={"slope": 3.0}, attacks="pgd")
    assert run_attacks(run).rows[0]["top1"] == pytest.approx(0.3, abs=0.01)


@pytest.mark.parametrize("base", [object, Sum])
def test_a_class_of_the_old_protocol_is_told_what_to_do(base):
    task = type("Old", (base,), {"name": "old", "trial": lambda *_: None})()
    with pytest.raises(InputError, match=r"Old has trial, .*0\.1\.0.*test_set"):
        evaluate(task, SUMMING, ATTACKS)
    with pytest.raises(InputError, match=r"Old has trial"):
        train_model(task, TrainingRun())


@pytest.mark.parametrize("base", [power.PowerTask, beam.BeamTask])
@pytest.mark.parametrize(
    ("old", "part"),
    [("loss", "training_setup"), ("records", "training_setup"), ("assemble", "model_source")],
)
def test_an_override_that_a_built_in_task_would_ignore_is_refused(base, old, part):
    members = {old: lambda *_: None}
    with pytest.raises(InputError, match=rf"Old has {old}, .*0\.1\.0.*property {part}"):
        train_model(type("Old", (base,), members)(), TrainingRun())
    check_task(type("Upgraded", (base,), members | {part: getattr(base, part)})())


def test_an_overridden_summary_is_not_silently_ignored():
    task = type("Old", (Sum,), {"summary": lambda *_: None})()
    with pytest.raises(InputError, match=r"Old has summary, .*0\.1\.0.*Reporting\(screen="):
        evaluate(task, SUMMING, ATTACKS)


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [(power.PowerTask, "precoder", "mmmse"), (beam.BeamTask, "scenario", "room")],
)
def test_a_built_in_task_is_a_dataclass_of_its_settings(kind, name, value):
    original = kind()
    assert getattr(original.settings, name) != value
    task = replace(original, **{name: value.upper()})
    assert getattr(task, name) == getattr(task.settings, name) == value
    assert task == kind(**{name: value}) == pickle.loads(pickle.dumps(task)) != original


def test_a_power_task_has_its_system():
    assert power.PowerTask(users=2).system == power.System(users=2)


def test_a_setting_cannot_hide_a_member():
    kind = make_dataclass("Own", [("test_set", str, "a.csv")], bases=(Sum,), frozen=True)
    with pytest.raises(InputError, match="rename the setting test_set"):
        evaluate(kind(), SUMMING, ATTACKS)


def test_a_command_fits_the_task_once(tmp_path, monkeypatch):
    calls, fitted_to = [], power.PowerTask.fitted_to
    monkeypatch.setattr(power.PowerTask, "fitted_to", lambda *a: calls.append(1) or fitted_to(*a))
    save_checkpoint(tmp_path / "m.safetensors", power.load_networks("model1"))
    run_attacks(AttackRun(model=tmp_path / "m.safetensors", attacks="fgsm", samples=5))
    assert len(calls) == 1


def test_the_docs_task_gets_its_metric_and_its_figure(run, monkeypatch):
    root = Path(__file__).parents[2]
    (code,) = re.findall(r"```python\n(.*?)```", (root / "docs/own.md").read_text("utf-8"), re.S)
    Path("metres.py").write_text(code, "utf-8")
    monkeypatch.syspath_prepend(root / "examples")
    monkeypatch.syspath_prepend(Path.cwd())
    shown = run("attack --task metres:InMetres --eps 1dB --eps 2dB --attack fgsm --report out")
    assert "position error" in shown
    page = Path("out/report.html").read_text("utf-8")
    assert "Position error (m)" in page
    assert "What each attack adds" in page
    near, far = load_results("out")["rows"]
    assert near["clean_error_m"] < near["error_m_low"] < near["error_m"] < far["error_m"]
