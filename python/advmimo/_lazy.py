"""Package attributes that are imported on first use, so that `--help` need not load torch."""

import ast
import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path


def lazy_attributes(package: str) -> Callable[[str], object]:
    """A module `__getattr__` that gives submodules, and what is imported under `TYPE_CHECKING`."""
    source = ast.parse(Path(str(sys.modules[package].__file__)).read_bytes())
    imports = (node for node in ast.walk(source) if isinstance(node, ast.ImportFrom))
    homes = {each.name: str(node.module) for node in imports for each in node.names}

    def get(name: str) -> object:
        if homes.get(name, package) != package:
            value = getattr(importlib.import_module(homes[name]), name)
            setattr(sys.modules[package], name, value)
            return value
        if name.isidentifier() and importlib.util.find_spec(f"{package}.{name}"):
            return importlib.import_module(f"{package}.{name}")
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return get
