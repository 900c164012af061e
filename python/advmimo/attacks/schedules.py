"""Searches whose step decays, which return their best point."""

import math

import torch
from torch import Tensor

from advmimo.attacks.base import Problem
from advmimo.backends.search import Operand, Schedule, Search

_LAST_STEP_SHARE = 0.02


def decaying(steps: int, x: Tensor) -> Tensor:
    """Float32 `[steps]` on x's device: from 1 to nearly 0 along a half cosine."""
    angles = torch.arange(steps, dtype=torch.float32, device=x.device) * (math.pi / steps)
    return ((1 + angles.cos()) / 2).clamp_min(_LAST_STEP_SHARE)


def scheduled_search(problem: Problem, schedule: Schedule, step_size: Operand, norm: str) -> Search:
    early_stop = problem.objectives[0].threshold is not None
    search = problem.search(norm, step_size, len(schedule.scales), early_stop)
    return search._replace(schedule=schedule)


def warm_search(problem: Problem, start: Tensor, scales: Tensor, norm: str) -> Search:
    """From `start` `[models, n, d]`, with steps of `scales` times eps."""
    schedule = Schedule(scales, problem.x.new_empty(0, problem.x.shape[1]))
    return scheduled_search(problem, schedule, problem.eps, norm)._replace(start=start)
