"""The whole-loop kernel as a torch operator, which `torch.compile` keeps in its graph.

Eager calls skip it: its first use loads torch's compiler, which takes seconds.
"""

from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from advmimo.backends import native
from advmimo.backends.layers import Activation, Layer, Network, ObjectiveKind
from advmimo.backends.lowering import Group
from advmimo.backends.search import Outcome, Schedule, Search


class _LoopCall(NamedTuple):
    """A search and its groups, in the flat lists that a torch operator can take."""

    x: Tensor
    start: Tensor | None
    operands: list[Tensor | None]
    """eps, low, high and step_size; where one is None, its entry in `constants` holds."""
    constants: list[float]
    steps: int
    decay: float | None
    early_stop: bool
    coarse_restarts: bool
    scales: Tensor | None
    restarts: Tensor | None
    # For each layer:
    weights: list[Tensor]
    biases: list[Tensor | None]
    activations: list[int]
    parameters: list[float]
    # For each network:
    input_shifts: list[Tensor | None]
    depths: list[int]
    # For each group:
    sizes: list[int]
    objectives: list[int]
    data: list[Tensor]
    thresholds: list[float]


def attack_loop(groups: Sequence[Group], search: Search) -> Outcome:
    """`native.attack_loop`, for use while compiling."""
    networks = [network for group in groups for network in group.networks]
    layers = [layer for network in networks for layer in network.layers]
    operands = (search.eps, search.low, search.high, search.step_size)
    call = _LoopCall(
        x=search.x,
        start=search.start,
        operands=[value if isinstance(value, Tensor) else None for value in operands],
        constants=[0.0 if isinstance(value, Tensor) else value for value in operands],
        steps=search.steps,
        decay=search.decay,
        early_stop=search.early_stop,
        coarse_restarts=search.schedule is not None and search.schedule.coarse_restarts,
        scales=None if search.schedule is None else search.schedule.scales,
        restarts=None if search.schedule is None else search.schedule.restarts,
        weights=[layer.weight for layer in layers],
        biases=[layer.bias for layer in layers],
        activations=[layer.activation.value for layer in layers],
        parameters=[layer.parameter for layer in layers],
        input_shifts=[network.input_shift for network in networks],
        depths=[len(network.layers) for network in networks],
        sizes=[len(group.networks) for group in groups],
        objectives=[group.objective.value for group in groups],
        data=[group.data for group in groups],
        thresholds=[group.threshold for group in groups],
    )
    with torch.no_grad():
        return Outcome(*torch.ops.advmimo.attack_loop(*call))


def _run(*fields: Any) -> Outcome:
    call = _LoopCall(*fields)
    kinds = map(Activation, call.activations)
    layers = map(Layer, call.weights, call.biases, kinds, call.parameters)
    networks = (
        Network(shift, list(islice(layers, depth)))
        for shift, depth in zip(call.input_shifts, call.depths, strict=True)
    )
    groups = [
        Group(list(islice(networks, size)), ObjectiveKind(kind), data, threshold)
        for size, kind, data, threshold in zip(
            call.sizes, call.objectives, call.data, call.thresholds, strict=True
        )
    ]
    eps, low, high, step_size = (
        constant if tensor is None else tensor
        for tensor, constant in zip(call.operands, call.constants, strict=True)
    )
    # An operator may not write over its arguments.
    start = None if call.start is None else call.start.clone()
    search = Search(
        call.x, start, eps, low, high, step_size, call.steps, call.decay, call.early_stop
    )
    if call.scales is not None and call.restarts is not None:
        search = search._replace(
            schedule=Schedule(call.scales, call.restarts, call.coarse_restarts)
        )
    return native.attack_loop(groups, search)


def _shapes(*fields: Any) -> Outcome:
    call = _LoopCall(*fields)
    return native.new_outcome(call.x, len(call.sizes))


_LIBRARY = torch.library.Library("advmimo", "DEF")
_LIBRARY.define(
    "attack_loop(Tensor x, Tensor? start, Tensor?[] operands, float[] constants, int steps, "
    "float? decay, bool early_stop, bool coarse_restarts, Tensor? scales, Tensor? restarts, "
    "Tensor[] weights, Tensor?[] biases, int[] activations, "
    "float[] parameters, Tensor?[] input_shifts, int[] depths, int[] sizes, int[] objectives, "
    "Tensor[] data, float[] thresholds) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
_LIBRARY.impl("attack_loop", _run, "CompositeExplicitAutograd")
_LIBRARY.impl("attack_loop", _shapes, "Meta")
