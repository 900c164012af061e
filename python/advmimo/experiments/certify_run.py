"""A verdict from both sides, for each budget: an attack first, then bounds on what survives."""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import ClassVar, cast

import torch
from torch import Tensor, nn

from advmimo import attacks, certify
from advmimo.attacks.base import BudgetedAttack
from advmimo.backends.dispatch import Backend
from advmimo.backends.isolation import Model, evaluating
from advmimo.devices import resolve_device
from advmimo.errors import check_count, check_non_negative
from advmimo.experiments.attack_run import ModelRun
from advmimo.experiments.evaluation import MAX_SAMPLES, Evaluation, gathered_inputs
from advmimo.experiments.naming import Subject, open_subject
from advmimo.experiments.running import Runner, within_threat
from advmimo.experiments.training_run import default_model
from advmimo.progress import Progress, silent
from advmimo.protocols import Objective, Row, Trial


@dataclass(frozen=True, kw_only=True)
class CertifyRun(ModelRun):
    time_limit_s: float = 60.0
    """For the tighter bounds, over all budgets."""
    command: ClassVar[str] = "certify"


def run_certify(
    run: CertifyRun, *, keep_inputs: bool = False, progress: Progress = silent
) -> Evaluation:
    subject = open_subject(run.task, run.task_settings, run.model, run.model_class)
    return certify_subject(subject, run, keep_inputs, progress)


def certify_subject(
    subject: Subject, run: CertifyRun, keep_inputs: bool = False, progress: Progress = silent
) -> Evaluation:
    check_non_negative("the time limit", run.time_limit_s)
    if run.samples is not None:
        check_count("samples", run.samples, most=MAX_SAMPLES)
    device = resolve_device(run.device)
    task, budgets = subject.task, sorted(set(run.budgets(subject.task)))
    planned = [attacks.Auto(eps=eps, backend=cast(Backend, run.backend)) for eps in budgets]
    model = subject.model or default_model(task, device=device, progress=progress)
    with evaluating(model.to(device)):
        trial = task.trial(model, None, run.samples, run.seed, device, progress)
        # Refuses a model that cannot be bounded before any time is spent on it.
        certify.possible_choices(model, trial.x[:0], eps=0.0)
        aim = trial.objectives[0]
        if isinstance(aim, Sequence) or aim.threshold is None:
            found, attacked = _floors(trial, model, planned, progress)
        else:
            found, attacked = _verdicts(trial, model, aim, planned, run.time_limit_s, progress)
        inputs = gathered_inputs(trial, attacked) if keep_inputs else None
    rows = [
        {"attack": "auto", "eps": eps, **task.physical_eps(eps, "linf"), **row}
        for eps, row in zip(budgets, found, strict=True)
    ]
    settings = {"task": task.name, **asdict(task), "samples": len(trial.x), "seed": run.seed}
    evaluation = Evaluation(task, settings | {"device": str(device)}, rows, inputs)
    return run.described(evaluation, subject, eps=budgets, time_limit_s=run.time_limit_s)


def _floors(
    trial: Trial, model: nn.Module, planned: Sequence[attacks.Auto], progress: Progress
) -> tuple[list[Row], list[Tensor]]:
    """With no threshold there is no verdict, so the task turns possible choices into a floor."""
    runner, rows, attacked = Runner(trial, model, progress), [], []
    for attack in planned:
        eps = cast(float, attack.eps)
        candidates, facts = runner.candidates(attack, eps, f"Attacking at {eps:.3g}")
        progress(f"Bounding at {eps:.3g}", 0, 1)
        limited = cast(BudgetedAttack, within_threat(attack, trial))
        possible = certify.possible_choices(model, trial.x, eps=limited.eps, bounds=limited.bounds)
        metrics, x_adv = trial.metrics(candidates)
        rows.append(facts | metrics | trial.certified(possible))
        attacked.append(x_adv)
    return rows, attacked


def _verdicts(
    trial: Trial,
    model: nn.Module,
    objective: Objective,
    planned: Sequence[attacks.Auto],
    time_limit_s: float,
    progress: Progress,
) -> tuple[list[Row], list[Tensor]]:
    """A row stays broken at every larger budget, and stays safe at every smaller one."""
    target, x = trial.target(model), trial.x
    networks = cast(list[Model], target if isinstance(target, list) else [target])
    limited = [cast(BudgetedAttack, within_threat(attack, trial)) for attack in planned]
    x_adv = torch.stack([x] * len(networks))
    broken = torch.zeros(len(planned) + 1, *x_adv.shape[:2], dtype=torch.bool, device=x.device)
    rows, attacked = [], []
    for level, attack in enumerate(limited, start=1):
        progress("Attacking", level - 1, len(planned))
        broken[level] = broken[level - 1]
        for index, network in enumerate(networks):
            survivors = broken[level, index].logical_not().nonzero()[:, 0]
            result = attack(network, x[survivors], objective.select(survivors))
            x_adv[index, survivors], broken[level, index, survivors] = (
                result.x_adv,
                cast(Tensor, result.success),
            )
        attacked.append((x_adv if isinstance(target, list) else x_adv[0]).clone())
        metrics, _ = trial.metrics(attacked[-1:])
        rows.append({"backend": result.backend, "kernel": result.kernel} | metrics)

    safe, jobs, deadline = (
        broken[0].clone(),
        len(planned) * len(networks),
        time.monotonic() + time_limit_s,
    )
    for done in range(jobs):
        progress("Bounding", done, jobs)
        level, index = len(planned) - done // len(networks), done % len(networks)
        attack, undecided = (
            limited[level - 1],
            (~broken[level, index] & ~safe[index]).nonzero()[:, 0],
        )
        # Larger budgets need more of the time, and come first; what a job leaves goes to the next.
        share = 1 / (len(networks) - index + (level - 1) * len(networks) / 3)
        limit = certify.upper_bound(
            networks[index],
            x[undecided],
            objective.select(undecided),
            eps=attack.eps,
            bounds=attack.bounds,
            time_limit_s=max(deadline - time.monotonic(), 0) * share,
        )
        safe[index, undecided] = limit <= cast(float, objective.threshold)
        if index == len(networks) - 1:
            rows[level - 1] |= trial.certified(safe)
    return rows, attacked
