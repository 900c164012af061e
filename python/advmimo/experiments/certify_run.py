"""A verdict from both sides, for each budget: an attack first, then bounds on what survives."""

from dataclasses import replace
from typing import cast

from torch import nn

from advmimo.backends.dispatch import Backend
from advmimo.errors import InputError
from advmimo.experiments.attack_run import budgets_of, check_run, described
from advmimo.experiments.evaluation import Evaluation
from advmimo.experiments.harm_limits import harm_limits
from advmimo.experiments.smoothed_run import certify_smoothed
from advmimo.experiments.specification import CertifyRun
from advmimo.experiments.subjects import open_subject
from advmimo.experiments.verdicts import ATTACK, targets_of, verdicts
from advmimo.models.isolation import evaluating
from advmimo.models.noise import Smoothed
from advmimo.models.origin import is_private
from advmimo.results.metrics import plain
from advmimo.results.runs import Run
from advmimo.runtime.devices import resolve_device
from advmimo.runtime.interrupts import interruptible, stopping
from advmimo.runtime.progress import Progress, silent
from advmimo.tasks.protocol import Sampling, Task


def run_certify(
    run: CertifyRun, *, keep_inputs: bool = False, progress: Progress = silent
) -> Evaluation:
    """Proves what no attack within each budget can do, as `advmimo certify` does.

    An attack shows what can be broken, and bounds show what cannot. Inputs that neither settles
    within the time limit stay undecided. Where the harm has no threshold, the proof is a limit on
    it; for a smoothed model, a limit on its mean over the noise.

    Args:
        run: The task, the model, the budgets and the time limit.
        keep_inputs: Keep the clean inputs and the worst that were found, for `save_inputs` and a
            report's maps.
        progress: Called as `progress(label, done, total)` while the job runs.

    Returns:
        An `Evaluation` with a run for each budget, from the smallest. Where there is a threshold,
        `success_rate` is the share broken and `certified_rate` the share proven safe.

    Raises:
        InputError: The model or the threat has no bound, or an option does not suit the task.

    Example:
        >>> from advmimo.experiments import CertifyRun, run_certify
        >>> (row,) = run_certify(CertifyRun(eps="1mm", samples=2)).rows
        >>> row["success_rate"], row["certified_rate"]
        (0.0, 1.0)
    """
    run.check_classes()
    subject = open_subject(run.task, run.task_settings, run.model, run.model_class, run.eps)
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
    withholds, progress = not run.disclose and is_private(model), stopping(progress)
    sampling = Sampling(run.samples, run.seed, device, None, progress, withholds)
    with interruptible(), evaluating(model.to(device)):
        test_set = task.test_set(model, sampling)
        # The networks are taken apart here, and so not again by each call.
        whole = replace(test_set.threat, norm=test_set.threat.norm_for(run.norm), per_network=False)
        threats = [replace(whole, eps=eps) for eps in budgets]
        has_threshold = targets_of(test_set, model)[0][0].objective.threshold is not None
        levels = (verdicts if has_threshold else harm_limits)(
            test_set, model, threats, run.time_limit_s, cast(Backend, run.backend), progress
        )
        runs = [
            Run.of(ATTACK, eps, how, plain(threat.physical_eps()) | found, is_certificate=True)
            for eps, threat, (how, found, _) in zip(budgets, threats, levels, strict=True)
        ]
        kept = [each.x_adv for each in levels if keep_inputs]
        return Evaluation.of(task, test_set, sampling, runs, kept, threats)
