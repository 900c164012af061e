"""Finding a task by name, from the packages that are there."""

import dataclasses
import importlib
import pkgutil
from pathlib import Path
from typing import Any, cast

from advmimo.errors import InputError, choose
from advmimo.runtime.importing import import_named
from advmimo.tasks.protocol import Task


def task_names() -> list[str]:
    packages = pkgutil.iter_modules([str(Path(__file__).parent)])
    return sorted(package.name for package in packages if package.ispkg)


def is_built_in(task: Task) -> bool:
    return type(task).__module__.startswith("advmimo.")


def task_name(task: Task) -> str:
    """What `task_class` finds its class by."""
    return task.name if is_built_in(task) else f"{type(task).__module__}:{type(task).__qualname__}"


def settings_class(name: str) -> type[Any]:
    """The dataclass of a task's settings, found without importing torch."""
    if ":" in name:
        return task_class(name)
    name = choose("task", name, task_names())
    return cast(type[Any], importlib.import_module(f"advmimo.tasks.{name}.settings").Settings)


def task_class(name: str) -> type[Task]:
    """A built-in task by name, or a user's own as `package.module:Class`."""
    if ":" in name:
        own = import_named(name)
        missing = [each for each in vars(Task) if each[0] != "_" and not hasattr(own, each)]
        if missing or not hasattr(own, "name") or not dataclasses.is_dataclass(own):
            raise InputError(
                f"{name} is no Task: it must be a dataclass with {', '.join(['name', *missing])}"
            )
        return cast(type[Task], own)
    name = choose("task", name, task_names())
    module = importlib.import_module(f"advmimo.tasks.{name}.task")
    return cast(type[Task], getattr(module, f"{name.title()}Task"))
