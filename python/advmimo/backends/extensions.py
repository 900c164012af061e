"""Finding the compiled modules, saying why one is missing, and where a launch goes."""

import functools
import importlib
import json
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from enum import IntEnum
from importlib.resources import files
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import torch

from advmimo.errors import BackendError
from advmimo.runtime.devices import why_no_gpu

Held = TypeVar("Held")
Function = TypeVar("Function")
CPU = torch.device("cpu")
ISA_VARIABLE = "ADVMIMO_ISA"
_chosen_isa: ContextVar[str | None] = ContextVar("instruction_set", default=None)
_cpu_threads: ContextVar[int] = ContextVar("cpu_threads", default=0)
_cuda_caps: ContextVar[tuple[int, int]] = ContextVar("cuda_caps", default=(0, 0))
_cuda_tiling: ContextVar["Tiling | None"] = ContextVar("cuda_tiling", default=None)


class Status(IntEnum):
    """How a whole-loop launch went. The numbers are those of csrc/common/job.h."""

    DONE = 0
    NOT_FINITE = 1
    DOES_NOT_FIT = 2


class Tiling(NamedTuple):
    """How a GPU's blocks share out the whole loop. The fields are those of csrc/cuda/launch.h."""

    rows: int
    warps: int
    slopes_on_chip: bool
    iterate_on_chip: bool


class GpuLimits(NamedTuple):
    """What a plan knows of a GPU."""

    shared_bytes: int
    """The most for one block."""
    multiprocessors: int


class BackendStatus(NamedTuple):
    """Whether one backend can run on this machine."""

    name: str
    """Either "torch", or "cpu" or "cuda" for the compiled kernels."""
    available: bool
    """True if it can run here."""
    detail: str
    """What it runs on, or why it is not available."""


class CpuKernels:
    def __init__(self, module: ModuleType) -> None:
        self.module = module
        self.instruction_sets: list[str] = module.instruction_sets()

    def call(self, function: str, *arguments: Any) -> Any:
        return getattr(self.module, function)(*arguments, self._target())

    def describe(self) -> str:
        chosen, threads = self._target()
        return f"C++ kernels on {chosen} (of {', '.join(self.instruction_sets)}), {threads} threads"

    def _target(self) -> tuple[str, int]:
        chosen = _chosen_isa.get() or os.environ.get(ISA_VARIABLE) or self.instruction_sets[0]
        if chosen not in self.instruction_sets:
            raise BackendError(
                f"the instruction set {chosen!r} is not one of this processor's "
                f"({', '.join(self.instruction_sets)}); check {ISA_VARIABLE}"
            )
        return chosen, _cpu_threads.get() or torch.get_num_threads()


class CudaKernels:
    def __init__(self, module: ModuleType, index: int) -> None:
        self.module, self._index = module, index
        self._limits = module.limits(index)

    def call(self, function: str, *arguments: Any) -> Any:
        """Enqueues on torch's current stream for the device."""
        # torch hands freed memory only to later work on the same stream.
        workspaces: list[torch.Tensor] = []

        def allocate(floats: int) -> int:
            workspaces.append(self._new_workspace(floats))
            return workspaces[-1].data_ptr()

        with self._on_device() as stream:
            try:
                target = (self._index, stream, *self.limits(), _cuda_tiling.get(), allocate)
                return getattr(self.module, function)(*arguments, target)
            except RuntimeError as error:
                raise BackendError(str(error)) from error

    def limits(self) -> GpuLimits:
        """The device's, or those of `use_smaller_gpu`."""
        pairs = zip(self._limits, _cuda_caps.get(), strict=True)
        return GpuLimits(*(min(own, cap or own) for own, cap in pairs))

    def describe(self) -> str:
        return f"CUDA kernels on {torch.cuda.get_device_name(self._index)}"

    def _new_workspace(self, floats: int) -> torch.Tensor:
        return torch.empty(floats, dtype=torch.float32, device=torch.device("cuda", self._index))

    @contextmanager
    def _on_device(self) -> Iterator[int]:
        # The module selects the device for itself; torch's guard puts the previous one back.
        with torch.cuda.device(self._index):
            yield torch.cuda.current_stream().cuda_stream


