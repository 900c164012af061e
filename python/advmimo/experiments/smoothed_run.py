"""A smoothed model from both sides, for each budget: an attack, and a bound on its mean score."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from statistics import fmean

import torch
from torch import Tensor

from advmimo.attacks.problem import make_problem
from advmimo.certify.smoothing import check_sampling, mean_ceiling, noisy_values
from advmimo.errors import InputError
from advmimo.experiments.attack_run import budgets_of
from advmimo.experiments.evaluation import Evaluation, testbed_of
from advmimo.experiments.named_attacks import make_attack
from advmimo.experiments.smoothed_test_set import SmoothedTestSet
from advmimo.experiments.specification import CertifyRun
from advmimo.models.isolation import evaluating
from advmimo.models.noise import Smoothed
from advmimo.models.origin import is_private
from advmimo.results import smoothed
from advmimo.results.metrics import CLEAN, plain
from advmimo.results.runs import Run
from advmimo.results.smoothed import ExpectedBound
from advmimo.runtime.devices import resolve_device
from advmimo.runtime.interrupts import interruptible, stopping
from advmimo.runtime.progress import Progress
from advmimo.runtime.seeding import global_generator_at, stream
from advmimo.tasks.expectation import Expectation, share_broken
from advmimo.tasks.optional_members import OptionalMembers
from advmimo.tasks.protocol import Sampling, Task
from advmimo.threats.threat import Threat

DEFAULT_CONFIDENCE = 0.999
_ATTACK, _ATTACK_STEPS = "pgd", 20
# By default the draws of all rows come to the first, within the limits for a row.
_DRAWS_IN_ALL, _DRAWS_A_ROW = 300_000, (200, 10_000)
_MOST_VALUES = 10**8


def certify_smoothed(
    run: CertifyRun, task: Task, model: Smoothed, keep_inputs: bool, progress: Progress
) -> Evaluation:
    device, budgets = resolve_device(run.device), sorted(set(budgets_of(run, task)))
    confidence = DEFAULT_CONFIDENCE if run.confidence is None else run.confidence
    check_sampling(run.draws or 2, confidence, "draws")
    withholds = not run.disclose and is_private(model)
    sampling = Sampling(run.samples, run.seed, device, None, stopping(progress), withholds)
    with interruptible(), evaluating(model.to(device)):
        test_set = SmoothedTestSet(task, model, sampling)
        x, norm = test_set.x, test_set.threat.norm_for(run.norm)
        threats = [replace(test_set.threat, eps=eps, norm=norm) for eps in budgets]
        expected = _expectation(test_set, model)
        reaches = [expected.reach(threat, x) for threat in threats]
        scores = _Scores(expected, model.noise, test_set.threat, run, sampling)
        draws = run.draws or _default_draws(len(x))
        clean = scores.at(expected.x, draws, "noise of the bound")
        bounds = scores.bounds(clean, reaches, 1 - confidence)

        testbed, runs, kept = testbed_of(test_set, model, sampling.progress), [], []
        column = ExpectedBound(expected.metric, expected.is_floor).column
        for eps, reach, bound in zip(budgets, reaches, bounds, strict=True):
            options = {"steps": _ATTACK_STEPS, "generator": stream(run.seed, _ATTACK)}
            attack = make_attack(_ATTACK, eps=eps, norm=norm, backend=run.backend, **options)
            with global_generator_at(run.seed, x.device):
                findings = attack.evaluate(testbed, eps, f"Attacking at {eps:.3g}")
            found, x_adv = test_set.measure(findings)
            if expected.metric not in found:
                attacked = scores.at(x_adv, smoothed.SCORING_DRAWS, "noise that is scored")
                found |= plain({expected.metric: _mean(attacked)})
            facts = {
                CLEAN.of(expected.metric): _mean(clean),
                column: bound,
                smoothed.CONFIDENCE: confidence,
                smoothed.DRAWS: draws,
                # For a budget in dB it would tell the records' scale.
                smoothed.REACH: None if withholds else float(reach.mean()),
            }
            # The test set's own clean score is on the draws of the attacked one.
            found = plain(findings.threat.physical_eps()) | plain(facts) | found
            runs.append(Run.of(_ATTACK, eps, findings.execution, found, is_certificate=True))
            kept += [x_adv] * keep_inputs
        return Evaluation.of(task, test_set, sampling, runs, kept, threats)


def _expectation(test_set: SmoothedTestSet, model: Smoothed) -> Expectation:
    own = test_set.own
    if expectation := OptionalMembers.of(own).expectation:
        return expectation(model.network)
    return share_broken(own.aims(model.network), own.threat, own.x)


def _default_draws(rows: int) -> int:
    least, most = _DRAWS_A_ROW
    return min(max(math.ceil(_DRAWS_IN_ALL / rows), least), most)


def _mean(scores: Sequence[Tensor]) -> float:
    return fmean(float(each.double().mean()) for each in scores)


class _Scores:
    """An expectation's scores under noise, `[n, draws]` for each of its parts."""

    def __init__(
        self, expected: Expectation, noise: float, threat: Threat, run: CertifyRun, how: Sampling
    ) -> None:
        self._expected, self._noise, self._run, self._how = expected, noise, run, how
        self._unmoved = Threat(eps=0.0, fixed_inputs=threat.fixed_inputs)

    @torch.no_grad()
    def at(self, x: Tensor, draws: int, purpose: str) -> list[Tensor]:
        if len(x) * draws * len(self._expected.parts) > _MOST_VALUES:
            raise InputError(
                f"{draws:,} draws for each of {len(x):,} inputs are too many to hold; lower "
                "--draws or --samples"
            )
        generator, scores = stream(self._run.seed, purpose, device=x.device), []
        for network, objective in self._expected.parts:
            problem = make_problem(network, x, objective, self._unmoved, self._run.backend)  # type: ignore[arg-type]
            values = noisy_values(problem, self._noise, draws, generator, self._how.progress)
            scores.append(values.where(~values.isnan(), self._expected.worst))
        return scores

    def bounds(self, clean: Sequence[Tensor], reaches: list[Tensor], risk: float) -> list[float]:
        """For budgets in rising order. Each part at each budget takes an equal share of `risk`."""
        sign, share = -1 if self._expected.is_floor else 1, risk / (len(clean) * len(reaches))
        limits = -math.inf, sign * self._expected.worst
        ceilings = [
            fmean(mean_ceiling(sign * each, reach / self._noise, limits, share) for each in clean)
            for reach in reaches
        ]
        # What holds for a budget holds for the smaller ones.
        return [sign * each + 0.0 for each in accumulate(reversed(ceilings), min)][::-1]
