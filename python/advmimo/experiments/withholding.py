"""What a private model's checkpoint and results leave out: where its data is kept."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from advmimo.io.files import SUFFIX, PathLike
from advmimo.io.models import recorded_in
from advmimo.io.sources import is_bare_name
from advmimo.live import Live
from advmimo.results.rows import Row
from advmimo.settings import as_paths, names_with, path_names
from advmimo.tasks.protocol import Task

WITHHELD = "(withheld)"
"""In place of a path. An absent setting would mean its default, and so other data."""


def path_settings(task: Task | type[Task], settings: Mapping[str, Any]) -> dict[str, list[str]]:
    """The paths in each of `settings` that holds some, and not a name such as "street"."""
    columns = names_with(task.settings_type, "column")
    return {
        name: paths
        for name, built_in in path_names(task.settings_type).items()
        if (paths := as_paths(settings.get(name))) and settings[name] not in tuple(built_in)
        if not (name in columns and is_bare_name(settings[name]))
    }


def without_paths(task: Task | type[Task], settings: Mapping[str, Any]) -> Row:
    """A task's settings, with or without others among them, and `WITHHELD` for each path."""
    return dict(settings) | dict.fromkeys(path_settings(task, settings), WITHHELD)


def private_info(task: Task, info: Mapping[str, Any]) -> Row:
    """A private checkpoint's `info`, with no path or name of a file."""
    own_files = path_settings(task, asdict(task.settings))
    data = info.get("data", {}) | ({"source": WITHHELD} if own_files else {})
    if "trained_against" in info:
        info = {**info, "trained_against": without_paths(task, info["trained_against"])}
    return {**info, "settings": without_paths(task, info["settings"]), "data": data}


def any_private(model_files: Iterable[PathLike]) -> bool:
    """Whether one is a private checkpoint. Names of shipped models may be among them."""
    return any(recorded_in(file).get("privacy") for file in filter(_may_be_checkpoint, model_files))


def _may_be_checkpoint(name: PathLike) -> bool:
    """One is known by its content, whatever its name."""
    return isinstance(name, Live) or Path(name).suffix.lower() == SUFFIX or Path(name).is_file()
