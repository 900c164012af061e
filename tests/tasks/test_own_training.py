"""Training for the classify and regress tasks: networks, defences and privacy."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from advmimo import InputError, attacks, defenses
from advmimo.backends.lowering import lower_groups
from advmimo.defenses.settings import DefenseSettings
from advmimo.experiments import (
    AttackRun,
    TrainingRun,
    make_defenses,
    parse_study,
    plan_for,
    run_attacks,
    run_sweep,
    train_model,
)
from advmimo.io import load_model
from advmimo.objectives import SumAbove
from advmimo.runtime.seeding import stream
from advmimo.tasks.classify import ClassifyTask
from advmimo.tasks.regress import RegressTask
from advmimo.tasks.supervised import sides
from advmimo.training.plan import Step

CPU = torch.device("cpu")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def brief(steps=2, **options):
    return TrainingRun(recipe={"steps": steps, "batch_size": 32}, **options)


def first_views(task, **settings):
    """A batch's clean inputs, its attacked ones, and the attacked ones' targets."""
    made = make_defenses(task, DefenseSettings(defense=["adversarial"], **settings))
    plan, _ = plan_for(task, brief(defenses=made))
    rows = torch.arange(16)
    views = plan.views(plan, plan.records.select(rows), Step(0, rows, stream(0, "test")))
    return *views.inputs.unbind(1), views.targets[:, 1], plan


@pytest.mark.parametrize("row", [(3,), (2, 40), (40, 2), (12, 2, 9), (8, 8, 8)], ids=str)
@pytest.mark.parametrize("kind", ["classes", "targets", "same shape", "autoencoder"])
def test_default_networks_fit_any_shape_and_are_graphs(row, kind):
    x = normal(40, *row)
    wanted = {"classes": [np.arange(40) % 3], "targets": [normal(40, 5)], "same shape": [2 * x]}
    task = (ClassifyTask if kind == "classes" else RegressTask)(data=[x, *wanted.get(kind, [])])
    network, rows = task.training_setup.new_network(stream(0, "test"), False), torch.tensor(x)
    assert network(rows).shape[1:] == {"classes": (3,), "targets": (5,)}.get(kind, row)
    assert lower_groups([network], [SumAbove(0.0)], rows, row)


@pytest.mark.parametrize(("scale", "level"), [(1e-6, 0.0), (1e3, 1e5)])
def test_a_regression_learns_in_any_units(scale, level):
    x = normal(600, 4)
    y = x @ normal(4, 2, seed=1)
    task = RegressTask(data=[scale * x + level, scale * y - level])
    found = train_model(task, brief(60)).model(torch.tensor(scale * x + level)).detach().numpy()
    assert np.mean(((found + level) / scale - y) ** 2) < 0.1 * y.var()


def test_a_checkpoint_keeps_its_classes_for_data_that_lacks_one(tmp_path):
    labels = np.arange(300) % 3
    x, names = (
        normal(300, 12) + 8 * np.eye(12, dtype="f")[labels],
        np.array(["c", "a", "b"])[labels],
    )
    train_model(ClassifyTask(data=[x, names]), brief(30), out := tmp_path / "m.safetensors")
    other = normal(300, 12, seed=1) + 8 * np.eye(12, dtype="f")[labels], names
    data = [each[names != "a"] for each in other]
    run = AttackRun(task="classify", model=[out], data=data, eps=[0.01], attacks=["fgsm"])
    (row,) = (each.as_row() for each in run_attacks(run).runs)
    assert (row["samples"], row["clean_accuracy"]) == (200, 1)
    with pytest.raises(InputError, match=r"another order.*\(a, b, c\)"):
        run_attacks(replace(run, task_settings={"data": data, "classes": "c,b,a"}))


@pytest.mark.parametrize(
    ("threat", "norm"), [("digital", "linf"), ("digital", "l2"), ("unknown_phase", None)]
)
def test_a_training_budget_in_db_follows_each_records_power(threat, norm):
    x = normal(100, 2, 16) * np.logspace(-2, 2, 100, dtype="f")[:, None, None]
    task = ClassifyTask(data=[x, np.arange(100) % 2], threat=threat)
    clean, attacked, *_ = first_views(task, eps="-20dB", norm=norm, attack=["fgsm"])
    ratio = (attacked - clean).flatten(1).norm(dim=1) / clean.flatten(1).norm(dim=1)
    assert ratio.max() < 0.1001
    assert ratio.median() > 0.07


class Head(nn.Module):
    def __init__(self, width, last):
        super().__init__()
        self.layer, self.last = nn.Linear(4, width), last

    def forward(self, x):
        return self.last(self.layer(x))


@pytest.mark.parametrize(
    ("width", "last"),
    [
        (2, lambda z: z),
        (2, lambda z: z.softmax(1)),
        (2, lambda z: z.log_softmax(1)),
        (1, lambda z: z / 1),
        (1, lambda z: z.sigmoid().squeeze(1)),
    ],
    ids=["logits", "softmax", "log-softmax", "one logit", "sigmoid"],
)
def test_every_kind_of_output_trains_on_the_cross_entropy(width, last):
    x = normal(60, 4)
    task = ClassifyTask(data=[x, (x[:, 0] > 0).astype(int)])
    plan, _ = plan_for(task, brief(model_class=[lambda: Head(width, last)]))
    (inputs, labels), network = plan.records, plan.network
    logits = nn.functional.pad(network.layer(inputs), (2 - width, 0))
    loss = plan.loss(network(inputs), labels)
    torch.testing.assert_close(loss, nn.functional.cross_entropy(logits, labels, reduction="none"))
    found = attacks.fgsm(network, inputs, plan.objective(labels), eps=0.1).x_adv
    assert (plan.loss(network(found), labels) > loss).all()


def test_the_clean_target_is_the_chosen_class():
    task = ClassifyTask(data=[normal(100, 6), np.arange(100) % 5])
    clean, _, targets, plan = first_views(task, eps=0.1, clean_target=True)
    assert targets.equal(plan.network(clean).argmax(1))


@pytest.mark.parametrize("row", [(6,), (40, 2)], ids=str)
def test_a_new_denoiser_does_no_harm_to_weak_signals(row):
    x = 1e-5 * normal(100, *row)
    denoiser = ClassifyTask(data=[x, np.arange(100) % 2]).training_setup.denoiser()
    assert (denoiser(torch.tensor(x)).detach().numpy() - x).std() < 0.05 * x.std()


def test_a_large_file_is_sampled_across_its_length(monkeypatch):
    monkeypatch.setattr(sides, "MOST_NUMBERS", 1000)
    task = ClassifyTask(data=[normal(5000, 4), np.arange(5000) // 500])
    records, _ = task.training_setup.records(None, CPU, lambda *_: None)
    assert len(records.inputs) == 200
    assert len(records.targets.unique()) == 10


def private_plan(task, **options):
    return plan_for(task, brief(defenses=[defenses.DifferentialPrivacy(8)], **options))


@pytest.mark.parametrize("row", [(6,), (2, 40)], ids=str)
@pytest.mark.parametrize("kind", [ClassifyTask, RegressTask])
def test_only_the_gradients_of_a_private_plan_depend_on_the_records(row, kind):
    def start(seed, scale):
        labels = np.array([f"secret {seed}{at % 2}" for at in range(100)])
        targets = labels if kind is ClassifyTask else scale * normal(100, 2, seed=seed)
        plan, source = private_plan(kind(data=[scale * normal(100, *row, seed=seed), targets]))
        assert source.keys() == {"source", "split"}
        probe = (
            torch.ones(1, 2),
            torch.zeros(1, 2) if kind is RegressTask else torch.zeros(1).long(),
        )
        return plan.network.state_dict(), plan.loss(*probe)

    torch.testing.assert_close(start(0, 1), start(1, 3), rtol=0, atol=0)


def test_one_record_more_changes_one_of_a_private_sample_at_most():
    x = normal(1001, 4)
    plans = [private_plan(RegressTask(data=[rows]), samples=100)[0] for rows in (x, x[1:])]
    one, other = ({*map(tuple, plan.records.inputs.tolist())} for plan in plans)
    assert len(one - other) <= 1


@pytest.mark.parametrize(
    ("scale", "rare", "settings", "message"),
    [
        (1e-4, 0, {}, "--input-scale"),
        (1, 1, {}, "so few records.*--classes"),
        (1, 0, {"split": "all"}, "--split all"),
    ],
)
def test_what_privacy_refuses(scale, rare, settings, message):
    labels = np.arange(200) % 2
    labels[: 5 * rare] = 2
    with pytest.raises(InputError, match=message):
        private_plan(ClassifyTask(data=[scale * normal(200, 4), labels], **settings))


def test_a_sweep_keeps_its_budgets_relative(tmp_path):
    x = 1e-3 * normal(200, 4)
    np.savez(tmp_path / "set.npz", x=x, y=(x[:, 0] > 0).astype(int))
    text = 'task = "classify"\ndata = [["set.npz:x", "set.npz:y"]]\ntraining_steps = 40\n'
    run_sweep(parse_study(text, tmp_path), tmp_path / "out", workers=1)
    (row,) = json.loads((tmp_path / "out/results.json").read_text())["rows"]
    assert row["eps_db"] == -30
    assert row["accuracy"] > 0.7
    with pytest.raises(InputError, match="every eps"):
        run_sweep(parse_study(text + 'eps = [0.1, "-9dB"]', tmp_path), tmp_path / "o", workers=1)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["classify", "regress"])
@pytest.mark.parametrize(
    "options",
    [
        "--defense iterative --rounds 2 --clean-target",
        "--defense adversarial --threat rayleigh --defense dp --privacy-eps 8",
        "--defense denoiser --model base.safetensors",
        "--fine-tune --defense adversarial --norm l2 --model base.safetensors",
        "--from-scratch --model base.safetensors",
    ],
)
def test_each_defence_stores_a_model(run, task, options):
    x = normal(120, 40) + 1j * normal(120, 40, seed=1)
    np.savez("set.npz", x=x, y=np.arange(120) % 2 if task == "classify" else 0.5 * x)
    train = f"train --task {task} --data set.npz:x --data set.npz:y --steps 2 --batch-size 16"
    run(f"{train} --out base.safetensors")
    run(f"{train} {options} --out made.safetensors")
    outputs = load_model("made.safetensors")(torch.ones(1, 2, 40))
    assert outputs.shape[1:] == ((2,) if task == "classify" else (2, 40))
