"""Limits over a batch of cases, in float64: the twin of csrc/cpu/bound/case_passes.h.

A case is an interval for each feature and each neuron. Any slopes, multipliers and shares give a
sound limit.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from advmimo.backends.branching_kernel import SearchGoal, SearchNode, Variable
from advmimo.certify.linear import Coefficients, Interval
from advmimo.graph.relaxation import Relaxation

_NEWTON_STEPS = 3


class Cases(NamedTuple):
    """Each field has a leading axis of cases. The features and all neurons lie side by side."""

    row: Tensor
    limit: Tensor
    low: Tensor
    high: Tensor
    shifts: Tensor
    """`[cases, 2, places]`: of the slopes below and above, in units of the range of slopes."""
    betas: Tensor
    """The Lagrange multiplier on a neuron's low end or, if negative, on its high end."""
    is_cut: Tensor
    shares: Tensor
    """`[cases, functions]`: of the goal's functions, adding up to 1."""
    features_matter: Tensor

    def select(self, chosen: Tensor) -> "Cases":
        return Cases(*(field[chosen] for field in self))

    @classmethod
    def joined(cls, parts: Sequence["Cases"]) -> "Cases":
        return cls(*map(torch.cat, zip(*parts, strict=True)))


class Lines(NamedTuple):
    """`[cases, 2, width]` each: below and above a node's activation."""

    slopes: Tensor
    intercepts: Tensor
    touches: Tensor

    @classmethod
    def of(cls, activation: Relaxation, low: Tensor, high: Tensor, slopes: Tensor) -> "Lines":
        sides = slopes.new_tensor([[-1.0], [1.0]])
        low, high = (end[:, None].expand_as(slopes) for end in (low, high))
        touches, intercepts = activation.touching(low, high, slopes, sides)
        return cls(slopes, intercepts, touches)

    def taken_by(self, weights: Tensor) -> "Lines":
        """Those on the side that each of the `weights` `[cases, k, width]` needs."""
        return Lines(*(torch.where(weights > 0, each[:, 1:], each[:, :1]) for each in self))


class Pass(NamedTuple):
    limit: Tensor
    """`[cases, k]`."""
    weights: dict[int, Tensor]
    """`[cases, k, width]`, on v and on the outputs of each node that the pass went through."""
    point: Tensor
    """`[cases, k, d]`: about where the limit is reached."""


class CaseBounds:
    def __init__(self, nodes: Sequence[SearchNode], variable: Variable, goal: SearchGoal) -> None:
        self.nodes, self.variable, self.goal = nodes, variable, goal
        self.widths = [variable.centre.shape[1], *(len(node.op.constant) for node in nodes)]
        self._own_rounding = [Interval(*node.interval).own_rounding() for node in nodes]

    def split(self, places: Tensor) -> Sequence[Tensor]:
        """Views of the features' part, and of each node's."""
        return torch.split(places, self.widths, -1)

    def functions(self, rows: Tensor) -> Tensor:
        weights = self.goal.weights
        return weights if len(weights) == 1 else weights[rows]

    def of_goal(self, cases: Cases, lines: Sequence[Lines]) -> Pass:
        weights = cases.shares[:, None] @ self.functions(cases.row)
        allowance = (cases.shares * self.goal.allowance[cases.row]).sum(1, keepdim=True)
        pending = Coefficients({len(self.nodes): weights})
        return self._backward(cases, lines, pending, allowance, with_betas=True)

    def of_neurons(self, cases: Cases, lines: Sequence[Lines], neurons: Tensor) -> Pass:
        """The most of the `neurons` `[cases, m]` of the node after `lines`, and then of their
        negatives."""
        op, inputs, (_, _, rounding) = self.nodes[len(lines)]
        one_hot = rounding.new_zeros(*neurons.shape, rounding.shape[1])
        rows = op.bound_backward(one_hot.scatter_(2, neurons[..., None], 1.0))
        pending = Coefficients().add(inputs, [torch.cat([each, -each], 1) for each in rows])
        constant, margin = op.constant[neurons], rounding[cases.row].gather(1, neurons)
        total = torch.cat([margin + constant, margin - constant], 1)
        return self._backward(cases, lines, pending, total, with_betas=False)

    def _backward(
        self,
        cases: Cases,
        lines: Sequence[Lines],
        pending: Coefficients,
        total: Tensor,
        with_betas: bool,
    ) -> Pass:
        lows, highs, betas = (self.split(x[:, None]) for x in (cases.low, cases.high, cases.betas))
        met = {}
        while value := max(pending):
            op, inputs, (_, _, rounding) = self.nodes[value - 1]
            weights = met[value] = pending.pop(value)
            slopes, intercepts, _ = lines[value - 1].taken_by(weights)
            before, terms = weights * slopes, weights * intercepts
            if with_betas:
                beta = betas[value]
                # A slope and a β may cancel, but what is left of them has an allowance of its own.
                terms += beta.abs() * self._own_rounding[value - 1][cases.row, None]
                terms -= beta * torch.where(beta > 0, lows[value], highs[value])
                before += beta
            margin = before.abs() @ rounding[cases.row, :, None]
            total = total + terms.sum(2) + before @ op.constant + margin[..., 0]
            pending.add(inputs, op.bound_backward(before))
        centre, scale = (each[cases.row, None] for each in self.variable[:2])
        met[0] = pending[0] * scale
        most, point = _most(met[0], lows[0], highs[0], self.variable.has_ball)
        limit = total + (pending[0] * centre).sum(2) + most
        return Pass(limit.where(limit.isfinite(), torch.inf), met, point)


def _most(weights: Tensor, low: Tensor, high: Tensor, has_ball: bool) -> tuple[Tensor, Tensor]:
    """The most of `weights` times v along the last axis, and about where that is.

    In the unit ball it is at most μ + Σ max (w v - μ v²) for any μ > 0. Newton's steps seek the μ
    that puts the maximum on the sphere.
    """
    point = torch.where(weights > 0, high, low)
    most, mu = (weights * point).sum(-1, keepdim=True), weights.norm(dim=-1, keepdim=True) / 2
    for _ in range(_NEWTON_STEPS if has_ball else 0):
        mu = mu.clamp(2.0**-60, 2.0**60)
        wanted = weights / (2 * mu)
        v = wanted.clamp(low, high)
        norm, loose = (each.sum(-1, keepdim=True) for each in (v * v, v * v * (v == wanted)))
        own_rounding = (weights.shape[-1] + 8) * 2.0**-51 * (1 + norm)
        limit = (weights * v).sum(-1, keepdim=True) + mu * (1 - norm + own_rounding)
        most, point = torch.fmin(most, limit), v.where(limit < most, point)
        room = 1 - (norm - loose)
        mu = mu * torch.where(room > 0, loose / room, 64).sqrt().clamp(1 / 8, 8)
    return most[..., 0], point
