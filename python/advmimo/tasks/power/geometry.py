"""Where base stations and users are, and how positions become the networks' input."""

import torch
from torch import Tensor

from advmimo.tasks.power.settings import CELL_WIDTH_M, INPUT_UNIT_M, MIN_DISTANCE_M, System


def base_stations(system: System) -> Tensor:
    """`[cell, xy]` in metres, float64: the centre of each cell."""
    along_x, along_y = (torch.arange(n, dtype=torch.float64) for n in system.grid)
    return (torch.cartesian_prod(along_x, along_y) + 0.5) * CELL_WIDTH_M


def draw_positions(system: System, drops: int, generator: torch.Generator) -> Tensor:
    """`[drops, cell, ue, xy]` in metres, float64: uniform in the cell, 35 m or more from its BS."""
    offsets = torch.zeros(drops, system.cells, system.users, 2, dtype=torch.float64)
    while (too_near := offsets.norm(dim=-1) < MIN_DISTANCE_M).any():
        uniform = torch.rand(int(too_near.sum()), 2, generator=generator, dtype=torch.float64)
        offsets[too_near] = (uniform - 0.5) * CELL_WIDTH_M
    return offsets + base_stations(system)[:, None]


def wrapped_offsets(positions_m: Tensor, system: System) -> Tensor:
    """`[n, cell, ue, xy]` to `[n, bs, cell, ue, xy]`: metres from each BS's nearest copy."""
    torus_m = positions_m.new_tensor(system.grid) * CELL_WIDTH_M
    offsets = positions_m[:, None] - base_stations(system).to(positions_m)[:, None, None]
    return offsets - torus_m * torch.round(offsets / torus_m)


def to_inputs(positions_m: Tensor, system: System) -> Tensor:
    """`[n, cell, ue, xy]` in metres to float32 `[n, 2 L K]`: every x, then every y, z-scored."""
    offsets = positions_m - base_stations(system).to(positions_m)[:, None]
    return (offsets / INPUT_UNIT_M).movedim(-1, 1).flatten(1).float()


def to_positions(inputs: Tensor, system: System) -> Tensor:
    """The inverse of `to_inputs`: `[..., 2 L K]` to float64 `[..., cell, ue, xy]` in metres."""
    offsets = torch.unflatten(inputs.double(), -1, (2, system.cells, system.users)).movedim(-3, -1)
    return offsets * INPUT_UNIT_M + base_stations(system).to(offsets)[:, None]
