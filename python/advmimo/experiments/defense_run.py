"""The jobs of `advmimo train` and `advmimo audit`, whose defences are given by name."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, fields, replace
from functools import partial
from pathlib import Path

from torch import nn

from advmimo import defenses
from advmimo.defenses.description import describe
from advmimo.defenses.protocol import Defense
from advmimo.defenses.settings import DefenseSettings
from advmimo.errors import InputError
from advmimo.experiments.named_defenses import make_defenses
from advmimo.experiments.planning import TrainingRun, plan_for
from advmimo.experiments.results import as_results
from advmimo.experiments.specification import StartingModel, command_line, keyed, setting_key
from advmimo.experiments.subjects import TaskAndModel, check_taken_as_it_is, named_model
from advmimo.experiments.training_run import train_model
from advmimo.experiments.withholding import private_info, without_paths
from advmimo.io.checkpoints import Checkpoint, save_checkpoint
from advmimo.io.destinations import check_destination, reserved
from advmimo.io.files import PathLike
from advmimo.results.rows import Row
from advmimo.runtime.options import flag
from advmimo.runtime.progress import Progress, silent
from advmimo.settings import attacker_names, data_names, names_with, stored_settings
from advmimo.tasks.protocol import Task
from advmimo.tasks.registry import task_name
from advmimo.version import __version__


def train_defended(
    subject: TaskAndModel,
    run: TrainingRun,
    settings: DefenseSettings,
    out: PathLike,
    *,
    fine_tune: bool = False,
    overwrite: bool = False,
    progress: Progress = silent,
) -> Checkpoint:
    """Makes a model with defences that are given by name, as `advmimo train` does.

    Defences that only add a layer go on the subject's model, or on the default one, with no
    training. With defence objects of your own, use `train_model`.

    Args:
        subject: From `open_subject`: the task, and any model to start from.
        run: The number of records, the recipe and the seed. Its `defenses` are not used.
        settings: The defences' names and options.
        out: The `.safetensors` file to write. The same call resumes after an interrupt.
        fine_tune: Start from the weights of the subject's model, or of the default one.
        overwrite: Replace what is at `out`, which is otherwise refused.
        progress: Called as `progress(label, done, total)` while the job runs.

    Returns:
        The checkpoint that was written: the `model`, and the `info` on how it was made.
    """
    task, names = subject.task, set(settings.names)
    check_destination(out, overwrite=overwrite)
    of_tests = set(attacker_names(task.settings)) - set(names_with(task.settings, "threat"))
    if unused := _changed(task, of_tests):
        raise InputError(
            f"{flag(setting_key(unused[0]))} is for attack, and has no part in training"
        )
    has_own_data = _changed(task, data_names(task.settings)) or run.samples is not None
    has_base = subject.model is not None or not (has_own_data or run.recipe)
    trains = fine_tune or run.from_scratch or run.model_class
    # With no model of the user's, smoothing is better served by a network that trains under it.
    wrappers = {"projection", "back_off", *["smoothing"] * (subject.model is not None)}
    if trains or not (names and names <= wrappers and has_base):
        run = _completed(subject, run, settings, fine_tune, progress)
        return train_model(task, run, out, overwrite=overwrite, progress=progress)
    with reserved(out, overwrite=overwrite) as destination:
        layers, base = make_defenses(task, settings), subject.model_or_default(run.device, progress)
        added, row = _add_layers(subject, layers, base), task.training_setup.input_shape()
        if "smoothing" in names:
            check_taken_as_it_is(task, Path(out), added)
        destination.store(
            partial(save_checkpoint, model=added.model, info=added.info, input_shape=row)
        )
    return added


def _completed(
    subject: TaskAndModel,
    run: TrainingRun,
    settings: DefenseSettings,
    fine_tune: bool,
    progress: Progress,
) -> TrainingRun:
    """`run` with its defences, and with the subject's model in its part."""
    denoises, is_new = "denoiser" in settings.names, run.from_scratch or run.model_class
    if is_new and (fine_tune or denoises):
        new = "--from-scratch" if run.from_scratch else "--model-class with no --model"
        raise InputError(f"{new} leaves no trained model to fine-tune or to put a denoiser before")
    if subject.model is not None and not (fine_tune or denoises or run.from_scratch):
        raise InputError(
            "--model needs --fine-tune, --from-scratch, a denoiser, or projection, back-off or "
            "smoothing alone"
        )
    base = subject.model_or_default(run.device, progress) if fine_tune or denoises else None
    if fine_tune or (run.from_scratch and run.start_from is None):
        run = replace(run, start_from=base if fine_tune else subject.model)
    return replace(run, defenses=make_defenses(subject.task, settings, base))


