"""What a run can be told. Free of torch, so that `--help` is quick.

Each option is declared here, or among the defences' settings, and nowhere else: the command line,
a study's keys, and a result's `settings` and `command` all follow from these fields.
"""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

from advmimo.defenses.settings import DefenseSettings
from advmimo.errors import InputError, choose
from advmimo.live import has_array
from advmimo.runtime.options import Specification, flag, option, options_of
from advmimo.settings import with_live_arrays
from advmimo.tasks.registry import DEFAULT_TASK, settings_class, task_names

MAX_SAMPLES = 1_000_000
OTHER_MODELS = ("surrogate", "feasible_for")
SETTING_PREFIX = "setting."
"""Goes before the name of a task's setting, where a run has that name too."""
_TASKS = task_names()
_THE_TASKS = "the task's"


@dataclass(frozen=True, kw_only=True)
class OnTask(Specification):
    task: str = option(
        DEFAULT_TASK,
        f"The task: {', '.join(_TASKS)}, or package.module:Class.",
        study_prefix=None,
    )
    task_settings: Mapping[str, Any] = field(default_factory=dict)
    """The task's own options, by name. Those not given here are the checkpoint's, if the model is
    one. Where one names a file of data, an array will do."""
    data: Any = field(default=None, repr=False)
    """Short for the task's setting of that name, to which it moves."""

    def __post_init__(self) -> None:
        own, data = self.task_settings, self.data
        if isinstance(own, Mapping) and isinstance(self.task, str):
            if data is not None and "data" in own:
                raise InputError("data is among the task_settings too; give it in one place")
            own = own if data is None else {**own, "data": data}
            if any(map(has_array, own.values())):
                own = with_live_arrays(settings_class(self.task), own)
            object.__setattr__(self, "task_settings", own)
            object.__setattr__(self, "data", None)
        super().__post_init__()
        if ":" not in self.task:
            object.__setattr__(self, "task", choose("task", self.task, _TASKS))


@dataclass(frozen=True, kw_only=True)
class ModelFiles(Specification):
    model: Sequence[str | Path] = option(
        (),
        "A checkpoint, or a file for each network in turn.",
        shown="built-in",
        takes_modules=True,
    )
    model_class: Sequence[str] = option(
        (),
        "package.module:factory, for files of torch weights. Repeatable, if they differ.",
        recorded=False,
    )


@dataclass(frozen=True, kw_only=True)
class Budgets(Specification):
    eps: Sequence[float | str] = option(
        (),
        "The budget: in input units (0.2) or physical ones (5m, -20dB). Repeatable.",
        study_kind=float | str,
    )
    samples: int | None = option(None, "Test inputs.", shown=_THE_TASKS, least=1, most=MAX_SAMPLES)


@dataclass(frozen=True, kw_only=True)
class Seeded(Specification):
    seed: int = option(
        0, "Seeds what is random, but never privacy's noise.", least=0, most=2**63 - 1
    )
    device: str = option("cpu", "A torch device, such as cpu or cuda.", study_prefix=None)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "device", self.device.lower())


@dataclass(frozen=True, kw_only=True)
class ModelRun(Seeded, Budgets, ModelFiles, OnTask):
    """Which model to test, and on what. What is left empty takes the task's default.

    Where a field takes several values, one value will do: `eps="5m"`, `model="m.safetensors"`.
    A model may be a module or a `Checkpoint`. The run works on a copy that it makes as it starts.
    """

    command: ClassVar[str]
    """The command that takes these options."""
    backend: str = option(
        "auto",
        "auto, native or torch.",
        choices="advmimo.backends.dispatch:BACKENDS",
        study_prefix=None,
    )
    disclose: bool = option(
        False,
        "Keep the map of users and the data's paths, for a private model.",
        study_prefix=None,
        recorded=False,
    )

    @property
    def other_models(self) -> dict[str, Sequence[str]]:
        """The files or the name of each model that takes part beside the one that is tested."""
        return {role: getattr(self, role, ()) for role in OTHER_MODELS}

    @property
    def model_files(self) -> list[str | Path]:
        """The files of every model that takes part."""
        return [*self.model, *chain(*self.other_models.values())]

    def check_classes(self) -> None:
        """Refuses a `model_class` with no weights, or the built-in model would be tested."""
        if self.model_class and not self.model_files:
            raise InputError("--model-class needs the weights too; give --model")

    def recorded(self) -> dict[str, Any]:
        """Lists the options that a result records.

        Returns:
            Their values by field, as a result's `settings` hold them.
        """
        names = [each.field for each in options_of(type(self)) if each.help and each.recorded]
        values = ((name, getattr(self, name)) for name in names)
        return {name: list(value) if type(value) is tuple else value for name, value in values}


def _norm() -> Any:
    return option(
        None,
        "linf limits each feature; l2 the whole input.",
        shown="linf, or the threat's own",
        choices="advmimo.threats.units:NORMS",
    )


