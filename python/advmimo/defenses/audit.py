"""Measuring privacy from outside: membership inference, and a lower bound on ε from one run."""

from dataclasses import replace

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from advmimo.defenses.per_record.gradients import clip_factors
from advmimo.defenses.privacy import GaussianMechanism
from advmimo.errors import InputError
from advmimo.models.isolation import evaluating
from advmimo.results.rows import Row
from advmimo.runtime.progress import Progress, silent
from advmimo.runtime.seeding import stream
from advmimo.training import Plan, Records, train

CANARIES = 5000
# The auditor guesses "in" for this many of the highest scores, and "out" for as many of the lowest.
GUESSES_EACH_WAY = 100
CONFIDENCE = 0.95
_OUTSIDER_SHARE = 0.2
_MOST_SCORED = 5000
# A canary's gradient over the clip norm, so that a clip that fails shows.
_CANARY_SIZE = 10.0


def audit(
    plan: Plan, *, seed: int = 0, device: torch.device | str = "cpu", progress: Progress = silent
) -> Row:
    """Trains on four fifths of the records, then tries to tell them from the other fifth."""
    count = len(plan.records.inputs)
    if count < 50:
        raise InputError(f"an audit needs 50 records or more, not {count}")
    generator = stream(seed, "audit")
    order, held = torch.randperm(count, generator=generator), int(_OUTSIDER_SHARE * count)
    plan, outsiders = plan.keeping(order[held:]), plan.records.select(order[:held])
    members, canaries = plan.records, None
    if isinstance(plan.privacy, GaussianMechanism):
        coins = torch.rand(CANARIES, generator=generator, dtype=torch.float32)
        canaries = _WithCanaries(plan.privacy, coins < 0.5)
        plan = replace(plan, privacy=canaries)
    train(plan, seed=seed, device=device, progress=progress)
    scored = slice(min(held, _MOST_SCORED))
    losses = [_losses(plan, records.select(scored), seed) for records in (members, outsiders)]
    row = {"records": count - held, **membership_inference(*losses)}
    return row | (canaries.verdict() if canaries else {})


def membership_inference(member_losses: Tensor, outsider_losses: Tensor) -> Row:
    """How well "a low loss means a member" works. An AUC of 0.5 is guessing."""
    members, outsiders = member_losses.cpu().numpy(), outsider_losses.cpu().numpy()
    pairs = len(members) * len(outsiders)
    test = stats.mannwhitneyu(outsiders, members, alternative="greater")
    return {
        "membership_auc": float(test.statistic / pairs),
        "membership_p_value": float(test.pvalue),
        "members_found_at_1_percent": float((members < np.quantile(outsiders, 0.01)).mean()),
    }


def epsilon_lower_bound(correct: int, guesses: int, canaries: int, delta: float) -> float:
    """The largest ε that so many correct guesses refute (Steinke, Nasr and Jagielski, 2023)."""

    def p_value(epsilon: float) -> float:
        right = stats.binom(guesses, 1 / (1 + np.exp(-epsilon)))
        gaps = np.arange(1, correct + 1)
        spill = (np.cumsum(right.pmf(correct - gaps)) / gaps).max(initial=0)
        return float(right.sf(correct - 1) + 2 * canaries * delta * spill)

    low, high = 0.0, 20.0
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (middle, high) if p_value(middle) < 1 - CONFIDENCE else (low, middle)
    return low


class _WithCanaries:
    """Further records, each in the data or not by a coin, whose gradient is one spare coordinate.

    They go through the mechanism's own sampling, clipping and noise, and the auditor sees every
    step: the strongest position that an attacker could have.
    """

    def __init__(self, mechanism: GaussianMechanism, included: Tensor) -> None:
        self._mechanism, self._included = mechanism, included
        self._scores = torch.zeros(len(included))
        self.sample, self.views = mechanism.sample, mechanism.views

    def start(self, plan: Plan) -> Row:
        self._account = self._mechanism.start(plan)
        return self._account

    def gradient(self, plan: Plan, views: Records) -> None:
        mechanism, norms = self._mechanism, torch.zeros_like(self._scores)
        mechanism.gradient(plan, views)
        norms[mechanism.sample(len(norms))] = _CANARY_SIZE * mechanism.clip_norm
        norms *= self._included
        self._scores += mechanism.noised(norms * clip_factors(norms, mechanism.clip_norm))

    def verdict(self) -> Row:
        ranked = self._included[self._scores.argsort()]
        correct = int(ranked[-GUESSES_EACH_WAY:].sum() + (~ranked[:GUESSES_EACH_WAY]).sum())
        guesses, delta = 2 * GUESSES_EACH_WAY, self._account["delta"]
        return {
            "epsilon": self._account["epsilon"],
            "delta": delta,
            "epsilon_lower_bound": epsilon_lower_bound(correct, guesses, len(ranked), delta),
            "canary_guesses": guesses,
            "canary_guesses_correct": correct,
        }


@torch.no_grad()
def _losses(plan: Plan, records: Records, seed: int) -> Tensor:
    device = next(plan.network.parameters()).device
    inputs, targets = plan.augment(records.to(device), stream(seed, "audit views", device=device))
    with evaluating(plan.network):
        return plan.loss(plan.network(inputs), targets)
