"""A defence as a checkpoint records it: the same in every process, with nothing of a record."""

import re
from dataclasses import fields, is_dataclass
from functools import partial
from numbers import Number
from typing import Any

import numpy as np
from torch import Tensor, nn

from advmimo.attacks.base import BudgetedAttack, shown_fields
from advmimo.threats.threat import Threat

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_ARRAY = "<array>"


def describe(value: Any) -> str:
    """Its `repr`, but that an array is only named, and a function has only its name."""
    if isinstance(value, Tensor | np.ndarray):
        return _ARRAY if value.ndim else repr(value.item())
    if type(value) in (list, tuple):
        inner = ", ".join(map(describe, value))
        return f"[{inner}]" if type(value) is list else f"({inner}{',' * (len(value) == 1)})"
    if isinstance(value, Threat):
        return _call(value, _of_threat(value))
    if isinstance(value, BudgetedAttack):
        return _call(value, {name: _field(name, own) for name, own in shown_fields(value).items()})
    # `dataclass` wraps the `repr` that it writes.
    if is_dataclass(value) and hasattr(type(value).__repr__, "__wrapped__"):
        names = (each.name for each in fields(value) if each.repr)
        return _call(value, {name: describe(getattr(value, name)) for name in names})
    if isinstance(value, partial):
        return describe(value.func)
    if isinstance(value, nn.Module):
        return type(value).__name__
    return getattr(value, "__name__", None) or _ADDRESS.sub("", repr(value))


def _of_threat(threat: Threat) -> dict[str, str]:
    """What it changes of the defaults. Its unit may be a task, with the paths of the data."""
    changed = {}
    for each in fields(threat):
        value = getattr(threat, each.name)
        is_default = isinstance(value, Number | str | None) and value == each.default
        if (each.repr or each.name == "data") and each.name != "unit" and not is_default:
            changed[each.name] = _field(each.name, value)
    return changed


def _field(name: str, value: Any) -> str:
    if name == "bounds" and value is not None:
        return f"({_amount(value[0])}, {_amount(value[1])})"
    return _amount(value) if name in ("eps", "free", "data") else describe(value)


def _amount(value: Any) -> str:
    """A list of numbers is an array too, and may have one for each record."""
    return _ARRAY if isinstance(value, list | tuple) else describe(value)


def _call(value: object, arguments: dict[str, str]) -> str:
    return f"{type(value).__name__}({', '.join(f'{k}={v}' for k, v in arguments.items())})"
