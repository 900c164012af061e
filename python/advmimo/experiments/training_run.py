"""Training a task's model, from its records to a checkpoint."""

import copy
import hashlib
import math
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from advmimo.cache import cached_file
from advmimo.defenses import Denoiser
from advmimo.devices import resolve_device
from advmimo.errors import InputError, check_count
from advmimo.io.checkpoints import Checkpoint, check_storable, load_checkpoint, save_checkpoint
from advmimo.io.files import SUFFIX, PathLike, check_destination, fingerprint, partial_folder
from advmimo.progress import Progress, silent
from advmimo.protocols import Defense, Row, Task
from advmimo.seeding import global_generator_at, stream
from advmimo.settings import binding_names, stored_settings
from advmimo.tasks.registry import is_built_in
from advmimo.training import Plan, Recipe, train
from advmimo.version import __version__

_PRETRAINED = "private fine-tuning leaves the data of the first training unprotected"


@dataclass(frozen=True, kw_only=True)
class TrainingRun:
    """What is left empty takes the task's default."""

    samples: int | None = None
    """The number of records to train on."""
    recipe: Mapping[str, Any] = field(default_factory=dict)
    """Changes to the fields of the task's `Recipe`."""
    defenses: Sequence[Defense] = ()
    start_from: nn.Module | None = None
    """A trained model to fine-tune a copy of, briefly and gently."""
    seed: int = 0
    device: torch.device | str = "cpu"


def train_model(
    task: Task,
    run: TrainingRun | None = None,
    out: PathLike | None = None,
    *,
    overwrite: bool = False,
    progress: Progress = silent,
) -> Checkpoint:
    """With `out`, the model is stored there, and the same call resumes after an interrupt."""
    if out is not None:
        out = check_destination(out, overwrite=overwrite)
    return _Job(task, run or TrainingRun(), progress).finish(out)


def cached_model(
    task: Task, run: TrainingRun | None = None, *, progress: Progress = silent
) -> Checkpoint:
    """Trains once. A second process that needs the same model waits for the first."""
    job = _Job(task, run or TrainingRun(), progress)
    with cached_file(f"{task.name}-{fingerprint(job.identity())}{SUFFIX}") as path:
        try:
            return load_checkpoint(path)
        except InputError:
            # Not there yet, or damaged; either way it can be made.
            return job.finish(path)


def default_model(
    task: Task,
    name: str | None = None,
    *,
    device: torch.device | str = "cpu",
    progress: Progress = silent,
) -> nn.Module:
    """The shipped model, or else one trained by the task's default recipe."""
    shipped = task.shipped_model(name)
    if shipped is not None:
        return shipped
    # A user's own task can be edited in ways that no key would notice.
    make = cached_model if is_built_in(task) else train_model
    return make(task, TrainingRun(device=device), progress=progress).model


def plan_for(task: Task, run: TrainingRun, progress: Progress = silent) -> tuple[Plan, Row]:
    """The task's plan with the run's defences applied, and where its records came from."""
    # Privacy first, so that no other defence sets records aside for a use that it forbids.
    defenses = sorted(run.defenses, key=lambda defense: not getattr(defense, "private", False))
    private = any(getattr(defense, "private", False) for defense in defenses)
    if run.samples is not None:
        check_count("samples", run.samples)
    # Before the records, which can take minutes, so that a bad value is named at once.
    _recipe(task, run, 1, private)
    if run.start_from is None:
        with global_generator_at(run.seed, torch.device("cpu")):
            network = task.new_network(stream(run.seed, "weights"), private)
    else:
        network = copy.deepcopy(task.undeploy(run.start_from))
    records, source = task.records(run.samples, resolve_device(run.device), progress)
    plan = Plan(
        network=network,
        records=records,
        recipe=_recipe(task, run, len(records.inputs), private),
        loss=task.loss,
        attacked_loss=task.attacked_loss,
        objective=task.training_objective,
        augment=task.augment,
        wrap=task.deploy,
        voids_privacy=None if run.start_from is None else _PRETRAINED,
    )
    for defense in defenses:
        plan = defense.apply(plan)
    # A simulation's seed would give the whole dataset away.
    return plan, {"source": source["source"]} if plan.privacy else source


def _recipe(task: Task, run: TrainingRun, records: int, private: bool) -> Recipe:
    recipe = task.training_recipe(records, private)
    if run.start_from is not None:
        recipe = replace(recipe, learning_rate=recipe.learning_rate / 5)
    # A denoiser has far less to learn than the network behind it.
    if run.start_from is not None or any(isinstance(each, Denoiser) for each in run.defenses):
        recipe = replace(recipe, steps=math.ceil(recipe.steps / 5))
    return replace(recipe, **run.recipe)


class _Job:
    def __init__(self, task: Task, run: TrainingRun, progress: Progress) -> None:
        self._task, self._run, self._progress = task, run, progress
        self._device = resolve_device(run.device)
        plan, source = plan_for(task, run, progress)
        self._plan = plan
        trained = [each.network for each in run.defenses if isinstance(each, Denoiser)]
        trained += [] if run.start_from is None else [run.start_from]
        self._first_weights = [value for each in trained for value in each.state_dict().values()]
        self._info = {
            "advmimo": __version__,
            "task": task.name,
            "settings": stored_settings(task),
            "data": source | {"records": len(plan.records.inputs)},
            "recipe": asdict(plan.recipe),
            "defenses": [repr(defense) for defense in run.defenses],
            "privacy": plan.privacy.start(plan) if plan.privacy else None,
            "fine_tuned": run.start_from is not None,
            "seed": run.seed,
        }

    def identity(self) -> Row:
        """All that decides the weights: the records themselves, not where they came from."""
        digest = hashlib.sha256()
        for tensor in (*self._plan.records, *self._first_weights):
            digest.update(tensor.cpu().contiguous().numpy().data)
        settings = {name: getattr(self._task, name) for name in binding_names(self._task)}
        return self._info | {"settings": settings, "data": digest.hexdigest()}

    def finish(self, out: Path | None) -> Checkpoint:
        if out is not None:
            check_storable(self._plan.wrap(self._plan.network))
        folder = out and partial_folder(out, self.identity() | {"device": self._device.type})
        model = train(
            self._plan,
            seed=self._run.seed,
            device=self._device,
            state_file=folder and folder / f"state{SUFFIX}",
            progress=self._progress,
        )
        if out is not None and folder is not None:
            save_checkpoint(out, model, self._info)
            shutil.rmtree(folder, ignore_errors=True)
        return Checkpoint(model, self._info)
