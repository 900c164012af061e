"""From modules and objectives to what the whole-loop kernel runs, if that is the same function."""

import functools
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from advmimo.backends import extensions
from advmimo.backends.extensions import constant_when_compiled, has_cpu_kernels
from advmimo.backends.program.choice import programs_of
from advmimo.backends.program.compiled import Program
from advmimo.graph.core import Graph
from advmimo.graph.folding import dense_layers, fold
from advmimo.graph.logits import without_softmax
from advmimo.graph.ops.activations import Exp, Log, Reciprocal, Sqrt
from advmimo.graph.ops.base import Shape, Unsupported
from advmimo.graph.ops.convolution import Filters
from advmimo.graph.ops.dense import Dense, Linear
from advmimo.graph.reading import graphs_of, plain_layers
from advmimo.models.isolation import Model, eager, weight_dtype
from advmimo.models.joint import Joint
from advmimo.objectives import (
    ChoiceCost,
    CrossEntropy,
    LabelObjective,
    Margin,
    Objective,
    SquaredError,
    SumAbove,
    takes_logits,
)

_MAY_NOT_BE_FINITE = (Exp, Log, Reciprocal, Sqrt)
_PLAIN_ENDS = {int, type(None)}
# In the order of `Objective` in csrc/common/job.h.
_OBJECTIVES = (SumAbove, SquaredError, ChoiceCost, CrossEntropy, Margin)
_TARGETED_MARGIN = len(_OBJECTIVES)


class NoProgram(Unsupported):
    """The fault is a model's, so the pass kernel would refuse it too."""


class Group(NamedTuple):
    """Networks that meet one perturbation, and what it is to maximise."""

    networks: list[list[Dense]] | list[Program]
    """The layers of each one's folded graph, or else its program."""
    objective: int
    data: Tensor
    """The weight, target or cost of each output, or its network's label:
    `[n or 1, networks * outputs or 1]`."""
    threshold: float


def lower_groups(
    models: Sequence[Model],
    objectives: Sequence[Objective],
    x: Tensor,
    row_shape: Shape,
    only_if_faster: bool = True,
) -> list[Group]:
    """All of dense layers, or all of programs, for the flat rows `x`.

    Raises `Unsupported`, with the reason, if the whole-loop kernel cannot run them.
    """
    for objective in objectives:
        if type(objective) not in _OBJECTIVES:
            raise Unsupported("the objective is not a built-in one")
    pairs, device = list(zip(models, objectives, strict=True)), x.device
    if all(plain := [plain_layers(model, row_shape, device) for model in models]):
        return [
            _dense_group(*pair, [layers or []], x)
            for pair, layers in zip(pairs, plain, strict=True)
        ]
    try:
        graphs = [scored_graphs(*pair, (x.shape[0], *row_shape), x) for pair in pairs]
    except Unsupported as error:
        raise NoProgram(str(error)) from error
    try:
        return [
            _dense_group(*pair, [_folded_layers(graph, device) for graph in own], x)
            for pair, own in zip(pairs, graphs, strict=True)
        ]
    except Unsupported:
        if not has_cpu_kernels(device):
            raise
    try:
        programs = [eager(programs_of)(own, only_if_faster) for own in graphs]
    except Unsupported as error:
        raise NoProgram(str(error)) from error
    return [
        _group(*pair, networks, own[0].shape(), x)
        for pair, networks, own in zip(pairs, programs, graphs, strict=True)
    ]


def scored_graphs(model: Model, objective: Objective, shape: Shape, x: Tensor) -> list[Graph]:
    """The float32 graphs whose outputs the objective takes, for a batch of `shape` like x."""
    graphs = graphs_of(model, shape, x.device, torch.float32)
    if x.dtype != torch.float32 and (weight_dtype(model) or x.dtype) != torch.float32:
        raise Unsupported(f"it computes in {x.dtype}")
    return [without_softmax(graph) for graph in graphs] if takes_logits(objective) else graphs


