"""Bounds on an objective, for models and budgets as the attacks take them."""

import math
import time
from collections.abc import Sequence

import torch
from torch import Tensor

from advmimo.attacks.base import Amount, Bounds, Models, Objectives, Problem, is_list, make_problem
from advmimo.attacks.gradient_sign import pgd
from advmimo.attacks.result import Array
from advmimo.backends.isolation import Model, check_weights
from advmimo.backends.layers import Activation, Network
from advmimo.backends.lowering import dense_networks
from advmimo.backends.search import check_values
from advmimo.certify.branching import refined_limit, split_input_limit
from advmimo.certify.linear import (
    Box,
    Range,
    Stage,
    chunks,
    linear_ranges,
    linear_stage,
    rounding_of,
    stages_of,
    upper_limit,
)
from advmimo.errors import InputError, check_non_negative
from advmimo.joint import Joint
from advmimo.objectives import CHOICE_SHARPNESS, ChoiceCost, SquaredError, SumAbove
from advmimo.protocols import Objective

DEFAULT_TIME_LIMIT_S = 30.0
_CASE_LIMITS = (8, 64, 512)
_CASES_AT_ONCE = 512
_MOST_FEATURES_TO_SPLIT = 4
# For the float32 arithmetic of an objective on bounded outputs.
_OBJECTIVE_ROUNDING = 1e-5


def upper_bound(
    model: Models,
    x: Array,
    objective: Objectives,
    *,
    eps: Amount,
    bounds: Bounds | None = None,
    time_limit_s: float = DEFAULT_TIME_LIMIT_S,
) -> Array:
    """Float64 `[n]`: no point within `eps` of a row, and within `bounds`, scores higher.

    Every row gets a linear bound. For `SumAbove`, rows that this leaves above the threshold get
    tighter ones, nearest first, for up to `time_limit_s`. A list of models adds a leading axis.
    """
    check_non_negative("time_limit_s", time_limit_s)
    problem = make_problem(model, x, objective, eps, bounds)
    limits = []
    with torch.inference_mode(False), torch.no_grad():
        box = _box(problem)
        for each, aim in zip(problem.models, problem.objectives, strict=True):
            limits.append(_bound(each, aim, problem, box, time_limit_s / len(problem.models)))
    result = torch.stack(limits) if is_list(model) else limits[0]
    return result if isinstance(x, Tensor) else result.cpu().numpy()


def possible_choices(
    model: Model, x: Tensor, *, eps: Amount, bounds: Bounds | None = None
) -> Tensor:
    """Bool, shaped as the outputs: those that could be the largest somewhere within the budget."""
    problem = make_problem(model, x, SumAbove(0.0), eps, bounds)
    possible = []
    with torch.inference_mode(False), torch.no_grad():
        box = _box(problem)
        for network in _networks(model, problem):
            stages = stages_of(network)
            parts = [_possible(stages, part) for part in chunks(_shifted(box, network), stages)]
            possible.append(torch.cat(parts))
    return torch.stack(possible, 1) if isinstance(model, Joint) else possible[0]


def _box(problem: Problem) -> Box:
    check_values(problem.search())
    x = problem.x.double()
    low, high = (x - problem.eps).clamp_min(problem.low), (x + problem.eps).clamp_max(problem.high)
    low, high = torch.minimum(low, x), torch.maximum(high, x)
    if problem.x.dtype == torch.float64:
        # The model rounds such rows to float32, which can take them a little outside.
        low, high = torch.minimum(low, low.float()), torch.maximum(high, high.float())
    return Box((low + high) / 2, (high - low) / 2)


def _networks(model: Model, problem: Problem) -> list[Network]:
    check_weights(model)
    return dense_networks(model, (len(problem.x), *problem.row_shape), problem.x.device)


def _shifted(box: Box, network: Network) -> Box:
    return box if network.input_shift is None else Box(box.centre + network.input_shift, box.radius)


def _bound(
    model: Model, objective: Objective, problem: Problem, box: Box, seconds: float
) -> Tensor:
    if type(objective) not in (SumAbove, SquaredError, ChoiceCost):
        raise InputError(
            f"cannot bound the objective {objective!r}; use SumAbove, SquaredError or ChoiceCost"
        )
    networks = _networks(model, problem)
    if isinstance(objective, SumAbove):
        hopeless = _broken_rows(model, objective, problem, box) if seconds else box.radius[:, 0] < 0
        limit = _bound_sum(networks, objective, box, hopeless, seconds)
    else:
        assert isinstance(objective, SquaredError | ChoiceCost)
        ends = []
        for network in networks:
            stages = stages_of(network)
            ends.append(_activated(stages[-1], linear_ranges(stages, _shifted(box, network))[-1]))
        low, high = (torch.stack(side, 1) for side in zip(*ends, strict=True))
        shape = low.shape if isinstance(model, Joint) else low[:, 0].shape
        data = objective.data_for(shape, low).reshape(low.shape)
        limit = (_most_error if isinstance(objective, SquaredError) else _most_cost)(
            low, high, data
        )
    # Past float32's range the model may give NaN, which counts as broken.
    return torch.where(limit.abs() < torch.finfo(torch.float32).max, limit, math.inf)


