"""Sharing the cores between the pass kernel and torch, which take turns many times a second.

After each parallel operation torch's threads spin for milliseconds, and halve the speed of a
kernel that follows. So while the kernel has most of the work, torch keeps to the calling thread.
In training, where no result may depend on the clock, the kernels borrow torch's threads instead.
"""

import ctypes
import functools
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from time import perf_counter
from typing import Self

import torch

from advmimo.backends import extensions
from advmimo.backends.extensions import CPU

_FIRST_PROCESS = os.getpid()
_in_training: ContextVar[bool] = ContextVar("in_training", default=False)


class Turns:
    """Entered round all of the launches. Afterwards torch has its threads again."""

    def __enter__(self) -> Self:
        self._threads = torch.get_num_threads()
        # The seconds in the kernel, less those between its launches.
        self._lead_s = self._ended = 0.0
        self._stack = ExitStack()
        if not _in_training.get():
            self._stack.enter_context(extensions.use_threads(self._threads))
            self._stack.enter_context(extensions.kernels(CPU).module.Crew())
            self._stack.callback(_torch_thread_setter(), self._threads)
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def launch(self, kernel: Callable[..., None], *arguments: object) -> None:
        if _in_training.get():
            return kernel(*arguments)
        began = perf_counter()
        kernel(*arguments)
        waited_s, self._ended = began - (self._ended or began), perf_counter()
        self._lead_s += self._ended - began - waited_s
        _torch_thread_setter()(1 if self._lead_s > 0 else self._threads)
        return None


@contextmanager
def on_torch_threads() -> Iterator[None]:
    """Inside it, this thread's CPU kernels run on torch's OpenMP team, or else on a crew."""
    kernels = extensions.load(CPU)
    # After a fork the team would wait for ever for the parent's threads.
    team = _torch_team() if os.getpid() == _FIRST_PROCESS else 0
    crew = nullcontext() if isinstance(kernels, str) else kernels.module.Crew(team)
    with crew, extensions.holding(_in_training, True):
        yield


@functools.cache
def _torch_team() -> int:
    """The address of the function that runs it, or 0. GCC's, LLVM's and Intel's OpenMP have it."""
    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return 0 if function is None else ctypes.cast(function, ctypes.c_void_p).value or 0


@functools.cache
def _torch_thread_setter() -> Callable[[int], object]:
    """For this thread alone: `torch.set_num_threads` also binds those that start meanwhile."""
    return getattr(ctypes.CDLL(torch._C.__file__), "omp_set_num_threads", lambda count: None)
