"""The most that each built-in objective can be over a box, for networks that are lowered."""

import math
import time
from collections.abc import Sequence

import torch
from torch import Tensor

from advmimo.backends.layers import Network
from advmimo.certify.branching import refined_limit, split_input_limit
from advmimo.certify.linear import (
    Box,
    Range,
    Stage,
    linear_ranges,
    rounding_of,
    stages_of,
    sum_stage,
    upper_limit,
)
from advmimo.certify.relaxation import Identity
from advmimo.certify.rounding import ROUNDOFF, SMALLEST, relative_error
from advmimo.objectives import CHOICE_SHARPNESS, SumAbove

_CASE_LIMITS = (8, 64, 512)
_CASES_AT_ONCE = 512
_MOST_FEATURES_TO_SPLIT = 4
# A share e⁻ᵈ goes through 8 + 3d roundings, twice, and d averages at most the log of their number.
_SOFTMAX_ROUNDINGS = 160


def shifted(box: Box, network: Network) -> Box:
    return box if network.input_shift is None else Box(box.centre + network.input_shift, box.radius)


def activated(stage: Stage, known: Range) -> tuple[Tensor, Tensor]:
    low, high = stage.curve.offsets(known.low, known.high, torch.zeros_like(known.low))
    error = stage.curve.error(known.low, known.high)
    return low - error, high + error


def sum_limit(
    networks: Sequence[Network], objective: SumAbove, box: Box, hopeless: Tensor, seconds: float
) -> Tensor:
    members = []
    for network in networks:
        stages, own = stages_of(network), shifted(box, network)
        counts = objective.weights((1, len(stages[-1].bias)), box.centre)
        stages.append(sum_stage(counts, int(counts.sum()) * len(networks)))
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
    return limits.sum(0)


def most_error(low: Tensor, high: Tensor, target: Tensor) -> Tensor:
    slack = ROUNDOFF * target.abs() + 4 * SMALLEST
    worst = torch.maximum((low - target).abs(), (high - target).abs()) + slack
    # Beyond the sum: the difference, which is squared, the square, and the division.
    roundings = math.prod(low.shape[1:]) + 8
    return worst.square().mean((1, 2)) * (1 + relative_error(roundings)) + 4 * SMALLEST


def most_cost(low: Tensor, high: Tensor, cost: Tensor) -> Tensor:
    """The worst softmax has the k dearest outputs at their highest and the rest at their lowest."""
    cost, order = cost.sort(-1, descending=True)
    low, high = (CHOICE_SHARPNESS * side.gather(-1, order) for side in (low, high))
    low, high = low - 3 * ROUNDOFF * low.abs(), high + 3 * ROUNDOFF * high.abs()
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
    _, networks, width = cost.shape
    rounding = relative_error((networks + 1) * width + _SOFTMAX_ROUNDINGS) * cost.abs().amax(-1)
    return (means.amax(-1) + rounding + 2 * width * SMALLEST).sum(1)


def possible_largest(stages: Sequence[Stage], box: Box) -> Tensor:
    """An output is ruled out if it is surely below the one that leads at the centre."""
    *hidden, (weight, bias, curve, _) = stages
    values = box.centre
    for stage in stages:
        values = stage.curve(values @ stage.weight.T + stage.bias)
    leader = values.argmax(1, keepdim=True)
    if not isinstance(curve, Identity):
        low, high = activated(stages[-1], linear_ranges(stages, box)[-1])
        return ~(high < low.amax(1, keepdim=True))
    ranges = linear_ranges(hidden, box)
    rounding = rounding_of(stages, ranges, box)
    lead = upper_limit(weight - weight[leader], stages, ranges, box) + bias - bias[leader]
    return ~(lead + rounding + rounding.gather(1, leader) < 0)
