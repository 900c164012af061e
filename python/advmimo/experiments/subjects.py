"""What a run is on: a task and a model that fit each other, from their names and files."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from advmimo.errors import InputError, check_choice, choose
from advmimo.experiments.planning import own_factories
from advmimo.experiments.specification import StartingModel, setting_key
from advmimo.experiments.training_run import default_model
from advmimo.experiments.withholding import WITHHELD
from advmimo.io.checkpoints import Checkpoint
from advmimo.io.files import PathLike
from advmimo.io.models import for_float32, holds_weights_alone, read_model, recorded_in
from advmimo.io.state_dicts import Factories
from advmimo.live import Live, was_live
from advmimo.models.noise import Smoothed, with_noise_of, without_noise
from advmimo.models.origin import origin_of, was_trained_here
from advmimo.models.state import copied
from advmimo.results.rows import Row
from advmimo.runtime.options import flag
from advmimo.runtime.progress import Progress
from advmimo.settings import (
    as_paths,
    data_names,
    for_distances,
    names_with,
    spelled_out,
    stored_names,
    with_live_arrays,
)
from advmimo.tasks.protocol import ModelFiles, Task
from advmimo.tasks.registry import check_task, task_class
from advmimo.threats.units import is_distance

Models = PathLike | nn.Module | Checkpoint | Sequence[PathLike | nn.Module | Checkpoint]


class TaskAndModel(NamedTuple):
    """A task, and the model that the user's files make for it, if there were any."""

    task: Task
    model: nn.Module | None
    info: Row
    """What the first file records."""

    def model_or_default(self, device: str, progress: Progress) -> nn.Module:
        return self.model or default_model(self.task, device=device, progress=progress)


def open_subject(
    task: str,
    settings: Mapping[str, Any],
    paths: Models = (),
    model_class: Factories = None,
    budgets: Sequence[float | str | None] = (),
) -> TaskAndModel:
    """Makes a task from its name, and its model from files, so that the two fit each other.

    Args:
        task: A built-in task's name, or `package.module:Class`.
        settings: The task's settings, by name. Those that are left out are the ones that the files
            were trained under, or that the task finds from the networks.
        paths: A model file, or one for each network in turn. A module or a `Checkpoint` may stand
            for a file, and is copied.
        model_class: For files of bare weights, what builds the architecture: a factory, its name as
            `package.module:factory`, or a list of these.
        budgets: The budgets as they were typed, such as "10m". Their unit can tell the task what
            the attacker makes false.

    Returns:
        A named tuple of the `task`, its `model` (None with no `paths`), and the `info` that the
        first file records.

    Raises:
        InputError: A setting is unknown, or a file does not fit the task or the settings.
    """
    kind = task_class(task)
    for key in settings:
        check_choice("setting", key, [each.name for each in fields(kind.settings_type)])
    names, settings = _names(paths), with_live_arrays(kind.settings_type, settings)
    infos = {name: recorded_in(name) for name in names}
    agreed = _agreed(kind, spelled_out(kind.settings_type, settings), infos)
    in_metres = budgets and all(map(is_distance, budgets))
    made = kind(**for_distances(kind.settings_type, agreed) if in_metres else agreed)
    check_task(made, task)
    files = _read(made, names, model_class)
    if not files:
        return TaskAndModel(made, None, {})
    model = _assembled(made, files)
    made = made.fitted_to(without_noise(model), settings)
    # One file's privacy account says nothing of the other files.
    info: Row = files[0][1].info | ({"privacy": None} if len(files) > 1 else {})
    if "settings" in info and not was_trained_here(info):
        fitted = names_with(made.settings, "fitted")
        info["settings"] = info["settings"] | {key: getattr(made.settings, key) for key in fitted}
    return TaskAndModel(made, model, info)


def recorded_settings(opened: TaskAndModel) -> Row:
    """The task's, less one that picks a shipped model where the model is from foreign files."""
    settings = asdict(opened.task.settings)
    for key in names_with(opened.task.settings, "picks_model"):
        if opened.model is not None and key not in opened.info.get("settings", {}):
            del settings[key]
    return settings


