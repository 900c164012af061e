"""A verdict from both sides, for each budget: an attack first, then bounds on what survives."""

import math
import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import cast

import torch
from torch import Tensor, nn

from advmimo import attacks, certify
from advmimo.attacks.base import BudgetedAttack, is_list
from advmimo.backends.dispatch import Backend
from advmimo.backends.isolation import Model, evaluating
from advmimo.errors import InputError
from advmimo.experiments.attack_run import budgets_of, described
from advmimo.experiments.evaluation import Evaluation, gathered_inputs
from advmimo.experiments.naming import Subject, open_subject
from advmimo.experiments.running import Aim, Runner, within_threat
from advmimo.experiments.specification import CertifyRun, keyed
from advmimo.experiments.training_run import default_model
from advmimo.objectives import Objective
from advmimo.results.rows import Row
from advmimo.runtime.devices import resolve_device
from advmimo.runtime.progress import Progress, silent
from advmimo.tasks.protocol import Trial


def run_certify(
    run: CertifyRun, *, keep_inputs: bool = False, progress: Progress = silent
) -> Evaluation:
    subject = open_subject(run.task, run.task_settings, run.model, run.model_class)
    return certify_subject(subject, run, keep_inputs, progress)


def certify_subject(
    subject: Subject, run: CertifyRun, keep_inputs: bool = False, progress: Progress = silent
) -> Evaluation:
    device = resolve_device(run.device)
    task, budgets = subject.task, sorted(set(budgets_of(run, subject.task)))
    planned = [attacks.Auto(eps=eps, backend=cast(Backend, run.backend)) for eps in budgets]
    model = subject.model or default_model(task, device=device, progress=progress)
    with evaluating(model.to(device)):
        trial = task.trial(model, None, run.samples, run.seed, device, progress)
        # Refuses a model that cannot be bounded before any time is spent on it.
        certify.possible_choices(model, trial.x[:0], eps=0.0)
        if _pairs(trial, model, trial.objectives[0])[0][1].threshold is None:
            found, attacked = _limits(trial, model, planned, progress)
        else:
            found, attacked = _verdicts(trial, model, planned, run.time_limit_s, progress)
        inputs = gathered_inputs(trial, attacked) if keep_inputs else None
    rows = [
        {"attack": "auto", "eps": eps, **task.physical_eps(eps, "linf"), **row}
        for eps, row in zip(budgets, found, strict=True)
    ]
    settings = {"task": task.name, **keyed(asdict(task)), "samples": len(trial.x), "seed": run.seed}
    evaluation = Evaluation(task, settings | {"device": str(device)}, rows, inputs)
    return described(evaluation, run, subject, eps=budgets)


def _pairs(trial: Trial, model: nn.Module, aim: Aim) -> list[tuple[Model, Objective]]:
    """Each network that gets a perturbation of its own, with its objective."""
    target = trial.target(model)
    networks = cast(list[Model], list(target) if is_list(target) else [target])  # type: ignore[arg-type]
    objectives = aim if isinstance(aim, Sequence) else [aim] * len(networks)
    return list(zip(networks, objectives, strict=True))


def _limits(
    trial: Trial, model: nn.Module, planned: Sequence[attacks.Auto], progress: Progress
) -> tuple[list[Row], list[Tensor]]:
    """With no threshold there is no verdict, but a limit on the harm.

    A task that chooses among its outputs turns the possible choices into one. For any other, as
    for a regression, it is `value_bound`: what the objective's mean cannot pass.
    """
    runner, rows, attacked = Runner(trial, model, progress), [], []
    pairs = _pairs(trial, model, trial.objectives[0])
    for attack in planned:
        eps = cast(float, attack.eps)
        progress(f"Bounding at {eps:.3g}", 0, 1)
        limited = cast(BudgetedAttack, within_threat(attack, trial))
        possible = certify.possible_choices(model, trial.x, eps=limited.eps, bounds=limited.bounds)
        proven = trial.certified(possible) or _value_bound(pairs, trial.x, limited)
        candidates, facts = runner.candidates(attack, eps, f"Attacking at {eps:.3g}")
        metrics, x_adv = trial.metrics(candidates)
        rows.append(facts | metrics | proven)
        attacked.append(x_adv)
    return rows, attacked


def _value_bound(
    pairs: Sequence[tuple[Model, Objective]], x: Tensor, attack: BudgetedAttack
) -> Row:
    networks, objectives = zip(*pairs, strict=True)
    bound = certify.upper_bound(networks, x, objectives, eps=attack.eps, bounds=attack.bounds)
    if not bound.isfinite().all():
        raise InputError("there is no finite bound at so large an eps; float32 may overflow")
    return {"value_bound": float(bound.mean())}


def _verdicts(
    trial: Trial,
    model: nn.Module,
    planned: Sequence[attacks.Auto],
    time_limit_s: float,
    progress: Progress,
) -> tuple[list[Row], list[Tensor]]:
    """A row stays broken at every larger budget, and stays safe at every smaller one.

    It is safe only if none of the trial's objectives can pass its threshold.
    """
    x, aims = trial.x, len(trial.objectives)
    pairs = [pair for aim in trial.objectives for pair in _pairs(trial, model, aim)]
    is_shared = not is_list(trial.target(model))
    limited = [cast(BudgetedAttack, within_threat(attack, trial)) for attack in planned]
    x_adv = torch.stack([x] * len(pairs))
    broken = torch.zeros(len(planned) + 1, *x_adv.shape[:2], dtype=torch.bool, device=x.device)
    rows, attacked = [], []
    for level, attack in enumerate(limited, start=1):
        progress("Attacking", level - 1, len(planned))
        broken[level] = broken[level - 1]
        for index, (network, objective) in enumerate(pairs):
            survivors = broken[level, index].logical_not().nonzero()[:, 0]
            result = attack(network, x[survivors], objective.select(survivors))
            x_adv[index, survivors] = result.x_adv
            if result.success is not None:
                broken[level, index, survivors] = result.success
        candidates = [each[0] if is_shared else each for each in x_adv.clone().chunk(aims)]
        metrics, worst = trial.metrics(candidates)
        attacked.append(worst)
        rows.append({"backend": result.backend, "kernel": result.kernel} | metrics)

    safe, deadline = broken[0].clone(), time.monotonic() + time_limit_s
    jobs = len(planned) * len(pairs)
    for done in range(jobs):
        progress("Bounding", done, jobs)
        level, index = len(planned) - done // len(pairs), done % len(pairs)
        attack, (network, objective) = limited[level - 1], pairs[index]
        undecided = (~broken[level, index] & ~safe[index]).nonzero()[:, 0]
        # Larger budgets need more of the time, and come first; what a job leaves goes to the next.
        share = 1 / (len(pairs) - index + (level - 1) * len(pairs) / 3)
        limit = certify.upper_bound(
            network,
            x[undecided],
            objective.select(undecided),
            eps=attack.eps,
            bounds=attack.bounds,
            time_limit_s=max(deadline - time.monotonic(), 0) * share,
        )
        threshold = math.inf if objective.threshold is None else objective.threshold
        safe[index, undecided] = limit.isfinite() & (limit <= threshold)
        if index == len(pairs) - 1:
            rows[level - 1] |= trial.certified(safe.unflatten(0, (aims, -1)).all(0))
    return rows, attacked
