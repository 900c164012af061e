"""Tuned slopes and multipliers, as in α,β-CROWN: the twin of csrc/cpu/bound/case_tuning.h."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from advmimo.certify.case_bounds import CaseBounds, Cases, Lines, Pass
from advmimo.graph.relaxation import Relaxation
from advmimo.graph.rounding import SMALLEST

# Where features are cut the intervals do most of the work, and where neurons are, the multipliers.
_ROOT_STEPS, _STEPS_FOR_FEATURES, _STEPS_FOR_NEURONS = 20, 4, 12
# A step goes with the worst point's distance from its aim, in widths of the neuron's interval.
_FIRST_STEP, _DECAY, _MOMENTUM, _FARTHEST = 0.2, 0.8, 0.5, 2


class Relaxed(NamedTuple):
    """A node's first lines. The rest is `[cases, width]` each."""

    lines: Lines
    gap: Tensor
    """How far the activation can be from its chord."""
    least_slope: Tensor
    most_slope: Tensor

    @classmethod
    def of(cls, activation: Relaxation, low: Tensor, high: Tensor) -> "Relaxed":
        slopes = torch.stack(activation.first_slopes(low, high), 1)
        least, most = activation.intercepts(low, high, activation.chord(low, high))
        # What is left of a straight piece is float64's noise.
        is_bent = most - least > 2.0**-40 * torch.maximum(-low, high)
        ends = torch.stack([activation.derivative(low), activation.derivative(high)], 1)
        extremes = torch.cat([slopes, ends.where(is_bent[:, None], slopes)], 1).aminmax(dim=1)
        return cls(Lines.of(activation, low, high, slopes), (most - least) * is_bent, *extremes)

    def shifted(self, shifts: Tensor) -> Tensor:
        least, most = self.least_slope[:, None], self.most_slope[:, None]
        return (self.lines.slopes + shifts * (most - least)).clamp(least, most)


def stakes(found: Pass, relaxed: Sequence[Relaxed]) -> Tensor:
    """`[cases, places]`: the most that each neuron's lines can have added to the goal's limit."""
    own = [found.weights.get(value, node.gap * 0) for value, node in enumerate(relaxed, 1)]
    each = (w.abs().view_as(node.gap) * node.gap for w, node in zip(own, relaxed, strict=True))
    return torch.cat([torch.zeros_like(found.point[:, 0]), *each], 1).nan_to_num(0)


def tuned(
    bounds: CaseBounds, cases: Cases, relaxed: Sequence[Relaxed], is_root: bool
) -> tuple[Cases, Tensor, Tensor]:
    """The cases at the best of some steps, with its stakes; and the last step's worst point."""
    is_thorough = 2 * int(cases.features_matter.sum()) >= len(cases.row)
    later = _STEPS_FOR_FEATURES if is_thorough else _STEPS_FOR_NEURONS
    steps = _ROOT_STEPS if is_root else later
    best = Cases(*map(torch.clone, cases))._replace(limit=torch.full_like(cases.limit, torch.inf))
    at_stake, limit = torch.zeros_like(cases.low), cases.limit
    velocity = torch.zeros_like(cases.shifts)
    for step in range(steps):
        lines = _tuned_lines(bounds, cases, relaxed)
        found = bounds.of_goal(cases, lines)
        cases = cases._replace(limit=found.limit[:, 0])
        is_best = cases.limit <= best.limit
        for kept, own in zip((*best, at_stake), (*cases, stakes(found, relaxed)), strict=True):
            kept[is_best] = own[is_best]
        if step + 1 < steps:
            size = _FIRST_STEP * (1 - _DECAY * step / steps)
            outputs = _step_neurons(bounds, cases, relaxed, lines, found, size, velocity)
            if not bounds.goal.needs_all:
                _step_shares(bounds, cases, outputs, 2 / (step + 2) if is_root else size)
    return best._replace(limit=torch.minimum(limit, best.limit)), at_stake, found.point[:, 0]


def _tuned_lines(bounds: CaseBounds, cases: Cases, relaxed: Sequence[Relaxed]) -> list[Lines]:
    fields = (bounds.split(each)[1:] for each in (cases.low, cases.high, cases.shifts))
    return [
        Lines.of(node.op.activation, low, high, own.shifted(shifts))
        for node, own, low, high, shifts in zip(bounds.nodes, relaxed, *fields, strict=True)
    ]


def _step_neurons(
    bounds: CaseBounds,
    cases: Cases,
    relaxed: Sequence[Relaxed],
    lines: Sequence[Lines],
    found: Pass,
    size: float,
    velocity: Tensor,
) -> Tensor:
    """Goes forward along the lines from the worst point, to the outputs. On the way, each z gives
    the limit's derivative in its slope and its β, and those take a step in place, as does their
    `velocity` `[cases, 2, places]`."""
    variable = bounds.variable
    values = [variable.centre[cases.row] + variable.scale[cases.row] * found.point[:, 0]]
    fields = (cases.low, cases.high, cases.shifts, cases.betas, cases.is_cut, velocity)
    for (op, inputs, _), own, pair, low, high, shifts, beta, is_cut, speed in zip(
        bounds.nodes, relaxed, lines, *(bounds.split(each)[1:] for each in fields), strict=True
    ):
        weights = found.weights.get(len(values), torch.zeros_like(low[:, None]))
        weight, slope, intercept, touch = (
            each[:, 0] for each in (weights, *pair.taken_by(weights))
        )
        z = op.product(*(values[value] for value in inputs)) + op.constant
        values.append(slope * z + intercept)
        inside = z.clamp(low, high)

        # A line that touches at both ends, or at the worst point, is at a kink of the limit.
        points = torch.stack([torch.where(touch == low, high, low), inside])
        at_end, at_worst = (slope * points + intercept - op.activation.forward(points)).abs()
        moves = (at_end >= 0.02 * own.gap) & (at_worst >= 0.001 * own.gap)
        end = torch.where(beta > 0, low, torch.where(beta < 0, high, inside))
        aims = torch.stack([moves * weight.sign() * (touch - inside), end - z], 1)
        aims = (aims / (high - low + SMALLEST)[:, None]).clamp(-_FARTHEST, _FARTHEST)
        change, push = (size * speed.lerp_(aims, 1 - _MOMENTUM)).unbind(1)

        span = own.most_slope - own.least_slope + SMALLEST
        shift = (pair.slopes - own.lines.slopes) / span[:, None] + change[:, None]
        shifts.copy_(shift.where(torch.stack([weight < 0, weight > 0], 1), shifts))

        # The node's mean moves a β whose own weight is 0; and in an empty case, β must grow.
        pull = 2 * (weight.abs() + weight.abs().mean(1, keepdim=True)) + beta.abs()
        stepped = beta + is_cut * pull * push
        beta.copy_(stepped * (stepped * beta >= 0))
    return values[-1]


def _step_shares(bounds: CaseBounds, cases: Cases, outputs: Tensor, size: float) -> None:
    """Frank and Wolfe's step, to the least function. Multiples of 2⁻²⁰ add up to exactly 1."""
    least = (bounds.functions(cases.row) @ outputs[..., None]).argmin(1)
    cases.shares.copy_((cases.shares * (1 - size) * 2**20).floor() / 2**20)
    cases.shares.scatter_add_(1, least, 1 - cases.shares.sum(1, keepdim=True))
