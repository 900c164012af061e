import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

import advmimo
from advmimo.experiments.specification import AttackRun, CertifyRun
from advmimo_cli.options import FailIf, Json, Overwrite, Report
from advmimo_cli.output import print_json, progress_display

if TYPE_CHECKING:
    from advmimo.experiments import Evaluation
    from advmimo.results.conditions import Condition

_Job = Callable[..., "Evaluation"]
_FAILED_CHECK = 3


def attack(
    *,
    run: AttackRun,
    save: Annotated[
        Path | None, Option(help="Write the adversarial inputs to this .safetensors file.")
    ] = None,
    report: Report = None,
    fail_if: FailIf = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Attack a task's networks, and report how often they break."""
    conditions = _conditions(fail_if, run.task)
    job = partial(advmimo.experiments.run_attacks, run, survey=report is not None)
    _check(conditions, _evaluate(job, save, report, overwrite, json))


def certify(
    *,
    run: CertifyRun,
    report: Report = None,
    fail_if: FailIf = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Say what share of inputs an attack breaks, and what share no attack can."""
    conditions = _conditions(fail_if, run.task)
    job = partial(advmimo.experiments.run_certify, run)
    _check(conditions, _evaluate(job, None, report, overwrite, json))


def _conditions(fail_if: Sequence[str] | None, task: str) -> "list[Condition]":
    """Read before the work, so that a slip costs none of it."""
    from advmimo.results.conditions import Condition
    from advmimo.tasks.registry import task_class

    conditions = list(map(Condition.parse, fail_if or ()))
    for each in conditions:
        each.check_unit(task_class(task).reporting)
    return conditions


def _check(conditions: "Sequence[Condition]", done: "Evaluation") -> None:
    if breaches := [line for each in conditions for line in each.breaches(done.rows)]:
        print(*(f"Failed: {line}" for line in breaches), sep="\n", file=sys.stderr)
        raise Exit(_FAILED_CHECK)


def _evaluate(
    job: _Job, save: Path | None, out: Path | None, overwrite: bool, json: bool
) -> "Evaluation":
    """Each place is held from before the job until it is written."""
    from advmimo.io.destinations import reserved
    from advmimo.report.writing import reserved_report
    from advmimo.results.stored import Kind

    with ExitStack() as held:
        inputs_file = save and held.enter_context(reserved(save, overwrite=overwrite))
        write_report = out and held.enter_context(reserved_report(out, overwrite=overwrite))
        with progress_display() as progress:
            done = job(keep_inputs=bool(save or out), progress=progress)
        if json:
            print_json(done.as_json())
        else:
            advmimo.report.print_evaluation(done)
        if inputs_file:
            inputs_file.store(done.save_inputs)
        if write_report:
            page = write_report(done.as_json(), done.task, Kind.of(done.runs))
            print(f"Wrote {page}.", file=sys.stderr)
    return done
