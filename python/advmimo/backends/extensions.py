"""Finding the compiled modules, and saying why one is missing."""

import functools
import importlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.resources import files
from types import ModuleType
from typing import NamedTuple

import torch

from advmimo.errors import BackendError

ISA_VARIABLE = "ADVMIMO_ISA"
_chosen_isa: ContextVar[str | None] = ContextVar("instruction_set", default=None)


class BackendStatus(NamedTuple):
    name: str
    available: bool
    detail: str
    """What it runs on, or why it is not available."""


@functools.cache
def load(device_type: str) -> ModuleType | str:
    """The kernels for a kind of device, or why there are none."""
    if device_type != "cpu":
        return f"advmimo has no kernels for {device_type} devices"
    try:
        return importlib.import_module(f"advmimo._{device_type}")
    except ModuleNotFoundError:
        record = files("advmimo") / "_not_built.json"
        causes = json.loads(record.read_text()) if record.is_file() else {}
        return f"not built: {causes.get(device_type) or 'advmimo was not installed with pip'}"
    except ImportError as error:
        return f"built, but it does not load: {error}"


def kernels(device_type: str) -> ModuleType:
    module = load(device_type)
    if isinstance(module, str):
        raise BackendError(f"there is no native backend for {device_type} ({module})")
    return module


def instruction_sets() -> list[str]:
    """Those that the CPU kernels can use on this processor, fastest first."""
    module = load("cpu")
    return [] if isinstance(module, str) else list(module.instruction_sets())


def instruction_set() -> str:
    """The one in use: the fastest, unless another was chosen."""
    supported = instruction_sets()
    chosen = _chosen_isa.get() or os.environ.get(ISA_VARIABLE) or supported[0]
    if chosen not in supported:
        raise BackendError(
            f"the instruction set {chosen!r} is not one of this processor's "
            f"({', '.join(supported)}); check {ISA_VARIABLE}"
        )
    return chosen


@contextmanager
def use_instruction_set(name: str) -> Iterator[None]:
    """Makes the CPU kernels use one of `instruction_sets()` inside the block."""
    token = _chosen_isa.set(name)
    try:
        yield
    finally:
        _chosen_isa.reset(token)


def available() -> list[BackendStatus]:
    """Every backend, with whether it can run here and why."""
    statuses = [BackendStatus("torch", True, f"torch {torch.__version__}; any model and device")]
    cpu = load("cpu")
    if isinstance(cpu, str):
        statuses.append(BackendStatus("cpu", False, cpu))
    else:
        detail = (
            f"C++ kernels on {instruction_set()} (of {', '.join(instruction_sets())}), "
            f"{torch.get_num_threads()} threads"
        )
        statuses.append(BackendStatus("cpu", True, detail))
    return statuses
