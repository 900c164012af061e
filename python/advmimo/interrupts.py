"""Ctrl-C that no library can swallow, and that never cuts the storing of finished work.

Python raises `KeyboardInterrupt` in whatever code is running. A finaliser drops it, and compiled
code that called back into Python can turn it into an error of its own, such as torch's ValueError.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import ParamSpec

Arguments = ParamSpec("Arguments")
_Handler = Callable[[int, FrameType | None], object]


class Watch:
    """Remembers what Ctrl-C raised."""

    def __init__(self) -> None:
        self.raised: BaseException | None = None

    def check(self) -> None:
        if self.raised is not None:
            raise self.raised

    def checking(self, callback: Callable[Arguments, None]) -> Callable[Arguments, None]:
        """`callback`, made a place where a long job stops."""

        def checked(*arguments: Arguments.args, **options: Arguments.kwargs) -> None:
            self.check()
            callback(*arguments, **options)

        return checked


@contextmanager
def interruptible() -> Iterator[Watch]:
    """After a Ctrl-C the block ends in `KeyboardInterrupt`, whatever became of the first one."""
    watch, usual = Watch(), signal.getsignal(signal.SIGINT)

    def remember(number: int, frame: FrameType | None) -> None:
        assert callable(usual)
        try:
            usual(number, frame)
        except BaseException as error:
            watch.raised = error
            raise

    try:
        with _handled_by(remember):
            yield watch
    except GeneratorExit:
        watch.raised = None  # Collected after an interrupt in `with` itself, which has gone on.
        raise
    finally:
        watch.check()


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A Ctrl-C waits for the end of the block, which must be short."""
    usual, held = signal.getsignal(signal.SIGINT), []
    try:
        with _handled_by(lambda number, _: held.append(number)):
            yield
    finally:
        if held and callable(usual):
            usual(held[0], None)


@contextmanager
def _handled_by(handler: _Handler) -> Iterator[None]:
    """Only the main thread hears signals, and a process that ignores Ctrl-C goes on doing so."""
    usual = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(usual):
        yield
        return
    try:
        signal.signal(signal.SIGINT, handler)
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is handler:
            signal.signal(signal.SIGINT, usual)
