"""Options that several commands share, and those made from a task's settings."""

import inspect
from collections.abc import Callable
from dataclasses import Field, fields
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import typer

from advmimo.errors import match_choice
from advmimo.tasks import task_names

DEFAULT_TASK = "power"


def _task(typed: str) -> str:
    return match_choice(typed, task_names()) or typed


def _lower(typed: str) -> str:
    return typed.lower()


TaskName = Annotated[
    str,
    typer.Option(
        "--task",
        help=f"The task: {', '.join(task_names())}, or package.module:Class.",
        callback=_task,
    ),
]
Seed = Annotated[int, typer.Option(help="Seeds what is random, but never privacy's noise.")]
Device = Annotated[str, typer.Option(help="A torch device, such as cpu or cuda.", callback=_lower)]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an existing file.")]
Budgets = Annotated[
    list[str] | None,
    typer.Option(help="The budget: in input units (0.2) or physical ones (5m, -20dB). Repeatable."),
]
ModelFiles = Annotated[
    list[Path] | None,
    typer.Option(help="A checkpoint, or a file for each network in turn.", show_default="built-in"),
]
ModelClass = Annotated[
    str | None, typer.Option(help="package.module:factory, for files of torch weights.")
]
TestSamples = Annotated[int | None, typer.Option(help="Test inputs.", show_default="the task's")]
Backend = Annotated[str, typer.Option(help="auto, native or torch.", callback=_lower)]
Workers = Annotated[
    int | None, typer.Option(help="Processes on this machine.", show_default="one a core, up to 16")
]
Cluster = Annotated[
    str | None,
    typer.Option(help="Run on this Dask scheduler, such as tcp://HOST:8786.", metavar="ADDRESS"),
]
Report = Annotated[
    Path | None, typer.Option(help="Write a page, figures and tables to this folder.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]


def with_settings(
    command: Callable[..., None], **groups: tuple[type[Any], str]
) -> Callable[..., None]:
    """`command`, with an option for each field of each group's dataclass, under its heading.

    The parameter that is named as a group receives the fields that the user gave.
    """

    def run(**options: Any) -> None:
        for group, (settings, _) in groups.items():
            values = {field.name: options.pop(field.name) for field in fields(settings)}
            options[group] = {name: value for name, value in values.items() if value is not None}
        command(**options)

    parameters = [p for p in inspect.signature(command).parameters.values() if p.name not in groups]
    for settings, heading in groups.values():
        types = get_type_hints(settings)
        parameters += [_option(field, types[field.name], heading) for field in fields(settings)]
    run.__name__, run.__doc__ = command.__name__, command.__doc__
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return run


def _option(field: Field[Any], kind: Any, heading: str) -> inspect.Parameter:
    option = typer.Option(
        f"--{field.name.replace('_', '-')}",
        help=field.metadata.get("help"),
        show_default=False if field.default in (None, "") or kind is bool else str(field.default),
        rich_help_panel=heading,
    )
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(
        field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
