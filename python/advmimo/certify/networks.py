"""From a model and a threat to what the bounds read: relaxed graphs, each with its box."""

import math
from dataclasses import replace
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from advmimo.attacks.problem import Models, Objectives, Problem, make_problem
from advmimo.attacks.result import Array
from advmimo.backends.dispatch import Backend
from advmimo.certify.fronts.nodes import Front, fronts
from advmimo.certify.linear import Ball, Box
from advmimo.certify.lowering.graphs import relaxed
from advmimo.errors import InputError
from advmimo.graph.core import Graph, Node
from advmimo.graph.ops.base import Op, Unsupported
from advmimo.graph.ops.dense import Dense
from advmimo.graph.reading import fixed_graphs
from advmimo.graph.relaxation import Boundable
from advmimo.graph.rounding import ROUNDOFF
from advmimo.models.isolation import Model, check_weights, weight_dtype
from advmimo.threats.region import Operand, Region
from advmimo.threats.threat import Threat

_COMPLEX = (
    "there is no bound for complex inputs; certify a network that takes their real and imaginary "
    "parts as features, for which the budget is the same"
)
_USE_SMOOTHING = "smoothing gives a floor for any model (--defense smoothing, or smoothed_bound)"


class Part(NamedTuple):
    """Rows that have the same graphs. That is all rows, unless the threat's map differs by row."""

    rows: slice
    networks: list[tuple[Graph, Box]]
    """For each network of the model: a graph of `Boundable` nodes in float64, and its input.

    The first d features are the attacker's variable, shifted. Any others are fixed.
    """
    shifts: list[Tensor]
    """`[d]` for each network: what its box has added to the variable."""
    box: Box
    """Of the variable itself, `[rows, d]`."""

    def variable(self, network: int, points: Tensor) -> Tensor:
        """`[..., d]`, from points of that network's box."""
        shift = self.shifts[network]
        return points[..., : len(shift)] - shift


def check_can_bound(threat: Threat) -> None:
    """As far as that shows without rows: whether a map is affine takes a trace of it."""
    if threat.is_random:
        raise _no_bound(threat, "it is random")
    if threat.fixed_inputs:
        raise InputError("there is no bound for a model with further inputs")


def attack_backend(of_bounds: Backend) -> Backend:
    """An attack takes a kernel wherever it has one: "native" speaks only of the bounds."""
    return "torch" if of_bounds == "torch" else "auto"


def bounded_problem(model: Models, x: Array, objective: Objectives, threat: Threat) -> Problem:
    """As the attacks make it, if the threat is one that has a bound."""
    check_can_bound(threat)
    problem = make_problem(model, x, objective, threat)
    if problem.region.is_complex:
        raise InputError(_COMPLEX)
    problem.check()
    return problem


def relaxed_parts(model: Model, region: Region, on_logits: bool = False) -> list[Part]:
    """All rows, in order. `on_logits` leaves out a last softmax."""
    check_weights(model)
    if isinstance(model, nn.Module):
        _check_dropout(model)
    inputs = region.inputs(region.centre)
    if not inputs.is_floating_point():
        raise InputError(_COMPLEX if inputs.is_complex() else "there is no bound for integers")
    dtype = _precision(model, inputs)
    graphs = _relaxed_graphs(model, inputs, dtype, on_logits)
    maps = _fronts(region, math.prod(inputs.shape[1:]))
    if not maps:
        box = _box(region, dtype)
        networks = [(graph, box.moved(shift)) for graph, shift in graphs]
        return [Part(slice(0, len(inputs)), networks, [shift for _, shift in graphs], box)]
    box, unshifted = _box(region, region.centre.dtype), region.centre[:0].double().sum(0)
    return [
        Part(
            front.rows,
            [
                (front.before(graph), box.select(front.rows).beside(front.offset + shift))
                for graph, shift in graphs
            ],
            [unshifted] * len(graphs),
            box.select(front.rows),
        )
        for front in maps
    ]


def _fronts(region: Region, width: int) -> list[Front]:
    """None of them if the variable is the model's input, be it behind a map."""
    if region.to_inputs is None:
        return []
    moves = _box(region, region.centre.dtype).moved(-region.centre.double())
    try:
        found = fronts(region, moves, width)
    except Unsupported as error:
        raise _no_bound(region.to_inputs.threat, str(error)) from error
    return [] if all(front.is_identity for front in found) else found


def _no_bound(threat: Threat, cause: str) -> Unsupported:
    kind = type(threat).__name__
    return Unsupported(
        f"there is no bound for the threat {kind}: {cause}; for a budget on the model's input, "
        + _USE_SMOOTHING
    )


def _relaxed_graphs(
    model: Model, inputs: Tensor, dtype: torch.dtype, on_logits: bool
) -> list[tuple[Graph, Tensor]]:
    """Each network's graph, and the shift that it expects its input to have had."""
    shape, device = inputs.shape, inputs.device
    try:
        return [
            _in_float64(graph if _states_its_bounds(graph) else relaxed(graph, inputs), device)
            for graph in fixed_graphs(model, shape, device, dtype, on_logits)
        ]
    except Unsupported as error:
        raise Unsupported(f"the model cannot be certified: {error}; {_USE_SMOOTHING}") from error


def _states_its_bounds(graph: Graph) -> bool:
    return bool(graph.nodes) and all(isinstance(op, Boundable) for op in graph.ops)


def _in_float64(graph: Graph, device: torch.device) -> tuple[Graph, Tensor]:
    """A dense chain's first shift moves the box, where it cancels no worse than in the model."""
    nodes: list[Node] = []
    shift = torch.zeros(math.prod(graph.input_shape), dtype=torch.float64, device=device)
    for node in graph.nodes:
        op = cast(Boundable, node.op).in_float64()
        if isinstance(op, Dense) and op.input_shift is not None:
            shift, op = shift + op.input_shift, replace(op, input_shift=None)
        nodes.append(replace(node, op=cast(Op, op)))
    return Graph(graph.input_shape, nodes), shift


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
    ball = _ball(x, region.eps, dtype) if region.norm == "l2" else None
    return Box((low + high) / 2, (high - low) / 2 + margin, ball)


def _ball(x: Tensor, eps: Operand, dtype: torch.dtype) -> Ball:
    """Holds the budget's ball, with each feature moved by what `dtype` may round it by."""
    radius = torch.zeros_like(x) + eps * (1 + 2 * ROUNDOFF)
    roundoff = torch.finfo(dtype).eps / 2 + 2.0**-50
    moving = roundoff * (x.abs() + radius) + torch.finfo(dtype).tiny * torch.finfo(dtype).eps
    slack = torch.where(radius > 0, moving, (x - x.to(dtype)).abs())
    # The box ± s lies in the ball of radii √d · s. Two balls of radii r and s add up to within
    # that of radii √((1 + t) r² + (1 + 1/t) s²), for any t > 0.
    slack = slack * x.shape[1] ** 0.5
    t = (slack.norm(dim=1, keepdim=True) / radius.norm(dim=1, keepdim=True)).nan_to_num(1)
    t = t.clamp(2.0**-50, 2.0**50)
    return Ball(x, torch.hypot((1 + t).sqrt() * radius, (1 + 1 / t).sqrt() * slack))
