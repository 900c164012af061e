"""Where the attacker has at most three numbers to choose: a grid over all of their range.

The grid is cut into blocks, and each row climbs from its best point in each. The points are the
restarts of a schedule, so they run on the kernels, and take no more memory than one of them.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from advmimo.arrays import can_read
from advmimo.attacks.problem import Problem
from advmimo.attacks.schedules import best_visited, decaying, follow
from advmimo.backends.search import Outcome, Schedule, better_of
from advmimo.objectives import can_select
from advmimo.threats.region import Region

MOST_NUMBERS = 3
# By the count of numbers: the points along an axis, and the blocks along it.
_SIZES = {1: (1025, 16), 2: (33, 4), 3: (13, 2)}
# Under chance each point costs many draws, and a mean is smoother.
_SIZES_UNDER_CHANCE = {1: (17, 2), 2: (9, 2), 3: (5, 1)}
_CLIMB_STEPS = 20


class _Grid(NamedTuple):
    """One grid, and the rows that it serves."""

    numbers: int
    axes: dict[int, int]
    """The grid's axis for each feature that is free in one of them."""
    rows: list[int] | None
    """None for all."""


def whole_range(problem: Problem, so_far: Outcome) -> Outcome:
    """The better of `so_far` and the grid's, for each row with at most three free numbers."""
    for grid in _grids(problem.region):
        if grid.rows is None:
            so_far = _search(problem, so_far, grid)
            continue
        rows = torch.tensor(grid.rows, device=so_far.value.device)
        if all(map(can_select, problem.objectives)) and not problem.is_random:
            objectives = [each.select(rows) for each in problem.objectives]
            part = problem._replace(objectives=objectives, region=problem.region.select(rows))
            found = _search(part, _of_rows(so_far, rows), grid)
        else:
            found = _of_rows(_search(problem, so_far, grid), rows)
        points, value, success, stuck = (
            getattr(so_far, name).index_copy(1, rows, getattr(found, name))
            for name in ("points", "value", "success", "stuck")
        )
        so_far = Outcome(points, value, success, success.sum(-1), stuck)
    return so_far


def _search(problem: Problem, best: Outcome, grid: _Grid) -> Outcome:
    x = problem.region.centre
    side, blocks = (_SIZES_UNDER_CHANCE if problem.is_random else _SIZES)[grid.numbers]
    # Under L2 a point outside the ball is moved onto its surface.
    low, high = problem.region.box(x.dtype)
    cell = (high.double() - low.double()) / (side - 1)
    steps = Schedule(decaying(_CLIMB_STEPS, x), x.new_empty(0, x.shape[1]))
    for shares in _blocks(grid, side, blocks, x):
        # A row that starts broken stops at once.
        start = torch.where(best.success[..., None], best.points, low + shares[0] * (high - low))
        peak = best_visited(problem, shares, start)
        best = better_of(best, follow(problem, steps, cell, peak).outcome)
    return best


def _blocks(grid: _Grid, side: int, blocks: int, x: Tensor) -> Iterator[Tensor]:
    """Float32 `[points, d]` for each block: shares of the way from the box's low to its high."""
    along = torch.linspace(0, 1, side, dtype=torch.float32, device=x.device).tensor_split(blocks)
    for block in itertools.product(along, repeat=grid.numbers):
        mesh = [each.flatten() for each in torch.meshgrid(*block, indexing="ij")]
        shares = mesh[0].new_full((len(mesh[0]), x.shape[1]), 0.5)
        for feature, axis in grid.axes.items():
            shares[:, feature] = mesh[axis]
        yield shares


def _grids(region: Region) -> list[_Grid]:
    """A row's free features take the axes in order, so no other row bears on its result."""
    count, width = region.centre.shape
    limits = (region.eps, region.low, region.high)
    if not count or (not isinstance(region.eps, Tensor) and not region.eps):
        return []
    can_look = can_read(region.centre) and not torch.compiler.is_compiling()
    if not (can_look and any(isinstance(each, Tensor) for each in limits)):
        every = range(width)
        return [_Grid(width, dict(zip(every, every, strict=True)), None)] * (width <= MOST_NUMBERS)
    free = torch.lt(*region.box(region.centre.dtype))
    few = ((free.sum(1) > 0) & (free.sum(1) <= MOST_NUMBERS)).nonzero()[:, 0]
    if not len(few):
        return []
    patterns, kinds = free[few].unique(dim=0, return_inverse=True)
    grids: list[_Grid] = []
    for kind, pattern in enumerate(patterns):
        axes = {feature: axis for axis, feature in enumerate(pattern.nonzero()[:, 0].tolist())}
        grid = next((each for each in grids if _serves(each, axes)), None)
        if grid is None:
            grids.append(grid := _Grid(len(axes), {}, []))
        assert grid.rows is not None
        grid.axes.update(axes)
        grid.rows.extend(few[kinds == kind].tolist())
    return [each._replace(rows=None) if len(each.rows or ()) == count else each for each in grids]


def _serves(grid: _Grid, axes: dict[int, int]) -> bool:
    agrees = all(grid.axes.get(feature, axis) == axis for feature, axis in axes.items())
    return agrees and grid.numbers == len(axes)


def _of_rows(outcome: Outcome, rows: Tensor) -> Outcome:
    points, value, success, _, stuck = outcome
    kept = success[:, rows]
    return Outcome(points[:, rows], value[:, rows], kept, kept.sum(-1), stuck[:, rows])
