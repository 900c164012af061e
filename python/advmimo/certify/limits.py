"""The most that objectives can be, given an interval for each output `[n, networks, outputs]`."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from advmimo.graph.rounding import ROUNDOFF, SMALLEST, SOFTMAX_ROUNDINGS, relative_error
from advmimo.objectives import CHOICE_SHARPNESS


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
        return torch.logaddexp(raised, pad(lowered[..., 1:], (0, 1), value=-math.inf))

    total = log_total(torch.zeros_like(cost))
    # Beside a large logit, float64 loses digits of a cost's log, at each step of both sums.
    lost = (cost.shape[-1] + 8) * 2.0**-50 * (total.abs() + 2**10)
    above_cheapest = (log_total((cost - cheapest).log()) - total + lost).exp()
    most = torch.minimum((cheapest + above_cheapest).amax(-1), cost[..., 0])
    return (most + cost_rounding(cost)).sum(1)


def cost_rounding(cost: Tensor) -> Tensor:
    """`[n, networks]`: what float32 can add to each network's cost, once its logits are scaled."""
    _, networks, width = cost.shape
    share = relative_error((networks + 1) * width + SOFTMAX_ROUNDINGS)
    return share * cost.abs().amax(-1) + 2 * width * SMALLEST
