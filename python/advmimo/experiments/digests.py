"""Digests that change when code does, so that no stored result outlives what made it.

A user's code is known in two ways: by the source of every module that it can import, and by what
is loaded now, which also shows a notebook's cells and values read from a file or the environment.
"""

import argparse
import ast
import dis
import enum
import functools
import hashlib
import importlib.util
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from advmimo.io.files import file_digest

_PACKAGE = Path(__file__).parents[1]
_LITERALS = (bool, int, float, complex, bytes, range, slice, enum.Enum, np.generic, torch.dtype)
# Where each kind of wrapper keeps the function that it wraps.
_WRAPPERS: dict[type, tuple[str, ...]] = {
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    MethodType: ("__func__", "__self__"),
    functools.cached_property: ("func",),
    functools.partial: ("func", "args", "keywords"),
    type(functools.cache(len)): ("__wrapped__",),
}
# Globals that were empty when first seen are caches and logs: running the code fills them.
_SCRATCH: dict[int, object] = {}


class OwnCode(NamedTuple):
    sources: dict[str, str]
    """A digest of each module's file, by the module's name."""
    loaded: str
    """A digest of the functions and classes in memory, and of the values that they use."""


def own_code(*roots: object) -> OwnCode:
    """Of the user's classes, functions or objects, and of all the user's code that they reach."""
    modules = (getattr(root, "__module__", None) or "" for root in roots)
    walk = _Walk({module.partition(".")[0] for module in modules})
    walk.add(roots)
    return OwnCode(_sources(walk.modules, walk.packages), walk.digest.hexdigest())


def value_digest(value: object) -> str:
    """Of tensors, modules, plain data, and objects made of them."""
    walk = _Walk(set())
    walk.add(value)
    return walk.digest.hexdigest()


@functools.cache
def library_digest() -> str:
    """Of advmimo itself, which a clone changes under one version. Reports decide no number."""
    files = (file.relative_to(_PACKAGE) for file in _PACKAGE.rglob("*"))
    kinds = (".py", ".safetensors", ".so", ".pyd")
    used = sorted(file for file in files if file.suffix in kinds and file.parts[0] != "report")
    return value_digest({file.as_posix(): file_digest(_PACKAGE / file) for file in used})


def source_digest(module: str) -> str | None:
    """Of the file that importing `module` reads, if there is one."""
    file = _file_of(module)
    if file is None:
        return None
    return hashlib.sha256(file.read_bytes().replace(b"\r\n", b"\n")).hexdigest()


