"""A verdict from both sides, for each budget: an attack first, then bounds on what survives."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from advmimo import certify
from advmimo.attacks.testbed import Findings
from advmimo.certify.networks import check_can_bound
from advmimo.errors import InputError
from advmimo.experiments.attack_run import budgets_of, check_run, described
from advmimo.experiments.evaluation import Evaluation, testbed_of
from advmimo.experiments.naming import make_attack, open_subject
from advmimo.experiments.smoothed_run import certify_smoothed
from advmimo.experiments.specification import CertifyRun
from advmimo.models.isolation import evaluating
from advmimo.models.noise import Smoothed
from advmimo.models.origin import origin_of
from advmimo.objectives import Objective
from advmimo.results.metrics import VALUE_BOUND, Measurements, plain
from advmimo.results.runs import Execution, Run
from advmimo.runtime.devices import resolve_device
from advmimo.runtime.progress import Progress, silent
from advmimo.tasks.protocol import Sampling, Task, TestSet
from advmimo.threats.threat import Threat

_ATTACK = "auto"
Pairs = list[tuple[Any, Objective]]


class _Level(NamedTuple):
    """What is known at one budget."""

    execution: Execution
    measurements: Measurements
    x_adv: Tensor


def run_certify(
    run: CertifyRun, *, keep_inputs: bool = False, progress: Progress = silent
) -> Evaluation:
    run.check_classes()
    subject = open_subject(run.task, run.task_settings, run.model, run.model_class)
    is_smoothed = isinstance(subject.model, Smoothed)
    if not is_smoothed and (run.confidence, run.draws) != (None, None):
        raise InputError("--confidence and --draws are for a model from --defense smoothing")
    check_run(run, subject.task, is_smoothed)
    task, budgets = subject.task, sorted(set(budgets_of(run, subject.task)))
    model = subject.model_or_default(run.device, progress)
    evaluation = certify_model(run, task, model, keep_inputs, progress)
    norm = task.threat_model.norm_for(run.norm)
    return described(evaluation, run, subject, eps=budgets, norm=norm)


def certify_model(
    run: CertifyRun,
    task: Task,
    model: nn.Module,
    keep_inputs: bool = False,
    progress: Progress = silent,
) -> Evaluation:
    if isinstance(model, Smoothed):
        return certify_smoothed(run, task, model, keep_inputs, progress)
    device, budgets = resolve_device(run.device), sorted(set(budgets_of(run, task)))
    withholds = not run.disclose and bool(origin_of(model).get("privacy"))
    sampling = Sampling(run.samples, run.seed, device, None, progress, withholds)
    with evaluating(model.to(device)):
        test_set = task.test_set(model, sampling)
        pairs = _pairs(test_set, model)[0]
        has_threshold = pairs[0][1].threshold is not None
        # Refuses a threat or a model that cannot be bounded before any time is spent on it.
        for network, _ in pairs:
            bounded, x, _ = _enclosed(test_set, network, test_set.x[:0], Threat(eps=0.0))
            certify.possible_choices(bounded, x, eps=0.0)
        # The networks are taken apart here, and so not again by each call.
        whole = replace(test_set.threat, norm=test_set.threat.norm_for(run.norm), per_network=False)
        check_can_bound(whole)
        threats = [replace(whole, eps=eps) for eps in budgets]
        levels = (_verdicts if has_threshold else _limits)(test_set, model, threats, run, progress)
        runs = [
            Run.of(_ATTACK, eps, how, plain(threat.physical_eps()) | found, is_certificate=True)
            for eps, threat, (how, found, _) in zip(budgets, threats, levels, strict=True)
        ]
        kept = [each.x_adv for each in levels if keep_inputs]
        return Evaluation.of(task, test_set, sampling, runs, kept)


def _enclosed(
    test_set: TestSet, network: Any, x: Tensor, threat: Threat
) -> tuple[Any, Tensor, Threat]:
    """What is bounded. A task's `enclosure` puts a box round layers that have no bound."""
    enclosure = getattr(test_set, "enclosure", None)
    return enclosure(network, x, threat) if enclosure else (network, x, threat)


def _pairs(test_set: TestSet, model: nn.Module) -> list[Pairs]:
    """For each aim: each network that gets a perturbation of its own, with its objective."""
    found = []
    for aim in test_set.aims(model):
        if aim.threat is not None and aim.threat is not test_set.threat:
            raise InputError("there is no bound for an aim that has a threat of its own")
        target, objective = test_set.threat.targets(aim.model), aim.objective
        networks = target if isinstance(target, Sequence) else [target]
        objectives = objective if isinstance(objective, Sequence) else [objective] * len(networks)
        found.append(list(zip(networks, objectives, strict=True)))
    return found