def named_model(
    task: Task, role: str, sources: Models, model_class: Factories = None
) -> nn.Module | None:
    """From files, or from the name of a shipped model."""
    names, source = _names(sources), task.model_source
    if not names:
        return None
    is_file = isinstance(names[0], Live) or Path(names[0]).suffix or Path(names[0]).is_file()
    if len(names) == 1 and not is_file:
        return source.shipped(choose(role, names[0], [*source.shipped_names, "a model file"]))
    return _assembled(task, _read(task, names, model_class))


def _assembled(task: Task, files: ModelFiles) -> nn.Module:
    """A task knows networks alone, so any noise is taken off them and put before its model."""
    smoothed = [(path, file) for path, file in files if isinstance(file.model, Smoothed)]
    if not smoothed:
        return task.model_source.assemble(files)
    path, file = smoothed[0]
    if len(files) > 1:
        raise InputError(
            f"{path} is smoothed, and one draw of noise serves all networks; give them as one "
            "model, Smoothed(Joint(networks), noise)"
        )
    if not was_trained_here(file.info):
        check_taken_as_it_is(task, path, file)
    bare = Checkpoint(without_noise(file.model), file.info)
    return with_noise_of(file.model, task.model_source.assemble([(path, bare)]))


def check_taken_as_it_is(task: Task, path: Path, smoothed: Checkpoint) -> None:
    """Layers that scale a user's network would come between it and its noise."""
    network = without_noise(smoothed.model)
    model = task.model_source.assemble([(path, Checkpoint(network, smoothed.info))])
    if _layers(model) != _layers(network):
        raise InputError(
            f"{path}: the task must put layers round this network, which would move the noise; "
            "give the bare network to `advmimo train --fine-tune --defense smoothing`"
        )


def _layers(model: nn.Module) -> int:
    return sum(not list(part.children()) for part in model.modules())


def _names(models: Models) -> list[str]:
    given: Any = models
    return as_paths(StartingModel(model=given).model) or []


def _read(task: Task, paths: Sequence[str], model_class: Factories) -> ModelFiles:
    """As many classes as there are files of weights are theirs in turn."""
    classes = list(model_class) if isinstance(model_class, list | tuple) else []
    stored = (pair for pair in enumerate(paths) if not isinstance(pair[1], Live))
    bare = [place for place, path in stored if holds_weights_alone(path)]
    own = dict(zip(bare, classes, strict=True)) if len(bare) == len(classes) else {}
    files = []
    for place, path in enumerate(paths):
        if isinstance(path, Live):
            # A task moves, casts and wraps its model.
            with torch.inference_mode(False), torch.no_grad():
                model = copied(path.value).cpu().eval()
            read = for_float32(Checkpoint(model, dict(origin_of(model))))
        else:
            known = own_factories(task, bool(recorded_in(path).get("privacy")))
            read = read_model(path, own.get(place, model_class), known)
        files.append((Path(path), read))
    return files


def _agreed(kind: type[Task], given: Row, infos: Mapping[str, Row]) -> Row:
    agreed, declared = dict(given), kind.settings_type
    data, defaults = data_names(declared), {f.name: f.default for f in fields(declared)}
    for path, info in infos.items():
        # What the user saved with a model is taken at its word.
        left_to_task = names_with(declared, "fitted") if "advmimo" in info else []
        binding = set(names_with(declared, "binding")) - set(left_to_task)
        if info.get("task", kind.name) != kind.name:
            raise InputError(
                f"{path} was trained for the task {info['task']!r}, not {kind.name!r}; see --task"
            )
        for key, value in info.get("settings", {}).items():
            # Data that the user names replaces the checkpoint's, whichever kind that was.
            replaced = key in data and any(name in given for name in data)
            is_dropped = replaced and (not defaults[key] or value == WITHHELD)
            if is_dropped or key not in stored_names(declared):
                continue
            if value == WITHHELD and key not in given:
                raise InputError(
                    f"{path} is private, so it does not record where its data is; "
                    f"give {flag(setting_key(key))}"
                )
            if was_live(value) and key not in given:
                raise InputError(
                    f"{path} was trained on an array in memory, which it does not hold; "
                    f"give {flag(setting_key(key))}"
                )
            is_known = value != WITHHELD and not was_live(value)
            if agreed.setdefault(key, value) != value and key in binding and is_known:
                raise InputError(f"{path} was trained with {key} {value}, not {agreed[key]}")
    return agreed
