"""The search that cuts neurons and features, in torch: the twin of csrc/cpu/bound/case_tile.cpp.

The kernel takes one row at a time, and its worst cases first. This takes a level of several rows'
cases at a time, which proves a row with about as many.
"""

import time
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from advmimo.backends.branching_kernel import Searched, SearchGoal, SearchNode, Variable
from advmimo.certify.case_bounds import CaseBounds, Cases
from advmimo.certify.case_tuning import Relaxed, stakes, tuned
from advmimo.certify.linear import outputs_of
from advmimo.graph.rounding import SMALLEST

# Tightening a case may take the work of this many pairs of passes from the goal.
_THOROUGH_PASSES, _QUICK_PASSES = 1000, 10
_WORK_OF_NEURON = 12
_MOST_GROWTH = 4
_MOST_CUTS_TO_GO = 64
_CASES_PER_OPEN_CASE = 16
# Float64 numbers: in a field of the cases that are bounded together; in a temporary of tightening;
# and in a field of all open cases.
_BATCH_ELEMENTS, _TIGHTENING_ELEMENTS, _OPEN_ELEMENTS = 2**16, 2**23, 2**24


def search_cases(
    nodes: Sequence[SearchNode],
    variable: Variable,
    goal: SearchGoal,
    most_open: int,
    deadline: float,
) -> Searched:
    """Rows in order, each until it is decided or has `most_open` cases open."""
    bounds, result = CaseBounds(nodes, variable, goal), Searched.nothing(variable)
    places = sum(bounds.widths)
    roots = goal.weights.shape[1] if goal.needs_all else 1
    most_open = min(most_open, _OPEN_ELEMENTS // places) + roots
    rows = torch.arange(len(result.limit), device=result.limit.device)
    for group in rows.split(max(min(4 * _BATCH_ELEMENTS // places, 512) // most_open, 1)):
        if time.monotonic() < deadline:
            result.limit[group] = -torch.inf
            _search(bounds, _roots(bounds, group, roots), most_open, deadline, result)
    return result


def _roots(bounds: CaseBounds, rows: Tensor, count: int) -> Cases:
    """Each function that must hold has a root of its own. If any will do, the first starts."""
    ends = [bounds.variable[2:4], *(node.interval[:2] for node in bounds.nodes)]
    row = rows.repeat_interleave(count)
    low, high = (torch.cat([each[row] for each in side], 1) for side in zip(*ends, strict=True))
    shares = torch.eye(count, bounds.goal.weights.shape[1]).to(low).repeat(len(rows), 1)
    zeros, limit = torch.zeros_like(low), low.new_full((len(low),), torch.inf)
    shifts = torch.stack([zeros, zeros], 1)
    return Cases(row, limit, low, high, shifts, zeros, zeros > 0, shares, limit > 0)


def _search(
    bounds: CaseBounds, cases: Cases, most_open: int, deadline: float, result: Searched
) -> None:
    thresholds, is_root = bounds.goal.thresholds, True
    size = max(_BATCH_ELEMENTS // sum(bounds.widths), 1)
    while len(cases.row):
        children = []
        for chosen in torch.arange(len(cases.row), device=cases.row.device).split(size):
            batch = cases.select(chosen)
            if time.monotonic() < deadline:
                batch, at_stake, point = _bounded(bounds, batch, is_root)
                _try_points(bounds, batch.row, point, result)
                goes_on = (batch.limit > thresholds[batch.row]) & (at_stake.amax(1) > 0)
                children.append(_cut(bounds, batch.select(goes_on), at_stake[goes_on]))
                batch = batch.select(~goes_on)
            result.limit.scatter_reduce_(0, batch.row, batch.limit, "amax")
        if not children:
            return
        cases, is_root = Cases.joined(children), False
        # No proof can come after a point, or a case that cannot be cut, has passed the threshold.
        is_over = torch.maximum(result.score, result.limit) > thresholds
        is_over |= cases.row.bincount(minlength=len(thresholds)) > most_open
        is_over |= result.cases > _CASES_PER_OPEN_CASE * most_open
        ended = is_over[cases.row]
        result.limit.scatter_reduce_(0, cases.row[ended], cases.limit[ended], "amax")
        cases = cases.select(~ended)


def _bounded(bounds: CaseBounds, cases: Cases, is_root: bool) -> tuple[Cases, Tensor, Tensor]:
    """The cases with their limits, the stake of each place that can be cut, and worst points."""
    ends = zip(bounds.nodes, *(bounds.split(end)[1:] for end in cases[2:4]), strict=True)
    relaxed = [Relaxed.of(node.op.activation, low, high) for node, low, high in ends]
    of_features = _tighten(bounds, cases, relaxed)
    cases, at_stake, point = tuned(bounds, cases, relaxed, is_root)
    features = bounds.widths[0]
    moves = bounds.variable.scale[cases.row] != 0
    at_stake[:, :features] = of_features + SMALLEST * moves * (cases.high - cases.low)[:, :features]
    at_stake *= cases.high - cases.low > 2.0**-24 * torch.maximum(-cases.low, cases.high)
    # Where the neurons' stakes are too small to close the gap, only a smaller box can.
    is_spent = _MOST_CUTS_TO_GO * at_stake.amax(1) < cases.limit - bounds.goal.thresholds[cases.row]
    at_stake[is_spent & at_stake[:, :features].any(1), features:] = 0
    at_stake[cases.limit.isinf()] = 0
    features_matter = 2 * at_stake[:, :features].amax(1) > at_stake.amax(1)
    return cases._replace(features_matter=features_matter), at_stake, point


def _tighten(bounds: CaseBounds, cases: Cases, relaxed: list[Relaxed]) -> Tensor:
    """In place, bounds a neuron again if its share of the stakes is worth the passes. It gives
    each feature's stake: about what halving it would take off the limit."""
    found = bounds.of_goal(cases, [each.lines for each in relaxed])
    cases.limit.clamp_(max=found.limit[:, 0])
    at_stake = stakes(found, relaxed)
    passes = torch.where(cases.features_matter, _THOROUGH_PASSES, _QUICK_PASSES)[:, None]
    shares = at_stake / (at_stake.sum(1, keepdim=True) + SMALLEST)
    # A smaller box may leave no point on a cut neuron's side.
    worth = bounds.split(shares * passes + cases.is_cut * cases.features_matter[:, None])
    lows, highs = bounds.split(cases.low), bounds.split(cases.high)
    of_features, costs = torch.zeros_like(lows[0]), _costs(bounds)
    room = _TIGHTENING_ELEMENTS // (2 * len(cases.row) * max(bounds.widths))
    for value, node in enumerate(bounds.nodes, 1):
        count = min(round((worth[value] > costs[value - 1]).sum().item() / len(cases.row)), room)
        if not count:
            continue
        neurons, low, high = worth[value].topk(count).indices, lows[value], highs[value]
        own = bounds.of_neurons(cases, [each.lines for each in relaxed[: value - 1]], neurons)
        old = low.gather(1, neurons), high.gather(1, neurons)
        least, most = old[0].fmax(-own.limit[:, count:]), old[1].fmin(own.limit[:, :count])
        is_empty = least > most
        cases.limit[is_empty.any(1)] = -torch.inf
        low.scatter_(1, neurons, old[0].where(is_empty, least))
        high.scatter_(1, neurons, old[1].where(is_empty, most))
        relaxed[value - 1] = Relaxed.of(node.op.activation, low, high)

        stake = (found.weights[value][:, 0].abs() * relaxed[value - 1].gap).gather(1, neurons)
        moved = own.weights[0].abs().unflatten(1, (2, -1)).mean(1) * (highs[0] - lows[0])[:, None]
        of_features += _credit(stake, most - least, moved, bounds.variable.has_ball)
    return of_features.nan_to_num(0)


def _costs(bounds: CaseBounds) -> list[float]:
    """For each node, the work of a pass from one of its neurons, as a share of the goal's."""

    def work(matrix: Tensor) -> int:
        return matrix.numel() if matrix.layout is torch.strided else 4 * len(matrix.values())

    products = [0, *(sum(map(work, node.op.matrices())) for node in bounds.nodes)]
    own = (_WORK_OF_NEURON * n + each for n, each in zip(bounds.widths, products, strict=True))
    *before, whole = accumulate(own)
    return [each / whole for each in before]


def _credit(stake: Tensor, width: Tensor, moved: Tensor, has_ball: bool) -> Tensor:
    """Shares out the neurons' stakes among the features that move them, `[cases, m, d]`.

    Halving a feature narrows a neuron by half of the feature's share in it; in a ball, a quarter.
    Where earlier slack has made the interval grow past its linear part, that shrinks too.
    """
    power = 2 if has_ball else 1
    influence = moved**power
    total = influence.sum(2) + SMALLEST
    growth = (width / total ** (1 / power)).clamp(1, _MOST_GROWTH)
    return ((stake * growth / (2 * power * total))[:, None] @ influence)[:, 0]


def _cut(bounds: CaseBounds, cases: Cases, at_stake: Tensor) -> Cases:
    """Each case as two: at a feature's middle, or where a neuron is farthest from its chord."""
    place = at_stake.argmax(1, keepdim=True)
    low, high = cases.low.gather(1, place), cases.high.gather(1, place)
    cut = (low + high) / 2
    for node, first in zip(bounds.nodes, accumulate(bounds.widths), strict=False):
        own = (first <= place) & (place < first + len(node.op.constant))
        if own.any():
            bend = node.op.activation.branching_point(low[own], high[own])
            cut[own] = bend.where((low[own] < bend) & (bend < high[own]), cut[own])
    cases = cases._replace(
        is_cut=cases.is_cut.scatter(1, place, True),
        shifts=cases.shifts.scatter(2, place[:, None].expand(-1, 2, -1), 0.0),
    )
    below = cases._replace(high=cases.high.scatter(1, place, cut))
    return Cases.joined([below, cases._replace(low=cases.low.scatter(1, place, cut))])


def _try_points(bounds: CaseBounds, rows: Tensor, points: Tensor, result: Searched) -> None:
    variable = bounds.variable
    if variable.has_ball:
        points = points / points.norm(dim=1, keepdim=True).clamp_min(1)
    nodes = ((node.op, node.inputs) for node in bounds.nodes)
    outputs = outputs_of(nodes, variable.centre[rows] + variable.scale[rows] * points)
    functions = (bounds.functions(rows) @ outputs[..., None])[..., 0]
    scores = functions.amax(1) if bounds.goal.needs_all else functions.amin(1)
    result.score.scatter_reduce_(0, rows, scores.nan_to_num(-torch.inf), "amax")
    is_worst = scores == result.score[rows]
    # One case for each row: of several that tie, a plain assignment could mix the features.
    order = torch.arange(len(rows), device=rows.device)[is_worst]
    last = torch.full_like(result.cases, -1).scatter_reduce_(0, rows[is_worst], order, "amax")
    result.point[last >= 0] = points[last[last >= 0]]
    result.cases.add_(rows.bincount(minlength=len(result.cases)))
