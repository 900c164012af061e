"""The command line that remakes a result."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from advmimo.results.rows import Row

_OPTION_NAMES = {"attacks": "attack", "time_limit_s": "time_limit"}


def command_line(command: str, options: Mapping[str, Any], arguments: Sequence[str] = ()) -> str:
    """Quoted for a POSIX shell. A list repeats its option, and True is a bare flag."""
    words = ["advmimo", command, *arguments]
    for name, values in options.items():
        option = f"--{_OPTION_NAMES.get(name, name).replace('_', '-')}"
        for value in values if isinstance(values, list | tuple) else [values]:
            if value is not None and value is not False:
                words += [option] if value is True else [option, str(value)]
    return shlex.join(words)


def changed_fields(run: Any) -> Row:
    """A run's task, and those of its fields that are not at their defaults."""
    options: Row = {"task": run.task, **run.task_settings}
    for each in fields(run):
        if each.name != "task_settings" and getattr(run, each.name) != each.default:
            options[each.name] = getattr(run, each.name)
    return options
