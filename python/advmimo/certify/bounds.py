"""Bounds on an objective, for models and budgets as the attacks take them."""

import math
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn

from advmimo.attacks.gradient_sign import pgd
from advmimo.attacks.problem import Models, Objectives, Problem, make_problem
from advmimo.attacks.result import Array
from advmimo.certify.limits import (
    most_cost,
    most_error,
    most_margin,
    output_interval,
    possible_largest,
    sum_limit,
)
from advmimo.certify.linear import Box, chunks
from advmimo.errors import InputError, check_non_negative
from advmimo.graph.core import Graph, Node
from advmimo.graph.folding import dense_layers
from advmimo.graph.ops.base import Op, Unsupported
from advmimo.graph.ops.dense import Dense
from advmimo.graph.reading import fixed_graphs
from advmimo.graph.relaxation import Boundable
from advmimo.graph.rounding import LARGEST, ROUNDOFF
from advmimo.models.isolation import Model, check_weights, weight_dtype
from advmimo.models.joint import Joint
from advmimo.objectives import ChoiceCost, Margin, Objective, SquaredError, SumAbove
from advmimo.threats.region import Operand, Region
from advmimo.threats.threat import Amount, Bounds, Threat, as_threat

DEFAULT_TIME_LIMIT_S = 30.0


def upper_bound(
    model: Models,
    x: Array,
    objective: Objectives,
    *,
    eps: Amount | None = None,
    bounds: Bounds | None = None,
    threat: Threat | None = None,
    time_limit_s: float = DEFAULT_TIME_LIMIT_S,
) -> Array:
    """Float64 `[n]`: no point within `eps` of a row, and within `bounds`, scores higher.

    `threat` is as the attacks take it, and may hold both; it must limit the model's input, in L∞.
    Every row gets a linear bound. For `SumAbove`, rows that this leaves above the threshold get
    tighter ones, nearest first, for up to `time_limit_s`. A list of models adds a leading axis.
    The bound is infinite where float32 might overflow. The model is taken in eval mode; one that
    is not a fixed dense network is refused with an `InputError`.
    """
    check_non_negative("time_limit_s", time_limit_s)
    problem = _problem(model, x, objective, as_threat(threat, eps, bounds=bounds))
    seconds = time_limit_s / len(problem.models)
    pairs = zip(problem.models, problem.objectives, strict=True)
    with torch.inference_mode(False), torch.no_grad():
        limits = [_bound(each, aim, problem.region, seconds) for each, aim in pairs]
    return cast(Array, problem.as_given(torch.stack(limits)))


def possible_choices(
    model: Model,
    x: Tensor,
    *,
    eps: Amount | None = None,
    bounds: Bounds | None = None,
    threat: Threat | None = None,
) -> Tensor:
    """Bool, shaped as the outputs: those that could be the largest somewhere within the budget.

    Of a model that ends in a softmax, they are the logits that could be.
    """
    region = _problem(model, x, SumAbove(0.0), as_threat(threat, eps, bounds=bounds)).region
    with torch.inference_mode(False), torch.no_grad():
        possible = [
            torch.cat([possible_largest(graph, chunk) for chunk in chunks(graph, box)])
            for graph, box in _networks(model, region, on_logits=True)[0]
        ]
    return torch.stack(possible, 1) if isinstance(model, Joint) else possible[0]


def check_can_bound(threat: Threat) -> None:
    if not threat.is_plain:
        kind = type(threat).__name__
        raise InputError(
            f"there is no bound for the threat {kind}: a certificate covers only changes to the "
            "model's input itself, and none made over the air or by another map"
        )
    if threat.fixed_inputs:
        raise InputError("there is no bound for a model with further inputs")
    if threat.norm != "linf":
        raise InputError(f"there is no bound for the norm {threat.norm}; use linf")


def _problem(model: Models, x: Array, objective: Objectives, threat: Threat) -> Problem:
    check_can_bound(threat)
    problem = make_problem(model, x, objective, threat)
    if problem.region.is_complex:
        raise InputError(
            "there is no bound for complex inputs; certify a network that takes their real and "
            "imaginary parts as features, for which the budget is the same"
        )
    problem.check()
    return problem


def _networks(
    model: Model, region: Region, on_logits: bool = False
) -> tuple[list[tuple[Graph, Box]], Box]:
    """Each network of the model in float64, with the box that it meets; and the model's box."""
    check_weights(model)
    if isinstance(model, nn.Module):
        _check_dropout(model)
    x, dtype = region.centre, _precision(model, region.centre)
    graphs = fixed_graphs(model, (len(x), *region.row_shape), x.device, dtype, on_logits)
    box = _box(region, dtype)
    return [_in_float64(graph, box) for graph in graphs], box


