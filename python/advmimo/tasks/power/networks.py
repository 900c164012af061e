"""The two published architectures, and their loss."""

import copy
from itertools import pairwise

import torch
from torch import Tensor, nn

from advmimo.io.layers import build_layer, build_network
from advmimo.joint import Joint
from advmimo.tasks.power.settings import HIDDEN_WIDTHS, MAX_POWER_MW, System
from advmimo.tasks.power.symmetry import cell_order


def new_network(system: System, arch: str, generator: torch.Generator) -> nn.Sequential:
    """An untrained network for cell 0: `[n, 2 L K]` to K powers and their sum, in mW.

    It starts near equal power. The last layer is the frozen [I | 1] that adds the sum.
    """
    users = system.users
    widths = (system.input_width, *HIDDEN_WIDTHS[arch], users)
    layers: list[nn.Module] = []
    for depth, (inputs, outputs) in enumerate(pairwise(widths), start=2):
        weight = nn.init.xavier_uniform_(torch.empty(outputs, inputs), generator=generator)
        bias = torch.full((outputs,), MAX_POWER_MW / users if depth == len(widths) else 0.0)
        layers += [_linear(weight, bias), nn.ELU()]
    summing = torch.cat([torch.eye(users), torch.ones(1, users)])
    layers.append(_linear(summing, torch.zeros(users + 1)).requires_grad_(False))
    return build_network(layers)


def for_every_cell(network: nn.Module, system: System) -> Joint:
    """Cell 0's network, moved to each cell by reordering its inputs. Later layers are shared."""
    first, *rest = network.children()
    networks = []
    for cell in range(system.cells):
        moved = copy.deepcopy(first)
        assert isinstance(moved, nn.Linear)
        by_cell = moved.weight.detach().unflatten(1, (2, system.cells, system.users))
        by_cell[:, :, cell_order(system, cell)] = by_cell.clone()
        networks.append(nn.Sequential(moved, *rest))
    return Joint(networks)


def with_sum(powers_mw: Tensor) -> Tensor:
    """`[..., K]` to `[..., K + 1]`, the networks' target."""
    return torch.cat([powers_mw, powers_mw.sum(-1, keepdim=True)], -1)


def relative_squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    """`[rows]`: the published loss, mean(((output - target) / target)²)."""
    return (outputs / targets - 1).square().mean(-1)


def _linear(weight: Tensor, bias: Tensor) -> nn.Module:
    widths = {"in_features": weight.shape[1], "out_features": weight.shape[0]}
    return build_layer("linear", widths, {"weight": weight, "bias": bias})
