from typing import Annotated, Any

from typer import Option

from advmimo_cli.options import (
    DEFAULT_TASK,
    Backend,
    Budgets,
    Device,
    Json,
    ModelClass,
    ModelFiles,
    Overwrite,
    Report,
    Seed,
    TaskName,
    TestSamples,
)
from advmimo_cli.output import progress_display, show_evaluation, write_report_of


def certify(
    *,
    settings: dict[str, Any],
    task: TaskName = DEFAULT_TASK,
    eps: Budgets = None,
    model: ModelFiles = None,
    model_class: ModelClass = None,
    samples: TestSamples = None,
    time_limit: Annotated[float, Option(help="Seconds for the tighter bounds, in all.")] = 60.0,
    seed: Seed = 0,
    device: Device = "cpu",
    backend: Backend = "auto",
    report: Report = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Say what share of inputs an attack breaks, and what share no attack can."""
    from advmimo.experiments import CertifyRun, run_certify
    from advmimo.report import check_report

    if report is not None:
        check_report(report, overwrite=overwrite)
    run = CertifyRun(
        task=task,
        task_settings=settings,
        model=model or (),
        model_class=model_class,
        eps=eps or (),
        samples=samples,
        time_limit_s=time_limit,
        seed=seed,
        device=device,
        backend=backend,
    )
    with progress_display() as progress:
        evaluation = run_certify(run, keep_inputs=report is not None, progress=progress)
    show_evaluation(evaluation, json)
    write_report_of(evaluation, report)