def audit_training(
    task: Task,
    run: TrainingRun,
    settings: DefenseSettings,
    *,
    start: StartingModel | None = None,
    progress: Progress = silent,
) -> Row:
    """Trains a model, and measures what it leaks of its records, as `advmimo audit` does.

    It trains on four fifths of the records, and tries to tell those from the rest by their loss.
    Under differential privacy it also plants records, called canaries, and guesses which of them
    took part. That gives a lower bound on ε, to set beside the one that is promised.

    Args:
        task: Gives the records and the network.
        run: The number of records, the recipe and the seed. Its `defenses` are not used.
        settings: The defences' names and options. A denoiser cannot be audited.
        start: The files or the classes of a model of your own, to fine-tune or to train anew.
        progress: Called as `progress(label, done, total)` while the job runs.

    Returns:
        Results as JSON has them, with one of `rows`. Its `membership_auc` is 0.5 where the attack
        does no better than guessing. A private run's row also has `epsilon`, `delta` and
        `epsilon_lower_bound`.
    """
    from advmimo.defenses.audit import audit  # SciPy's statistics are slow to import

    if "denoiser" in settings.names:
        raise InputError("an audit cannot cover the trained network behind a denoiser")
    start = start or StartingModel()
    model = named_model(task, "model", start.model, start.model_class)
    subject = TaskAndModel(task, model, {})
    run = _completed(
        subject, replace(run, **start.architecture), settings, start.fine_tune, progress
    )
    plan, _ = plan_for(task, run, progress)
    row = audit(plan, seed=run.seed, device=run.device, progress=progress)
    own = asdict(task.settings)
    own = own if plan.privacy is None else without_paths(task, own)
    changed = {name: own[name] for name in _changed(task, own)}
    options = {"task": task_name(task), **keyed(changed), **start.changes(), **settings.changes()}
    options |= {"samples": run.samples, **run.recipe, "seed": run.seed, "device": run.device}
    described = {"task": task.name, **keyed(own), "defenses": list(map(describe, run.defenses))}
    described |= {"training": asdict(plan.recipe), "seed": run.seed}
    return as_results(described | {"command": command_line("audit", options)}, [row])


def _changed(task: Task, names: Collection[str]) -> list[str]:
    """Those of the settings `names` that are not at their defaults."""
    own = (each for each in fields(task.settings) if each.name in names)
    return [each.name for each in own if getattr(task.settings, each.name) != each.default]


def _add_layers(subject: TaskAndModel, added: Sequence[Defense], model: nn.Module) -> Checkpoint:
    for defense in added:
        assert isinstance(defense, defenses.OutputDefense | defenses.Smoothing)
        model = defense.wrap(model)
    task = subject.task
    # A layer that sees no data keeps whatever privacy the model had.
    info: Row = {"task": task.name, "settings": stored_settings(task.settings)} | subject.info
    if not info.get("defenses") or "added_layers" in info:
        layers = sum(isinstance(each, defenses.OutputDefense) for each in added)
        info["added_layers"] = info.get("added_layers", 0) + layers
    info |= {"advmimo": __version__, "defenses": [*info.get("defenses", []), *map(repr, added)]}
    return Checkpoint(model, private_info(task, info) if info.get("privacy") else info)
