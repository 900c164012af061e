"""Whether the Python of a `forward` can do anything else at its next call.

A trace sees torch's functions, and takes each Python number and branch for a constant. So while it
runs, every line of the user's own code is looked at before it executes. It may store nothing, and
may reach only data, other Python code (which is watched in turn) and functions known to be pure.
Anything else ends the trace: a generator, a clock, a file, a counter. Lines that do not run, such
as those that add noise in training, count for nothing.
"""

import dis
import functools
import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from advmimo.backends.layers import NotDense

_MUTABLE = (list, dict, set, deque, np.ndarray)
_COLLECTIONS = (tuple, frozenset, list, set, deque)
# No name leads from these to anything that changes. The trace itself follows a tensor's methods.
_PLAIN = (int, float, complex, str, bytes, range, slice, type(None), type(...), np.generic, Tensor)
_PURE_PACKAGES = {"abc", "cmath", "contextlib", "enum", "functools", "math", "operator", "typing"}
_PURE_PACKAGES |= {"collections", "dataclasses", "itertools", "numbers", "numpy", "torch"}
# The members of those packages whose answer can change, or that change another's.
_IMPURE_NAMES = {"seed", "load", "loadtxt", "genfromtxt", "fromfile", "memmap", "empty"}
_IMPURE_NAMES |= {"is_grad_enabled", "is_inference_mode_enabled", "set_float32_matmul_precision"}
_IMPURE_NAMES |= {"setitem", "delitem", "copyto", "put", "empty_like", "datetime64"}
# These keep state, but tell the caller nothing that it computes with. Nothing below is watched.
_SILENT_PACKAGES = {"importlib", "logging", "warnings"}
_PURE_BUILTINS = (
    *(abs, all, any, bool, callable, dict, divmod, enumerate, filter, float, frozenset, getattr),
    *(hasattr, int, isinstance, issubclass, iter, len, list, map, max, min, next, object, pow),
    *(print, range, repr, reversed, round, set, slice, sorted, str, sum, super, tuple, type, zip),
    SimpleNamespace,
)
_PURE_IDS = set(map(id, _PURE_BUILTINS))
_READERS = {"get", "items", "keys", "values", "index", "count", "copy", "__getitem__", "__len__"}
_READERS |= {"item", "tolist", "sum", "mean", "std", "min", "max", "prod", "reshape", "flatten"}
_STORES = {
    f"{action}_{place}"
    for action in ("STORE", "DELETE")
    for place in ("ATTR", "GLOBAL", "SUBSCR", "SLICE")
}
_MISSING = object()


class _Line(NamedTuple):
    """What the instructions of one line of source name."""

    local_names: set[str]
    outer_names: set[str]
    attributes: set[str]
    operations: set[str]


@contextmanager
def watched(module: nn.Module) -> Iterator[None]:
    """Raises `NotDense` if this thread comes to a line whose effect a trace would not capture."""
    watch, previous = _Watch(), sys.gettrace()
    watch.reach([("self", module)], {"forward"})
    sys.settrace(watch.on_call)
    try:
        yield
    finally:
        sys.settrace(previous)
        # Even if the module caught it: from then on, Python no longer reported its lines.
        if watch.refusal is not None:
            raise watch.refusal


class _Watch:
    def __init__(self) -> None:
        self.refusal: NotDense | None = None
        self._reached: dict[int, tuple[str, object]] = {}
        self._attributes: set[str] = set()
        self._is_silent = False

    def on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        if self._is_silent:
            return None
        name = frame.f_globals.get("__name__", "")
        package = _package(name)
        if package in _SILENT_PACKAGES or name == "advmimo.backends.tracing":
            self._is_silent, frame.f_trace_lines = True, False
            return self._in_silent_call
        is_library = package in _PURE_PACKAGES or _is_standard(package)
        return None if is_library or name.startswith("advmimo.backends.") else self._in_own_call

    def _in_silent_call(self, frame: FrameType, event: str, argument: object) -> Any:
        self._is_silent = event != "return"
        return self._in_silent_call

    def _in_own_call(self, frame: FrameType, event: str, argument: object) -> Any:
        line = _lines(frame.f_code).get(frame.f_lineno) if event == "line" else None
        if line is not None:
            try:
                self._check(line, frame)
            except NotDense as error:
                self.refusal = NotDense(f"{error} (line {frame.f_lineno} of {_place(frame)})")
                raise self.refusal from None
        return self._in_own_call

    def _check(self, line: _Line, frame: FrameType) -> None:
        if "store" in line.operations:
            raise NotDense("it keeps state between calls")
        own = frame.f_locals
        found: list[tuple[str, object]] = []
        for name in line.local_names & own.keys():
            value = own[name]
            if isinstance(value, _MUTABLE) and "in place" in line.operations:
                if id(value) in self._reached:
                    raise NotDense(f"it changes {name}, which outlives the call")
            # A local list or iterator is the call's own, or else was reached by another name.
            elif not isinstance(value, (list, dict, set, Iterator)):
                found.append((name, value))
        for name in line.outer_names:
            is_free = name in frame.f_code.co_freevars
            scopes = (own,) if is_free else (frame.f_globals, frame.f_builtins)
            found += [(name, scope[name]) for scope in scopes if name in scope][:1]
        attributes = line.attributes
        if "getattr" in line.outer_names:
            # The name may be any text at hand, or be put together from parts.
            self.reach(found, attributes)
            values = [value for _, value in self._reached.values()]
            texts = (text for text in (*values, *frame.f_code.co_consts) if isinstance(text, str))
            holders = (value for value in values if not isinstance(value, (ModuleType, type)))
            attributes = {*texts, *(name for each in holders for name in _own_attributes(each))}
        self.reach(found, attributes)

    def reach(self, values: list[tuple[str, object]], attributes: set[str]) -> None:
        """Checks all that the attributes named so far lead to, from any value named so far."""
        if new := attributes - self._attributes:
            self._attributes |= new
            for path, value in self._reached.values():
                values += _named(path, value, new)
        while values:
            path, value = values.pop()
            if id(value) in self._reached:
                continue
            if not _is_inert(value):
                raise NotDense(f"it uses {path}, which may give something else at each call")
            self._reached[id(value)] = path, value
            values += [(path, part) for part in _parts(value)]
            values += _named(path, value, self._attributes)