def _in_float64(graph: Graph, box: Box) -> tuple[Graph, Box]:
    """A first layer's shift moves the box, where it cancels no worse than in the model."""
    if not graph.nodes or not all(isinstance(op, Boundable) for op in graph.ops):
        try:
            dense_layers(graph, "bound")  # Refuses the op by name.
        except Unsupported as error:
            raise Unsupported(f"the model cannot be certified: {error}") from None
    nodes: list[Node] = []
    for node in graph.nodes:
        op = cast(Boundable, node.op).in_float64()
        if isinstance(op, Dense) and op.input_shift is not None:
            if nodes or any(0 in other.inputs for other in graph.nodes[1:]):
                raise InputError("there is no bound for a shift at the start of a branch")
            box, op = Box(box.centre + op.input_shift, box.radius), replace(op, input_shift=None)
        nodes.append(replace(node, op=cast(Op, op)))
    return Graph(graph.input_shape, nodes), box


def _precision(model: Model, x: Tensor) -> torch.dtype:
    # An attack gives the model its rows in this type too.
    given = weight_dtype(model) or x.dtype
    if given not in (torch.float32, torch.float64):
        raise InputError(f"the model computes in {given}; bounds hold for float32 and float64")
    tensors = [*model.parameters(), *model.buffers()] if isinstance(model, nn.Module) else []
    matrices = (each.dtype for each in tensors if each.ndim == 2 and each.is_floating_point())
    return torch.float64 if next(matrices, given) == torch.float64 else torch.float32


def _check_dropout(model: nn.Module) -> None:
    """Dropout that is on inside a model in eval mode is meant to be on, as for Monte Carlo."""
    for name, part in model.named_modules():
        if isinstance(part, nn.modules.dropout._DropoutNd) and part.training and part.p:
            above = name.split(".")[:-1]
            parents = (model.get_submodule(".".join(above[:n])) for n in range(len(above) + 1))
            if not all(parent.training for parent in parents):
                raise InputError(
                    f"the model is in eval mode but its dropout {name} is on, so it is random; "
                    "if that is not meant, call model.eval()"
                )


def _box(region: Region, dtype: torch.dtype) -> Box:
    """Holds each point within the budget, both as it is and as `dtype` rounds it."""
    x = region.centre.double()

    def edge(side: int, bound: Operand) -> Tensor:
        # A caller who adds eps in float32 has rounded it first.
        outer = (side * x + region.eps * (1 + 2 * ROUNDOFF)).clamp_max(side * bound)
        outer = torch.maximum(outer, side * x)
        return side * torch.maximum(outer, outer.to(dtype))

    low, high = edge(-1, region.low), edge(1, region.high)
    # For float64's rounding of the edges, the centre and the radius; a frozen feature has none.
    margin = torch.where(high > low, 2.0**-50 * torch.maximum(-low, high), 0)
    return Box((low + high) / 2, (high - low) / 2 + margin)


def _bound(model: Model, objective: Objective, region: Region, seconds: float) -> Tensor:
    is_margin = type(objective) is Margin and not objective.targeted
    if not is_margin and type(objective) not in (SumAbove, SquaredError, ChoiceCost):
        raise InputError(
            f"cannot bound the objective {objective!r}; use SumAbove, SquaredError or ChoiceCost, "
            "or a Margin that is not targeted"
        )
    networks, box = _networks(model, region, on_logits=is_margin)
    if isinstance(objective, Margin):
        outputs = (len(box.centre), len(networks), math.prod(networks[0][0].shape()))
        limit = most_margin(*networks[0], objective.labels_for(outputs, box.centre.device))
    elif isinstance(objective, SumAbove):
        hopeless = _broken_rows(model, objective, region, box) if seconds else box.radius[:, 0] < 0
        limit = sum_limit(networks, objective, hopeless, seconds)
    else:
        assert isinstance(objective, SquaredError | ChoiceCost)
        ends = [output_interval(*network) for network in networks]
        low, high = (torch.stack(side, 1) for side in zip(*ends, strict=True))
        shape = low.shape if isinstance(model, Joint) else low[:, 0].shape
        data = objective.data_for(shape, low).reshape(low.shape)
        limit = (most_error if isinstance(objective, SquaredError) else most_cost)(low, high, data)
    # Past float32's range the model may give NaN, which counts as broken.
    return torch.where(limit.abs() < LARGEST, limit, math.inf)


def _broken_rows(model: Model, objective: SumAbove, region: Region, box: Box) -> Tensor:
    """No bound can clear a row that an attack breaks, so no time is spent on one."""
    centre, radius = (part.view(len(part), *region.row_shape) for part in box[:2])
    success = pgd(model, centre, objective, eps=radius, early_stop=True).success
    assert success is not None
    return success