def _limits(
    test_set: TestSet, model: nn.Module, threats: list[Threat], run: CertifyRun, progress: Progress
) -> list[_Level]:
    """With no threshold there is no verdict, but a limit on the harm.

    A task that chooses among its outputs turns the possible choices into one. For any other, as
    for a regression, it is `value_bound`: what the objective's mean cannot pass.
    """
    x, pairs, levels = test_set.x, _pairs(test_set, model)[0], []
    testbed = testbed_of(test_set, model, progress)
    for threat in threats:
        eps = threat.largest_eps
        progress(f"Bounding at {eps:.3g}", 0, 1)
        possible = certify.possible_choices(model, x, threat=threat)
        proven = test_set.certified(possible) or _value_bound(pairs, x, threat)
        attack = make_attack(_ATTACK, eps=eps, norm=threat.norm, backend=run.backend)
        found = attack.evaluate(testbed, eps, f"Attacking at {eps:.3g}")
        measured, x_adv = test_set.measure(found)
        levels.append(_Level(found.execution, measured | proven, x_adv))
    return levels


def _value_bound(pairs: Pairs, x: Tensor, threat: Threat) -> Measurements:
    networks, objectives = zip(*pairs, strict=True)
    bound = certify.upper_bound(networks, x, objectives, threat=threat)
    if not bound.isfinite().all():
        raise InputError("there is no finite bound at so large an eps; float32 may overflow")
    return plain({VALUE_BOUND: float(bound.mean())})


def _verdicts(
    test_set: TestSet, model: nn.Module, threats: list[Threat], run: CertifyRun, progress: Progress
) -> list[_Level]:
    """A row stays broken at every larger budget, and stays safe at every smaller one.

    It is safe only if none of the aims' objectives can pass its threshold.
    """
    x, aims = test_set.x, _pairs(test_set, model)
    pairs = [pair for aim in aims for pair in aim]
    is_shared = not isinstance(test_set.threat.targets(test_set.aims(model)[0].model), Sequence)
    x_adv, further = torch.stack([x] * len(pairs)), test_set.aims(model)[0].further
    broken = torch.zeros(len(threats) + 1, *x_adv.shape[:2], dtype=torch.bool, device=x.device)
    levels = []
    for level, threat in enumerate(threats, start=1):
        progress("Attacking", level - 1, len(threats))
        broken[level] = broken[level - 1]
        for index, (network, objective) in enumerate(pairs):
            survivors = broken[level, index].logical_not().nonzero()[:, 0]
            attack = make_attack(_ATTACK, threat=threat.select(x, survivors), backend=run.backend)
            result = attack(network, x[survivors], objective.select(survivors))
            x_adv[index, survivors] = result.x_adv
            if result.success is not None:
                broken[level, index, survivors] = result.success
        if further:
            attack = make_attack(_ATTACK, threat=threat, backend=run.backend)
            for rows, worse, _ in attack.pressed_on(pairs[0][0], x, further, broken[level, 0]):
                x_adv[0, rows] = worse
        candidates = [each[0] if is_shared else each for each in x_adv.clone().chunk(len(aims))]
        how = Execution(result.backend, result.kernel, reason=result.reason)
        findings = Findings.of(
            candidates, replace(test_set.threat, eps=threat.eps, norm=threat.norm)
        )
        findings = findings._replace(ran_to_the_end=bool(further))
        levels.append(_Level(how, *test_set.measure(findings)))

    safe, deadline = broken[0].clone(), time.monotonic() + run.time_limit_s
    jobs = len(threats) * len(pairs)
    for done in range(jobs):
        progress("Bounding", done, jobs)
        level, index = len(threats) - done // len(pairs), done % len(pairs)
        network, objective = pairs[index]
        undecided = (~broken[level, index] & ~safe[index]).nonzero()[:, 0]
        # Larger budgets need more of the time, and come first; what a job leaves goes to the next.
        share = 1 / (len(pairs) - index + (level - 1) * len(pairs) / 3)
        threat = threats[level - 1].select(x, undecided)
        network, centres, threat = _enclosed(test_set, network, x[undecided], threat)
        limit = certify.upper_bound(
            network,
            centres,
            objective.select(undecided),
            threat=threat,
            time_limit_s=max(deadline - time.monotonic(), 0) * share,
        )
        threshold = math.inf if objective.threshold is None else objective.threshold
        safe[index, undecided] = limit.isfinite() & (limit <= threshold)
        if index == len(pairs) - 1:
            proven = test_set.certified(safe.unflatten(0, (len(aims), -1)).all(0))
            levels[level - 1].measurements.update(proven)
    return levels
