"""The two published architectures, and their loss."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from advmimo.graph.core import chain
from advmimo.graph.ops.activations import ELU
from advmimo.graph.ops.base import Op, Unsupported
from advmimo.graph.ops.dense import Linear
from advmimo.graph.ops.layout import Reshape
from advmimo.graph.storing import graph_of_layers
from advmimo.graph.twin import twin
from advmimo.graph.weights import affine, linear, random_linear
from advmimo.models.joint import Joint, Separate, wrapped
from advmimo.models.state import copied
from advmimo.models.widths import outputs_on
from advmimo.runtime.seeding import stream
from advmimo.tasks.power.settings import HIDDEN_WIDTHS, MAX_POWER_MW, Settings
from advmimo.tasks.power.symmetry import input_orders

# Powers depend on distances, which are even in the inputs. Units that start in ELU's nearly
# linear middle take tens of thousands of steps to find that out.
_FIRST_LAYER_SPREAD = 1.5
_PENALTY_WEIGHT = 0.3
_PENALTY_WIDTH = 0.002
_LEAST_POWER_MW = 0.01


def new_network(settings: Settings, arch: str, generator: torch.Generator) -> nn.Module:
    """An untrained network, from a drop's inputs to K powers and their sum, in mW.

    It is cell 0's, or if central gives `[n, L, K + 1]`. The last trained layer works in units of
    equal power, Pmax / K, which suits an optimiser far better than mW; a frozen layer converts.
    The last dense layer is the frozen [I | 1] that adds the sum.
    """
    users, cells = settings.users, settings.cells if settings.central else 1
    ops: list[Op] = []
    for inputs, outputs in pairwise((settings.network_width, *HIDDEN_WIDTHS[arch])):
        is_even = not ops and not settings.takes_fading
        spread = _FIRST_LAYER_SPREAD / inputs**0.5 if is_even else math.sqrt(2 / (inputs + outputs))
        ops += [random_linear(inputs, outputs, spread, generator), ELU()]
    if settings.central and not settings.takes_fading:
        ops[0] = _one_user_a_unit(ops[0])
    head = random_linear(outputs, cells * users, 1e-3, generator, bias=1.0)
    ops += [head, _to_mw(users, cells), ELU(), summing(users, cells)]
    return twin(chain([*ops, Reshape((cells, users + 1))] if settings.central else ops))


def _one_user_a_unit(first: Op) -> Linear:
    """A central network needs every user's distance, and is slow to sort them out of a mixture."""
    assert isinstance(first, Linear)
    units, users = len(first.weight), first.weight.shape[1] // 2
    is_own = torch.arange(2 * users) % users == torch.arange(units)[:, None] % users
    return linear(first.weight * is_own * math.sqrt(users))


def summing(users: int, cells: int = 1) -> Linear:
    """The frozen [I | 1], which adds each cell's sum to its powers."""
    one = torch.cat([torch.eye(users), torch.ones(1, users)])
    return _frozen(torch.kron(torch.eye(cells), one))


def in_milliwatts(network: nn.Module, settings: Settings) -> nn.Module:
    """An untrained network, followed by a fixed layer if its outputs are far from equal power.

    Weights would take most of a training to grow a hundredfold. Outputs that cannot be negative,
    as a softmax's, are only scaled. The layer has whole numbers, which come from no record.
    """
    if type(network) is Separate:
        return Separate(in_milliwatts(each, settings) for each in network)
    rows = torch.randn(
        64, settings.network_width, generator=stream(0, "units"), dtype=torch.float32
    )
    outputs, equal = outputs_on(network, rows), MAX_POWER_MW / settings.users
    typical = float(outputs[..., : settings.users].mean())
    if typical > equal / 4:
        return network
    if typical > 0 and (outputs >= 0).all():
        return wrapped(network, after=affine(scale=math.floor(equal / typical + 0.01)).module())
    shift = with_sum(torch.full((settings.users,), math.floor(equal)))[: outputs.shape[-1]]
    return wrapped(network, after=affine(scale=math.floor(equal), shift=shift).module())


def for_every_cell(network: nn.Module, settings: Settings) -> Joint:
    """A network for each cell, which is cell 0's `network` with its inputs reordered.

    A first dense layer takes the order into its weights, so a trained `new_network` becomes the
    published architecture. Any other network gets a layer that does it.
    """
    orders = input_orders(settings)
    match _published_ops(network, settings):
        case [Linear(weight, bias), *rest]:
            trains = weight.requires_grad
            firsts = (linear(weight[:, each.argsort()], bias, trainable=trains) for each in orders)
            return Joint(
                copied(twin(chain([first, *rest], (settings.network_width,)))) for first in firsts
            )
    like = next(network.parameters(), torch.empty(0, dtype=torch.float32)).real
    moves = (_frozen(torch.eye(len(order))[order]).module().to(like) for order in orders[1:])
    return Joint([network, *(wrapped(copied(network), before=move.eval()) for move in moves)])


def _published_ops(network: nn.Module, settings: Settings) -> list[Op]:
    """With the conversion to mW folded into the layer before it; none, unless a plain chain."""
    try:
        graph = graph_of_layers(network, (settings.network_width,))
    except Unsupported:
        return []
    tensors = [tensor for op in graph.ops for tensor in op.tensors().values()]
    is_plain = graph.is_chain and len(set(tensors)) == len(tensors)
    to_mw, ops = _to_mw(settings.users).weight, list[Op]()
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


def _to_mw(users: int, cells: int = 1) -> Linear:
    return _frozen(MAX_POWER_MW / users * torch.eye(cells * users))


def _frozen(weight: Tensor) -> Linear:
    return linear(weight.float(), trainable=False)
