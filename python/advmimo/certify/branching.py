"""Tighter bounds for undecided rows, by cutting each row's region into cases.

Most of a linear bound's slack comes from a few neurons whose range covers the bend of their
activation. A cut of one's range, or of a feature that drives many, gives two cases with closer
lines. This file shares the time among the rows; the kernel bounds the cases, or else `cases.py`.
"""

import time

import torch
from torch import Tensor

from advmimo.backends import branching_kernel
from advmimo.backends.branching_kernel import Searched, SearchGoal, SearchNode, Variable
from advmimo.certify import cases
from advmimo.certify.goals import Found, Goal
from advmimo.certify.linear import Activated, Box, nodes_of
from advmimo.certify.planes import Planes

# The most cases that a row may have open, round by round. Each round starts its rows afresh.
_ROUNDS = tuple(8 * 4**each for each in range(8))
# A row's slack falls about as the cube root of its cases. No guess makes it sit out three rounds.
_CASES_BY_SLACK, _MOST_GUESSED_GROWTH = 3, 64
# A row that rounding keeps from a proof gets this many, since a case may still break it.
_OPEN_FOR_AN_ATTACK = 512
# The neurons of all rows whose intervals are found together, before the clock is read again.
_NEURONS_AT_ONCE = 2**17


def split_neurons(planes: Planes, goal: Goal, thresholds: Tensor, deadline: float) -> Found:
    """Works on each row until its limit is at most its threshold, or a point scores above that.

    `thresholds` is float64 `[n]`, and `deadline` is by `time.monotonic`. Every row gets a little
    effort, in order, and then those that look nearest to a proof get more. One that is not reached
    in time has an infinite limit.
    """
    box = planes.box
    neurons = sum(len(op.constant) for op, _ in nodes_of(planes.graph))
    best, needed = Searched.nothing(variable_of(box)), torch.zeros_like(thresholds)
    for most_open in _ROUNDS:
        due = needed.argsort(stable=True)[: int((needed <= most_open).sum())]
        for rows in due.split(max(_NEURONS_AT_ONCE // neurons, 1)):
            if not len(rows) or time.monotonic() >= deadline:
                break
            own, threshold = planes.over(box.select(rows)), thresholds[rows]
            found = search_cases(own, goal.select(rows), threshold, most_open, deadline)
            _keep_best(best, rows, found)
            limit, score = best.limit[rows], best.score[rows]
            # One that stopped after few cases has no cut left, or no memory for more.
            goes_on = (limit > threshold) & (score <= threshold) & (found.cases > most_open / 4)
            if most_open >= _OPEN_FOR_AN_ATTACK:
                worst = _in_box(own.box, best.point[rows])
                goes_on &= own.limit_at(goal.select(rows), worst) <= threshold
            guess = (most_open * _growth_needed(limit, score, threshold)).clamp_max(_ROUNDS[-1])
            needed[rows] = guess.where(goes_on, torch.inf)
    return Found(best.limit, _in_box(box, best.point))


def search_cases(
    planes: Planes, goal: Goal, thresholds: Tensor, most_open: int, deadline: float
) -> Searched:
    """One round: each row in turn, until it is decided or has `most_open` cases open."""
    pairs = zip(nodes_of(planes.graph), planes.intervals, strict=True)
    nodes = [SearchNode(op, inputs, known) for (op, inputs), known in pairs]
    last, _, (low, high, _) = nodes[-1]
    outputs = Activated.of(last.activation, low, high).magnitude
    aim = SearchGoal(goal.weights, goal.allowance(outputs), goal.needs_all, thresholds)
    search = cases.search_cases if planes.kernel is None else branching_kernel.search_cases
    return search(nodes, variable_of(planes.box), aim, most_open, deadline)


def variable_of(box: Box) -> Variable:
    if box.ball is None:
        ones = torch.ones_like(box.radius)
        return Variable(box.centre, box.radius, -ones, ones, has_ball=False)
    moves = (box.radius > 0) & (box.ball.radius > 0)
    centre, scale = box.ball.centre.where(box.radius > 0, box.centre), box.ball.radius * moves
    # The box's ends are moved out by what float64 loses of them here.
    radius = box.radius + 2.0**-50 * (box.centre.abs() + centre.abs() + box.radius)
    low, high = (
        torch.where(moves, (box.centre - centre + side * radius) / scale, 0).clamp(-1, 1)
        for side in (-1, 1)
    )
    return Variable(centre, scale, low, high, has_ball=True)


def _in_box(box: Box, v: Tensor) -> Tensor:
    centre, scale, *_ = variable_of(box)
    return (centre + scale * v).clamp(box.centre - box.radius, box.centre + box.radius)


def _keep_best(best: Searched, rows: Tensor, found: Searched) -> None:
    best.limit[rows] = best.limit[rows].fmin(found.limit)
    is_worse = found.score > best.score[rows]
    best.score[rows[is_worse]] = found.score[is_worse]
    best.point[rows[is_worse]] = found.point[is_worse]


def _growth_needed(limit: Tensor, score: Tensor, threshold: Tensor) -> Tensor:
    """About how many times as many cases a proof would take, from the slack over the room."""
    growth = (((limit - score) / (threshold - score)) ** _CASES_BY_SLACK).nan_to_num(torch.inf)
    # Unlike a clamp, this keeps the order of the rows that it holds back.
    return 1 / (1 / growth + 1 / _MOST_GUESSED_GROWTH)
