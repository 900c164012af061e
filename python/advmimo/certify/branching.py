"""Tighter bounds for undecided rows: tuned slopes, and branching on neurons or on the input.

Most of a linear bound's slack comes from a few neurons whose range covers the bend of their
activation. Splitting one's range gives two cases, each with closer lines. A case's limits on the
neuron enter the bound through a Lagrange multiplier, the tilt. Any slopes and tilts give a sound
bound, so tuning them can only help.
"""

import time
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from advmimo.certify.linear import Box, Range, Stage, first_slopes, linear_ranges

_FIRST_ITERATIONS, _LATER_ITERATIONS = 20, 8
_DEEPEST = 40


class _Cases(NamedTuple):
    """Each field has a leading axis of cases; neurons of all hidden stages lie side by side."""

    row: Tensor
    limit: Tensor
    low: Tensor
    high: Tensor
    shifts: Tensor
    """`[cases, 2, neurons]`: of the slopes below and above, in units of the slope's spread."""
    tilts: Tensor
    split: Tensor

    def select(self, chosen: Tensor) -> "_Cases":
        return _Cases(*(field[chosen] for field in self))


def refined_limit(
    stages: Sequence[Stage],
    ranges: Sequence[Range],
    box: Box,
    goal: Tensor,
    most_cases: int,
    deadline: float,
) -> Tensor:
    """`[n]`: the most of the last stage's one output.

    A row is worked on until that is at most its `goal`, or it has `most_cases` open at once.
    """
    search = _Search(stages, ranges, box)
    rows = torch.arange(len(goal), device=goal.device)
    low, high = (torch.cat([known[side] for known in ranges[:-1]], 1) for side in (0, 1))
    zeros = torch.zeros_like(low)
    cases = _Cases(
        rows, ranges[-1].high[:, 0], low, high, torch.stack([zeros] * 2, 1), zeros, zeros > 0
    )
    cases = cases._replace(limit=cases.limit.nan_to_num(torch.inf, torch.inf))
    result = torch.full_like(goal, -torch.inf)
    for depth in range(_DEEPEST + 1):
        cases, slack = search.tuned(cases, _LATER_ITERATIONS if depth else _FIRST_ITERATIONS)
        undecided = (cases.limit > goal[cases.row]) & (slack.amax(1) > 0)
        is_open = _still_open(undecided, cases.row, most_cases, depth, deadline)
        result.scatter_reduce_(0, cases.row[~is_open], cases.limit[~is_open], "amax")
        if not is_open.any():
            break
        cases = search.branched(cases.select(is_open), slack[is_open].argmax(1, keepdim=True))
    return result


def split_input_limit(
    stages: Sequence[Stage], box: Box, goal: Tensor, most_cases: int, deadline: float
) -> Tensor:
    """The same by halving the box, which pays only where few features can move."""
    rows, result = torch.arange(len(goal), device=goal.device), torch.full_like(goal, -torch.inf)
    sensitivity = stages[0].weight.abs().sum(0)
    for depth in range(_DEEPEST + 1):
        limit = linear_ranges(stages, box)[-1].high[:, 0].nan_to_num(torch.inf, torch.inf)
        is_open = _still_open(limit > goal[rows], rows, most_cases, depth, deadline)
        result.scatter_reduce_(0, rows[~is_open], limit[~is_open], "amax")
        if not is_open.any():
            break
        (centre, radius), rows = box.select(is_open), rows[is_open].repeat(2)
        widest = (radius * sensitivity).argmax(1, keepdim=True)
        half = torch.zeros_like(radius).scatter(1, widest, radius.gather(1, widest) / 2)
        box = Box(torch.cat([centre - half, centre + half]), (radius - half).repeat(2, 1))
    return result


def _still_open(
    undecided: Tensor, rows: Tensor, most_cases: int, depth: int, deadline: float
) -> Tensor:
    crowded = torch.bincount(rows[undecided], minlength=int(rows.max()) + 1) * 2 > most_cases
    return undecided & ~crowded[rows] & (depth < _DEEPEST and time.monotonic() < deadline)


