"""Declaring an option once: its name, type, default, help and limits. pydantic checks its values.

torch and pydantic are imported only to check a value, so that `--help` is quick.
"""

import functools
import math
import os
import pkgutil
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from types import NoneType, UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin, get_type_hints

from advmimo.errors import InputError, choose
from advmimo.live import Live

T = TypeVar("T")
WORDS = {bool: "True or False", int: "a whole number", float: "a number", str: "text"}
_NAMED_CLASSES = {"Mapping": "a dict", "Module": "an nn.Module"}
_OPTIONS: dict[type, list["Option"]] = {}


def option(default: T, description: str, **facts: Any) -> T:
    """A field of a `Specification`, with its `--help` text. `facts` are attributes of `Option`."""
    return field(default=default, metadata={"help": description, "option": facts})


@dataclass(frozen=True)
class Option:
    """All that is declared of one field."""

    field: str
    kind: Any
    default: Any = None
    help: str | None = None
    shown: str = ""
    """What `--help` calls the default, where that is left open."""
    alias: str = ""
    """Its name on the command line and in a study, if that is not the field's."""
    study_prefix: str | None = ""
    """Goes before its name in a study, which does not have it if this is None."""
    study_kind: Any = None
    """Its type in a study, if that is another: there a list is an axis, and + joins names."""
    recorded: bool = True
    """Whether it is among a result's `settings`."""
    choices: Collection[str] | str = ()
    """Taken in any letter case. As `module:NAME`, they are imported only when they are needed."""
    least: int | None = None
    most: int | None = None
    positive: bool = False
    of_attack: bool = False
    """It is handed to each attack that has a field of its name."""
    takes_modules: bool = False
    """In Python, a module or a checkpoint may stand for a file."""
    used_by: Sequence[str] = ()
    """The defences that it belongs to."""

    @property
    def name(self) -> str:
        return self.alias or self.field

    @functools.cached_property
    def takes_several(self) -> bool:
        return get_origin(self.kind) is Sequence

    @functools.cached_property
    def kinds(self) -> tuple[Any, ...]:
        """What one value may be."""
        kind = get_args(self.kind)[0] if self.takes_several else self.kind
        return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)

    def checked(self, value: Any, words: Mapping[type, str] = WORDS) -> Any:
        """`value` as it is declared, from what a caller would naturally write; or an error.

        One value stands for a sequence of one, and arrays, paths and devices for the numbers and
        text that they hold. `words` are what an error calls the types.
        """
        value = _plain(value)
        if not self.takes_several:
            return self._one(value, words)
        return tuple(self._one(each, words) for each in _several(value))

    def _one(self, value: Any, words: Mapping[type, str]) -> Any:
        if self.takes_modules and not isinstance(value, str | int | float | list):
            return _live_model(self.field, value)
        if isinstance(value, Live):
            return value
        if int in self.kinds and isinstance(value, float) and value.is_integer():
            value = int(value)
        validator = _validator(self.kinds, self.least, self.most, self.positive)
        try:
            value = validator.validate_python(value, strict=True)
        except ValueError:
            is_short = isinstance(value, str | int | float | None)
            given = repr(value) if is_short else f"a {type(value).__name__}"
            raise InputError(f"{self.field} must be {self._wanted(words)}, not {given}") from None
        return choose(self.name, value, self._choices) if self.choices else value

    @functools.cached_property
    def _choices(self) -> Any:
        return pkgutil.resolve_name(self.choices) if isinstance(self.choices, str) else self.choices

    def _wanted(self, words: Mapping[type, str]) -> str:
        kinds = [kind for kind in self.kinds if kind is not NoneType]
        names = [words[kind] for kind in kinds if kind in words] or [
            _NAMED_CLASSES.get(kind.__name__, f"a {kind.__name__} object") for kind in kinds
        ]
        wanted = " or ".join(names)
        if self.most is not None:
            return f"{wanted} from {self.least} to {self.most:,}"
        if self.positive or self.least is not None:
            finite = " and finite" if float in kinds else ""
            return f"{wanted}, {'above 0' if self.positive else f'at least {self.least}'}{finite}"
        return wanted


@dataclass(frozen=True, kw_only=True)
class Specification:
    """A frozen dataclass whose fields are checked, and spelled one way, as it is made.

    Those that are declared with `option` are also the command line's options and a study's keys.
    """

    def __post_init__(self) -> None:
        for each in options_of(type(self)):
            if (value := getattr(self, each.field)) is not each.default:
                object.__setattr__(self, each.field, each.checked(value))

    def changes(self) -> dict[str, Any]:
        """Lists the options that are not at their defaults.

        Returns:
            Their values, by their names on the command line.
        """
        values = ((each, getattr(self, each.field)) for each in options_of(type(self)))
        return {each.name: value for each, value in values if each.help and value != each.default}


def options_of(kind: type[Any]) -> list[Option]:
    """Of a `Specification`, or of any other dataclass, such as a task's settings."""
    if kind not in _OPTIONS:
        hints, declared = get_type_hints(kind), ((f, f.metadata) for f in fields(kind))
        _OPTIONS[kind] = [
            Option(f.name, hints[f.name], f.default, facts.get("help"), **facts.get("option", {}))
            for f, facts in declared
        ]
    return _OPTIONS[kind]


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


@functools.cache
def _validator(kinds: tuple[Any, ...], least: int | None, most: int | None, positive: bool) -> Any:
    from pydantic import ConfigDict, Field, TypeAdapter

    below = math.inf if float in kinds and (positive or least is not None) else None
    limits = Field(ge=least, le=most, gt=0 if positive else None, lt=below)
    kind: Any = Annotated[Union[kinds], limits]  # noqa: UP007
    return TypeAdapter(kind, config=ConfigDict(arbitrary_types_allowed=True))


def _several(value: Any) -> Iterable[Any]:
    from torch import nn

    if value is None:
        return ()
    is_one = isinstance(value, str | bytes | Mapping | nn.Module) or not isinstance(value, Iterable)
    return [value] if is_one else map(_plain, value)


def _live_model(name: str, given: object) -> Live:
    from torch import nn

    module = given if isinstance(given, nn.Module) else getattr(given, "model", None)
    if not isinstance(module, nn.Module):
        raise InputError(
            f"{name} must be text, an nn.Module or a Checkpoint, not a {type(given).__name__}"
        )
    return Live.of(module, type(module).__name__)


def _plain(value: Any) -> Any:
    """As JSON and a command line can hold it."""
    import torch

    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return [_plain(each) for each in value]
    return str(value) if isinstance(value, torch.device) else value
