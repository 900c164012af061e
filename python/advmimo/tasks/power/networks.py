"""The two published architectures, and their loss."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from advmimo.graph.core import chain
from advmimo.graph.ops.activations import ELU
from advmimo.graph.ops.base import Op, Unsupported
from advmimo.graph.ops.dense import Linear
from advmimo.graph.storing import graph_of_layers
from advmimo.graph.twin import twin
from advmimo.graph.weights import affine, linear, random_linear
from advmimo.models.joint import Joint, Separate, wrapped
from advmimo.models.state import copied
from advmimo.models.widths import outputs_on
from advmimo.runtime.seeding import stream
from advmimo.tasks.power.settings import HIDDEN_WIDTHS, MAX_POWER_MW, System
from advmimo.tasks.power.symmetry import input_orders

# Powers depend on distances, which are even in the inputs. Units that start in ELU's nearly
# linear middle take tens of thousands of steps to find that out.
_FIRST_LAYER_SPREAD = 1.5
_PENALTY_WEIGHT = 0.3
_PENALTY_WIDTH = 0.002
_LEAST_POWER_MW = 0.01


def new_network(system: System, arch: str, generator: torch.Generator) -> nn.Module:
    """An untrained network for cell 0: `[n, 2 L K]` to K powers and their sum, in mW.

    The last trained layer works in units of equal power, Pmax / K, which suits an optimiser far
    better than mW; a frozen layer converts. The last layer is the frozen [I | 1] that adds the sum.
    """
    users = system.users
    ops: list[Op] = []
    for inputs, outputs in pairwise((system.input_width, *HIDDEN_WIDTHS[arch])):
        spread = math.sqrt(2 / (inputs + outputs)) if ops else _FIRST_LAYER_SPREAD / inputs**0.5
        ops += [random_linear(inputs, outputs, spread, generator), ELU()]
    head = random_linear(outputs, users, 1e-3, generator, bias=1.0)
    return twin(chain([*ops, head, _to_mw(users), ELU(), summing(users)]))


def summing(users: int) -> Linear:
    """The frozen [I | 1], which adds the powers' sum to them."""
    return _frozen(torch.cat([torch.eye(users), torch.ones(1, users)]))


def in_milliwatts(network: nn.Module, system: System) -> nn.Module:
    """An untrained network, followed by a fixed layer if its outputs are far from equal power.

    Weights would take most of a training to grow a hundredfold. Outputs that cannot be negative,
    as a softmax's, are only scaled. The layer has whole numbers, which come from no record.
    """
    if type(network) is Separate:
        return Separate(in_milliwatts(each, system) for each in network)
    rows = torch.randn(64, system.input_width, generator=stream(0, "units"), dtype=torch.float32)
    outputs, equal = outputs_on(network, rows), MAX_POWER_MW / system.users
    typical = float(outputs[:, : system.users].mean())
    if typical > equal / 4:
        return network
    if typical > 0 and (outputs >= 0).all():
        return wrapped(network, after=affine(scale=math.floor(equal / typical + 0.01)).module())
    shift = with_sum(torch.full((system.users,), math.floor(equal)))[: outputs.shape[1]]
    return wrapped(network, after=affine(scale=math.floor(equal), shift=shift).module())


def for_every_cell(network: nn.Module, system: System) -> Joint:
    """A network for each cell, which is cell 0's `network` with its inputs reordered.

    A first dense layer takes the order into its weights, so a trained `new_network` becomes the
    published architecture. Any other network gets a layer that does it.
    """
    orders = input_orders(system)
    match _published_ops(network, system):
        case [Linear(weight, bias), *rest]:
            trains = weight.requires_grad
            firsts = (linear(weight[:, each.argsort()], bias, trainable=trains) for each in orders)
            return Joint(
                copied(twin(chain([first, *rest], (system.input_width,)))) for first in firsts
            )
    like = next(network.parameters(), torch.empty(0, dtype=torch.float32)).real
    moves = (_frozen(torch.eye(len(order))[order]).module().to(like) for order in orders[1:])
    return Joint([network, *(wrapped(copied(network), before=move.eval()) for move in moves)])


def _published_ops(network: nn.Module, system: System) -> list[Op]:
    """With the conversion to mW folded into the layer before it; none, unless a plain chain."""
    try:
        graph = graph_of_layers(network, (system.input_width,))
    except Unsupported:
        return []
    tensors = [tensor for op in graph.ops for tensor in op.tensors().values()]
    is_plain = graph.is_chain and len(set(tensors)) == len(tensors)
    to_mw, ops = _to_mw(system.users).weight, list[Op]()
    for op in graph.ops if is_plain else ():
        match ops[-1:], op:
            case [Linear(weight, Tensor() as bias)], Linear(own) if own.equal(to_mw.to(own)):
                ops[-1] = linear(own @ weight, op.forward(bias))
            case _:
                ops.append(op)
    return ops


def with_sum(powers_mw: Tensor) -> Tensor:
    """`[..., K]` to `[..., K + 1]`, the networks' target."""
    return torch.cat([powers_mw, powers_mw.sum(-1, keepdim=True)], -1)


def relative_squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    """`[rows]`: the published loss, mean(((output - target) / target)²).

    A network may leave out the last target, which is the sum.
    """
    return (outputs / targets[..., : outputs.shape[-1]] - 1).square().flatten(1).mean(1)


def divergence(outputs: Tensor, targets: Tensor, users: int) -> Tensor:
    """`[rows]`: the generalised Kullback-Leibler divergence of the powers from the optimum's.

    It is for rows that are attacked in their SE, where a starved user costs the most. The published
    loss minds a surplus far more, and would teach the network to starve users whenever in doubt.
    """
    powers, optimum = outputs[..., :users].clamp_min(_LEAST_POWER_MW), targets[..., :users]
    each = torch.xlogy(optimum, optimum) - optimum * powers.log() - optimum + powers
    # At equal power it has the published loss's curvature.
    return 2 * users / MAX_POWER_MW * each.flatten(1).mean(1)


def excess_penalty(outputs: Tensor, users: int) -> Tensor:
    """`[rows]`: grows with the sum's excess over Pmax, from a little below it.

    The published loss on attacked rows would mostly teach the network to leave power unused.
    """
    excess = outputs[..., :users].sum(-1, keepdim=True) / MAX_POWER_MW - 1
    penalty = nn.functional.softplus(excess, beta=1 / _PENALTY_WIDTH)
    return _PENALTY_WEIGHT * penalty.flatten(1).mean(1)


def _to_mw(users: int) -> Linear:
    return _frozen(MAX_POWER_MW / users * torch.eye(users))


def _frozen(weight: Tensor) -> Linear:
    return linear(weight.float(), trainable=False)
