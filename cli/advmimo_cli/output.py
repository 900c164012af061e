"""Progress on standard error, and results on standard output."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from advmimo.runtime.interrupts import stopping
from advmimo.runtime.progress import Progress

if TYPE_CHECKING:
    from advmimo.experiments import Evaluation

_LOG_EVERY_S = 5.0


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def show_evaluation(evaluation: "Evaluation", json: bool) -> None:
    from advmimo.report import print_evaluation

    if json:
        print_json(evaluation.as_json())
    else:
        print_evaluation(evaluation)


@contextmanager
def report_writer(out: Path | None, overwrite: bool) -> Iterator[Callable[["Evaluation"], None]]:
    """Holds `out`, if there is one, from before the run until its report is written."""
    from advmimo.report.page import reserved_report

    if out is None:
        yield lambda _: None
        return
    with reserved_report(out, overwrite=overwrite) as write:
        yield lambda done: print(f"Wrote {write(done.as_json(), done.task)}.", file=sys.stderr)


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
