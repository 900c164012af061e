"""Progress on standard error, and results on standard output."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from advmimo.runtime.interrupts import stopping
from advmimo.runtime.progress import Progress

_LOG_EVERY_S = 5.0


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


@contextmanager
def progress_display() -> Iterator[Progress]:
    """A bar in a terminal; in a log, a line now and then."""
    if not sys.stderr.isatty():
        yield stopping(_progress_lines())
        return
    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(),
    )
    with bars.Progress(*columns, console=Console(stderr=True), transient=True) as display:

        def show(label: str, done: int, total: int) -> None:
            if display.tasks and display.tasks[0].description != label:
                display.remove_task(display.tasks[0].id)
            if not display.tasks:
                display.add_task(label, total=total, completed=done)
            display.update(display.tasks[0].id, completed=done, total=total)

        yield stopping(show)


def _progress_lines() -> Progress:
    shown_at = time.monotonic()

    def show(label: str, done: int, total: int) -> None:
        nonlocal shown_at
        if time.monotonic() - shown_at >= _LOG_EVERY_S:
            print(f"{label}: {done:,} of {total:,}", file=sys.stderr, flush=True)
            shown_at = time.monotonic()

    return show
