"""An evaluation described by names, numbers and files, as `advmimo attack` takes it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
from torch import nn

from advmimo.attacks.base import NORMS
from advmimo.attacks.protocol import Attack
from advmimo.backends.dispatch import BACKENDS
from advmimo.errors import InputError, choose
from advmimo.experiments.commands import changed_fields, command_line
from advmimo.experiments.evaluation import Evaluation, evaluate
from advmimo.experiments.naming import (
    Subject,
    attack_names,
    make_attack,
    named_model,
    open_subject,
    option_names,
    parse_amount,
)
from advmimo.experiments.run_fields import conform_fields
from advmimo.experiments.training_run import default_model
from advmimo.experiments.withholding import any_private, without_paths
from advmimo.io.files import PathLike
from advmimo.models.joint import each_network
from advmimo.results.rows import Row
from advmimo.runtime.progress import Progress, silent
from advmimo.runtime.seeding import stream
from advmimo.tasks import task_names
from advmimo.tasks.protocol import Task

DEFAULT_ATTACKS = ("random_sign", "fgsm", "mi_fgsm", "pgd")
# The setting that picks a shipped model; it says nothing of a foreign file.
_ARCHITECTURE = "arch"


@dataclass(frozen=True, kw_only=True)
class ModelRun:
    """Which model to test, and on what. What is left empty takes the task's default.

    Where a field takes several values, one value will do: `eps="5m"`, `model="m.safetensors"`.
    """

    task: str = "power"
    task_settings: Mapping[str, Any] = field(default_factory=dict)
    """Those not given here are the checkpoint's, if `model` is one."""
    model: Sequence[PathLike] = ()
    model_class: str | None = None
    """As package.module:factory, for files that hold weights alone."""
    eps: Sequence[float | str] = ()
    """In input units, or as text with a unit of the task's, such as "20cm"."""
    samples: int | None = None
    seed: int = 0
    device: str = "cpu"
    backend: str = "auto"
    disclose: bool = False
    """Keeps the map of users and the data's paths in a private model's results."""
    command: ClassVar[str]

    def __post_init__(self) -> None:
        conform_fields(self)
        if ":" not in self.task:
            object.__setattr__(self, "task", choose("task", self.task, task_names()))
        object.__setattr__(self, "backend", choose("backend", self.backend, BACKENDS))

    @property
    def model_files(self) -> Sequence[PathLike]:
        """Of every model that takes part."""
        return self.model

    def budgets(self, task: Task, norm: str = "linf") -> list[float]:
        return [parse_amount(task, eps, "eps", norm) for eps in self.eps or [task.default_eps]]

    def described(self, evaluation: Evaluation, subject: Subject, **more: Any) -> Evaluation:
        """`evaluation`, with this run among its settings."""
        withholds = not self.disclose and any_private(self.model_files)
        options = changed_fields(self)
        settings = evaluation.settings | {
            "model": [str(path) for path in self.model],
            "defenses": subject.info.get("defenses", []),
            "privacy": subject.info.get("privacy"),
            "backend": self.backend,
            "command": command_line(
                self.command, without_paths(subject.task, options) if withholds else options
            ),
        }
        if self.model and _ARCHITECTURE not in subject.info.get("settings", {}):
            settings.pop(_ARCHITECTURE, None)
        return replace(evaluation, settings=settings | more, withholds=withholds)


@dataclass(frozen=True, kw_only=True)
class AttackRun(ModelRun):
    surrogate: Sequence[PathLike] = ()
    """Files, or the name of a shipped model."""
    feasible_for: Sequence[PathLike] = ()
    """Likewise: a second model that must get the clean test inputs right too."""
    attacks: Sequence[str] = ()
    steps: int | None = None
    step_size: float | str | None = None
    early_stop: bool = False
    norm: str = "linf"
    command: ClassVar[str] = "attack"

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "norm", choose("norm", self.norm, NORMS))

    @property
    def model_files(self) -> Sequence[PathLike]:
        return [*self.model, *self.surrogate, *self.feasible_for]


