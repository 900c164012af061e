from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from advmimo.defenses.settings import DefenseSettings
from advmimo_cli.options import DEFAULT_TASK, Device, Json, ModelClass, Overwrite, Seed, TaskName
from advmimo_cli.output import print_json, progress_display

if TYPE_CHECKING:
    from advmimo.experiments import TrainingRun

_FROM_TASK = "the task's"
Samples = Annotated[int | None, Option(help="Records to train on.", show_default="all")]
Steps = Annotated[int | None, Option(help="Optimiser steps.", show_default=_FROM_TASK)]
BatchSize = Annotated[int | None, Option(help="Records a step.", show_default=_FROM_TASK)]
Rate = Annotated[float | None, Option(help="The peak learning rate.", show_default=_FROM_TASK)]


def train(
    *,
    settings: dict[str, Any],
    defenses: dict[str, Any],
    out: Annotated[Path, Option(help="The checkpoint to write, a .safetensors file.")],
    task: TaskName = DEFAULT_TASK,
    model: Annotated[
        list[Path] | None,
        Option(
            help="A trained model to add a defence to, or to fine-tune.",
            show_default="built-in",
        ),
    ] = None,
    model_class: ModelClass = None,
    fine_tune: Annotated[
        bool,
        Option("--fine-tune", help="Start from that model, with a fifth of the steps and rate."),
    ] = False,
    samples: Samples = None,
    steps: Steps = None,
    batch_size: BatchSize = None,
    learning_rate: Rate = None,
    seed: Seed = 0,
    device: Device = "cpu",
    overwrite: Overwrite = False,
) -> None:
    """Train a task's networks, with any defences. Run it again to resume after an interrupt."""
    from advmimo.experiments import open_subject, train_defended
    from advmimo.report import privacy_text

    chosen = DefenseSettings(**defenses)
    run = _training_run(samples, steps, batch_size, learning_rate, seed, device)
    subject = open_subject(task, settings, model or (), model_class)
    with progress_display() as progress:
        info = train_defended(
            subject, run, chosen, out, fine_tune=fine_tune, overwrite=overwrite, progress=progress
        ).info
    print(f"Wrote {out}.")
    if privacy := info.get("privacy"):
        records = info["data"]["records"]
        print(
            f"It is differentially private for each of its {records:,} records: "
            f"{privacy_text(privacy)}."
        )


def audit(
    *,
    settings: dict[str, Any],
    defenses: dict[str, Any],
    task: TaskName = DEFAULT_TASK,
    samples: Samples = None,
    steps: Steps = None,
    batch_size: BatchSize = None,
    learning_rate: Rate = None,
    seed: Seed = 0,
    device: Device = "cpu",
    json: Json = False,
) -> None:
    """Train as `train` would, then measure what the model gives away about its records."""
    from advmimo.experiments import audit_training, open_subject
    from advmimo.report import print_audit

    chosen = DefenseSettings(**defenses)
    run = _training_run(samples, steps, batch_size, learning_rate, seed, device)
    with progress_display() as progress:
        result = audit_training(
            open_subject(task, settings, ()).task, run, chosen, progress=progress
        )
    (print_json if json else print_audit)(result)


def _training_run(
    samples: int | None,
    steps: int | None,
    batch_size: int | None,
    learning_rate: float | None,
    seed: int,
    device: str,
) -> "TrainingRun":
    from advmimo.experiments import TrainingRun

    changes = {"steps": steps, "batch_size": batch_size, "learning_rate": learning_rate}
    recipe = {name: value for name, value in changes.items() if value is not None}
    return TrainingRun(samples=samples, recipe=recipe, seed=seed, device=device)
