"""Package attributes that are imported on first use, so that `--help` need not load torch."""

import ast
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable


def lazy_attributes(package: str, *_: object) -> Callable[[str], object]:
    """A module `__getattr__` that gives submodules, and what is imported under `TYPE_CHECKING`."""

    def get(name: str) -> object:
        if name.isidentifier() and importlib.util.find_spec(f"{package}.{name}"):
            return importlib.import_module(f"{package}.{name}")
        for node in ast.walk(ast.parse(inspect.getsource(sys.modules[package]))):
            if isinstance(node, ast.ImportFrom) and name in (each.name for each in node.names):
                value = getattr(importlib.import_module(str(node.module)), name)
                setattr(sys.modules[package], name, value)
                return value
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return get
