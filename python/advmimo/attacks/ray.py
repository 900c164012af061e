"""How far a finished perturbation can be turned down before it fails."""

import torch
from torch import Tensor

from advmimo.attacks.problem import Problem
from advmimo.backends.search import Outcome, Search

_RUNGS = 16


def share_needed(problem: Problem, found: Outcome, bisections: int) -> Tensor:
    """Float64 `[models, n]`: from this share of its perturbation up, a broken row stays broken.

    It comes down from the top, so that a lucky success at some small share does not count.
    """
    centre = problem.region.centre

    def breaks(shares: Tensor) -> Tensor:
        start = centre + (found.points - centre) * shares[..., None].to(centre)
        return problem.run(Search(problem.region, start=start)).outcome.success

    high, going = torch.ones_like(found.value, dtype=torch.float64), found.success
    for _ in range(_RUNGS):
        going = going & breaks(high - going / _RUNGS)
        high = high - going / _RUNGS
        if not going.any():
            break
    low = (high - 1 / _RUNGS).clamp_min(0)
    for _ in range(bisections):
        middle = (low + high) / 2
        broken = breaks(middle)
        low, high = low.where(broken, middle), middle.where(broken, high)
    return high
