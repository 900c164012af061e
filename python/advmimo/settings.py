"""Declaring a task's settings: dataclass fields that the CLI turns into options."""

import os
from collections.abc import Collection, Mapping
from dataclasses import field, fields
from typing import Any, TypeVar

from advmimo.errors import InputError, choose
from advmimo.live import Live, as_source, as_text, has_array

T = TypeVar("T")


def setting(
    default: T,
    description: str,
    *,
    binding: bool = True,
    threat: bool = False,
    stored: bool = True,
    path: bool = False,
    column: bool = False,
    names: Collection[str] = (),
    choices: Collection[str] = (),
    fitted: bool = False,
    data: bool = False,
    several: bool = False,
    picks_model: bool = False,
    scoring: bool = False,
    needs: tuple[str, Collection[object]] | None = None,
    for_metres: T | None = None,
) -> T:
    """A dataclass field, with the text that `--help` shows for it.

    A model is only valid under the `binding` settings that it was trained with. One that is not
    `stored` is neither written to a checkpoint nor taken from one. A `threat` describes the
    attacker, and is not stored. A `path` names files, unless its value is one of the built-in
    `names`; `FILE:NAME` is part of one. A `column` is such a path, or else the bare name of a
    column or an array in the task's data. One with `choices` takes them in any letter case, if
    `__post_init__` calls `settle_choices`. For a `fitted` one a checkpoint only gives the default,
    and the task's `fitted_to` decides. A `data` one is a path to the task's data, and replaces a
    checkpoint's data of any kind. One that `picks_model` chooses among the shipped models, and says
    nothing of a user's files. A `scoring` one changes how a model is scored, and not its weights.
    One that `needs` another setting to have one of some values is left out of a study's other
    points. One that always has `several` entries takes a study's flat list as one value.
    `for_metres` is the default of a command whose budgets are all distances.
    """
    stored = stored and not threat
    metadata = {
        "help": description,
        "binding": binding and stored,
        "threat": threat,
        "stored": stored,
        "path": path or data or column,
        "column": column,
        "names": names,
        "choices": choices,
        "fitted": fitted,
        "data": data,
        "several": several,
        "picks_model": picks_model,
        "scoring": scoring,
        "needs": needs,
        "for_metres": for_metres,
    }
    return field(default=default, metadata=metadata)


def settle_choices(settings: Any) -> None:
    """Checks each field that has choices, and gives it the choice's own spelling."""
    given = {name: getattr(settings, name) for name in names_with(settings, "choices")}
    for name, choice in spelled_out(settings, given).items():
        object.__setattr__(settings, name, choice)


def spelled_out(kind: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    """`settings` for the dataclass `kind`, with each choice in its own spelling."""
    choices = {each.name: each.metadata.get("choices") for each in fields(kind)}
    unset = {each.name for each in fields(kind) if each.default is None}
    given = {name for name, value in settings.items() if value is not None or name not in unset}
    return {
        name: choose(name, value, own) if name in given and (own := choices.get(name)) else value
        for name, value in settings.items()
    }


def names_with(settings: Any, flag: str) -> list[str]:
    """The fields of a dataclass that have a `flag` of `setting`; a plain field has the defaults."""
    default = flag in ("binding", "stored")
    return [each.name for each in fields(settings) if each.metadata.get(flag, default)]


def path_names(settings: Any) -> dict[str, Collection[str]]:
    """The fields that may name files, each with the built-in names that it takes in their place."""
    return {f.name: f.metadata["names"] for f in fields(settings) if f.metadata.get("path")}


def data_names(settings: Any) -> list[str]:
    return names_with(settings, "data")


def stored_names(settings: Any) -> list[str]:
    return names_with(settings, "stored")


def stored_settings(settings: Any) -> dict[str, Any]:
    return {name: as_text(getattr(settings, name)) for name in stored_names(settings)}


def threat_settings(settings: Any) -> dict[str, Any]:
    """Those that describe the attacker, and are not at their defaults."""
    own = (each for each in fields(settings) if each.metadata.get("threat"))
    values = {each.name: (getattr(settings, each.name), each.default) for each in own}
    return {name: value for name, (value, default) in values.items() if value != default}


def attacker_names(settings: Any) -> list[str]:
    """The fields that describe the attacker, or that only count for some attackers."""
    threats = names_with(settings, "threat")
    needs = {each.name: each.metadata.get("needs") for each in fields(settings)}
    return [
        name for name, need in needs.items() if name in threats or (need and need[0] in threats)
    ]


def applicable(kind: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    """`settings` for the dataclass `kind`, less those that need another value of another one."""
    actual = {each.name: each.default for each in fields(kind)} | dict(settings)
    needs = {each.name: each.metadata.get("needs") for each in fields(kind)}
    return {
        name: value
        for name, value in settings.items()
        if not (need := needs[name]) or actual[need[0]] in need[1]
    }


def for_distances(kind: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    """`settings` for the dataclass `kind`, with what budgets in metres imply."""
    implied = {f.name: value for f in fields(kind) if (value := f.metadata.get("for_metres"))}
    return applicable(kind, implied | dict(settings)) | dict(settings)


def as_paths(files: Any) -> list[str] | None:
    """One path or several, as a setting holds them. An array in place of one becomes `Live`."""
    several = files if isinstance(files, list | tuple) else [files]
    sources = list(map(as_source, several)) if has_array(files) or files else []
    for each in (each for each in sources if not isinstance(each, str | os.PathLike)):
        raise InputError(f"give a file's name or an array, not a {type(each).__name__}")
    return [each if isinstance(each, Live) else str(each) for each in sources] or None


def with_live_arrays(kind: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    """`settings` for the dataclass `kind`, with `Live` for each array in place of a file."""
    paths, columns = path_names(kind), names_with(kind, "column")

    def settled(name: str, value: Any) -> Any:
        if name not in paths:
            return value
        is_several = isinstance(value, list | tuple) and name not in columns
        return list(map(as_source, value)) if is_several else as_source(value)

    return {name: settled(name, value) for name, value in settings.items()}
