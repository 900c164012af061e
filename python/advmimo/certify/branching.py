"""Tighter bounds for undecided rows: tuned slopes, and branching on neurons or on the input.

Most of a linear bound's slack comes from a few neurons whose range covers the bend of their
activation. Splitting one's range gives two cases, each with closer lines. A case's limits on the
neuron enter the bound through a Lagrange multiplier, β. Any slopes and β give a sound bound, so
tuning them can only help. This is α,β-CROWN.
"""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from advmimo.certify.linear import Box, Coefficients, Interval, node_intervals, nodes_of
from advmimo.graph.core import Graph
from advmimo.graph.relaxation import Relaxation

_FIRST_ITERATIONS, _LATER_ITERATIONS = 20, 8
_DEEPEST = 40


class _Cases(NamedTuple):
    """Each field has a leading axis of cases; neurons of all hidden nodes lie side by side."""

    row: Tensor
    limit: Tensor
    low: Tensor
    high: Tensor
    alphas: Tensor
    """`[cases, 2, neurons]`: of the slopes below and above, in units of the slope's spread."""
    betas: Tensor
    split: Tensor

    def select(self, chosen: Tensor) -> "_Cases":
        return _Cases(*(field[chosen] for field in self))


class Effort(NamedTuple):
    """A row is worked on until its limit is at most its `goal`, or it has `most_cases` open."""

    goal: Tensor
    most_cases: int
    deadline: float

    def still_open(self, undecided: Tensor, rows: Tensor, depth: int) -> Tensor:
        crowded = torch.bincount(rows[undecided], minlength=len(self.goal)) * 2 > self.most_cases
        return undecided & ~crowded[rows] & (depth < _DEEPEST and time.monotonic() < self.deadline)


def split_neuron_limit(graph: Graph, box: Box, known: Sequence[Interval], effort: Effort) -> Tensor:
    """`[n]`: the most of the graph's one output, given each node's interval."""
    search, result = _Search(graph, known, box), torch.full_like(effort.goal, -torch.inf)
    low, high = (torch.cat([each[side] for each in known[:-1]], 1) for side in (0, 1))
    rows, zeros = torch.arange(len(low), device=low.device), torch.zeros_like(low)
    limit = known[-1].high[:, 0].nan_to_num(torch.inf, torch.inf)
    cases = _Cases(rows, limit, low, high, torch.stack([zeros] * 2, 1), zeros, zeros > 0)
    for depth in range(_DEEPEST + 1):
        cases, slack = search.tuned(cases, _LATER_ITERATIONS if depth else _FIRST_ITERATIONS)
        undecided = (cases.limit > effort.goal[cases.row]) & (slack.amax(1) > 0)
        is_open = effort.still_open(undecided, cases.row, depth)
        result.scatter_reduce_(0, cases.row[~is_open], cases.limit[~is_open], "amax")
        if not is_open.any():
            break
        cases = search.branched(cases.select(is_open), slack[is_open].argmax(1, keepdim=True))
    return result


def split_input_limit(graph: Graph, box: Box, effort: Effort) -> Tensor:
    """The same by halving the box, which pays only where few features can move."""
    goal = effort.goal
    rows, result = torch.arange(len(goal), device=goal.device), torch.full_like(goal, -torch.inf)
    sensitivity = nodes_of(graph)[0][0].bound_backward(None)[0].abs().sum(0)
    for depth in range(_DEEPEST + 1):
        limit = node_intervals(graph, box)[-1].high[:, 0].nan_to_num(torch.inf, torch.inf)
        is_open = effort.still_open(limit > goal[rows], rows, depth)
        result.scatter_reduce_(0, rows[~is_open], limit[~is_open], "amax")
        if not is_open.any():
            break
        (centre, radius, _), rows = box.select(is_open), rows[is_open].repeat(2)
        widest = (radius * sensitivity).argmax(1, keepdim=True)
        half = torch.zeros_like(radius).scatter(1, widest, radius.gather(1, widest) / 2)
        box = Box(torch.cat([centre - half, centre + half]), (radius - half).repeat(2, 1))
    return result


