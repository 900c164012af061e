"""Package attributes that are imported on first use, so that `--help` need not load torch."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence


def lazy_attributes(package: str, homes: Mapping[str, Sequence[str]]) -> Callable[[str], object]:
    """A module `__getattr__` that gives submodules, and the names that `homes` lists for each."""
    names = {name: home for home, defined in homes.items() for name in defined}

    def get(name: str) -> object:
        if name in names:
            value = getattr(importlib.import_module(f"{package}.{names[name]}"), name)
            setattr(sys.modules[package], name, value)
            return value
        if name.isidentifier() and importlib.util.find_spec(f"{package}.{name}"):
            return importlib.import_module(f"{package}.{name}")
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return get
