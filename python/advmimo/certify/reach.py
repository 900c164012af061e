"""How far a threat can move a model's input, in L2."""

import math

import torch
from torch import Tensor

from advmimo.errors import InputError
from advmimo.threats.baseband import Baseband
from advmimo.threats.channels import TimeShift, UnknownPhase
from advmimo.threats.region import region_around
from advmimo.threats.relative import real_numbers
from advmimo.threats.threat import Threat


def l2_reach(threat: Threat, x: Tensor) -> Tensor:
    """Float64 `[n]`: the radius of a ball about each row of `x` that holds all the threat can do.

    A box of d features and half-width eps has the radius eps √d, or less within its bounds.
    """
    region = region_around(x, threat)
    centre = region.centre.double()
    eps = torch.zeros_like(centre) + region.eps
    room = torch.maximum(region.high - centre, centre - region.low).clamp_min(0)
    radius: Tensor = torch.minimum(eps, room).norm(dim=1)
    if region.norm == "l2":
        radius = torch.minimum(radius, eps.amax(1))
    return radius if threat.is_plain else radius * _gain(threat, x)


def _gain(threat: Threat, x: Tensor) -> Tensor:
    """`[n]`: by how much the threat's map lengthens its variable, whatever the draw."""
    if type(threat) is not Baseband or not all(
        type(each) in (UnknownPhase, TimeShift) for each in threat.stages
    ):
        raise InputError(
            "smoothing needs a limit on the change to the model's input, and none is known for "
            f"{threat.variable_name}; a transmitter has one if its channel only turns and shifts it"
        )
    if threat.relative:
        norms: Tensor = real_numbers(x).double().norm(dim=1)
        return norms
    antennas = math.prod(real_numbers(x).shape[1:]) // math.prod(threat.variable(x).shape[1:])
    return torch.full((len(x),), math.sqrt(antennas), dtype=torch.float64, device=x.device)
