"""After an edit to a user's code, or to what it reads, no stored result is the old one."""

import importlib
import sys

import numpy as np
import pytest
import torch
from torch import nn

from advmimo import BackendError
from advmimo.experiments import TrainingRun, cached_model, parse_study, run_sweep, train_model
from advmimo.experiments.digests import value_digest
from advmimo.experiments.sweeps import jobs, sources
from advmimo.tasks import task_class
from advmimo.training import trainer
from tests.support import without_timing

FILES = {
    "edited_task.py": """
import json, os
from dataclasses import dataclass
from pathlib import Path
import numpy as np, torch
import edited_config
from advmimo.objectives import SquaredError
from advmimo.tasks import SimpleTask
from advmimo.training import Recipe, Records
from edited_config import NOISE

STEPS = json.loads(Path("steps.json").read_text())
DRAWS = []

@dataclass(frozen=True, kw_only=True)
class Task(SimpleTask):
    name = "edited"
    def draw(self, count, generator):
        DRAWS.append(count)
        table = torch.from_numpy(np.loadtxt("test.txt" if count == 20 else "train.txt")).float()
        x = table[torch.randint(len(table), (count,), generator=generator)]
        return Records(x, x.sum(1, keepdim=True) + NOISE)
    def new_network(self, generator, private):
        return torch.nn.Sequential(torch.nn.Linear(2, 1))
    def training_recipe(self, records, private):
        return Recipe(steps=STEPS, batch_size=8, learning_rate=0.1)
    def attacked_loss(self, outputs, targets):
        from edited_lazily import POWER
        return (outputs - targets).abs().pow(POWER).mean(-1) * edited_config.WEIGHT
    def training_objective(self, targets):
        return SquaredError(targets, threshold=float(os.environ.get("EDITED_LIMIT", 1)))
""",
    "edited_config.py": "NOISE = 0.1\nWEIGHT = 1\n",
    "edited_lazily.py": "POWER = 2\n",
    "steps.json": "3",
    "train.txt": "1 2\n3 4\n",
    "test.txt": "0 1\n1 1\n",
}
EDITS = {
    "imported constant": ("edited_config.py", "NOISE = 3.0\nWEIGHT = 1\n"),
    "import within a function": ("edited_lazily.py", "POWER = 4\n"),
    "file read on import": ("steps.json", "12"),
    "appended training data": ("train.txt", "1 2\n3 4\n-5 -6\n"),
    "appended test data": ("test.txt", "0 1\n1 1\n9 9\n"),
}
STUDY = """
task = "edited_task:Task"
samples = 20
training_size = 50
attack = "fgsm"
defense = "adversarial"
training_attack = "fgsm"
"""


def forget_imports():
    for name in [name for name in sys.modules if name.startswith("edited_")]:
        del sys.modules[name]
    importlib.invalidate_caches()


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    forget_imports()


def sweep(out, study=STUDY, workers=1):
    results = run_sweep(parse_study(study), out, workers=workers)
    assert not results["failures"]
    return results


def scores(out, **options):
    return [(row["value"], row["success_rate"]) for row in sweep(out, **options)["rows"]]


@pytest.mark.parametrize(("name", "text"), EDITS.values(), ids=EDITS)
def test_sweep_gives_a_fresh_folders_numbers_after_an_edit(tmp_path, name, text):
    before = scores("used")
    (tmp_path / name).write_text(text)
    forget_imports()
    assert scores("used") == scores("fresh") != before


def test_sweep_follows_the_environment_and_a_value_set_in_memory(monkeypatch):
    first = scores("used")
    monkeypatch.setenv("EDITED_LIMIT", "1e6")
    second = scores("used")
    sys.modules["edited_config"].WEIGHT = -1
    assert scores("used") == scores("fresh") != second != first


def test_sweep_follows_advmimos_own_code(monkeypatch):
    (before,) = sweep("used")["rows"]
    monkeypatch.setattr(sources, "library_digest", lambda: "edited")
    assert sweep("used")["rows"][0]["checkpoint"] != before["checkpoint"]


@pytest.mark.parametrize("noise", ["NOISE", "np.random.rand()"])
def test_sweep_resumes_if_nothing_changed_though_draws_are_unseeded(tmp_path, noise):
    text = FILES["edited_task.py"].replace("+ NOISE", f"+ {noise}")
    (tmp_path / "edited_task.py").write_text(text)
    first = sweep("used")["rows"]
    assert sweep("used")["rows"] == first
    forget_imports()
    assert sweep("used")["rows"] == first


@pytest.mark.slow
@pytest.mark.parametrize("weight", [1, -1])
def test_workers_give_the_numbers_of_the_code_in_memory(caplog, weight):
    importlib.import_module("edited_config").WEIGHT = weight
    there = sweep("there", STUDY + "seed = [0, 1]", workers=2)
    assert without_timing(there) == without_timing(sweep("here", STUDY + "seed = [0, 1]"))
    assert ("in this process" in caplog.text) == (weight == -1)


def test_clusters_worker_with_other_code_is_refused(tmp_path):
    code = {"edited_task:Task": sources.code_named("edited_task:Task")}
    (tmp_path / "edited_lazily.py").write_text("POWER = 4\n")
    with pytest.raises(BackendError, match="another edited_lazily"):
        jobs.WithSameCode(print, code, on_cluster=True, sender=("elsewhere", 1))()


def test_neither_the_cache_nor_a_resumed_training_outlives_an_edit(tmp_path, monkeypatch):
    def stop(label, done, total):
        if done == 10:
            raise KeyboardInterrupt

    def task():
        forget_imports()
        return task_class("edited_task:Task")()

    def weights(checkpoint):
        return checkpoint.model[0].weight.tolist()

    monkeypatch.setattr(trainer, "_SAVE_EVERY_S", -1)
    run = TrainingRun(samples=50, recipe={"steps": 20})
    before = weights(cached_model(task(), run))
    with pytest.raises(KeyboardInterrupt):
        train_model(task(), run, "m.safetensors", progress=stop)
    loss = "    def loss(self, outputs, targets): return (outputs - targets).abs().mean(-1)\n"
    (tmp_path / "edited_task.py").write_text(FILES["edited_task.py"] + loss)
    fresh = weights(train_model(task(), run))
    assert weights(train_model(task(), run, "m.safetensors")) == fresh != before
    assert weights(cached_model(task(), run)) == fresh


def test_digest_tells_apart_whatever_a_module_may_hold():
    def values():
        ring = [1]
        ring.append(ring)
        eye = torch.eye(2)
        tensors = [eye, eye.bfloat16(), eye.bool(), eye[:0], eye[:, 0], eye[:1, 0], eye.sum()]
        tensors += [(2 * eye).to_sparse(), (1j * eye).conj(), 1j * eye, torch.ones(1).expand(3)]
        arrays = [np.eye(2), np.eye(3)[:, 0], np.array(["a"]), np.array([None]), np.array(1.5)]
        return [
            *tensors,
            *arrays,
            ring,
            {"a", "b"},
            nn.LazyLinear(2),
            nn.ELU(),
            nn.ELU(2),
            "",
            None,
        ]

    digests = list(map(value_digest, values()))
    assert digests == list(map(value_digest, values()))
    assert len(set(digests)) == len(digests)
