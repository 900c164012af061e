"""Finding a task by name, from the packages that are there."""

import importlib
import pkgutil
from pathlib import Path
from typing import Any, cast

from advmimo.errors import check_choice
from advmimo.protocols import Task


def task_names() -> list[str]:
    packages = pkgutil.iter_modules([str(Path(__file__).parent)])
    return sorted(package.name for package in packages if package.ispkg)


def settings_class(name: str) -> type[Any]:
    """The dataclass of a task's settings, found without importing torch."""
    check_choice("task", name, task_names())
    return cast(type[Any], importlib.import_module(f"advmimo.tasks.{name}.settings").Settings)


def task_class(name: str) -> type[Task]:
    check_choice("task", name, task_names())
    module = importlib.import_module(f"advmimo.tasks.{name}.task")
    return cast(type[Task], getattr(module, f"{name.title()}Task"))
