from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import advmimo
from advmimo import experiments
from advmimo.defenses.settings import DefenseSettings
from advmimo.experiments.specification import OnTask, RecipeOptions, StartingModel, TrainingOptions
from advmimo_cli.options import Json, Overwrite
from advmimo_cli.output import print_json, progress_display

if TYPE_CHECKING:
    from advmimo.experiments.subjects import TaskAndModel

Defenses = Annotated[DefenseSettings, "Defences"]


def train(
    *,
    out: Annotated[Path, Option(help="The checkpoint to write, a .safetensors file.")],
    defenses: Defenses,
    on: OnTask,
    start: StartingModel,
    training: TrainingOptions,
    recipe: RecipeOptions,
    overwrite: Overwrite = False,
) -> None:
    """Train a task's networks, with any defences. Run it again to resume after an interrupt."""
    run = experiments.TrainingRun(recipe=recipe.changes(), **vars(training), **start.architecture)
    subject = _subject(on, start, defenses)
    with progress_display() as progress:
        info = experiments.train_defended(
            subject,
            run,
            defenses,
            out,
            fine_tune=start.fine_tune,
            overwrite=overwrite,
            progress=progress,
        ).info
    print(f"Wrote {out}.")
    if advice := advmimo.io.loading_advice(out):
        print(f"Note: {advice}.")
    if privacy := info.get("privacy"):
        records = info["data"]["records"]
        print(
            f"It is differentially private for each of its {records:,} records: "
            f"{advmimo.report.privacy_text(privacy)}."
        )


def audit(
    *,
    defenses: Defenses,
    on: OnTask,
    start: StartingModel,
    training: TrainingOptions,
    recipe: RecipeOptions,
    json: Json = False,
) -> None:
    """Train as `train` would, then measure what the model gives away about its records."""
    run = experiments.TrainingRun(recipe=recipe.changes(), **vars(training))
    task = _subject(on, start, defenses).task
    with progress_display() as progress:
        result = experiments.audit_training(task, run, defenses, start=start, progress=progress)
    (print_json if json else advmimo.report.print_audit)(result)


def _subject(on: OnTask, start: StartingModel, defenses: DefenseSettings) -> "TaskAndModel":
    files, budgets = (start.model, start.model_class), [defenses.eps]
    return experiments.open_subject(on.task, on.task_settings, *files, budgets)
