"""Ctrl-C that no library can swallow, and that never cuts the storing of finished work.

Python raises `KeyboardInterrupt` in whatever code is running. A finaliser drops it, and compiled
code that called back into Python can turn it into an error of its own, such as torch's ValueError.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import ParamSpec

Arguments = ParamSpec("Arguments")
_Handler = Callable[[int, FrameType | None], object]


@dataclass
class _Watch:
    """The usual handler, with a memory of what it raised."""

    usual: _Handler
    raised: BaseException | None = None
    active: bool = True

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            self.usual(number, frame)
        except BaseException as error:
            self.raised = error if self.active else None
            raise

    def check(self) -> None:
        raised, self.raised = self.raised, None
        if raised is not None:
            raise raised


@contextmanager
def interruptible() -> Iterator[None]:
    """After a Ctrl-C the block ends in `KeyboardInterrupt`, whatever became of the first one."""
    usual = _handler()
    if usual is None:
        yield
        return
    watch = usual if isinstance(usual, _Watch) and usual.active else _Watch(usual)
    watch.check()
    try:
        with _handled_by(watch, usual):
            yield
    except GeneratorExit:
        watch.raised = None  # Collected after an interrupt within `with` itself, which has gone on.
        raise
    finally:
        watch.active = watch is usual
        watch.check()


def stopping(callback: Callable[Arguments, None]) -> Callable[Arguments, None]:
    """`callback`, such as a job's progress, made a place where a swallowed Ctrl-C takes effect."""

    def checked(*arguments: Arguments.args, **options: Arguments.kwargs) -> None:
        if isinstance(watch := _handler(), _Watch):
            watch.check()
        callback(*arguments, **options)

    return checked


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A Ctrl-C waits for the end of the block, which must be short."""
    usual = _handler()
    if usual is None:
        yield
        return
    held: list[int] = []
    try:
        with _handled_by(lambda number, _: held.append(number), usual):
            yield
    finally:
        if held:
            usual(held[0], None)


def _handler() -> _Handler | None:
    """Only the main thread hears signals, and a process that ignores Ctrl-C goes on doing so."""
    handler = signal.getsignal(signal.SIGINT)
    hears = threading.current_thread() is threading.main_thread()
    return handler if hears and callable(handler) else None


@contextmanager
def _handled_by(handler: _Handler, usual: _Handler) -> Iterator[None]:
    if handler is usual:
        yield
        return
    try:
        signal.signal(signal.SIGINT, handler)
        yield
    finally:
        # A handler that the block itself set stays.
        if _handler() is handler:
            signal.signal(signal.SIGINT, usual)
