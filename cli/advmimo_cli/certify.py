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
from advmimo_cli.output import Disclose, progress_display, report_writer, show_evaluation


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
    disclose: Disclose = False,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Say what share of inputs an attack breaks, and what share no attack can."""
    from advmimo.experiments import CertifyRun, run_certify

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
        disclose=disclose,
    )
    with report_writer(report, overwrite) as write_report:
        with progress_display() as progress:
            evaluation = run_certify(run, keep_inputs=report is not None, progress=progress)
        show_evaluation(evaluation, json)
        write_report(evaluation)
