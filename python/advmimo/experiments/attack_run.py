"""An evaluation described by names, numbers and files, as `advmimo attack` takes it."""

from dataclasses import asdict, replace
from typing import Any

import torch
from torch import nn

from advmimo.attacks.protocol import Attack
from advmimo.certify.networks import check_can_bound
from advmimo.defenses.outputs import unwrapped
from advmimo.errors import InputError
from advmimo.experiments.evaluation import Evaluation, evaluate
from advmimo.experiments.named_attacks import ATTACKS, make_attack, option_names
from advmimo.experiments.planning import own_factories
from advmimo.experiments.specification import (
    AttackRun,
    CertifyRun,
    command_line,
    keyed,
    setting_key,
)
from advmimo.experiments.subjects import TaskAndModel, named_model, open_subject, recorded_settings
from advmimo.experiments.training_run import default_model
from advmimo.experiments.withholding import any_private, without_paths
from advmimo.io.state_dicts import made_by
from advmimo.live import as_text
from advmimo.results.rows import Row
from advmimo.runtime.options import options_of
from advmimo.runtime.progress import Progress, silent
from advmimo.runtime.seeding import stream
from advmimo.tasks.protocol import Task
from advmimo.threats.units import TimesRms

DEFAULT_ATTACKS = ("random_sign", "fgsm", "mi_fgsm", "pgd")


def _attack_names(run: AttackRun, task: Task) -> list[str]:
    usual = (*DEFAULT_ATTACKS, *getattr(task, "further_attacks", ()))
    return list(dict.fromkeys(run.attacks or usual))


def budgets_of(run: AttackRun | CertifyRun, task: Task) -> list[float]:
    budgets = [task.threat_model.parse(eps, run.norm) for eps in run.eps or [task.default_eps]]
    # They could not be put in order, or on one axis.
    if len({isinstance(eps, TimesRms) for eps in budgets if eps}) > 1:
        raise InputError("give every --eps in dB, or none of them")
    return budgets


def described(
    evaluation: Evaluation, run: AttackRun | CertifyRun, subject: TaskAndModel, **resolved: Any
) -> Evaluation:
    """`evaluation`, with `run` among its settings; `resolved` is what its options came to."""
    withholds = not run.disclose and any_private(run.model_files)
    own = without_paths(subject.task, run.task_settings) if withholds else run.task_settings
    made = {
        "defenses": subject.info.get("defenses", []),
        "privacy": subject.info.get("privacy"),
        "command": command_line(run.command, {"task": run.task} | keyed(own) | run.changes()),
    }
    if "trained_against" in subject.info:
        made["trained_against"] = subject.info["trained_against"]
    left_open = {k: v for k, v in run.recorded().items() if k not in evaluation.settings}
    settings = evaluation.settings | left_open | made | resolved
    for name in asdict(subject.task.settings).keys() - recorded_settings(subject):
        del settings[setting_key(name)]
    return replace(evaluation, settings=as_text(settings), withholds=withholds)


def run_attacks(
    run: AttackRun, *, keep_inputs: bool = False, survey: bool = False, progress: Progress = silent
) -> Evaluation:
    """Attacks a model with each attack at each budget, as `advmimo attack` does.

    Args:
        run: The task, the model, the attacks and their budgets.
        keep_inputs: Keep the clean and the attacked inputs, for `save_inputs` and a report's maps.
        survey: With `keep_inputs`, let the task try further attackers, such as a transmitter at
            other places, so that its map has all that a report can draw. That takes longer.
        progress: Called as `progress(label, done, total)` while the job runs.

    Returns:
        An `Evaluation` with a run for each budget and attack, all on the same test inputs.

    Raises:
        InputError: A file cannot be read, or the model or an option does not suit the task.

    Example:
        >>> from advmimo.experiments import AttackRun, run_attacks
        >>> run = AttackRun(attacks=["random_sign", "pgd"], eps="30m", samples=10)
        >>> chance, pgd = run_attacks(run).rows  # on the default task's shipped networks
        >>> pgd["attack"], round(pgd["eps"], 3)
        ('pgd', 0.206)
        >>> pgd["success_rate"] > chance["success_rate"]
        True
    """
    run.check_classes()
    subject = open_subject(run.task, run.task_settings, run.model, run.model_class, run.eps)
    task = subject.task
    check_run(run, task)
    surrogate = named_model(task, "surrogate", run.surrogate, run.model_class)
    feasible_for = named_model(task, "model", run.feasible_for, run.model_class)
    is_mapped = survey and keep_inputs and (run.disclose or not any_private(run.model_files))
    evaluation = attack_model(
        run,
        task,
        subject.model_or_default(run.device, progress),
        surrogate=surrogate,
        feasible_for=feasible_for,
        undefended=_undefended(subject, run.device, progress),
        keep_inputs=keep_inputs,
        survey_at=budgets_of(run, task)[-1:] if is_mapped else (),
        progress=progress,
    )
    norm = evaluation.settings.get("norm", "linf")
    resolved = {"attacks": _attack_names(run, task), "eps": budgets_of(run, task), "norm": norm}
    return described(evaluation, run, subject, **resolved, **_attack_options(run, task))


