"""Where the kernels can run here: instruction sets, a GPU, and the emulated GPU."""

import ctypes
import importlib.util
import os
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch

from advmimo import backends
from advmimo.backends import extensions

# `.ci/sanitize` sets this. That build then takes the place of the installed kernels.
CHECKED_BUILD = os.environ.get("ADVMIMO_CHECKED_BUILD")
ORDERS = ("ascending", "descending", "shuffled")


def _checked_module(folder, name):
    (path,) = Path(CHECKED_BUILD, folder).glob(f"{name}.*.so")
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location(name, path))
    module.__spec__.loader.exec_module(module)
    return module


class _EmulatedKernels(extensions.CudaKernels):
    def _on_device(self):
        return nullcontext(0)

    def _new_workspace(self, floats):
        return torch.full((floats,), torch.nan, dtype=torch.float32)


@dataclass(frozen=True)
class Cpu:
    name: str
    device = "cpu"
    threaded = True

    def active(self):
        return backends.use_instruction_set(self.name)


@dataclass(frozen=True)
class Gpu:
    """Inside `active` every tensor that a test makes is on the GPU."""

    name: str
    caps: tuple[int, int] = (0, 0)
    device = "cuda"
    threaded = False

    @contextmanager
    def active(self):
        with torch.device("cuda"), extensions.use_smaller_gpu(*self.caps):
            yield


@dataclass(frozen=True)
class EmulatedGpu:
    """Inside `active` the CUDA kernels' source runs on CPU tensors."""

    name: str
    caps: tuple[int, int] = (0, 0)
    order: str = "ascending"
    device = "cpu"
    threaded = False

    @contextmanager
    def active(self):
        EMULATION.emulation_set_order(ORDERS.index(self.order))
        loading = mock.patch.object(extensions, "load", return_value=_EMULATED)
        with loading, extensions.use_smaller_gpu(*self.caps):
            yield


# The GPU as it is; with one multiprocessor, for large tiles; and with an RTX card's shared memory.
_CAPS = {"": (0, 0), "-large-tiles": (0, 1), "-less-memory": (99 * 1024, 1)}
GPUS = []
EMULATION = None
if CHECKED_BUILD:
    _CPU = extensions.CpuKernels(_checked_module("csrc/cpu", "_cpu"))
    extensions.load = lambda device: _CPU
    _EMULATED = _EmulatedKernels(_checked_module("tests/emulation", "_cuda"), 0)
    EMULATION = ctypes.CDLL(_EMULATED.module.__file__)
    GPUS = [
        EmulatedGpu(f"emulated{name}-{order}", caps, order)
        for (name, caps), order in zip(_CAPS.items(), ORDERS, strict=True)
    ]
elif torch.cuda.is_available() and backends.available()[-1].available:
    GPUS = [Gpu(f"cuda{name}", caps) for name, caps in _CAPS.items()]
TARGETS = [*map(Cpu, backends.instruction_sets()), *GPUS]
