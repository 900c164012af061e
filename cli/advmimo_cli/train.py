from pathlib import Path
from typing import Annotated, Any

from typer import Option

from advmimo.tasks import task_class
from advmimo_cli.options import DEFAULT_TASK, Device, Overwrite, Seed, TaskName
from advmimo_cli.output import progress_display

_FROM_TASK = "the task's"


def train(
    *,
    settings: dict[str, Any],
    out: Annotated[Path, Option(help="The checkpoint to write, a .safetensors file.")],
    task: TaskName = DEFAULT_TASK,
    data: Annotated[
        Path | None, Option(help="A dataset to train on.", show_default="made once, and cached")
    ] = None,
    samples: Annotated[int | None, Option(help="Records to train on.", show_default="all")] = None,
    steps: Annotated[int | None, Option(help="Optimiser steps.", show_default=_FROM_TASK)] = None,
    batch_size: Annotated[
        int | None, Option(help="Records a step.", show_default=_FROM_TASK)
    ] = None,
    learning_rate: Annotated[
        float | None, Option(help="The peak learning rate.", show_default=_FROM_TASK)
    ] = None,
    seed: Seed = 0,
    device: Device = "cpu",
    overwrite: Overwrite = False,
) -> None:
    """Train a task's networks. Run it again to resume after an interrupt."""
    from advmimo.experiments import TrainingRun, train_model

    changes = {"steps": steps, "batch_size": batch_size, "learning_rate": learning_rate}
    run = TrainingRun(
        data=data,
        samples=samples,
        recipe={name: value for name, value in changes.items() if value is not None},
        seed=seed,
        device=device,
    )
    with progress_display() as progress:
        info = train_model(
            task_class(task)(**settings), run, out, overwrite=overwrite, progress=progress
        ).info
    print(f"Wrote {out}: {info['recipe']['steps']:,} steps on {info['data']['records']:,} records.")
