from advmimo.experiments.specification import CertifyRun
from advmimo_cli.options import Json, Overwrite, Report
from advmimo_cli.output import progress_display, report_writer, show_evaluation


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
