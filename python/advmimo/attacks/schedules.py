"""Searches whose step decays, which return their best point."""

import math

import torch
from torch import Tensor

from advmimo.attacks.problem import Problem
from advmimo.backends.search import Schedule, Search
from advmimo.threats.region import Operand

_LAST_STEP_SHARE = 0.02


def decaying(steps: int, x: Tensor) -> Tensor:
    """Float32 `[steps]` on x's device: from 1 to nearly 0 along a half cosine."""
    angles = torch.arange(steps, dtype=torch.float32, device=x.device) * (math.pi / steps)
    return ((1 + angles.cos()) / 2).clamp_min(_LAST_STEP_SHARE)


def scheduled_search(problem: Problem, schedule: Schedule, step_size: Operand) -> Search:
    early_stop = problem.objectives[0].threshold is not None
    search = problem.search(step_size, len(schedule.scales), early_stop)
    return search._replace(schedule=schedule)


def warm_search(problem: Problem, start: Tensor, scales: Tensor) -> Search:
    """From `start` `[models, n, d]`, with steps of `scales` times eps."""
    centre, eps = problem.region.centre, problem.region.eps
    schedule = Schedule(scales, centre.new_empty(0, centre.shape[1]))
    return scheduled_search(problem, schedule, eps)._replace(start=start)
