"""The two published architectures, and their loss."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from advmimo.io.layers import build_network, linear_layer, random_layer
from advmimo.models.joint import Joint
from advmimo.tasks.power.settings import HIDDEN_WIDTHS, MAX_POWER_MW, System
from advmimo.tasks.power.symmetry import cell_order

# Powers depend on distances, which are even in the inputs. Units that start in ELU's nearly
# linear middle take tens of thousands of steps to find that out.
_FIRST_LAYER_SPREAD = 1.5
_PENALTY_WEIGHT = 0.3
_PENALTY_WIDTH = 0.002


def new_network(system: System, arch: str, generator: torch.Generator) -> nn.Sequential:
    """An untrained network for cell 0: `[n, 2 L K]` to K powers and their sum, in mW.

    The last trained layer works in units of equal power, Pmax / K, which suits an optimiser far
    better than mW; a frozen layer converts. The last layer is the frozen [I | 1] that adds the sum.
    """
    users = system.users
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise((system.input_width, *HIDDEN_WIDTHS[arch])):
        spread = math.sqrt(2 / (inputs + outputs)) if layers else _FIRST_LAYER_SPREAD / inputs**0.5
        layers += [random_layer(inputs, outputs, spread, generator), nn.ELU()]
    head = random_layer(outputs, users, 1e-3, generator, bias=1.0)
    to_mw = _frozen(MAX_POWER_MW / users * torch.eye(users))
    summing = _frozen(torch.cat([torch.eye(users), torch.ones(1, users)]))
    return build_network([*layers, head, to_mw, nn.ELU(), summing])


def for_every_cell(network: nn.Module, system: System) -> Joint:
    """The published architecture for each cell, from a `new_network` that has been trained.

    A cell's network is cell 0's with its inputs reordered, so all share the later layers.
    """
    first, *rest = network.children()
    assert isinstance(first, nn.Linear)
    with torch.no_grad():
        head, to_mw = rest[-4:-2]
        if isinstance(head, nn.Linear) and isinstance(to_mw, nn.Linear):
            rest[-4:-2] = [linear_layer(to_mw(head.weight.T).T, to_mw(head.bias))]
        by_cell = first.weight.unflatten(1, (2, system.cells, system.users))
        moved = [by_cell[:, :, cell_order(system, cell).argsort()] for cell in range(system.cells)]
        firsts = [linear_layer(weight.flatten(1), first.bias) for weight in moved]
    return Joint(nn.Sequential(own, *rest) for own in firsts)


def with_sum(powers_mw: Tensor) -> Tensor:
    """`[..., K]` to `[..., K + 1]`, the networks' target."""
    return torch.cat([powers_mw, powers_mw.sum(-1, keepdim=True)], -1)


def relative_squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    """`[rows]`: the published loss, mean(((output - target) / target)²)."""
    return (outputs / targets - 1).square().mean(-1)


def excess_penalty(outputs: Tensor) -> Tensor:
    """`[rows]`: grows with the sum's excess over Pmax, from a little below it.

    The published loss on attacked rows would mostly teach the network to leave power unused.
    """
    excess = outputs[..., -1] / MAX_POWER_MW - 1
    return _PENALTY_WEIGHT * nn.functional.softplus(excess, beta=1 / _PENALTY_WIDTH)


def _frozen(weight: Tensor) -> nn.Module:
    return linear_layer(weight.float()).requires_grad_(False)