def run_attacks(
    run: AttackRun, *, keep_inputs: bool = False, progress: Progress = silent
) -> Evaluation:
    subject = open_subject(run.task, run.task_settings, run.model, run.model_class)
    task, names = subject.task, attack_names(run.attacks or DEFAULT_ATTACKS)
    planned = plan_attacks(run, task)
    surrogate = named_model(task, "surrogate", run.surrogate, run.model_class)
    feasible_for = named_model(task, "model", run.feasible_for, run.model_class)
    model = subject.model
    if model is None:
        model = default_model(task, device=run.device, progress=progress)
    check_black_box(model, surrogate)
    evaluation = evaluate(
        task,
        model,
        planned,
        surrogate=surrogate,
        feasible_for=feasible_for,
        undefended=_undefended(subject, run.device, progress),
        samples=run.samples,
        seed=run.seed,
        device=run.device,
        keep_inputs=keep_inputs,
        progress=progress,
    )
    more = _attack_options(run, task, names) | {
        "early_stop": run.early_stop,
        "surrogate": [str(source) for source in run.surrogate],
        "feasible_for": [str(source) for source in run.feasible_for],
    }
    budgets = run.budgets(task, run.norm)
    return run.described(evaluation, subject, attacks=names, eps=budgets, norm=run.norm, **more)


def plan_attacks(run: AttackRun, task: Task) -> list[tuple[str, float, Attack]]:
    """Each attack at each budget, as `evaluate` takes them."""
    names = attack_names(run.attacks or DEFAULT_ATTACKS)
    if "min_eps" in names and task.training_objective(torch.zeros(1, 1)).threshold is None:
        raise InputError(f"min_eps needs a threshold, and the {task.name} task has none")
    options = _attack_options(run, task, names)
    budgets = run.budgets(task, run.norm)

    def attack(name: str, eps: float) -> Attack:
        shared = {"norm": run.norm, "backend": run.backend, "generator": stream(run.seed, name)}
        return make_attack(name, eps=eps, **shared, **options)

    # One search for the smallest budgets gives the whole curve.
    smallest = attack("min_eps", max(budgets)) if "min_eps" in names else None
    return [
        (name, eps, smallest if smallest and name == "min_eps" else attack(name, eps))
        for eps in budgets
        for name in names
    ]


def check_black_box(model: nn.Module, surrogate: nn.Module | None) -> None:
    if surrogate is None or len(list(model.modules())) != len(list(surrogate.modules())):
        return
    ones, others = list(model.parameters()), list(surrogate.parameters())
    same = (torch.equal(one.cpu(), other.cpu()) for one, other in zip(ones, others, strict=True))
    if len(ones) == len(others) and all(same):
        raise InputError("the surrogate is the model itself, which is a white-box attack")


def _attack_options(run: AttackRun, task: Task, names: Sequence[str]) -> Row:
    size = (
        None if run.step_size is None else parse_amount(task, run.step_size, "step size", run.norm)
    )
    options = {"steps": run.steps, "step_size": size, "early_stop": run.early_stop or None}
    for key, value in options.items():
        if value is not None and not any(key in option_names(name) for name in names):
            raise InputError(f"{key.replace('_', ' ')} does not apply to {' or '.join(names)}")
    return options


def _undefended(subject: Subject, device: str, progress: Progress) -> nn.Module | None:
    """What a defended model is set beside."""
    if not subject.info.get("defenses"):
        return None
    if subject.model is not None and (added := subject.info.get("added_layers")):
        return each_network(subject.model, lambda layers: layers[:-added])
    try:
        subject.task.shipped_model(None)
    except InputError:
        return None  # The task has none for these settings, and one would take long to train.
    return default_model(subject.task, device=device, progress=progress)
