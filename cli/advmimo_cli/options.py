"""The commands' options: those of a run's specification, and those that say where to write."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import MISSING, is_dataclass, replace
from inspect import Parameter, Signature, signature
from itertools import count
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, get_args, get_origin

import typer

from advmimo.experiments.specification import ModelRun, OnTask, setting_key
from advmimo.runtime.options import Option, Specification, flag, options_of
from advmimo.tasks import settings_class

# In `--help`. The others go between, as they are declared.
_FIRST = ("out", "task", "eps", "norm", "attack")
_HOW = ("seed", "workers", "cluster", "device", "backend")
_LAST = (*_HOW, "save", "report", "fail_if", "disclose", "overwrite", "json")
_PLACES = dict(zip(_FIRST, count(-len(_FIRST)))) | dict(zip(_LAST, count(1)))


def _typer_option(option: Option, panel: str | None = None) -> Any:
    shown = option.shown or bool(option.default) or type(option.default) is int
    return typer.Option(
        flag(option.name), help=option.help, show_default=shown, rich_help_panel=panel
    )


_OF_A_RUN = {each.name: each for each in options_of(ModelRun)}
Device = Annotated[str, _typer_option(_OF_A_RUN["device"])]
Backend = Annotated[str, _typer_option(_OF_A_RUN["backend"])]
Workers = Annotated[
    int | None,
    typer.Option(help="Processes on this machine.", show_default="one a core, up to 16"),
]
Cluster = Annotated[
    str | None,
    typer.Option(help="Run on this Dask scheduler, such as tcp://HOST:8786.", metavar="ADDRESS"),
]
Report = Annotated[
    Path | None, typer.Option(help="Write a page, figures and tables to this folder.")
]
FailIf = Annotated[
    list[str] | None,
    typer.Option(
        help='Exit with status 3 if any row meets this, such as "accuracy < 0.9". Repeatable.',
        metavar="CONDITION",
    ),
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an existing file.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]


def with_options(command: Callable[..., None], task: str) -> Callable[..., None]:
    """`command`, with an option for each field of each parameter that is a dataclass.

    `Annotated[kind, "Heading"]` gives them a heading. An `OnTask` brings the settings of `task`.
    """
    parameters: list[tuple[str, Parameter]] = []
    kinds: dict[str, Any] = {}
    for name, own in signature(command).parameters.items():
        is_annotated = get_origin(own.annotation) is Annotated
        kind, panel = get_args(own.annotation) if is_annotated else (own.annotation, None)
        if not (isinstance(kind, type) and is_dataclass(kind)):
            parameters.append((name, own))
            continue
        kinds[name] = kind
        parameters += _parameters(name, kind, panel)
        if issubclass(kind, OnTask):
            parameters += _parameters("task", settings_class(task), f"Settings of the {task} task")

    def run(**values: Any) -> None:
        def given(group: str) -> dict[str, Any]:
            names = [name for name in values if name.startswith(f"{group}__")]
            found = {name.partition("__")[2]: values.pop(name) for name in names}
            return {name: value for name, value in found.items() if value is not None}

        for name, kind in kinds.items():
            more = {"task_settings": given("task")} if issubclass(kind, OnTask) else {}
            values[name] = _made(kind, given(name) | more)
        command(**values)

    parameters.sort(key=lambda pair: _PLACES.get(pair[0], 0))
    ordered = [each.replace(kind=each.KEYWORD_ONLY) for _, each in parameters]
    run.__name__, run.__doc__ = command.__name__, command.__doc__
    run.__annotations__ = {each.name: each.annotation for each in ordered}
    run.__signature__ = Signature(ordered)  # type: ignore[attr-defined]
    return run


def _made(kind: type[Any], given: dict[str, Any]) -> Any:
    """A field that has another name on the command line has that name in an error too."""
    for each in options_of(kind):
        if each.alias and each.field in given:
            replace(each, field=flag(each.name)).checked(given[each.field])
    return kind(**given)


def _parameters(group: str, kind: type[Any], panel: str | None) -> Iterator[tuple[str, Parameter]]:
    """Each with the name that places it in `--help`."""
    if issubclass(kind, Specification):
        options = [each for each in options_of(kind) if each.help]
    else:
        options = list(map(_as_setting, options_of(kind)))
    for each in options:
        annotation: Any = Annotated[_typed_as(each) | None, _typer_option(each, panel)]
        default, name = None if each.takes_several else each.default, f"{group}__{each.field}"
        made = Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
        yield "" if panel else each.name, made


def _as_setting(option: Option) -> Option:
    """With no default, since a setting that is not given is the checkpoint's."""
    is_plain = option.default in (None, "", MISSING) or option.kind is bool
    shown = "" if is_plain else str(option.default)
    return replace(option, alias=setting_key(option.field), default=None, shown=shown)


def _typed_as(option: Option) -> Any:
    """Typer takes no union, and what may be text is passed on as text."""
    kinds: Sequence[Any] = [kind for kind in option.kinds if kind is not NoneType]
    kind = next((each for each in (Path, str) if each in kinds), kinds[0])
    return list[kind] if option.takes_several else kind  # type: ignore[valid-type]