def _broken_rows(model: Model, objective: SumAbove, problem: Problem, box: Box) -> Tensor:
    """No bound can clear a row that an attack breaks, so no time is spent on one."""
    centre, radius = (part.view(len(part), *problem.row_shape) for part in box)
    success = pgd(model, centre, objective, eps=radius, early_stop=True).success
    assert success is not None
    return success


def _activated(stage: Stage, known: Range) -> tuple[Tensor, Tensor]:
    low, high = stage.curve.offsets(known.low, known.high, torch.zeros_like(known.low))
    return low - 2e-7 * low.abs(), high + 2e-7 * high.abs()


def _bound_sum(
    networks: Sequence[Network], objective: SumAbove, box: Box, hopeless: Tensor, seconds: float
) -> Tensor:
    members = []
    for network in networks:
        stages, own = stages_of(network), _shifted(box, network)
        stages.append(linear_stage(objective.weights((1, len(stages[-1].bias)), box.centre)))
        members.append((stages, own, linear_ranges(stages, own)))
    limits = torch.stack([ranges[-1].high[:, 0] for _, _, ranges in members])
    deadline = time.monotonic() + seconds
    few_features = int((box.radius > 0).any(0).sum()) <= _MOST_FEATURES_TO_SPLIT
    # Every row gets a little effort before any gets much.
    for most_cases in _CASE_LIMITS:
        excess = torch.where(hopeless, 0, limits.sum(0) - objective.threshold)
        undecided = excess.argsort()[excess.sort().values > 0]
        for rows in undecided.split(max(_CASES_AT_ONCE // most_cases, 1)):
            for index, (stages, own, ranges) in enumerate(members):
                if time.monotonic() < deadline and len(rows):
                    known = [Range(*(part[rows] for part in each)) for each in ranges]
                    goal = objective.threshold - limits[:, rows].sum(0) + limits[index, rows]
                    part = own.select(rows)
                    if few_features and most_cases == _CASE_LIMITS[1]:
                        found = split_input_limit(stages, part, goal, most_cases, deadline)
                    else:
                        found = refined_limit(stages, known, part, goal, most_cases, deadline)
                    limits[index, rows] = torch.fmin(limits[index, rows], found)
    return limits.sum(0) + (len(limits) - 1) * 2.0**-23 * limits.abs().sum(0)


def _most_error(low: Tensor, high: Tensor, target: Tensor) -> Tensor:
    slack = 1e-7 * target.abs()
    worst = torch.maximum((low - target).abs(), (high - target).abs()) + slack
    return worst.square().mean((1, 2)) * (1 + _OBJECTIVE_ROUNDING)


def _most_cost(low: Tensor, high: Tensor, cost: Tensor) -> Tensor:
    """The worst softmax has the k dearest outputs at their highest and the rest at their lowest."""
    cost, order = cost.sort(-1, descending=True)
    low, high = (CHOICE_SHARPNESS * side.gather(-1, order) for side in (low, high))
    low, high = low - 2e-7 * low.abs(), high + 2e-7 * high.abs()
    cheapest = cost[..., -1:]

    def log_total(logs: Tensor) -> Tensor:
        raised = (high + logs).logcumsumexp(-1)
        lowered = (low + logs).flip(-1).logcumsumexp(-1).flip(-1)
        return torch.logaddexp(
            raised, torch.nn.functional.pad(lowered[..., 1:], (0, 1), value=-math.inf)
        )

    means = (
        cheapest + (log_total((cost - cheapest).log()) - log_total(torch.zeros_like(cost))).exp()
    )
    return (means.amax(-1) + _OBJECTIVE_ROUNDING * cost.abs().amax(-1)).sum(1)


def _possible(stages: Sequence[Stage], box: Box) -> Tensor:
    """An output is ruled out if it is surely below the one that leads at the centre."""
    *hidden, (weight, bias, curve, _) = stages
    values = box.centre
    for stage in stages:
        values = stage.curve(values @ stage.weight.T + stage.bias)
    leader = values.argmax(1, keepdim=True)
    if curve.kind != Activation.NONE:
        low, high = _activated(stages[-1], linear_ranges(stages, box)[-1])
        return ~(high < low.amax(1, keepdim=True))
    ranges = linear_ranges(hidden, box)
    rounding = rounding_of(stages, ranges, box)
    lead = upper_limit(weight - weight[leader], stages, ranges, box) + bias - bias[leader]
    return ~(lead + rounding + rounding.gather(1, leader) < 0)
