"""Tighter bounds by halving the input's box, which pays where the attacker has few numbers.

The kernel's search (csrc/cpu/bound/input_search.cpp) also cuts from each case what its plane
proves safe, and mixes the functions of a goal that needs only one. This is its plainer twin.
"""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from advmimo.certify.goals import Found, Goal
from advmimo.certify.linear import Box, nodes_of
from advmimo.certify.matrices import as_scipy
from advmimo.certify.planes import Planes, functions_of, outputs_at, regions_of
from advmimo.graph.core import Graph

MOST_FEATURES = 8
_CASES_AT_ONCE = 128
_MOST_OPEN_NUMBERS = 2**22
# Of a feature's first range. Below it float32 has no points left.
_FINEST = 2.0**-24


class Assessment(NamedTuple):
    """Of some cases."""

    limit: Tensor
    """`[cases]`."""
    points: Tensor
    """`[cases, d]`: where each one's score may be highest."""


Assess = Callable[[Box, Tensor], Assessment]
"""From the boxes of some cases, and the row of each."""
Score = Callable[[Tensor, Tensor], Tensor]
"""`[cases]`, from points `[cases, d]` and the row of each."""


def moving_features(box: Box) -> Tensor:
    """Bool `[n, d]`: those that move by more than float32's rounding of a fixed one."""
    farthest, widest = (each.abs().amax(1, keepdim=True) for each in (box.centre, box.radius))
    return box.radius > torch.minimum(2.0**-22 * farthest, 2.0**-10 * widest)


def split_inputs(
    planes: Planes, goal: Goal, thresholds: Tensor, limits: Tensor, deadline: float
) -> Found:
    """Works on each row until its limit is at most its threshold, or a point scores above that.

    `limits` `[n]` are those known so far, and `deadline` is by `time.monotonic`.
    """
    if planes.kernel is not None:
        problem = regions_of(planes.box), functions_of(goal), thresholds, limits
        return Found(*planes.kernel.search_inputs(*problem, deadline - time.monotonic())[:2])

    def assess(box: Box, rows: Tensor) -> Assessment:
        own, cases, (centre, radius, _) = goal.select(rows), planes.over(box), box
        slopes, each = cases.above(own.weights.expand(len(rows), -1, -1))[0], cases.limits(own)
        deciding = each.argmax(1) if goal.needs_all else each.argmin(1)
        slope = slopes[torch.arange(len(rows)), deciding].nan_to_num(0)
        return Assessment(own.combine(each), centre + slope.sign() * radius)

    def score(points: Tensor, rows: Tensor) -> Tensor:
        return goal.select(rows).score(outputs_at(planes.graph, points))

    return halve_boxes(planes, assess, score, thresholds, limits, deadline)


def halve_boxes(
    planes: Planes,
    assess: Assess,
    score: Score,
    thresholds: Tensor,
    limits: Tensor,
    deadline: float,
) -> Found:
    """The search for any objective, breadth first. An open case has its parent's limit."""
    whole, graph = planes.box, planes.graph
    pull = _pull(graph) * moving_features(whole)
    rows, cases = torch.arange(len(limits), device=limits.device), whole
    settled, best = torch.full_like(limits, -math.inf), torch.full_like(limits, -math.inf)
    worst_points = whole.centre.clone()
    while 0 < cases.centre.numel() <= _MOST_OPEN_NUMBERS + whole.centre.numel():
        if time.monotonic() >= deadline:
            break
        now, later = slice(_CASES_AT_ONCE), slice(_CASES_AT_ONCE, None)
        box, own = cases.select(now), rows[now]
        limit, points = assess(box, own)
        limit = torch.fmin(limit, limits[now]).masked_fill(misses_ball(box), -math.inf)

        points = _into_ball(points, box)
        scores = score(points, own).masked_fill(misses_ball(box), -math.inf)
        best.scatter_reduce_(0, own, scores, "amax")
        is_best = scores == best[own]
        worst_points[own[is_best]] = points[is_best]

        can_cut = box.radius > _FINEST * whole.radius[own]
        reach, feature = (box.radius * pull[own] * can_cut).max(1, keepdim=True)
        is_open = (limit > thresholds[own]) & (reach[:, 0] > 0)
        settled.scatter_reduce_(0, own[~is_open], limit[~is_open], "amax")
        halves = halved(box.select(is_open), feature[is_open])
        cases = Box.joined([cases.select(later), *halves])
        rows = torch.cat([rows[later], own[is_open].repeat(2)])
        limits = torch.cat([limits[later], limit[is_open].repeat(2)])

        goes_on = (torch.maximum(best, settled) <= thresholds)[rows]
        settled.scatter_reduce_(0, rows[~goes_on], limits[~goes_on], "amax")
        cases, rows, limits = cases.select(goes_on), rows[goes_on], limits[goes_on]
    return Found(settled.scatter_reduce(0, rows, limits, "amax"), worst_points)


def _pull(graph: Graph) -> Tensor:
    """`[d]`: how strongly the nodes that read the input read each feature."""
    sizes = [op.sizes[inputs.index(0)] for op, inputs in nodes_of(graph) if 0 in inputs]
    return torch.from_numpy(sum(as_scipy(size).sum(0) for size in sizes)).to(sizes[0].device)


def halved(box: Box, feature: Tensor) -> list[Box]:
    step = torch.zeros_like(box.radius).scatter(1, feature, box.radius.gather(1, feature) / 2)
    # The new centres are rounded, so the halves overlap by that much.
    radius = box.radius - step + 2.0**-52 * (box.centre.abs() + step) * (step > 0)
    return [Box(box.centre + side * step, radius, box.ball) for side in (-1, 1)]


def _from_centre(points: Tensor, box: Box) -> Tensor:
    """`[n, 1]`: the distance from the ball's centre, in units of its radius."""
    assert box.ball is not None
    scaled = ((points - box.ball.centre) / box.ball.radius).where(box.ball.radius > 0, 0)
    return scaled.square().sum(1, keepdim=True).sqrt()


def misses_ball(box: Box) -> Tensor:
    if box.ball is None:
        return torch.zeros_like(box.radius[:, 0], dtype=torch.bool)
    radius = box.radius + 2.0**-50 * (box.centre.abs() + box.radius)
    nearest = box.ball.centre.clamp(box.centre - radius, box.centre + radius)
    return _from_centre(nearest, box)[:, 0] > 1 + 2.0**-30


def _into_ball(points: Tensor, box: Box) -> Tensor:
    if box.ball is None:
        return points
    return box.ball.centre + (points - box.ball.centre) / _from_centre(points, box).clamp_min(1)