def attack_model(run: AttackRun, task: Task, model: nn.Module, **options: Any) -> Evaluation:
    """`run` on models that are loaded and fit the task, with further `options` of `evaluate`."""
    _check_black_box(model, options.get("surrogate"))
    options |= {"samples": run.samples, "seed": run.seed, "device": run.device, "is_fitted": True}
    return evaluate(task, model, _plan(run, task), disclose=run.disclose, **options)


def check_run(run: AttackRun | CertifyRun, task: Task, is_smoothed: bool = False) -> None:
    """Fails before a model is trained, not after, if the run's options do not suit the task."""
    if isinstance(run, AttackRun):
        _plan(run, task)
    else:
        if not is_smoothed:
            check_can_bound(task.threat_model)
        budgets_of(run, task)


def _plan(run: AttackRun, task: Task) -> list[tuple[str, float, Attack]]:
    """Each attack at each budget, as `evaluate` takes them."""
    names, objective = _attack_names(run, task), task.training_setup.objective
    for name in names:
        if ATTACKS[name].needs_threshold and objective(torch.zeros(1, 1)).threshold is None:
            raise InputError(
                f"{name} needs a threshold, and the {task.name} task has none for this attacker"
            )
    norm = task.threat_model.norm_for(run.norm)
    options = _attack_options(run, task) | {"norm": norm, "backend": run.backend}
    budgets = budgets_of(run, task)

    def attack(name: str, eps: float) -> Attack:
        return make_attack(name, eps=eps, generator=stream(run.seed, name), **options)

    shared = {n: attack(n, max(budgets)) for n in names if ATTACKS[n].serves_smaller_budgets}
    return [(name, eps, shared.get(name) or attack(name, eps)) for eps in budgets for name in names]


def _check_black_box(model: nn.Module, surrogate: nn.Module | None) -> None:
    if surrogate is None or len(list(model.modules())) != len(list(surrogate.modules())):
        return
    ones, others = list(model.parameters()), list(surrogate.parameters())
    same = (torch.equal(one.cpu(), other.cpu()) for one, other in zip(ones, others, strict=True))
    if len(ones) == len(others) and all(same):
        raise InputError("the surrogate is the model itself, which is a white-box attack")


def _attack_options(run: AttackRun, task: Task) -> Row:
    """Those that are given, each of which an attack must have."""
    names, changes = _attack_names(run, task), run.changes()
    options = {
        each.field: changes[each.name]
        for each in options_of(AttackRun)
        if each.of_attack and each.name in changes
    }
    if run.step_size is not None:
        options["step_size"] = task.threat_model.parse(run.step_size, run.norm, "step size")
    for key in options:
        if not any(key in option_names(name) for name in names):
            raise InputError(f"{key.replace('_', ' ')} does not apply to {' or '.join(names)}")
    return options


def _undefended(subject: TaskAndModel, device: str, progress: Progress) -> nn.Module | None:
    """What a defended model is set beside."""
    if not subject.info.get("defenses"):
        return None
    if subject.model is not None and (added := subject.info.get("added_layers")) is not None:
        return unwrapped(subject.model, added)
    source = subject.task.model_source
    if subject.model is not None and not source.has_default_beside(subject.model):
        return None
    try:
        source.shipped(None)
        for factory in own_factories(subject.task, private=False):
            made_by(factory)
    except InputError:
        return None  # The task makes none, or has none for these settings and would train long.
    return default_model(subject.task, device=device, progress=progress)
