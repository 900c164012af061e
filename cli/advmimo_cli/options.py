"""Options that several commands share, and those made from a task's settings."""

import inspect
from collections.abc import Callable
from dataclasses import fields
from typing import Annotated, Any, get_type_hints

import typer

from advmimo.tasks import task_names

DEFAULT_TASK = "power"

TaskName = Annotated[str, typer.Option("--task", help=f"The task: {', '.join(task_names())}.")]
Seed = Annotated[int, typer.Option(help="Seeds everything that is random.")]
Device = Annotated[str, typer.Option(help="A torch device, such as cpu or cuda.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an existing file.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]


def with_settings(
    command: Callable[..., None], settings: type[Any], panel: str
) -> Callable[..., None]:
    """`command`, with an option for each field of the dataclass `settings`.

    Its parameter `settings` receives those that the user gave.
    """
    names = [field.name for field in fields(settings)]

    def run(**options: Any) -> None:
        given = {name: value for name in names if (value := options.pop(name)) is not None}
        command(settings=given, **options)

    parameters = [p for p in inspect.signature(command).parameters.values() if p.name != "settings"]
    types = get_type_hints(settings)
    for field in fields(settings):
        option = typer.Option(
            help=field.metadata.get("help"),
            show_default=str(field.default) or False,
            rich_help_panel=panel,
        )
        annotation = Annotated[types[field.name] | None, option]  # type: ignore[name-defined,valid-type]
        kind = inspect.Parameter.KEYWORD_ONLY
        parameters.append(inspect.Parameter(field.name, kind, default=None, annotation=annotation))
    run.__name__, run.__doc__ = command.__name__, command.__doc__
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return run
