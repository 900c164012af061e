"""An evaluation described by names, numbers and files, as `advmimo attack` takes it."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from advmimo.attacks.protocol import Attack
from advmimo.errors import InputError
from advmimo.experiments.evaluation import Evaluation, evaluate
from advmimo.experiments.naming import (
    Subject,
    make_attack,
    named_model,
    open_subject,
    option_names,
    parse_amount,
)
from advmimo.experiments.specification import AttackRun, CertifyRun, command_line, keyed
from advmimo.experiments.training_run import default_model
from advmimo.experiments.withholding import any_private, without_paths
from advmimo.models.joint import each_network
from advmimo.results.rows import Row
from advmimo.runtime.options import options_of
from advmimo.runtime.progress import Progress, silent
from advmimo.runtime.seeding import stream
from advmimo.tasks.protocol import Task

# The setting that picks a shipped model; it says nothing of a foreign file.
_ARCHITECTURE = "arch"


def budgets_of(run: AttackRun | CertifyRun, task: Task) -> list[float]:
    return [parse_amount(task, eps, "eps", run.norm) for eps in run.eps or [task.default_eps]]


def described(
    evaluation: Evaluation, run: AttackRun | CertifyRun, subject: Subject, **resolved: Any
) -> Evaluation:
    """`evaluation`, with `run` among its settings; `resolved` is what its options came to."""
    withholds = not run.disclose and any_private(run.model_files)
    own = without_paths(subject.task, run.task_settings) if withholds else run.task_settings
    made = {
        "defenses": subject.info.get("defenses", []),
        "privacy": subject.info.get("privacy"),
        "command": command_line(run.command, {"task": run.task} | keyed(own) | run.changes()),
    }
    left_open = {k: v for k, v in run.recorded().items() if k not in evaluation.settings}
    settings = evaluation.settings | left_open | made | resolved
    if run.model and _ARCHITECTURE not in subject.info.get("settings", {}):
        settings.pop(_ARCHITECTURE, None)
    return replace(evaluation, settings=settings, withholds=withholds)


def run_attacks(
    run: AttackRun, *, keep_inputs: bool = False, progress: Progress = silent
) -> Evaluation:
    subject = open_subject(run.task, run.task_settings, run.model, run.model_class)
    task = subject.task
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
    resolved = {"attacks": run.attack_names, "eps": budgets_of(run, task)}
    return described(evaluation, run, subject, **resolved, **_attack_options(run, task))


def plan_attacks(run: AttackRun, task: Task) -> list[tuple[str, float, Attack]]:
    """Each attack at each budget, as `evaluate` takes them."""
    names = run.attack_names
    if "min_eps" in names and task.training_objective(torch.zeros(1, 1)).threshold is None:
        raise InputError(f"min_eps needs a threshold, and the {task.name} task has none")
    options = _attack_options(run, task)
    budgets = budgets_of(run, task)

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


def _attack_options(run: AttackRun, task: Task) -> Row:
    """Those that are given, each of which an attack must have."""
    names, changes = run.attack_names, run.changes()
    options = {
        each.field: changes[each.name]
        for each in options_of(AttackRun)
        if each.of_attack and each.name in changes
    }
    if run.step_size is not None:
        options["step_size"] = parse_amount(task, run.step_size, "step size", run.norm)
    for key in options:
        if not any(key in option_names(name) for name in names):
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
