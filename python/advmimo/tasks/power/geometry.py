"""Where base stations and users are, and how positions become the networks' input."""

import torch
from torch import Tensor

from advmimo.tasks.power.settings import CELL_WIDTH_M, INPUT_UNIT_M, MIN_DISTANCE_M, System


def base_stations(system: System) -> Tensor:
    """`[cell, xy]` in metres, float64: the centre of each cell."""
    along_x, along_y = (torch.arange(n, dtype=torch.float64) for n in system.grid)
    return (torch.cartesian_prod(along_x, along_y) + 0.5) * CELL_WIDTH_M


def draw_positions(system: System, drops: int, generator: torch.Generator) -> Tensor:
    """Places users at random: uniformly in their cell, and 35 m or more from its base station.

    Args:
        system: The numbers of cells and users.
        drops: How many placings to draw.
        generator: The CPU generator to draw from.

    Returns:
        `[drops, cell, ue, xy]` in metres from the corner of the whole area, float64.

    Example:
        >>> import torch
        >>> from advmimo.tasks import power
        >>> power.draw_positions(power.System(), 3, torch.Generator().manual_seed(0)).shape
        torch.Size([3, 4, 5, 2])
    """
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
    """Turns positions into the networks' input.

    Each number is a user's offset from its own base station, over `INPUT_UNIT_M`. That is a
    z-score: over many drops it has mean 0 and deviation 1.

    Args:
        positions_m: `[n, cell, ue, xy]` in metres.
        system: The system that the users are in.

    Returns:
        `[n, 2 L K]`, float32: every user's x, cell by cell, and then every y.

    Example:
        >>> import torch
        >>> from advmimo.tasks import power
        >>> user = torch.tensor([[[[250 + power.INPUT_UNIT_M, 250]]]], dtype=torch.float64)
        >>> power.to_inputs(user, power.System(cells=1, users=1))
        tensor([[1., 0.]])
    """
    offsets = positions_m - base_stations(system).to(positions_m)[:, None]
    return (offsets / INPUT_UNIT_M).movedim(-1, 1).flatten(1).float()


def to_positions(inputs: Tensor, system: System) -> Tensor:
    """Turns the networks' input, such as an attack's `x_adv`, back into positions.

    Args:
        inputs: `[..., 2 L K]`, laid out as `to_inputs` gives it.
        system: The system that the users are in.

    Returns:
        `[..., cell, ue, xy]` in metres, float64.
    """
    offsets = torch.unflatten(inputs.double(), -1, (2, system.cells, system.users)).movedim(-3, -1)
    return offsets * INPUT_UNIT_M + base_stations(system).to(offsets)[:, None]