Kernels = CpuKernels | CudaKernels


@functools.cache
def load(device: torch.device) -> Kernels | str:
    """The kernels for a device, or why there are none."""
    if device.type not in ("cpu", "cuda"):
        return f"advmimo has no kernels for {device.type} devices"
    try:
        module = importlib.import_module(f"advmimo._{device.type}")
    except ModuleNotFoundError:
        record = files("advmimo") / "_not_built.json"
        causes = json.loads(record.read_text()) if record.is_file() else {}
        return f"not built: {causes.get(device.type) or 'advmimo was not installed with pip'}"
    except ImportError as error:
        return f"built, but it does not load: {error}"
    if device.type == "cpu":
        return CpuKernels(module)
    if not torch.cuda.is_available():
        return f"built, but {why_no_gpu()}"
    with torch.cuda.device(device):
        problem = module.probe(device.index)
    return f"built, but {problem}" if problem else CudaKernels(module, device.index)


def kernels(device: torch.device) -> Kernels:
    found = load(device)
    if isinstance(found, str):
        raise BackendError(f"there is no native backend for {device} ({found})")
    return found


def constant_when_compiled(function: Function) -> Function:
    """As `torch.compiler.assume_constant_result`, which would load torch's compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_when_compiled
def has_cpu_kernels(device: torch.device) -> bool:
    """Only they run programs, passes and bounds."""
    return isinstance(load(device), CpuKernels)


def instruction_sets() -> list[str]:
    """Lists the builds of the CPU kernels that this processor can run.

    Returns:
        Names such as "avx2", fastest first; none if the kernels were not built. The kernels use the
        first, unless `use_instruction_set` or the variable `ADVMIMO_ISA` names another.
    """
    found = load(CPU)
    return list(found.instruction_sets) if isinstance(found, CpuKernels) else []


@contextmanager
def holding(variable: ContextVar[Held], value: Held) -> Iterator[None]:
    """The variable has this value inside the block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def use_instruction_set(name: str) -> AbstractContextManager[None]:
    """Makes the CPU kernels use one build of theirs, inside a `with` block.

    Args:
        name: One of `instruction_sets()`. For any other, a kernel that is called inside the block
            raises a `BackendError`.

    Returns:
        The context manager. It affects only the thread that enters it.
    """
    return holding(_chosen_isa, name)


def use_threads(count: int) -> AbstractContextManager[None]:
    """Gives the CPU kernels that many threads, whatever torch has."""
    return holding(_cpu_threads, count)


def use_smaller_gpu(
    shared_bytes: int = 0, multiprocessors: int = 0
) -> AbstractContextManager[None]:
    """For tests and tuning: plans CUDA tiles as if the GPU had no more than this."""
    return holding(_cuda_caps, (shared_bytes, multiprocessors))


def use_tiling(tiling: Tiling | None) -> AbstractContextManager[None]:
    """For tests and tuning: takes this CUDA tiling in place of the plan's own."""
    return holding(_cuda_tiling, tiling)


def available() -> list[BackendStatus]:
    """Tells which backends can run on this machine, and why the others cannot.

    Returns:
        The status of torch, of the CPU kernels and of the CUDA kernels, in that order.

    Example:
        >>> from advmimo import backends
        >>> [(status.name, status.available) for status in backends.available()]
        [('torch', True), ('cpu', ...), ('cuda', ...)]
    """
    statuses = [BackendStatus("torch", True, f"torch {torch.__version__}; any model and device")]
    gpu = torch.cuda.current_device() if torch.cuda.is_available() else 0
    for device in (CPU, torch.device("cuda", gpu)):
        found = load(device)
        detail = found if isinstance(found, str) else found.describe()
        statuses.append(BackendStatus(device.type, not isinstance(found, str), detail))
    return statuses
