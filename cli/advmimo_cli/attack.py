import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

import advmimo
from advmimo.experiments.specification import AttackRun, CertifyRun
from advmimo_cli.options import FailIf, Json, Overwrite, Report
from advmimo_cli.output import print_json, progress_display

_Job = Callable[..., "advmimo.experiments.Evaluation"]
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
    job = partial(advmimo.experiments.run_attacks, run, survey=report is not None)
    _gated(partial(_evaluate, job, save, report, overwrite, json), run.task, fail_if or ())


def certify(
    *,
    run: CertifyRun,
    report: Report = None,
    fail_if: FailIf = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Say what share of inputs an attack breaks, and what share no attack can."""
    job = partial(advmimo.experiments.run_certify, run)
    _gated(partial(_evaluate, job, None, report, overwrite, json), run.task, fail_if or ())


def _gated(evaluate: _Job, task: str, fail_if: Sequence[str]) -> None:
    """The conditions are read before the work, and applied once its results are written."""
    from advmimo.results.conditions import Condition
    from advmimo.tasks.registry import task_class

    conditions = list(map(Condition.parse, fail_if))
    for each in conditions:
        each.check_unit(task_class(task).reporting)
    rows = evaluate().rows
    if breaches := [line for each in conditions for line in each.breaches(rows)]:
        print(*(f"Failed: {line}" for line in breaches), sep="\n", file=sys.stderr)
        raise Exit(_FAILED_CHECK)


def _evaluate(
    job: _Job, save: Path | None, out: Path | None, overwrite: bool, json: bool
) -> "advmimo.experiments.Evaluation":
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
