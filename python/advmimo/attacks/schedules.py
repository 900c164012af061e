"""Searches whose step decays, which return their best point."""

import math

import torch
from torch import Tensor

from advmimo.attacks.problem import Problem
from advmimo.backends.dispatch import Run
from advmimo.backends.search import Schedule, Search
from advmimo.threats.region import Operand

_LAST_STEP_SHARE = 0.02
# Where a step's gradient is that of a few draws: the momentum's decay, and the first step's length
# in PGD's usual ones.
_NOISY_DECAY, _NOISY_FIRST_STEP = 0.5, 8.0


def decaying(steps: int, x: Tensor) -> Tensor:
    """Float32 `[steps]` on x's device: from 1 to nearly 0 along a half cosine."""
    angles = torch.arange(steps, dtype=torch.float32, device=x.device) * (math.pi / steps)
    return ((1 + angles.cos()) / 2).clamp_min(_LAST_STEP_SHARE)


def follow(problem: Problem, plan: Schedule, size: Operand, start: Tensor | None = None) -> Run:
    """With steps of `size` times the plan's scales. A row stops once it is surely broken."""
    early_stop = problem.has_threshold and not problem.is_random
    decay = _NOISY_DECAY if problem.is_random else None
    return problem.run(
        Search(problem.region, size, len(plan.scales), early_stop, start, decay, plan)
    )


def climb(problem: Problem, start: Tensor, steps: int, first_share: float = 1.0) -> Run:
    """From `start` `[models, n, d]`, with steps that decay from `first_share` of eps."""
    x = problem.region.centre
    plan = Schedule(decaying(steps, x) * first_share, x.new_empty(0, x.shape[1]))
    return follow(problem, plan, problem.region.eps, start)


def best_visited(problem: Problem, shares: Tensor, start: Tensor) -> Tensor:
    """`[models, n, d]`: each row's best of `start` and the points `shares` `[k, d]` of its box."""
    visits = -1 - torch.arange(len(shares), dtype=torch.float32, device=start.device)
    return follow(problem, Schedule(visits, shares), 0.0, start).outcome.points


def settling(search: Search) -> Search:
    """For noisy gradients, on which steps of one length would keep wandering."""
    x = search.region.centre
    if not search.steps:
        return search
    first = min(_NOISY_FIRST_STEP, search.steps)
    scales = decaying(search.steps, x.new_empty(0, device="cpu")) * first
    return search._replace(decay=_NOISY_DECAY, schedule=Schedule(scales, x[:0]))
