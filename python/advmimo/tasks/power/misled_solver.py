"""What a lie does to the exact solver, which tells the lie's harm from the network's."""

import torch
from torch import Tensor

from advmimo.runtime.progress import Progress
from advmimo.tasks.power.fading import fading_db, inputs_to_fading
from advmimo.tasks.power.geometry import to_positions, wrapped_offsets
from advmimo.tasks.power.settings import Settings, System
from advmimo.tasks.power.simulation import optimal_powers

NEAREST_M = 20.0
"""The path loss law diverges at a base station, so the solver takes no lie nearer to one."""


def misled_powers(true_m: Tensor, lies: Tensor, settings: Settings, progress: Progress) -> Tensor:
    """`[n, cell, ue]` in mW: the optimum for the false positions, or false gains at true angles.

    `true_m` is `[n, cell, ue, xy]`. `lies` is `[n, width]`, or `[cell, n, width]`: each cell then
    solves for the lie that it hears, and keeps its own users' powers.
    """
    errors_db = None
    if settings.lies_about_gains:
        told = true_m.expand(*lies.shape[:-2], *true_m.shape)
        errors_db = (inputs_to_fading(lies, settings) - fading_db(true_m, settings)).flatten(0, -4)
    else:
        told = _believed(to_positions(lies, settings), true_m, settings)
    powers = optimal_powers(
        told.flatten(0, -4),
        settings.precoder,
        antennas=settings.antennas,
        shadowing_db=errors_db,
        progress=progress,
    )
    if lies.ndim == 2:
        return powers
    return torch.unflatten(powers, 0, (settings.cells, -1)).diagonal(dim1=0, dim2=2).mT


def _believed(told_m: Tensor, true_m: Tensor, system: System) -> Tensor:
    """`[..., cell, ue, xy]`, each moved out to `NEAREST_M`, or as far as the user truly is."""
    offsets = wrapped_offsets(told_m.flatten(0, -4), system).unflatten(0, told_m.shape[:-3])
    limit = wrapped_offsets(true_m, system).norm(dim=-1).clamp_max(NEAREST_M)
    angle = torch.atan2(offsets[..., 1], offsets[..., 0])
    outwards = torch.polar((limit - offsets.norm(dim=-1)).clamp_min(0), angle)
    return told_m + torch.view_as_real(outwards).sum(-4)
