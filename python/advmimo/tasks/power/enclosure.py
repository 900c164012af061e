"""The power task's threats, in forms that the bounds take and that hold them."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from advmimo.models.joint import map_networks, wrapping_of
from advmimo.tasks.power.fading import fading_within
from advmimo.tasks.power.settings import Settings
from advmimo.tasks.power.threats import Offset
from advmimo.threats.threat import Threat


def enclosure(
    model: nn.Module, x: Tensor, threat: Threat, settings: Settings
) -> tuple[nn.Module, Tensor, Threat]:
    """A model, rows and a threat that reach every output which those given can reach."""
    if settings.lies_through_path_loss:
        least, most = fading_within(x, reach_of(x, threat), settings)
        box = Threat(eps=(most - least) / 2)
        return map_networks(model, _behind_path_loss), (least + most) / 2, box
    if isinstance(threat, Offset) and threat.stay_in_cell:
        # Where the offset would be clamped, the variable is limited instead.
        low, high = (side.double() * threat.stretch for side in threat.within_cells(x))
        return model, x, replace(threat, stay_in_cell=False, bounds=(low, high))
    return model, x, threat


def _behind_path_loss(network: nn.Module) -> nn.Module:
    parts = wrapping_of(network)
    assert parts is not None
    return parts.network


def reach_of(x: Tensor, threat: Threat) -> Tensor:
    """`[2 L K]`: how far each coordinate can move."""
    if isinstance(threat, Offset):
        return torch.tensor(2 * threat.spoofed).double() * threat.largest_eps / threat.stretch
    free = torch.ones(x.shape[1]) if threat.free is None else torch.as_tensor(threat.free)
    return threat.largest_eps * free.double()
