"""Bounds on an objective, for models and budgets as the attacks take them."""

import math
from typing import cast

import torch
from torch import Tensor

from advmimo.attacks.gradient_sign import pgd
from advmimo.attacks.problem import Models, Objectives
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
from advmimo.certify.networks import Part, bounded_problem, relaxed_parts
from advmimo.errors import InputError, check_non_negative
from advmimo.graph.rounding import LARGEST
from advmimo.models.isolation import Model
from advmimo.models.joint import Joint
from advmimo.objectives import ChoiceCost, Margin, Objective, SquaredError, SumAbove
from advmimo.threats.region import Region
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
    problem = bounded_problem(model, x, objective, as_threat(threat, eps, bounds=bounds))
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
    region = bounded_problem(model, x, SumAbove(0.0), as_threat(threat, eps, bounds=bounds)).region
    with torch.inference_mode(False), torch.no_grad():
        parts = relaxed_parts(model, region, on_logits=True)
        possible = torch.cat([_possible(part) for part in parts])
    return possible if isinstance(model, Joint) else possible[:, 0]


def _possible(part: Part) -> Tensor:
    """`[rows, networks, outputs]`."""
    possible = [
        torch.cat([possible_largest(graph, chunk) for chunk in chunks(graph, box)])
        for graph, box in part.networks
    ]
    return torch.stack(possible, 1)


def _bound(model: Model, objective: Objective, region: Region, seconds: float) -> Tensor:
    is_margin = type(objective) is Margin and not objective.targeted
    if not is_margin and type(objective) not in (SumAbove, SquaredError, ChoiceCost):
        raise InputError(
            f"cannot bound the objective {objective!r}; use SumAbove, SquaredError or ChoiceCost, "
            "or a Margin that is not targeted"
        )
    parts, limits = relaxed_parts(model, region, on_logits=is_margin), []
    for part in parts:
        own = objective if len(parts) == 1 else objective.select(part.rows)
        limits.append(_of_part(model, own, region, part, seconds / len(parts)))
    return torch.cat(limits)


def _of_part(
    model: Model, objective: Objective, region: Region, part: Part, seconds: float
) -> Tensor:
    networks, box = part.networks, part.box
    if isinstance(objective, Margin):
        outputs = (len(box.centre), len(networks), *networks[0][0].shape())
        limit = most_margin(*networks[0], objective.labels_for(outputs, box.centre.device))
    elif isinstance(objective, SumAbove):
        hopeless = box.radius[:, 0] < 0
        if seconds and region.is_plain and region.norm == "linf":
            hopeless = _broken_rows(model, objective, region, box)
        limit = sum_limit(networks, objective, hopeless, seconds)
    else:
        assert isinstance(objective, SquaredError | ChoiceCost)
        ends = [output_interval(*network) for network in networks]
        low, high = (torch.stack(side, 1) for side in zip(*ends, strict=True))
        shape = (*low.shape[: 1 + isinstance(model, Joint)], *networks[0][0].shape())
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
