"""From modules and objectives to what the whole-loop kernel runs, if that is the same function."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from advmimo.backends import extensions
from advmimo.graph.core import Graph
from advmimo.graph.folding import dense_layers, fold
from advmimo.graph.logits import without_softmax
from advmimo.graph.ops.base import Shape, Unsupported
from advmimo.graph.ops.dense import Dense
from advmimo.graph.reading import graphs_of, plain_layers
from advmimo.models.isolation import Model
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

_PLAIN_ENDS = {int, type(None)}
# In the order of `Objective` in csrc/common/job.h.
_OBJECTIVES = (SumAbove, SquaredError, ChoiceCost, CrossEntropy, Margin)
_TARGETED_MARGIN = len(_OBJECTIVES)


class Group(NamedTuple):
    """Networks that meet one perturbation, and what it is to maximise."""

    networks: list[list[Dense]]
    """The ops of each one's folded graph."""
    objective: int
    data: Tensor
    """The weight, target or cost of each output, or its network's label:
    `[n or 1, networks * outputs or 1]`."""
    threshold: float


def lower_group(model: Model, objective: Objective, x: Tensor, row_shape: Shape) -> Group:
    """Raises `Unsupported`, with the reason, if the kernel cannot run this on the flat rows `x`."""
    if type(objective) not in _OBJECTIVES:
        raise Unsupported("the objective is not a built-in one")
    device = x.device
    if isinstance(objective, LabelObjective) and not has_cpu_kernels(device):
        raise Unsupported(f"the CUDA kernels have no {type(objective).__name__}")
    if layers := plain_layers(model, row_shape, device):
        networks = [_known_to_kernels(layers, device)]
    else:
        graphs = graphs_of(model, (x.shape[0], *row_shape), device, torch.float32)
        if takes_logits(objective):
            graphs = [without_softmax(graph) for graph in graphs]
        networks = [kernel_layers(graph, device) for graph in graphs]
    width = networks[0][-1].weight.shape[0]
    kind = _OBJECTIVES.index(type(objective))
    if isinstance(objective, Margin) and objective.targeted:
        kind = _TARGETED_MARGIN
    threshold = math.inf if objective.threshold is None else float(objective.threshold)
    if isinstance(objective, SumAbove):
        weights = _sum_weights(objective, len(networks), width, x)
        return Group(networks, kind, weights, threshold)
    shape = (len(x), len(networks), width) if type(model) is Joint else (len(x), width)
    if isinstance(objective, LabelObjective):
        return Group(networks, kind, _labels(objective, shape, len(networks), device), threshold)
    assert isinstance(objective, (SquaredError, ChoiceCost))
    data = objective.data_for(shape, networks[0][0].weight)
    data = (data[:1] if data.stride(0) == 0 else data).flatten(1)
    return Group(networks, kind, data, threshold)


def _labels(objective: LabelObjective, shape: Shape, networks: int, device: torch.device) -> Tensor:
    """As `Group.data`, for outputs of `shape`. The kernel takes a network's outputs as classes."""
    labels = objective.labels_for(shape, device).float()
    classes = math.prod(shape[1:]) // labels.shape[1]
    if labels.shape[1] != networks or classes > 2**24:
        raise Unsupported("a network's outputs are not one choice among its classes")
    return labels if networks == 1 else labels.repeat_interleave(classes, 1)


def kernel_layers(graph: Graph, device: torch.device) -> list[Dense]:
    """The graph folded, in float32. An op that the kernels lack is refused by name."""
    return _known_to_kernels(dense_layers(fold(graph, device, torch.float32)), device)


def _known_to_kernels(layers: list[Dense], device: torch.device) -> list[Dense]:
    known = _activations_on(device)
    for layer in layers if known else ():
        if layer.activation.name not in known:
            raise Unsupported(f"the kernels have no {type(layer.activation).__name__}")
    return layers


def _activations_on(device: torch.device) -> tuple[str, ...]:
    """None at all if there are no kernels to ask."""
    kernels = extensions.load(device)
    return () if isinstance(kernels, str) else kernels.module.activations


def has_cpu_kernels(device: torch.device) -> bool:
    """Only they have the L2 norm, and the objectives that take labels."""
    return isinstance(extensions.load(device), extensions.CpuKernels)


# What `torch.compiler.assume_constant_result` sets; calling that would load torch's compiler.
has_cpu_kernels._dynamo_marked_constant = True  # type: ignore[attr-defined]
_activations_on._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _sum_weights(objective: SumAbove, networks: int, width: int, x: Tensor) -> Tensor:
    """Float32 `[1, networks * width]`, only to be read."""
    chosen = slice(None) if objective.outputs is None else objective.outputs
    if type(chosen) is slice and x.is_cpu and not torch.compiler.is_compiling():
        ends = chosen.start, chosen.stop, chosen.step
        if _PLAIN_ENDS.issuperset(map(type, ends)):
            return _slice_weights(*ends, networks, width)
    return objective.weights((networks, width), x.new_empty(0, dtype=torch.float32)).view(1, -1)


# Making this small tensor would be a tenth of a short call.
@functools.lru_cache(maxsize=64)
def _slice_weights(
    start: int | None, stop: int | None, step: int | None, networks: int, width: int
) -> Tensor:
    like = torch.empty(0, dtype=torch.float32, device="cpu")
    return SumAbove(0.0, slice(start, stop, step)).weights((networks, width), like).view(1, -1)
