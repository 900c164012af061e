"""Bounds on an objective, for models and budgets as the attacks take them."""

import math

import torch
from torch import Tensor, nn

from advmimo.attacks.base import Amount, Bounds, Models, Objectives, Problem, is_list, make_problem
from advmimo.attacks.gradient_sign import pgd
from advmimo.attacks.result import Array
from advmimo.backends.isolation import Model, check_weights, weight_dtype
from advmimo.backends.layers import Network
from advmimo.backends.lowering import dense_networks
from advmimo.backends.search import Operand, check_values
from advmimo.certify.limits import (
    activated,
    most_cost,
    most_error,
    possible_largest,
    shifted,
    sum_limit,
)
from advmimo.certify.linear import (
    Box,
    chunks,
    linear_ranges,
    stages_of,
)
from advmimo.certify.rounding import LARGEST, ROUNDOFF
from advmimo.errors import InputError, check_non_negative
from advmimo.models.joint import Joint
from advmimo.objectives import ChoiceCost, Objective, SquaredError, SumAbove

DEFAULT_TIME_LIMIT_S = 30.0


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
    The bound is infinite where float32 might overflow. The model is taken in eval mode; one that
    is not a fixed dense network is refused with an `InputError`.
    """
    check_non_negative("time_limit_s", time_limit_s)
    problem = make_problem(model, x, objective, eps, bounds)
    limits = []
    with torch.inference_mode(False), torch.no_grad():
        for each, aim in zip(problem.models, problem.objectives, strict=True):
            limits.append(_bound(each, aim, problem, time_limit_s / len(problem.models)))
    result = torch.stack(limits) if is_list(model) else limits[0]
    return result if isinstance(x, Tensor) else result.cpu().numpy()


def possible_choices(
    model: Model, x: Tensor, *, eps: Amount, bounds: Bounds | None = None
) -> Tensor:
    """Bool, shaped as the outputs: those that could be the largest somewhere within the budget."""
    problem = make_problem(model, x, SumAbove(0.0), eps, bounds)
    possible = []
    with torch.inference_mode(False), torch.no_grad():
        networks, box = _lowered(model, problem)
        for network in networks:
            stages = stages_of(network)
            parts = [
                possible_largest(stages, part) for part in chunks(shifted(box, network), stages)
            ]
            possible.append(torch.cat(parts))
    return torch.stack(possible, 1) if isinstance(model, Joint) else possible[0]


def _lowered(model: Model, problem: Problem) -> tuple[list[Network], Box]:
    check_values(problem.search())
    check_weights(model)
    if isinstance(model, nn.Module):
        _check_dropout(model)
    dtype = _precision(model, problem.x)
    shape = (len(problem.x), *problem.row_shape)
    return dense_networks(model, shape, problem.x.device, dtype), _box(problem, dtype)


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
        if isinstance(part, nn.Dropout) and part.training and part.p:
            above = name.split(".")[:-1]
            parents = (model.get_submodule(".".join(above[:n])) for n in range(len(above) + 1))
            if not all(parent.training for parent in parents):
                raise InputError(
                    f"the model is in eval mode but its dropout {name} is on, so it is random; "
                    "if that is not meant, call model.eval()"
                )


def _box(problem: Problem, dtype: torch.dtype) -> Box:
    """Holds each point within the budget, both as it is and as `dtype` rounds it."""
    x = problem.x.double()

    def edge(side: int, bound: Operand) -> Tensor:
        # A caller who adds eps in float32 has rounded it first.
        outer = (side * x + problem.eps * (1 + 2 * ROUNDOFF)).clamp_max(side * bound)
        outer = torch.maximum(outer, side * x)
        return side * torch.maximum(outer, outer.to(dtype))

    low, high = edge(-1, problem.low), edge(1, problem.high)
    # For float64's rounding of the edges, the centre and the radius; a frozen feature has none.
    margin = torch.where(high > low, 2.0**-50 * torch.maximum(-low, high), 0)
    return Box((low + high) / 2, (high - low) / 2 + margin)


def _bound(model: Model, objective: Objective, problem: Problem, seconds: float) -> Tensor:
    if type(objective) not in (SumAbove, SquaredError, ChoiceCost):
        raise InputError(
            f"cannot bound the objective {objective!r}; use SumAbove, SquaredError or ChoiceCost"
        )
    networks, box = _lowered(model, problem)
    if isinstance(objective, SumAbove):
        hopeless = _broken_rows(model, objective, problem, box) if seconds else box.radius[:, 0] < 0
        limit = sum_limit(networks, objective, box, hopeless, seconds)
    else:
        assert isinstance(objective, SquaredError | ChoiceCost)
        ends = []
        for network in networks:
            stages = stages_of(network)
            ends.append(activated(stages[-1], linear_ranges(stages, shifted(box, network))[-1]))
        low, high = (torch.stack(side, 1) for side in zip(*ends, strict=True))
        shape = low.shape if isinstance(model, Joint) else low[:, 0].shape
        data = objective.data_for(shape, low).reshape(low.shape)
        limit = (most_error if isinstance(objective, SquaredError) else most_cost)(low, high, data)
    # Past float32's range the model may give NaN, which counts as broken.
    return torch.where(limit.abs() < LARGEST, limit, math.inf)


def _broken_rows(model: Model, objective: SumAbove, problem: Problem, box: Box) -> Tensor:
    """No bound can clear a row that an attack breaks, so no time is spent on one."""
    centre, radius = (part.view(len(part), *problem.row_shape) for part in box)
    success = pgd(model, centre, objective, eps=radius, early_stop=True).success
    assert success is not None
    return success
