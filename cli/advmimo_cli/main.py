"""Puts the commands together, and turns every expected failure into one line."""

import io
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import typer

from advmimo.errors import AdvmimoError, InputWarning
from advmimo.runtime.interrupts import interruptible
from advmimo.tasks.registry import DEFAULT_TASK
from advmimo_cli.attack import attack, certify
from advmimo_cli.info import info
from advmimo_cli.options import with_options
from advmimo_cli.report import report
from advmimo_cli.simulate import simulate
from advmimo_cli.sweep import reproduce, sweep
from advmimo_cli.trace import trace
from advmimo_cli.train import audit, train

_INTERRUPTED = 130
_OUT_OF_MEMORY = re.compile("out of memory|allocate memory")


def build_app(task: str) -> typer.Typer:
    """The commands, with the options of `task`."""
    app = typer.Typer(
        help="How much input error breaks a neural network in a radio system.",
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for command in (attack, certify, train, audit, simulate, trace, sweep, reproduce, report, info):
        app.command()(with_options(command, task))
    return app


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A console that cannot show ε must not cost the user the result.
        sys.stdout.reconfigure(errors="replace")
    # Many Keras files have such layers, and the user can do nothing about the copy.
    warnings.filterwarnings("ignore", "Using padding='same' with even kernel")
    try:
        with interruptible(), _plain_warnings():
            app = build_app(_chosen_task(arguments))
            status = app(arguments, prog_name="advmimo", standalone_mode=False) or 0
    except KeyboardInterrupt:
        status = _INTERRUPTED
    except typer.TyperException as error:
        return _fail(error.format_message(), error.exit_code)
    except AdvmimoError as error:
        return _fail(str(error))
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not _OUT_OF_MEMORY.search(str(error)):
            raise
        return _fail("out of memory; use fewer samples, or a smaller batch")
    if status == _INTERRUPTED:
        print("Interrupted. A command that has --out resumes when run again.", file=sys.stderr)
    return int(status)


@contextmanager
def _plain_warnings() -> Iterator[None]:
    """advmimo's own are one line each, once, with no place in the source."""
    usual, told = warnings.showwarning, set()

    def show(message: Warning | str, category: type[Warning], *where: Any) -> None:
        if category is not InputWarning:
            usual(message, category, *where)
        elif str(message) not in told:
            told.add(str(message))
            print("Warning:", message, file=sys.stderr)

    with warnings.catch_warnings(action="always", category=InputWarning):
        warnings.showwarning = show  # type: ignore[assignment]
        yield


def _chosen_task(arguments: Sequence[str]) -> str:
    """Read ahead of the parser, since the task decides which options there are."""
    words = [word for argument in arguments for word in argument.split("=", 1)]
    named = [value for option, value in pairwise(words) if option == "--task"]
    return named[-1] if named else DEFAULT_TASK


def _fail(message: str, status: int = 1) -> int:
    print("Error:", " ".join(message.split()), file=sys.stderr)
    return status
