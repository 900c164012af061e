"""What a lie does to the exact solver, which tells the lie's harm from the network's."""

import torch
from torch import Tensor

from advmimo.runtime.progress import Progress
from advmimo.tasks.power.geometry import to_positions, wrapped_offsets
from advmimo.tasks.power.settings import Settings, System
from advmimo.tasks.power.simulation import optimal_powers

NEAREST_M = 20.0
"""The path loss law diverges at a base station, so the solver takes no lie nearer to one."""


def misled_powers(x: Tensor, lies: Tensor, settings: Settings, progress: Progress) -> Tensor:
    """`[n, cell, ue]` in mW: the optimum for gains that are simulated at the false positions.

    `x` is the truth, `[n, 2 L K]`. `lies` has that shape too, or is `[cell, n, 2 L K]`: each
    cell then solves for the lie that it hears, and keeps its own users' powers.
    """
    told = _believed(to_positions(lies, settings), to_positions(x, settings), settings)
    powers = optimal_powers(
        told.flatten(0, -4), settings.precoder, antennas=settings.antennas, progress=progress
    )
    if lies.ndim == x.ndim:
        return powers
    return torch.unflatten(powers, 0, (settings.cells, -1)).diagonal(dim1=0, dim2=2).mT


def _believed(told_m: Tensor, true_m: Tensor, system: System) -> Tensor:
    """`[..., cell, ue, xy]`, each moved out to `NEAREST_M`, or as far as the user truly is."""
    offsets = wrapped_offsets(told_m.flatten(0, -4), system).unflatten(0, told_m.shape[:-3])
    limit = wrapped_offsets(true_m, system).norm(dim=-1).clamp_max(NEAREST_M)
    angle = torch.atan2(offsets[..., 1], offsets[..., 0])
    outwards = torch.polar((limit - offsets.norm(dim=-1)).clamp_min(0), angle)
    return told_m + torch.view_as_real(outwards).sum(-4)
