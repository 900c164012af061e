"""Training a task's model, from its records to a checkpoint."""

import copy
import math
import shutil
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

import torch
from torch import nn

from advmimo.defenses import Denoiser
from advmimo.defenses.protocol import Defense
from advmimo.errors import check_choice
from advmimo.experiments.digests import library_digest, own_code, value_digest
from advmimo.experiments.specification import TrainingOptions
from advmimo.experiments.withholding import private_info
from advmimo.io.checkpoints import Checkpoint, check_storable, load_checkpoint, save_checkpoint
from advmimo.io.destinations import Destination, reserved
from advmimo.io.files import SUFFIX, DamagedFileError, PathLike, fingerprint, partial_folder
from advmimo.models.origin import earlier_trainings
from advmimo.results.rows import Row
from advmimo.runtime.cache import cached_file
from advmimo.runtime.devices import resolve_device
from advmimo.runtime.interrupts import interruptible, stopping, uninterrupted
from advmimo.runtime.progress import Progress, silent
from advmimo.runtime.seeding import global_generator_at, stream
from advmimo.settings import names_with, stored_settings
from advmimo.tasks.protocol import Task
from advmimo.tasks.registry import check_task, is_built_in
from advmimo.training import Plan, Recipe, train
from advmimo.version import __version__

_PRETRAINED = "private fine-tuning leaves the data of the first training unprotected"


@dataclass(frozen=True, kw_only=True)
class TrainingRun(TrainingOptions):
    """What is left empty takes the task's default."""

    recipe: Mapping[str, Any] = field(default_factory=dict)
    """Changes to the fields of the task's `Recipe`."""
    defenses: Sequence[Defense] = ()
    start_from: nn.Module | None = None
    """A trained model to fine-tune a copy of, briefly and gently."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.recipe:
            check_choice("part of a recipe", name, [each.name for each in fields(Recipe)])


def train_model(
    task: Task,
    run: TrainingRun | None = None,
    out: PathLike | None = None,
    *,
    overwrite: bool = False,
    progress: Progress = silent,
) -> Checkpoint:
    """With `out`, the model is stored there, and the same call resumes after an interrupt.

    While it runs, another training to the same `out` is refused.
    """
    place = nullcontext() if out is None else reserved(out, overwrite=overwrite)
    with interruptible(), place as destination:
        return _Job(task, run or TrainingRun(), progress).finish(destination)


def cached_model(
    task: Task, run: TrainingRun | None = None, *, progress: Progress = silent
) -> Checkpoint:
    """Trains once. A second process that needs the same model waits for the first."""
    with interruptible():
        job = _Job(task, run or TrainingRun(), progress)
        with cached_file(f"{task.name}-{fingerprint(job.identity())}{SUFFIX}") as path:
            with suppress(DamagedFileError):
                if path.exists():
                    return load_checkpoint(path)
            return job.finish(Destination(path, overwrite=True))


def default_model(
    task: Task,
    name: str | None = None,
    *,
    device: torch.device | str = "cpu",
    progress: Progress = silent,
) -> nn.Module:
    """The shipped model, or else one trained by the task's default recipe."""
    check_task(task)
    shipped = task.model_source.shipped(name)
    if shipped is not None:
        return shipped
    # A user's own task can be edited in ways that no key would notice.
    make = cached_model if is_built_in(task) else train_model
    return make(task, TrainingRun(device=str(device)), progress=progress).model


def plan_for(task: Task, run: TrainingRun, progress: Progress = silent) -> tuple[Plan, Row]:
    """The task's plan with the run's defences applied, and where its records came from."""
    check_task(task)
    # Privacy first, so that no other defence sets records aside for a use that it forbids.
    defenses = sorted(run.defenses, key=lambda defense: not getattr(defense, "private", False))
    private = any(getattr(defense, "private", False) for defense in defenses)
    # Before the records, which can take minutes, so that a bad value is named at once.
    _recipe(task, run, 1, private)
    training = task.training_setup
    if run.start_from is None:
        with global_generator_at(run.seed, torch.device("cpu")):
            network = training.new_network(stream(run.seed, "weights"), private)
    else:
        network = copy.deepcopy(training.undeploy(run.start_from))
    records, source = training.records(run.samples, resolve_device(run.device), progress)
    plan = Plan(
        network=network,
        records=records,
        recipe=_recipe(task, run, len(records.inputs), private),
        loss=training.loss,
        attacked_loss=training.attacked_loss,
        objective=training.objective,
        augment=training.augment,
        wrap=training.deploy,
        voids_privacy=None if run.start_from is None else _PRETRAINED,
    )
    for defense in defenses:
        plan = defense.apply(plan)
    # A simulation's seed would give the whole dataset away.
    public: Row = {key: source[key] for key in training.public_facts if key in source}
    return plan, public if plan.privacy else source


def _recipe(task: Task, run: TrainingRun, records: int, private: bool) -> Recipe:
    recipe = task.training_setup.recipe(records, private)
    if run.start_from is not None:
        recipe = replace(recipe, learning_rate=recipe.learning_rate / 5)
    # A denoiser has far less to learn than the network behind it.
    if run.start_from is not None or any(isinstance(each, Denoiser) for each in run.defenses):
        recipe = replace(recipe, steps=math.ceil(recipe.steps / 5))
    return replace(recipe, **run.recipe)


class _Job:
    def __init__(self, task: Task, run: TrainingRun, progress: Progress) -> None:
        self._task, self._run, self._progress = task, run, stopping(progress)
        # Before any of it has run, and changed its own state.
        self._code = own_code(type(task), *map(type, run.defenses))
        self._device = resolve_device(run.device)
        plan, source = plan_for(task, run, self._progress)
        self._plan = plan
        trained = [each.network for each in run.defenses if isinstance(each, Denoiser)]
        self._networks = [plan.network, *trained]
        self._info: Row = {
            "advmimo": __version__,
            "task": task.name,
            "settings": stored_settings(task.settings),
            "data": source | {"records": len(plan.records.inputs)},
            "recipe": asdict(plan.recipe),
            "defenses": [repr(defense) for defense in run.defenses],
            "privacy": plan.privacy.start(plan) if plan.privacy else None,
            "fine_tuned": run.start_from is not None,
            "seed": run.seed,
        }
        bases = trained if run.start_from is None else [run.start_from, *trained]
        if plan.privacy:
            self._info = private_info(task, self._info)
        elif earlier := earlier_trainings(bases):
            self._info["earlier"] = earlier

    def identity(self) -> Row:
        """All that decides the weights: the records themselves, not where they came from."""
        settings = self._task.settings
        return self._info | {
            "settings": {name: getattr(settings, name) for name in names_with(settings, "binding")},
            "data": value_digest((self._plan.records, self._networks)),
            "code": [library_digest(), self._code],
        }

    def finish(self, destination: Destination | None) -> Checkpoint:
        folder = None
        if destination is not None:
            check_storable(self._plan.wrap(self._plan.network))
            settings = self.identity() | {"device": self._device.type}
            folder = partial_folder(destination.path, settings)
        model = train(
            self._plan,
            seed=self._run.seed,
            device=self._device,
            state_file=folder and folder / f"state{SUFFIX}",
            progress=self._progress,
        )
        if destination is not None and folder is not None:
            with uninterrupted():
                destination.store(lambda draft: save_checkpoint(draft, model, self._info))
                shutil.rmtree(folder, ignore_errors=True)
        return Checkpoint(model, self._info)
