"""What certified training minimises, of all the powers that a bound allows."""

import torch
from torch import Tensor
from torch.nn import functional as F

from advmimo.tasks.power.networks import divergence
from advmimo.tasks.power.settings import MAX_POWER_MW, Settings
from advmimo.training.enclosure import OutputBounds

_PENALTY_WEIGHT = 1.0
_PENALTY_WIDTH = 0.002


def bounded_loss(settings: Settings, bounds: OutputBounds, targets: Tensor) -> Tensor:
    """`[rows]`: the excess of each cell's largest sum, or for an aim at SE the worst divergence."""
    users, centre = settings.users, bounds.centre
    if settings.aim != "budget":
        # It is convex in each power, so the worst is at an end.
        low, high = (
            divergence(end[..., :users].reshape(-1, 1), targets[..., :users].reshape(-1, 1), users)
            for end in bounds.ends()
        )
        return torch.maximum(low, high).view(len(centre), -1).mean(1)
    is_power = torch.arange(centre.shape[-1], device=centre.device) < users
    excess = bounds.most_sum(is_power.to(centre)) / MAX_POWER_MW - 1
    return _PENALTY_WEIGHT * F.softplus(excess, beta=1 / _PENALTY_WIDTH).flatten(1).mean(1)