@functools.lru_cache(maxsize=1024)
def _lines(code: CodeType) -> Mapping[int, _Line]:
    lines: dict[int, _Line] = defaultdict(lambda: _Line(set(), set(), set(), set()))
    number = code.co_firstlineno
    for instruction in dis.get_instructions(code):
        operation, named = instruction.opname, instruction.argval
        number = (instruction.positions and instruction.positions.lineno) or number
        line, is_free = lines[number], "DEREF" in operation and named in code.co_freevars
        if operation in _STORES or (is_free and operation.startswith(("STORE", "DELETE"))):
            line.operations.add("store")
        elif operation == "BINARY_OP" and instruction.argrepr.endswith("="):
            line.operations.add("in place")
        elif is_free or operation in ("LOAD_GLOBAL", "LOAD_NAME"):
            line.outer_names.add(named)
        elif "LOAD_FAST" in operation or operation == "LOAD_DEREF":
            line.local_names.update(named if isinstance(named, tuple) else [named])
        elif operation in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            line.attributes.add(named)
    return lines


def _place(frame: FrameType) -> str:
    return frame.f_code.co_qualname.rpartition("<locals>.")[2]


def _package(module_name: object) -> str:
    """`_operator` counts as `operator`."""
    return str(module_name).partition(".")[0].removeprefix("_")


def _is_standard(package: str) -> bool:
    return package in sys.stdlib_module_names


def _is_inert(value: object) -> bool:
    """Harmless in itself; what it holds is checked in turn."""
    if isinstance(value, (*_PLAIN, MethodType, functools.partial)) or id(value) in _PURE_IDS:
        return True
    if isinstance(value, ModuleType):
        return not value.__name__.startswith("numpy.random")
    if isinstance(value, type):
        return issubclass(value, BaseException) or _is_trusted(value, is_python=True)
    if isinstance(value, FunctionType):
        return _is_trusted(value, is_python=True)
    if isinstance(value, Iterator):
        return False
    if not callable(value):
        # A property's getter is watched when it runs.
        return hasattr(type(value), "__get__") or _is_inert(type(value))
    if isinstance(_class_attribute(type(value), "__call__"), FunctionType):
        return _is_inert(type(value))
    owner = getattr(value, "__objclass__", type(getattr(value, "__self__", None)))
    if issubclass(owner, (*_MUTABLE, tuple)):
        return getattr(value, "__name__", "") in _READERS
    is_wrapper = isinstance(value, (np.ufunc, staticmethod)) or hasattr(value, "cache_info")
    return is_wrapper or _is_trusted(value, is_python=False)


def _is_trusted(code: Any, is_python: bool) -> bool:
    """A library's function or class must be known to be pure; the user's own will be watched."""
    module = getattr(code, "__module__", None) or ""
    package = _package(module)
    if package in _PURE_PACKAGES:
        name = getattr(code, "__name__", "")
        return name not in _IMPURE_NAMES and not module.startswith("numpy.random")
    return package in ("logging", "warnings") or (is_python and not _is_standard(package))


def _parts(value: object) -> Iterable[object]:
    """What can be reached with no attribute's name."""
    if isinstance(value, nn.Module):
        return value._modules.values()
    if isinstance(value, _COLLECTIONS):
        return value
    if isinstance(value, dict):
        return [*value.values(), getattr(value, "default_factory", None)]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, (staticmethod, classmethod)):
        return [value.__func__]
    if isinstance(value, FunctionType):
        return [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    return []


def _named(path: str, value: object, names: Iterable[str]) -> list[tuple[str, object]]:
    """The value's attributes with these names, found without running any code."""
    if isinstance(value, _PLAIN) or _package(type(value).__module__) == "logging":
        return []
    own = _own_attributes(value)
    kind = value if isinstance(value, type) else type(value)
    found = []
    for name in names:
        member = own[name] if name in own else _class_attribute(kind, name)
        if type(member).__name__ == "member_descriptor" and kind is not value:
            member = getattr(value, name, None)
        if member is not _MISSING:
            found.append((f"{path}.{name}", member))
    if value is np and "random" in names:
        # NumPy imports it only at its first use.
        found.append((f"{path}.random", np.random))
    return found


def _own_attributes(value: object) -> Mapping[str, object]:
    has_dict = type(value).__dictoffset__ and not isinstance(value, _PLAIN)
    return vars(value) if has_dict else {}


def _class_attribute(kind: type, name: str) -> object:
    for base in kind.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return _MISSING
