from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from typer import Option

from advmimo.experiments.specification import AttackRun, CertifyRun
from advmimo_cli.options import Json, Overwrite, Report
from advmimo_cli.output import progress_display, report_writer, show_evaluation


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
    from advmimo.experiments import run_attacks
    from advmimo.io.destinations import reserved

    with (
        nullcontext() if save is None else reserved(save, overwrite=overwrite) as inputs_file,
        report_writer(report, overwrite) as write_report,
    ):
        with progress_display() as progress:
            evaluation = run_attacks(run, keep_inputs=bool(save or report), progress=progress)
        show_evaluation(evaluation, json)
        if inputs_file is not None:
            inputs_file.store(evaluation.save_inputs)
        write_report(evaluation)


def certify(
    *, run: CertifyRun, report: Report = None, overwrite: Overwrite = False, json: Json = False
) -> None:
    """Say what share of inputs an attack breaks, and what share no attack can."""
    from advmimo.experiments import run_certify

    with report_writer(report, overwrite) as write_report:
        with progress_display() as progress:
            evaluation = run_certify(run, keep_inputs=report is not None, progress=progress)
        show_evaluation(evaluation, json)
        write_report(evaluation)