@dataclass(frozen=True, kw_only=True)
class AttackRun(ModelRun):
    """The options of `advmimo attack`, for `run_attacks`.

    What is left empty takes the task's default. Where a field takes several values, one will do:
    `eps="5m"`, `model="m.safetensors"`. A module or a `Checkpoint` may stand for a model file, and
    the run attacks a copy of it. An array may stand for a file of data.

    Example:
        >>> from advmimo.experiments import AttackRun
        >>> run = AttackRun(attacks="PGD", eps=["5m", 0.2], steps=20)
        >>> run.attacks, run.eps
        (('pgd',), ('5m', 0.2))
    """

    command: ClassVar[str] = "attack"
    """The command that takes these options."""
    surrogate: Sequence[str] = option(
        (),
        "Black box: attack this built-in model or file, and score the model.",
        takes_modules=True,
    )
    feasible_for: Sequence[str] = option(
        (), "Test only inputs that this built-in model or file gets right too.", takes_modules=True
    )
    attacks: Sequence[str] = option(
        (),
        "random_sign, fgsm, mi_fgsm, pgd, auto, min_eps, universal or spsa. Repeatable.",
        shown="the first four, and any that the task adds",
        alias="attack",
        choices="advmimo.experiments.named_attacks:ATTACKS",
    )
    steps: int | None = option(
        None, "Steps of an iterative attack.", shown="its own", of_attack=True
    )
    step_size: float | str | None = option(
        None, "The step of pgd and mi_fgsm, in the units of eps.", shown="from eps", of_attack=True
    )
    early_stop: bool = option(False, "Let a row stop once it is broken.", of_attack=True)
    norm: str | None = _norm()


@dataclass(frozen=True, kw_only=True)
class CertifyRun(ModelRun):
    """The options of `advmimo certify`, for `run_certify`.

    They are given as those of an `AttackRun` are: one value will do for several, a module for a
    model file, and an array for a file of data.
    """

    command: ClassVar[str] = "certify"
    """The command that takes these options."""
    norm: str | None = _norm()
    time_limit_s: float = option(
        60.0,
        "Seconds for the tighter bounds, in all.",
        alias="time_limit",
        least=0,
        study_kind=float | None,
    )
    confidence: float | None = option(
        None, "For a smoothed model: that of the whole result.", shown="0.999", recorded=False
    )
    draws: int | None = option(
        None,
        "For a smoothed model: draws of its noise for each input.",
        shown="300,000 in all",
        least=2,
        recorded=False,
    )


@dataclass(frozen=True, kw_only=True)
class StartingModel(ModelFiles):
    model: Sequence[str | Path] = option(
        (),
        "A trained model to add a defence to, or to fine-tune.",
        shown="built-in",
        takes_modules=True,
    )
    model_class: Sequence[str] = option(
        (),
        "package.module:factory, for files of torch weights; alone, the architecture to train. "
        "Repeatable, if the networks differ.",
    )
    fine_tune: bool = option(False, "Start from that model, with a fifth of the steps and rate.")
    from_scratch: bool = option(False, "Train that model's architecture, with new weights.")

    @property
    def architecture(self) -> dict[str, Any]:
        """Those fields of a `TrainingRun` that ask for a new network of the user's, if any."""
        if self.model:
            return {"from_scratch": True} if self.from_scratch else {}
        return {"model_class": self.model_class} if self.model_class else {}


@dataclass(frozen=True, kw_only=True)
class TrainingOptions(Seeded):
    """The part of a `TrainingRun` that is no Python object."""

    samples: int | None = option(None, "Records to train on.", shown="all", least=1)


@dataclass(frozen=True, kw_only=True)
class RecipeOptions(Specification):
    """Its `changes()` are a `TrainingRun`'s `recipe`."""

    steps: int | None = option(
        None, "Optimiser steps.", shown=_THE_TASKS, least=1, study_prefix="training_"
    )
    batch_size: int | None = option(None, "Records a step.", shown=_THE_TASKS, least=1)
    learning_rate: float | None = option(
        None, "The peak learning rate.", shown=_THE_TASKS, positive=True
    )


_PARTS = (AttackRun, CertifyRun, StartingModel, TrainingOptions, RecipeOptions, DefenseSettings)
_TAKEN = {
    *(name for part in _PARTS for each in options_of(part) for name in (each.field, each.name)),
    *("out", "save", "report", "fail_if", "overwrite", "json", "help"),  # of a command alone
    *("command", "defenses", "privacy", "training", "trained_against"),  # in a result's settings
} - {"data"}


def setting_key(name: str) -> str:
    """What a task's setting is called beside a run's options: `setting.samples` for `samples`."""
    return SETTING_PREFIX + name if name in _TAKEN else name


def keyed(task_settings: Mapping[str, Any]) -> dict[str, Any]:
    return {setting_key(name): value for name, value in task_settings.items()}


def command_line(command: str, options: Mapping[str, Any], arguments: Sequence[str] = ()) -> str:
    """Quoted for a POSIX shell. A list repeats its option, and True is a bare flag."""
    words = ["advmimo", command, *arguments]
    for name, values in options.items():
        for value in values if isinstance(values, list | tuple) else [values]:
            if value is not None and value is not False:
                words += [flag(name)] if value is True else [flag(name), str(value)]
    return shlex.join(words)