class _Walk:
    def __init__(self, packages: set[str]) -> None:
        self.packages, self.digest = packages, hashlib.sha256()
        self.modules: set[str] = set()
        self._seen: dict[int, tuple[int, object]] = {}

    def add(self, value: Any) -> None:
        if isinstance(value, str | PurePath):
            # So that a project's folder can be moved.
            self._note(PurePath(value).name if PurePath(value).is_absolute() else str(value))
        elif value is None or isinstance(value, _LITERALS):
            self._note(value)
        elif isinstance(value, tuple):
            self._add_all(value)
        elif isinstance(value, set | frozenset):
            self._note(sorted(map(value_digest, value)))
        elif id(value) in self._seen:
            self._note(("again", self._seen[id(value)][0]))
        else:
            self._seen[id(value)] = len(self._seen), value
            self._add_object(value)

    def _add_object(self, value: Any) -> None:
        if isinstance(value, torch.Tensor) and (value.is_meta or nn.parameter.is_lazy(value)):
            self._note(value.dtype)
        elif isinstance(value, torch.Tensor):
            self._note((value.dtype, tuple(value.shape)))
            whole = value.detach().dequantize() if value.is_quantized else value.detach()
            flat = whole.to_dense().flatten().cpu().clone(memory_format=torch.contiguous_format)
            self.digest.update(flat.view(torch.uint8).numpy().data)
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self._note((value.dtype, value.shape))
            self.digest.update(np.asarray(value).ravel().view(np.uint8).data)
        elif isinstance(value, list | np.ndarray):
            self._add_all(value if isinstance(value, list) else value.flat)
        elif isinstance(value, dict):
            self._add_all(value.items())
        elif isinstance(value, CodeType):
            self._add_all((value.co_code, value.co_names, value.co_consts))
        elif isinstance(value, FunctionType):
            self._add_function(value)
        elif isinstance(value, type):
            self._add_class(value)
        elif isinstance(value, ModuleType):
            self._is_own(value.__name__)
        elif type(value) in _WRAPPERS:
            self._add_all(getattr(value, name) for name in _WRAPPERS[type(value)])
        else:
            self.add(type(value))
            self._add_all(self._state(value).items())

    def _add_function(self, function: FunctionType) -> None:
        if not self._is_own(function.__globals__.get("__name__", "")):
            self.add((function.__qualname__, getattr(function, "__wrapped__", None)))
            return
        self.add((function.__code__, function.__defaults__, function.__kwdefaults__))
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # A variable that has no value yet.
                self._add_variable(cell.cell_contents)
        steps = list(_instructions(function.__code__))
        names = {step.argval for step in steps if step.opcode in dis.hasname}
        names -= {step.argval for step in steps if step.opname == "STORE_GLOBAL"}
        self._add_named(function.__globals__, sorted(names), set())

    def _add_named(self, variables: Mapping[str, Any], names: list[str], within: set[str]) -> None:
        """Those of a module's variables that a function names, also as `config.NOISE`."""
        for value in (variables[name] for name in names if name in variables):
            self._add_variable(value)
            inner = value.__name__ if isinstance(value, ModuleType) else ""
            if inner not in within and self._is_own(inner):
                within.add(inner)
                self._add_named(vars(value), names, within)

    def _add_class(self, kind: type) -> None:
        self._note(kind.__qualname__)
        if self._is_own(kind.__module__):
            self.add(kind.__bases__)
            for name, member in sorted(vars(kind).items()):
                if isinstance(member, FunctionType) or not name.startswith("__"):
                    self._note(name)
                    self._add_variable(member)

    def _add_variable(self, value: Any) -> None:
        if isinstance(value, list | dict | set) and not value:
            _SCRATCH[id(value)] = value
        if id(value) not in _SCRATCH:
            self.add(value)

    def _state(self, value: object) -> Mapping[str, Any]:
        """Other libraries' objects, such as loggers and open files, count by their type alone."""
        state, module = getattr(value, "__dict__", {}), type(value).__module__
        if isinstance(value, nn.Module):
            parts = ("_parameters", "_buffers", "_modules")
            return {k: v for k, v in state.items() if k in parts or k[0] != "_"} | {"training": 0}
        is_record = is_dataclass(value) or isinstance(value, SimpleNamespace | argparse.Namespace)
        return state if is_record or module.startswith("advmimo.") or self._is_own(module) else {}

    def _add_all(self, values: Iterable[object]) -> None:
        self._note("(")
        for value in values:
            self.add(value)
        self._note(")")

    def _note(self, value: object) -> None:
        self.digest.update(f"{value!r},".encode())

    def _is_own(self, module: str) -> bool:
        if module not in self.modules and _is_own(module, self.packages):
            self.modules.add(module)
        return module in self.modules


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _sources(modules: Iterable[str], packages: set[str]) -> dict[str, str]:
    waiting = list(modules)
    digests: dict[str, str | None] = {}
    while waiting:
        module = waiting.pop()
        if module not in digests and _is_own(module, packages):
            digests[module] = source_digest(module)
            waiting += [module.rpartition(".")[0], *_imported_by(module)]
    return {module: digest for module, digest in sorted(digests.items()) if digest}


def _imported_by(module: str) -> Iterator[str]:
    """All that its source could import, within functions too. Some names are no modules."""
    file = _file_of(module)
    if file is None or file.suffix != ".py":
        return
    package = module if file.stem == "__init__" else module.rpartition(".")[0]
    # What cannot be imported fails where it is used.
    with suppress(SyntaxError):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                with suppress(ImportError):
                    relative = "." * node.level + (node.module or "")
                    base = importlib.util.resolve_name(relative, package)
                    yield from (base, *(f"{base}.{alias.name}" for alias in node.names))


def _is_own(module: str, packages: set[str]) -> bool:
    """Not installed, or else in one of the `packages` that the user named."""
    top = module.partition(".")[0]
    if top in ("", "advmimo", "torch") or top in sys.stdlib_module_names:
        return False
    if top in packages or top == "__main__":
        return True
    # A folder with no `__init__.py` has no file of its own.
    file = _file_of(top) or _file_of(module)
    return file is not None and not {"site-packages", "dist-packages"} & set(file.parts)


def _file_of(module: str) -> Path | None:
    name = getattr(sys.modules.get(module), "__file__", None)
    if name is None:
        with suppress(ImportError, ValueError, AttributeError):
            name = getattr(importlib.util.find_spec(module), "origin", None)
    return Path(name) if name and Path(name).is_file() else None
