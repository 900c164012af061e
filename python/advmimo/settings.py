"""Declaring a task's settings: dataclass fields that the CLI turns into options."""

from collections.abc import Collection
from dataclasses import field, fields
from typing import Any, TypeVar

T = TypeVar("T")


def setting(
    default: T,
    description: str,
    *,
    binding: bool = True,
    threat: bool = False,
    stored: bool = True,
    path: bool = False,
    names: Collection[str] = (),
) -> T:
    """A dataclass field, with the text that `--help` shows for it.

    A model is only valid under the `binding` settings that it was trained with. One that is not
    `stored` is neither written to a checkpoint nor taken from one. A `threat` is not stored, and
    training refuses it. A `path` names files, unless its value is one of the built-in `names`.
    """
    stored = stored and not threat
    metadata = {
        "help": description,
        "binding": binding and stored,
        "threat": threat,
        "stored": stored,
        "path": path,
        "names": names,
    }
    return field(default=default, metadata=metadata)


def binding_names(task: Any) -> list[str]:
    return [each.name for each in fields(task) if each.metadata.get("binding", True)]


def threat_defaults(task: Any) -> dict[str, Any]:
    return {each.name: each.default for each in fields(task) if each.metadata.get("threat")}


def stored_names(task: Any) -> list[str]:
    return [each.name for each in fields(task) if each.metadata.get("stored", True)]


def stored_settings(task: Any) -> dict[str, Any]:
    return {name: getattr(task, name) for name in stored_names(task)}


def as_paths(files: Any) -> list[str] | None:
    """One path or several, as a setting holds them."""
    return (
        [str(each) for each in (files if isinstance(files, list | tuple) else [files])]
        if files
        else None
    )