class _Search:
    def __init__(self, stages: Sequence[Stage], ranges: Sequence[Range], box: Box) -> None:
        self._stages, self._ranges, self._box = stages, ranges, box
        self._widths = [len(stage.bias) for stage in stages[:-1]]

    def tuned(self, cases: _Cases, iterations: int) -> tuple[_Cases, Tensor]:
        """The cases after sign steps on their slopes and tilts, and each neuron's slack."""
        ranges = self._ranges_of(cases)
        first = torch.cat(
            [torch.stack(list(pair), 1) for pair in first_slopes(self._stages, ranges)], 2
        )
        spread = (first[:, :1] - first[:, 1:]).abs() + self._slope_spread(ranges)[:, None]
        own_rounding = torch.cat([known.own_rounding() for known in ranges], 1)
        limit, shifts, tilts = cases.limit, cases.shifts, cases.tilts
        for iteration in range(iterations):
            slopes = first + shifts * spread
            bound, weights, gaps, by_slope, by_tilt = self._bound(cases.row, ranges, slopes, tilts)
            # A slope and a tilt may cancel, but what is left of them has an allowance of its own.
            limit = torch.fmin(limit, bound + (tilts.abs() * own_rounding).sum(1))
            size = 0.2 * 0.1 ** (iteration / iterations)
            used = torch.stack([weights < 0, weights > 0], 1)
            shifts = shifts - size * used * by_slope.sign()[:, None]
            tilts = tilts - 2 * size * cases.split * weights.abs() * by_tilt.sign()
        return cases._replace(limit=limit, shifts=shifts, tilts=tilts), (
            weights.abs() * gaps
        ).nan_to_num(0)

    def branched(self, cases: _Cases, neuron: Tensor) -> _Cases:
        """Each case as two, cut where the activation of `neuron` is farthest from its chord."""
        pairs = zip(self._stages, self._ranges_of(cases), strict=False)
        cuts = torch.cat([stage.curve.bend(known.low, known.high) for stage, known in pairs], 1)
        cut = cuts.gather(1, neuron)
        cases = cases._replace(
            split=cases.split.scatter(1, neuron, True),
            shifts=cases.shifts.scatter(2, neuron[:, None].expand(-1, 2, -1), 0.0),
        )
        below = cases._replace(high=cases.high.scatter(1, neuron, cut))
        above = cases._replace(low=cases.low.scatter(1, neuron, cut))
        return _Cases(*map(torch.cat, zip(below, above, strict=True)))

    def _ranges_of(self, cases: _Cases) -> list[Range]:
        sides = zip(
            cases.low.split(self._widths, 1),
            cases.high.split(self._widths, 1),
            self._ranges,
            strict=False,
        )
        return [Range(low, high, known.rounding[cases.row]) for low, high, known in sides]

    def _slope_spread(self, ranges: Sequence[Range]) -> Tensor:
        pairs = zip(self._stages, ranges, strict=False)
        return torch.cat(
            [(s.curve.slope(r.high) - s.curve.slope(r.low)).abs() for s, r in pairs], 1
        )

    def _bound(
        self, rows: Tensor, ranges: Sequence[Range], slopes: Tensor, tilts: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """The bound; then for each neuron its weight in it, the slack of its line at the worst
        point, and the bound's derivatives in its slope and its tilt."""
        *hidden, last = self._stages
        box = self._box.select(rows)
        bound = (last.bias + self._ranges[-1].rounding[rows])[:, 0]
        weights, lines = last.weight.expand(len(rows), -1), []
        parts = zip(
            hidden, ranges, slopes.split(self._widths, 2), tilts.split(self._widths, 1), strict=True
        )
        for (weight, bias, curve, _), (low, high, rounding), pair, tilt in reversed(list(parts)):
            sign = weights.sign()
            slope = torch.where(sign > 0, pair[:, 1], pair[:, 0])
            touch, offset = curve.touching(low, high, slope, sign)
            end = torch.where(tilt > 0, low, high)
            before = weights * slope + tilt
            bound = bound + (
                weights * offset - tilt * end + before * bias + before.abs() * rounding
            ).sum(1)
            lines.append((weights, slope, touch, offset, tilt, end))
            weights = before @ weight
        bound = bound + (weights * box.centre + weights.abs() * box.radius).sum(1)

        # Forward along the lines from the worst corner: the relaxed network's worst case.
        values, columns = box.centre + weights.sign() * box.radius, []
        for (weight, bias, curve, _), (low, high, _), line in zip(
            hidden, ranges, reversed(lines), strict=True
        ):
            own, slope, touch, offset, tilt, end = line
            reached = values @ weight.T + bias
            values = slope * reached + offset
            inside = reached.clamp(low, high)
            slack = (slope * inside + offset - curve(inside)).abs()
            outside = reached - torch.where(tilt == 0, inside, end)
            columns.append((own, slack, own * (reached - touch), outside))
        weights, gaps, by_slope, by_tilt = (
            torch.cat(same, 1) for same in zip(*columns, strict=True)
        )
        return bound, weights, gaps, by_slope, by_tilt
