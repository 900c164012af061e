"""A run's fields as they are declared, from what a caller would naturally write for them."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np
import torch
from torch import nn

from advmimo.errors import InputError

_WANTED = {
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    str: "text",
    Mapping: "a dict",
    nn.Module: "an nn.Module",
}


def conform_fields(run: Any) -> None:
    """For a frozen dataclass's `__post_init__`. One value stands for a sequence of one, and
    arrays, paths and devices for the numbers and text that they hold; the rest is refused."""
    hints = get_type_hints(type(run))
    for name in (each.name for each in fields(run)):
        value, kind = getattr(run, name), hints[name]
        if get_origin(kind) is Sequence:
            value = tuple(_conformed(name, each, *get_args(kind)) for each in _several(value))
        else:
            value = _conformed(name, value, kind)
        object.__setattr__(run, name, value)


def _several(value: Any) -> Iterable[Any]:
    value = _plain(value)
    if value is None:
        return ()
    is_one = isinstance(value, str | bytes | Mapping | nn.Module) or not isinstance(value, Iterable)
    return [value] if is_one else value


def _conformed(name: str, value: Any, kind: Any) -> Any:
    options = [
        get_origin(each) or each
        for each in (get_args(kind) if isinstance(kind, UnionType) else [kind])
    ]
    value = _plain(value)
    if isinstance(value, Real) and not isinstance(value, bool):
        if int in options and (isinstance(value, Integral) or float(value).is_integer()):
            return math.floor(value)
        if float in options:
            return float(value)
    elif isinstance(value, Mapping) and Mapping in options:
        return {key: _plain(each) for key, each in value.items()}
    elif isinstance(value, tuple(each for each in options if each is not int)):
        return value
    wanted = (
        _WANTED.get(each, f"a {each.__name__} object") for each in options if each is not NoneType
    )
    given = repr(value) if isinstance(value, str | Real | None) else f"a {type(value).__name__}"
    raise InputError(f"{name} must be {' or '.join(wanted)}, not {given}")


def _plain(value: Any) -> Any:
    """As JSON and a command line can hold it."""
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if type(value) in (list, tuple):
        return [_plain(each) for each in value]
    return str(value) if isinstance(value, torch.device) else value