class _Search:
    def __init__(self, graph: Graph, intervals: Sequence[Interval], box: Box) -> None:
        *self._hidden, self._last = nodes_of(graph)
        self._intervals, self._box = intervals, box
        self._widths = [known.low.shape[1] for known in intervals[:-1]]

    def tuned(self, cases: _Cases, iterations: int) -> tuple[_Cases, Tensor]:
        """The cases after sign steps on their slopes and β, and each neuron's slack."""
        roundings = (known.rounding[cases.row] for known in self._intervals[:-1])
        intervals = list(map(Interval, *self._ends(cases), roundings))
        first = self._of_neurons(cases, lambda op, *ends: torch.stack(op.first_slopes(*ends), 1))
        rise = self._of_neurons(cases, lambda op, a, b: op.derivative(b) - op.derivative(a))
        spread = (first[:, :1] - first[:, 1:]).abs() + rise.abs()[:, None]
        own_rounding = torch.cat([known.own_rounding() for known in intervals], 1)
        limit, alphas, betas = cases.limit, cases.alphas, cases.betas
        for iteration in range(iterations):
            slopes = first + alphas * spread
            bound, weights, gaps, by_slope, by_beta = self._bound(
                cases.row, intervals, slopes, betas
            )
            # A slope and a β may cancel, but what is left of them has an allowance of its own.
            limit = torch.fmin(limit, bound + (betas.abs() * own_rounding).sum(1))
            size = 0.2 * 0.1 ** (iteration / iterations)
            used = torch.stack([weights < 0, weights > 0], 1)
            alphas = alphas - size * used * by_slope.sign()[:, None]
            betas = betas - 2 * size * cases.split * weights.abs() * by_beta.sign()
        slack = (weights.abs() * gaps).nan_to_num(0)
        return cases._replace(limit=limit, alphas=alphas, betas=betas), slack

    def branched(self, cases: _Cases, neuron: Tensor) -> _Cases:
        """Each case as two, cut where the activation of `neuron` is farthest from its chord."""
        cut = self._of_neurons(cases, Relaxation.branching_point).gather(1, neuron)
        cases = cases._replace(
            split=cases.split.scatter(1, neuron, True),
            alphas=cases.alphas.scatter(2, neuron[:, None].expand(-1, 2, -1), 0.0),
        )
        below = cases._replace(high=cases.high.scatter(1, neuron, cut))
        above = cases._replace(low=cases.low.scatter(1, neuron, cut))
        return _Cases(*map(torch.cat, zip(below, above, strict=True)))

    def _ends(self, cases: _Cases) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        return cases.low.split(self._widths, 1), cases.high.split(self._widths, 1)

    def _of_neurons(self, cases: _Cases, function: Callable[..., Tensor]) -> Tensor:
        """`function(activation, low, high)` of each hidden node, side by side."""
        activations = (op.activation for op, _ in self._hidden)
        return torch.cat(list(map(function, activations, *self._ends(cases))), -1)

    def _bound(
        self, rows: Tensor, intervals: Sequence[Interval], slopes: Tensor, betas: Tensor
    ) -> tuple[Tensor, ...]:
        """The bound; then for each neuron its weight in it, the slack of its line at the worst
        point, and the bound's derivatives in its slope and its β."""
        (last, inputs), box, lines = self._last, self._box.select(rows), []
        bound = (last.constant + self._intervals[-1].rounding[rows])[:, 0]
        pending = Coefficients().add(inputs, last.bound_backward(bound.new_ones(len(rows), 1)))
        pairs, own_betas = slopes.split(self._widths, 2), betas.split(self._widths, 1)
        for at, (op, inputs) in reversed(list(enumerate(self._hidden))):
            (low, high, rounding), pair, beta = intervals[at], pairs[at], own_betas[at]
            weights = pending.pop(at + 1) if at + 1 in pending else torch.zeros_like(low)
            sign = weights.sign()
            slope = torch.where(sign > 0, pair[:, 1], pair[:, 0])
            touch, intercept = op.activation.touching(low, high, slope, sign)
            end = torch.where(beta > 0, low, high)
            before = weights * slope + beta
            bound = bound + (
                weights * intercept - beta * end + before * op.constant + before.abs() * rounding
            ).sum(1)
            lines.append((weights, slope, touch, intercept, beta, end))
            pending.add(inputs, op.bound_backward(before))
        weights = pending[0]
        bound = bound + (weights * box.centre + weights.abs() * box.radius).sum(1)

        # Forward along the lines from the worst corner: the relaxed network's worst case.
        values, columns = [box.centre + weights.sign() * box.radius], []
        for (op, inputs), (low, high, _) in zip(self._hidden, intervals, strict=True):
            own, slope, touch, intercept, beta, end = lines.pop()
            reached = op.product(*(values[value] for value in inputs)) + op.constant
            values.append(slope * reached + intercept)
            inside = reached.clamp(low, high)
            slack = (slope * inside + intercept - op.activation.forward(inside)).abs()
            outside = reached - torch.where(beta == 0, inside, end)
            columns.append((own, slack, own * (reached - touch), outside))
        return bound, *(torch.cat(same, 1) for same in zip(*columns, strict=True))