def _folded_layers(graph: Graph, device: torch.device) -> list[Dense]:
    # A convolution is refused either way, and folding round it would be a fifth of its lowering.
    convolves = any(isinstance(op, Filters) for op in graph.ops)
    layers = dense_layers(graph if convolves else fold(graph, device, torch.float32))
    for op, following in pairwise(graph.ops):
        # What follows may be folded into an identity matrix, whose zeros times infinity are NaN.
        if isinstance(op, _MAY_NOT_BE_FINITE) and type(following) is not Linear:
            raise Unsupported(f"no dense layer follows its {type(op).__name__}")
    return layers


def _dense_group(
    model: Model, objective: Objective, networks: list[list[Dense]], x: Tensor
) -> Group:
    known = _activations_on(x.device)
    for layers in networks:
        for layer in layers:
            if known and layer.activation.name not in known:
                raise Unsupported(f"its {type(layer.activation).__name__} has no kernel")
    return _group(model, objective, networks, (layer.weight.shape[0],), x)


def _group(
    model: Model,
    objective: Objective,
    networks: list[list[Dense]] | list[Program],
    outputs: Shape,
    x: Tensor,
) -> Group:
    """`outputs` is the shape of a row of each network's."""
    kind = _OBJECTIVES.index(type(objective))
    if isinstance(objective, Margin) and objective.targeted:
        kind = _TARGETED_MARGIN
    threshold = math.inf if objective.threshold is None else float(objective.threshold)
    row = (len(networks), *outputs) if type(model) is Joint else outputs or (1,)
    if isinstance(objective, SumAbove):
        return Group(networks, kind, _sum_weights(objective, row, x), threshold)
    shape = (x.shape[0], *row)
    if isinstance(objective, LabelObjective):
        return Group(networks, kind, _labels(objective, shape, len(networks), x.device), threshold)
    assert isinstance(objective, (SquaredError, ChoiceCost))
    if isinstance(objective, ChoiceCost) and row[-1] != math.prod(outputs):
        raise Unsupported("a network's outputs are not one choice")
    data = objective.data_for(shape, x.new_empty(0, dtype=torch.float32))
    data = (data[:1] if data.stride(0) == 0 else data).flatten(1)
    return Group(networks, kind, data, threshold)


def _labels(objective: LabelObjective, shape: Shape, networks: int, device: torch.device) -> Tensor:
    """As `Group.data`, for outputs of `shape`. The kernel takes a network's outputs as classes."""
    labels = objective.labels_for(shape, device).float()
    classes = math.prod(shape[1:]) // labels.shape[1]
    if labels.shape[1] != networks or classes > 2**24:
        raise Unsupported("a network's outputs are not one choice among its classes")
    return labels if networks == 1 else labels.repeat_interleave(classes, 1)


@constant_when_compiled
def _activations_on(device: torch.device) -> tuple[str, ...]:
    """None at all if there are no kernels to ask."""
    kernels = extensions.load(device)
    return () if isinstance(kernels, str) else kernels.module.activations


def _sum_weights(objective: SumAbove, row: Shape, x: Tensor) -> Tensor:
    """Float32 `[1, outputs]`, only to be read."""
    chosen = slice(None) if objective.outputs is None else objective.outputs
    if type(chosen) is slice and x.is_cpu and not torch.compiler.is_compiling():
        ends = chosen.start, chosen.stop, chosen.step
        if _PLAIN_ENDS.issuperset(map(type, ends)):
            return _slice_weights(*ends, row)
    return objective.weights(row, x.new_empty(0, dtype=torch.float32)).view(1, -1)


# Making this small tensor would be a tenth of a short call.
@functools.lru_cache(maxsize=64)
def _slice_weights(start: int | None, stop: int | None, step: int | None, row: Shape) -> Tensor:
    like = torch.empty(0, dtype=torch.float32, device="cpu")
    return SumAbove(0.0, slice(start, stop, step)).weights(row, like).view(1, -1)
