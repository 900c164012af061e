from contextlib import nullcontext
from pathlib import Path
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


def attack(
    *,
    settings: dict[str, Any],
    task: TaskName = DEFAULT_TASK,
    eps: Budgets = None,
    norm: Annotated[str, Option(help="linf limits each feature; l2 the whole input.")] = "linf",
    attacks: Annotated[
        list[str] | None,
        Option(
            "--attack",
            help="random_sign, fgsm, mi_fgsm, pgd, auto, min_eps, universal or spsa. Repeatable.",
            show_default="the first four",
        ),
    ] = None,
    model: ModelFiles = None,
    model_class: ModelClass = None,
    surrogate: Annotated[
        list[str] | None,
        Option(help="Black box: attack this built-in model or file, and score the model."),
    ] = None,
    feasible_for: Annotated[
        list[str] | None,
        Option(help="Test only drops that this built-in model or file gets right too."),
    ] = None,
    steps: Annotated[
        int | None, Option(help="Steps of an iterative attack.", show_default="its own")
    ] = None,
    step_size: Annotated[
        str | None,
        Option(help="The step of pgd and mi_fgsm, in the units of eps.", show_default="from eps"),
    ] = None,
    early_stop: Annotated[
        bool, Option("--early-stop", help="Let a row stop once it is broken.")
    ] = False,
    samples: TestSamples = None,
    seed: Seed = 0,
    device: Device = "cpu",
    backend: Backend = "auto",
    save: Annotated[
        Path | None, Option(help="Write the adversarial inputs to this .safetensors file.")
    ] = None,
    report: Report = None,
    disclose: Disclose = False,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Attack a task's networks, and report how often they break."""
    from advmimo.experiments import AttackRun, run_attacks
    from advmimo.io.destinations import reserved

    run = AttackRun(
        task=task,
        task_settings=settings,
        model=model or (),
        model_class=model_class,
        surrogate=surrogate or (),
        feasible_for=feasible_for or (),
        attacks=attacks or (),
        eps=eps or (),
        steps=steps,
        step_size=step_size,
        early_stop=early_stop,
        norm=norm,
        samples=samples,
        seed=seed,
        device=device,
        backend=backend,
        disclose=disclose,
    )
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
