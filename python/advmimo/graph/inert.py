"""Which Python values give the same answer at each use, and what each of them leads to.

A value is inert if it is data, the user's own Python code (which `purity` watches when it runs), or
a library's function that is known to be pure. Whatever is not known is not inert.
"""

import functools
import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from types import BuiltinMethodType, FunctionType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

MUTABLE = (list, dict, set, deque, np.ndarray)
# These keep state, but tell the caller nothing that it computes with.
SILENT_PACKAGES = {"logging", "warnings", "py_warnings"}
_NUMBERS = (int, float, complex, np.generic)
# No name leads from these to anything that changes. The trace itself follows a tensor's methods.
_PLAIN = (*_NUMBERS, str, bytes, range, slice, type(None), Tensor)
_PURE_PACKAGES = {
    *("abc", "cmath", "collections", "contextlib", "dataclasses", "enum", "functools"),
    *("itertools", "math", "numbers", "numpy", "operator", "torch", "typing"),
}
# The members of those packages whose answer can change, or that change another's.
_IMPURE_NAMES = {
    *("seed", "load", "loadtxt", "genfromtxt", "fromfile", "memmap", "empty", "empty_like"),
    *("setitem", "delitem", "copyto", "put", "datetime64", "set_float32_matmul_precision"),
    *("is_grad_enabled", "is_inference_mode_enabled"),
}
_PURE_BUILTINS = (
    *(abs, all, any, bool, callable, dict, divmod, enumerate, filter, float, frozenset, getattr),
    *(hasattr, int, isinstance, issubclass, iter, len, list, map, max, min, next, object, pow),
    *(print, range, repr, reversed, round, set, slice, sorted, str, sum, super, tuple, type, zip),
    SimpleNamespace,
)
_PURE_IDS = set(map(id, _PURE_BUILTINS))
# The methods of a collection or an array that leave it as it is.
_READERS = {
    *("get", "items", "keys", "values", "index", "count", "copy", "__getitem__", "__len__"),
    *("item", "tolist", "astype", "sum", "mean", "std", "min", "max", "prod", "reshape", "flatten"),
    *("view", "dot", "transpose", "squeeze"),
}


def package_of(module_name: object) -> str:
    """`_operator` counts as `operator`."""
    return str(module_name).partition(".")[0].removeprefix("_")


def is_library(module_name: object) -> bool:
    """Its functions are judged by name, and not watched when they run."""
    package = package_of(module_name)
    return package in _PURE_PACKAGES or package in sys.stdlib_module_names


def is_inert(value: object) -> bool:
    """Harmless in itself; its `parts` and `scopes` are to be checked in turn."""
    holders = (MethodType, functools.partial, staticmethod)
    if isinstance(value, (*_PLAIN, *holders, np.ufunc)) or id(value) in _PURE_IDS:
        return True
    if isinstance(value, (type, FunctionType)):
        is_error = isinstance(value, type) and issubclass(value, BaseException)
        return is_error or not is_library(value.__module__) or _is_known_pure(value)
    if isinstance(value, (Iterator, torch.jit.ScriptFunction)):
        return False
    if not callable(value):
        return True
    if isinstance(type(value).__call__, FunctionType):
        return is_inert(type(value))
    owner = getattr(value, "__objclass__", type(getattr(value, "__self__", None)))
    if issubclass(owner, (*MUTABLE, tuple)):
        return getattr(value, "__name__", "") in _READERS
    if hasattr(value, "cache_info"):
        return is_inert(getattr(value, "__wrapped__", None))
    return issubclass(owner, (*_NUMBERS, str, torch._C.TensorBase)) or _is_known_pure(value)


def _is_known_pure(function: Any) -> bool:
    module = getattr(function, "__module__", None) or ""
    if package_of(module) in _PURE_PACKAGES:
        name = getattr(function, "__name__", "")
        return name not in _IMPURE_NAMES and not module.startswith("numpy.random")
    return package_of(module) in SILENT_PACKAGES


def parts(value: object) -> list[object]:
    """What can be reached with no attribute's name."""
    found: Iterable[object] = ()
    if isinstance(value, nn.Module):
        found = value._modules.values()
    elif isinstance(value, (tuple, frozenset, list, set, deque)):
        found = value
    elif isinstance(value, dict):
        factory = value.default_factory if isinstance(value, defaultdict) else None
        found = *value, *value.values(), factory
    elif isinstance(value, functools.partial):
        found = value.func, *value.args, *value.keywords.values()
    elif isinstance(value, MethodType):
        found = value.__self__, value.__func__
    elif isinstance(value, BuiltinMethodType) and isinstance(value.__self__, MUTABLE):
        found = (value.__self__,)
    elif isinstance(value, (staticmethod, classmethod)):
        found = (value.__func__,)
    elif isinstance(value, FunctionType) and not is_library(value.__module__):
        found = *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
    return [part for part in found if not isinstance(part, _NUMBERS)]


def scopes(value: object) -> list[Mapping[str, object]]:
    """Where a name may lead from it: its own attributes, and those of its classes."""
    if isinstance(value, _PLAIN) or package_of(type(value).__module__) in SILENT_PACKAGES:
        return []
    # `list.append` can change only a list, and that list is checked when it is reached.
    if id(value) in _PURE_IDS:
        return []
    classes = value.__mro__ if isinstance(value, type) else type(value).__mro__
    # NumPy imports it only at its first use.
    late = [{"random": np.random}] if value is np else []
    return [own_attributes(value), *map(vars, classes), *late]


def resolved(value: object, name: str, member: object) -> object:
    """What a member of its scopes stands for; no property is run."""
    is_slot = type(member) is MemberDescriptorType and not isinstance(value, type)
    return getattr(value, name, None) if is_slot else member


def own_attributes(value: object) -> Mapping[str, object]:
    has_own = type(value).__dictoffset__ and not isinstance(value, (*_PLAIN, type))
    return vars(value) if has_own else {}
