"""Declaring a task's settings: dataclass fields that the CLI turns into options."""

from dataclasses import field, fields
from typing import Any, TypeVar

T = TypeVar("T")


def setting(default: T, description: str, *, binding: bool = True, threat: bool = False) -> T:
    """A dataclass field, with the text that `--help` shows for it.

    A model is only valid under the `binding` settings that it was trained with. A `threat`
    describes the attacker, so it neither binds nor is taken over from a checkpoint.
    """
    return field(
        default=default,
        metadata={"help": description, "binding": binding and not threat, "threat": threat},
    )


def binding_names(task: Any) -> list[str]:
    return [each.name for each in fields(task) if each.metadata.get("binding", True)]


def threat_defaults(task: Any) -> dict[str, Any]:
    return {each.name: each.default for each in fields(task) if each.metadata.get("threat")}
