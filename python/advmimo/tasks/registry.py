"""Finding a task by name, from the packages that are there. Free of torch, for `--help`."""

import dataclasses
import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from advmimo.errors import InputError, choose
from advmimo.runtime.importing import import_named

if TYPE_CHECKING:
    from advmimo.tasks.protocol import Task

DEFAULT_TASK = "power"
# Methods of 0.1.0 that nothing calls, each with what takes its place.
_REPLACED = {
    "trial": "test_set instead, and the other members in help(advmimo.Task), which SimpleTask has "
    "already",
    "summary": "reporting = Reporting(screen=...) instead, from advmimo.results.reporting; or "
    "remove or rename the method, for the default table",
}
# Members of 0.1.0's built-in tasks, by the part that has them now.
_MOVED = {
    "training_setup": (
        *("records", "training_recipe", "new_network", "training_objective", "loss"),
        *("attacked_loss", "training_attack_steps", "augment", "deploy", "undeploy"),
        *("output_limit", "units_depend_on_data"),
    ),
    "model_source": ("shipped_model", "shipped_models", "assemble"),
    "threat_model": ("to_input_units", "physical_eps"),
}


def task_names() -> list[str]:
    """Lists the built-in tasks.

    Returns:
        Their names, as `--task` takes them, in alphabetical order.

    Example:
        >>> from advmimo.tasks import task_names
        >>> task_names()
        ['beam', 'classify', 'power', 'regress']
    """
    return sorted(file.parent.name for file in Path(__file__).parent.glob("*/task.py"))


def is_built_in(task: "Task") -> bool:
    return type(task).__module__.startswith("advmimo.")


def task_name(task: "Task") -> str:
    """What `task_class` finds its class by."""
    return task.name if is_built_in(task) else f"{type(task).__module__}:{type(task).__qualname__}"


def settings_class(name: str) -> type[Any]:
    """Finds the settings of a task. Those of a built-in one are found without importing torch.

    Args:
        name: One of `task_names()`, or `package.module:Class` for a task of your own.

    Returns:
        The dataclass whose fields are the task's options.
    """
    if ":" in name:
        return task_class(name).settings_type
    name = choose("task", name, task_names())
    return cast(type[Any], importlib.import_module(f"advmimo.tasks.{name}.settings").Settings)


def task_class(name: str) -> type["Task"]:
    """Finds a task by the name that `--task` takes.

    Args:
        name: One of `task_names()`, or `package.module:Class` for a task of your own, whose module
            is then imported.

    Returns:
        The task's class, which takes its settings as keywords.

    Raises:
        InputError: There is no such task, or the class lacks a member of `Task`.
    """
    if ":" in name:
        own = import_named(name)
        check_task(own, name)
        return cast(type["Task"], own)
    name = choose("task", name, task_names())
    module = importlib.import_module(f"advmimo.tasks.{name}.task")
    return cast(type["Task"], getattr(module, f"{name.title()}Task"))


def check_task(task: Any, name: str = "") -> None:
    """Of a task, or of as much as its class shows. The user may know it by another `name`."""
    from advmimo.tasks.protocol import Task

    kind = task if isinstance(task, type) else type(task)
    name = name or kind.__name__
    for old, new in _REPLACED.items():
        if callable(getattr(kind, old, None)):
            raise InputError(
                f"{name} has {old}, from the Task protocol of advmimo 0.1.0. Give it {new}"
            )
    _check_overrides(kind, name)
    parts = [each for each in vars(Task) if each[0] != "_"]
    wanted = [*Task.__annotations__, *(() if task is kind else parts)]
    if missing := [each for each in wanted if each not in dir(task)]:
        raise InputError(f"{name} is no Task: it needs {', '.join(missing)}")
    if not dataclasses.is_dataclass(task.settings_type):
        raise InputError(f"{name} is no Task: its settings_type must be a dataclass")
    for each in dataclasses.fields(kind) if task.settings_type is kind else ():
        if each.name in (*parts, "reporting"):
            raise InputError(f"{name}: rename the setting {each.name}, which is a member of Task")


def _check_overrides(kind: type[Any], name: str) -> None:
    """Refuses a member of 0.1.0 that the part which the task inherits would not look at."""
    settings = getattr(kind, "__dataclass_fields__", ())
    for part, members in _MOVED.items():
        owner = next((base for base in kind.__mro__ if part in vars(base)), None)
        for old in members if owner and owner.__module__.startswith("advmimo.") else ():
            if hasattr(kind, old) and not hasattr(owner, old) and old not in settings:
                raise InputError(
                    f"{name} has {old}, from the Task protocol of advmimo 0.1.0. Override the "
                    f"property {part} instead, with dataclasses.replace(super().{part}, ...); "
                    "the changelog names the fields"
                )


def with_settings(task: "Task", **changes: Any) -> "Task":
    """A new task, which has read no file yet."""
    kept = (each.name for each in dataclasses.fields(task.settings) if each.init)
    return type(task)(**{name: getattr(task.settings, name) for name in kept} | changes)
