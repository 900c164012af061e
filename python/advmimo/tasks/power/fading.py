"""Large-scale fading as the networks' input, and the path loss that leads to it from positions."""

import math

import torch
from torch import Tensor, nn

from advmimo.tasks.power.channels import GAIN_AT_1M_DB, LOSS_A_DECADE_DB, path_gain_db
from advmimo.tasks.power.geometry import base_stations, to_positions, wrapped_offsets
from advmimo.tasks.power.settings import (
    CELL_WIDTH_M,
    FADING_CENTRE_DB,
    FADING_UNIT_DB,
    INPUT_UNIT_M,
    System,
)

# The law diverges at a base station, where a lie can put a user.
_NEAREST_M = 1.0
# Ten times what float32 can make `PathLoss` miss by: in an offset, and then in a gain.
_ROUNDING_M, _ROUNDING_DB = 0.005, 0.001


def fading_db(positions_m: Tensor, system: System) -> Tensor:
    """Gives the large-scale fading: the mean gain of each link, which follows from its length.

        β = -35.3 dB - 37.6 dB · log10(d / 1 m)

    Here d is the distance from a base station to a user, the shorter way round the wrapped area.
    There is no shadowing, and β is not divided by the noise.

    Args:
        positions_m: `[n, cell, ue, xy]` in metres.
        system: The system that the users are in.

    Returns:
        `[n, bs, cell, ue]` in dB: from each base station to each user.

    Example:
        >>> import torch
        >>> from advmimo.tasks import power
        >>> user = torch.tensor([[[[350.0, 250.0]]]])  # 100 m from the base station
        >>> round(power.fading_db(user, power.System(cells=1, users=1)).item(), 1)
        -110.5
    """
    return path_gain_db(wrapped_offsets(positions_m, system))


def fading_to_inputs(gains_db: Tensor) -> Tensor:
    """Scales large-scale fading as the networks of `inputs="fading"` take it.

    Args:
        gains_db: β, `[n, bs, cell, ue]` in dB, as from `fading_db`.

    Returns:
        `[n, L L K]`, float32: (β + 130 dB) / 10 dB, flattened in that order.
    """
    return ((gains_db - FADING_CENTRE_DB) / FADING_UNIT_DB).flatten(1).float()


def inputs_to_fading(inputs: Tensor, system: System) -> Tensor:
    """The inverse of `fading_to_inputs`: `[..., L L K]` to float64 `[..., bs, cell, ue]` in dB."""
    gains_db = inputs.double() * FADING_UNIT_DB + FADING_CENTRE_DB
    return torch.unflatten(gains_db, -1, (system.cells, system.cells, system.users))


def fading_within(x: Tensor, eps: Tensor, system: System) -> tuple[Tensor, Tensor]:
    """The least and the most `[n, L L K]` that `PathLoss` gives within `eps` `[2 L K]` of `x`."""
    offsets = wrapped_offsets(to_positions(x, system), system).abs()
    by_axis = torch.unflatten(eps.to(offsets), 0, (2, system.cells, system.users))
    reach = by_axis.movedim(0, -1) * INPUT_UNIT_M + _ROUNDING_M
    nearest = path_gain_db(offsets.new_tensor([_NEAREST_M]))
    least = path_gain_db(offsets + reach).minimum(nearest) - _ROUNDING_DB
    most = path_gain_db((offsets - reach).clamp_min(0)).minimum(nearest) + _ROUNDING_DB
    return fading_to_inputs(least), fading_to_inputs(most)


class PathLoss(nn.Module):
    """From the inputs for positions, `[n, 2 L K]`, to those for their fading, `[n, L L K]`.

    Its ops all have kernels, which rounding to the nearest copy of a base station would not.
    """

    centres_m: Tensor
    half_torus_m: Tensor

    def __init__(self, system: System) -> None:
        super().__init__()
        centres = base_stations(system)[None, :, None].expand(-1, -1, system.users, -1)
        offsets = wrapped_offsets(centres, system)[0].flatten(1, 2).movedim(-1, 0)
        half = torch.tensor(system.grid).view(2, 1, 1) * CELL_WIDTH_M / 2
        self.register_buffer("centres_m", offsets.float().contiguous())
        self.register_buffer("half_torus_m", half.float())
        self.cells = system.cells
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        moves = (x * INPUT_UNIT_M).unflatten(1, (2, 1, -1)).repeat(1, 1, self.cells, 1)
        offsets = (moves + self.centres_m).abs()
        nearest = (offsets - self.half_torus_m).abs() - self.half_torus_m
        logs: Tensor = nearest.square().sum(1).flatten(1).clamp(min=_NEAREST_M**2).log()
        slope = -LOSS_A_DECADE_DB / 2 / math.log(10) / FADING_UNIT_DB
        return logs * slope + (GAIN_AT_1M_DB - FADING_CENTRE_DB) / FADING_UNIT_DB
