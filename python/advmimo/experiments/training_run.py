"""Training a task's model, from its records to a checkpoint."""

import shutil
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import asdict, replace
from functools import partial

import torch
from torch import nn

from advmimo.attacks.base import BudgetedAttack
from advmimo.attacks.protocol import Attack
from advmimo.defenses import Denoiser
from advmimo.defenses.description import describe
from advmimo.experiments.digests import library_digest, own_code, value_digest
from advmimo.experiments.planning import TrainingRun, own_factories, plan_for
from advmimo.experiments.withholding import private_info
from advmimo.io.checkpoints import Checkpoint, check_storable, load_checkpoint, save_checkpoint
from advmimo.io.destinations import Destination, partial_folder, reserved
from advmimo.io.files import SUFFIX, DamagedFileError, PathLike, fingerprint
from advmimo.models.origin import class_of, earlier_trainings
from advmimo.results.rows import Row
from advmimo.runtime.cache import cached_file
from advmimo.runtime.devices import resolve_device
from advmimo.runtime.interrupts import interruptible, stopping, uninterrupted
from advmimo.runtime.progress import Progress, silent
from advmimo.settings import names_with, stored_settings, threat_settings
from advmimo.tasks.protocol import Task
from advmimo.tasks.registry import check_task, is_built_in
from advmimo.training import Plan, train
from advmimo.version import __version__


def train_model(
    task: Task,
    run: TrainingRun | None = None,
    out: PathLike | None = None,
    *,
    overwrite: bool = False,
    progress: Progress = silent,
) -> Checkpoint:
    """Trains a task's model, with any defences.

    `SimpleTask` has an example.

    Args:
        task: Gives the records, the network, the losses and the default recipe.
        run: The defences, and any changes to those defaults.
        out: A `.safetensors` file to store the model in. The same call then resumes after an
            interrupt, and while it runs another training to that file is refused.
        overwrite: Replace what is at `out`, which is otherwise refused.
        progress: Called as `progress(label, done, total)` while the job runs.

    Returns:
        A `Checkpoint`: the `model` in eval mode, and the `info` on how it was trained.
    """
    place = nullcontext() if out is None else reserved(out, overwrite=overwrite)
    with interruptible(), place as destination:
        return _Job(task, run or TrainingRun(), progress).finish(destination)


def cached_model(
    task: Task, run: TrainingRun | None = None, *, progress: Progress = silent
) -> Checkpoint:
    """Trains a model once, and afterwards reads it from advmimo's cache.

    It is trained again if the records, the settings, the run or the code have changed. A second
    process that needs the same model waits for the first.

    Args:
        task: As for `train_model`.
        run: As for `train_model`.
        progress: Called as `progress(label, done, total)` while the job runs.

    Returns:
        A `Checkpoint`: the `model` in eval mode, and the `info` on how it was trained.
    """
    with interruptible():
        job = _Job(task, run or TrainingRun(), progress)
        with cached_file(f"{task.name}-{fingerprint(job.identity())}{SUFFIX}") as path:
            with suppress(DamagedFileError):
                if path.exists():
                    return load_checkpoint(path, job.factories)
            return job.finish(Destination(path, overwrite=True))


def default_model(
    task: Task,
    name: str | None = None,
    *,
    device: torch.device | str = "cpu",
    progress: Progress = silent,
) -> nn.Module:
    """Gives the model that a command tests when it is given none.

    That is the shipped model, or else one trained by the task's default recipe. A built-in task
    keeps such a model in the cache; a task of your own trains it at each call.

    Args:
        task: The task, whose settings choose the model.
        name: One of the task's shipped models, in place of the one that the settings choose.
        device: Where to train, if that is needed.
        progress: Called as `progress(label, done, total)` while the job runs.

    Returns:
        The model, in eval mode.
    """
    check_task(task)
    shipped = task.model_source.shipped(name)
    if shipped is not None:
        return shipped
    if (file := task.model_source.pretrained()) is not None:
        return load_checkpoint(file, own_factories(task, private=False)).model
    # A user's own task can be edited in ways that no key would notice.
    make = cached_model if is_built_in(task) else train_model
    return make(task, TrainingRun(device=str(device)), progress=progress).model


def _threats_digest(plan: Plan, attacks: Sequence[Attack]) -> str | None:
    """Of the arrays and the code that a defence's text only names."""
    if not attacks:
        return None
    attacker = plan.attacker()
    threats = [each.threat_model for each in attacks if isinstance(each, BudgetedAttack)]
    # A unit decides no weight, and may be a whole task.
    bare = [replace(each, unit=None) for each in (attacker.threat, *threats)]
    return value_digest((bare, attacker.data))


class _Job:
    def __init__(self, task: Task, run: TrainingRun, progress: Progress) -> None:
        self._task, self._run, self._progress = task, run, stopping(progress)
        # Before any of it has run, and changed its own state.
        self._code = own_code(type(task), *map(type, run.defenses))
        self._device = resolve_device(run.device)
        plan, source = plan_for(task, run, self._progress)
        self._plan, self._threats = plan, _threats_digest(plan, run.attacks)
        trained = [each.network for each in run.defenses if isinstance(each, Denoiser)]
        self._networks = [plan.network, *trained]
        named = (class_of(part) for network in self._networks for part in network.modules())
        self.factories = [*run.model_class, *filter(None, named)]
        """What the model's own modules can be loaded with."""
        if not (run.model_class or run.start_from is not None or trained):
            self.factories = own_factories(task, plan.privacy is not None)
        self._info: Row = {
            "advmimo": __version__,
            "task": task.name,
            "settings": stored_settings(task.settings),
            "data": source | {"records": len(plan.records.inputs)},
            "recipe": asdict(plan.recipe),
            "defenses": list(map(describe, run.defenses)),
            "privacy": plan.privacy.start(plan) if plan.privacy else None,
            "fine_tuned": run.fine_tunes,
            "seed": run.seed,
        }
        if run.attacks and (against := threat_settings(task.settings)):
            self._info["trained_against"] = against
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
            "data": value_digest((self._plan.records, self._plan.all_records, self._networks)),
            "threats": self._threats,
            "code": [library_digest(), self._code],
        }

    def finish(self, destination: Destination | None) -> Checkpoint:
        folder, row = None, self._plan.records.inputs.shape[1:]
        if destination is not None:
            check_storable(self._plan.wrap(self._plan.network), row, self.factories)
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
                destination.store(
                    partial(save_checkpoint, model=model, info=self._info, input_shape=row)
                )
                shutil.rmtree(folder, ignore_errors=True)
        return Checkpoint(model, self._info)
