"""An evaluation described by names, numbers and files, as `advmimo attack` takes it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from advmimo import attacks
from advmimo.attacks.base import BudgetedAttack
from advmimo.errors import InputError, check_choice, check_non_negative
from advmimo.experiments.evaluation import Evaluation, evaluate
from advmimo.experiments.training_run import default_model
from advmimo.io.checkpoints import Checkpoint
from advmimo.io.files import PathLike
from advmimo.io.models import read_model
from advmimo.progress import Progress, silent
from advmimo.protocols import Row, Task
from advmimo.seeding import stream
from advmimo.settings import binding_names
from advmimo.tasks import task_class

ATTACKS: dict[str, type[BudgetedAttack]] = {
    "random_sign": attacks.RandomSign,
    "fgsm": attacks.FGSM,
    "mi_fgsm": attacks.MIFGSM,
    "pgd": attacks.PGD,
}
_AMOUNT = re.compile(r"\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*([^\W\d]*)\s*")
# The setting that picks a built-in model; it says nothing of a foreign file.
_ARCHITECTURE = "arch"


@dataclass(frozen=True, kw_only=True)
class AttackRun:
    """What is left empty takes the default of the task or of each attack."""

    task: str = "power"
    task_settings: Mapping[str, Any] = field(default_factory=dict)
    """Those not given here are the checkpoint's, if `model` is one."""
    model: Sequence[PathLike] = ()
    surrogate: Sequence[PathLike] = ()
    """Files, or the name of a built-in model."""
    attacks: Sequence[str] = ()
    eps: Sequence[float | str] = ()
    """In input units, or as text with a unit of the task's, such as "20cm"."""
    steps: int | None = None
    step_size: float | str | None = None
    early_stop: bool = False
    samples: int | None = None
    seed: int = 0
    device: str = "cpu"
    backend: str = "auto"


def run_attacks(
    run: AttackRun, *, keep_inputs: bool = False, progress: Progress = silent
) -> Evaluation:
    files = _read(run.model)
    settings = _agreed_settings(run.task, run.task_settings, files)
    task = task_class(run.task)(**settings)
    options = {
        "steps": run.steps,
        "step_size": None
        if run.step_size is None
        else parse_amount(task, run.step_size, "step size"),
        "early_stop": run.early_stop or None,
    }
    names = list(dict.fromkeys(name.lower().replace("-", "_") for name in run.attacks or ATTACKS))
    budgets = [parse_amount(task, eps, "eps") for eps in run.eps or [task.default_eps]]
    planned = _plan_attacks(names, budgets, options, run)
    surrogate = _surrogate(task, run.surrogate, progress)
    if files:
        model = _assemble(task, files)
    else:
        model = default_model(task, device=run.device, progress=progress)
    if surrogate is not None and _same_weights(model, surrogate):
        raise InputError("the surrogate is the model itself, which is a white-box attack")
    evaluation = evaluate(
        task,
        model,
        planned,
        surrogate=surrogate,
        samples=run.samples,
        seed=run.seed,
        device=run.device,
        keep_inputs=keep_inputs,
        progress=progress,
    )
    described = evaluation.settings | {
        "model": [str(path) for path in run.model],
        "surrogate": [str(path) for path in run.surrogate],
        "attacks": names,
        "eps": budgets,
        **options,
        "early_stop": run.early_stop,
        "backend": run.backend,
    }
    if files and not any(_ARCHITECTURE in file.info.get("settings", {}) for _, file in files):
        described.pop(_ARCHITECTURE, None)
    return replace(evaluation, settings=described)


def parse_amount(task: Task, amount: float | str, name: str) -> float:
    """In the model's input units, from a bare number or from one with a physical unit."""
    if isinstance(amount, str):
        match = _AMOUNT.fullmatch(amount)
        if match is None:
            raise InputError(f"{name} must be a number, with or without a unit, not {amount!r}")
        number, unit = float(match[1]), match[2]
        value = task.to_input_units(number, unit) if unit else number
        if value < 0:
            raise InputError(f"{name} must not be negative, but is {amount}")
        amount = abs(value)
    check_non_negative(name, amount)
    return amount


def _plan_attacks(
    names: Sequence[str], budgets: Sequence[float], options: Row, run: AttackRun
) -> list[tuple[str, float, BudgetedAttack]]:
    for name in names:
        check_choice("attack", name, ATTACKS)
    given = {key: value for key, value in options.items() if value is not None}
    taken = {name: {each.name for each in fields(ATTACKS[name])} for name in names}
    for key in given.keys() - set().union(*taken.values()):
        raise InputError(f"{key.replace('_', ' ')} does not apply to {' or '.join(names)}")
    planned = []
    for eps in budgets:
        for name in names:
            keywords = {key: value for key, value in given.items() if key in taken[name]}
            keywords |= {"backend": run.backend, "generator": stream(run.seed, name)}
            planned.append((name, eps, ATTACKS[name](eps=eps, **keywords)))
    return planned


def _read(paths: Sequence[PathLike]) -> list[tuple[Path, Checkpoint]]:
    return [(Path(path), read_model(path)) for path in paths]


def _assemble(task: Task, files: Sequence[tuple[Path, Checkpoint]]) -> nn.Module:
    return task.assemble([(path, file.model) for path, file in files])


def _agreed_settings(
    task: str, given: Mapping[str, Any], files: Sequence[tuple[Path, Checkpoint]]
) -> Row:
    """The given settings, and those that the models were trained under."""
    known = [each.name for each in fields(task_class(task))]
    settings, binding = dict(given), binding_names(task_class(task))
    for path, file in files:
        if file.info.get("task", task) != task:
            raise InputError(f"{path} was trained for the task {file.info['task']!r}, not {task!r}")
        for key, value in file.info.get("settings", {}).items():
            if settings.setdefault(key, value) != value and key in binding:
                raise InputError(f"{path} was trained with {key} {value}, not {settings[key]}")
    for key in settings:
        check_choice("setting", key, known)
    return settings


def _surrogate(task: Task, sources: Sequence[PathLike], progress: Progress) -> nn.Module | None:
    if not sources:
        return None
    if len(sources) == 1 and sources[0] in task.shipped_models:
        return default_model(task, str(sources[0]), progress=progress)
    if len(sources) == 1 and not Path(sources[0]).suffix:
        check_choice("surrogate", sources[0], [*task.shipped_models, "a model file"])
    return _assemble(task, _read(sources))


def _same_weights(first: nn.Module, second: nn.Module) -> bool:
    pairs = zip(first.parameters(), second.parameters(), strict=False)
    return all(torch.equal(one.cpu(), other.cpu()) for one, other in pairs)
