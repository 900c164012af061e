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
    Seed,
    TaskName,
    TestSamples,
)
from advmimo_cli.output import print_json, progress_display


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
    json: Json = False,
) -> None:
    """Say what share of inputs an attack breaks, and what share no attack can."""
    from advmimo.experiments import CertifyRun, run_certify
    from advmimo.report import print_evaluation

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
        evaluation = run_certify(run, progress=progress)
    if json:
        print_json(evaluation.as_json())
    else:
        print_evaluation(evaluation)
