"""Whether a module's Python can read anything but the attributes of its parts.

If not, its graph stays true while those do, and training need not trace it at each step.
"""

import builtins
import dis
from collections.abc import Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType

from torch import Tensor, nn

from advmimo.graph.inert import is_library

_TORCHS_OWN = set(vars(nn.Module()))


def has_users_code(module: nn.Module) -> bool:
    """Whether a part of it is of a class that is neither torch's nor advmimo's."""
    return any(_is_users(type(part)) for part in module.modules())


def is_self_contained(module: nn.Module) -> bool:
    """False if a user's code in it may read a global, a list, a configuration or the like."""
    if not has_users_code(module):
        return True
    parts = list(module.modules())
    attributes = (v for part in parts for k, v in vars(part).items() if k not in _TORCHS_OWN)
    members = (
        member
        for kind in {kind for part in parts for kind in type(part).__mro__ if _is_users(kind)}
        for name, member in vars(kind).items()
        if name != "__init__" and (callable(member) or not name.startswith("__"))
    )
    return all(map(_is_constant, attributes)) and all(map(_names_only_libraries, members))


def _is_users(kind: type) -> bool:
    return not kind.__module__.startswith(("torch.nn.", "advmimo.", "builtins"))


def _is_constant(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return isinstance(value, int | float | str | Tensor | None) or _is_of_a_library(value)


def _is_of_a_library(value: object) -> bool:
    if isinstance(value, ModuleType):
        return is_library(value.__name__)
    is_code = isinstance(value, type | FunctionType | BuiltinFunctionType)
    return is_code and is_library(value.__module__)


def _names_only_libraries(method: object) -> bool:
    if not isinstance(method, FunctionType) or set(method.__code__.co_freevars) - {"__class__"}:
        return False
    defaults = *(method.__defaults__ or ()), *(method.__kwdefaults__ or {}).values()
    scope = vars(builtins) | method.__globals__
    named = (scope.get(name) for name in _outer_names(method.__code__))
    return _is_constant(defaults) and all(map(_is_of_a_library, named))


def _outer_names(code: CodeType) -> Iterator[str]:
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_GLOBAL", "IMPORT_NAME"):
            yield step.argval
        elif isinstance(step.argval, CodeType):
            yield from _outer_names(step.argval)
