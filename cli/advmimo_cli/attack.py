import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

import advmimo
from advmimo.experiments.specification import AttackRun, CertifyRun
from advmimo_cli.options import Json, Overwrite, Report
from advmimo_cli.output import print_json, progress_display

_Job = Callable[..., "advmimo.experiments.Evaluation"]


def attack(
    *,
    run: AttackRun,
    save: Annotated[
        Path | None, Option(help="Write the adversarial inputs to this .safetensors file.")
    ] = None,
    report: Report = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Attack a task's networks, and report how often they break."""
    job = partial(advmimo.experiments.run_attacks, run, survey=report is not None)
    _evaluate(job, save, report, overwrite, json)


def certify(
    *, run: CertifyRun, report: Report = None, overwrite: Overwrite = False, json: Json = False
) -> None:
    """Say what share of inputs an attack breaks, and what share no attack can."""
    _evaluate(partial(advmimo.experiments.run_certify, run), None, report, overwrite, json)


def _evaluate(job: _Job, save: Path | None, out: Path | None, overwrite: bool, json: bool) -> None:
    """Each place is held from before the job until it is written."""
    from advmimo.io.destinations import reserved
    from advmimo.report.page import reserved_report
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
