"""Halving regions to raise several floors at once, where there is no threshold to stop at."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from advmimo.certify.input_search import MOST_FEATURES, halved, misses_ball, moving_features
from advmimo.certify.linear import Box
from advmimo.runtime.progress import Progress, silent

_SECONDS_A_ROUND = 0.25
# As a share of its row's region. What is left of a gap there is rounding, which no halving takes.
_SMALLEST_CASE = 2.0**-10
_MOST_OPEN_NUMBERS = 2**24


class Cases(NamedTuple):
    rows: Tensor
    box: Box
    """Within that of the case's row."""
    floors: Tensor
    """`[cases, k]`."""

    def select(self, chosen: Tensor) -> "Cases":
        return Cases(self.rows[chosen], self.box.select(chosen), self.floors[chosen])


def is_worth_halving(box: Box) -> bool:
    return len(box.centre) > 0 and 0 < int(moving_features(box).sum(1).max()) <= MOST_FEATURES


def refined(
    box: Box,
    floors: Tensor,
    bound: Callable[[Tensor, Box], Tensor],
    need: Callable[[Cases], Tensor],
    seconds: float,
    most_at_once: int,
    progress: Progress = silent,
) -> Tensor:
    """`[n, k]`: for each row of `box`, the least floors of its cases. None is below `floors`.

    `bound` gives the floors of some cases, from their rows and boxes. The cases whose `need` is
    greatest are halved first, whichever their rows, until none is above 0 or the time is up.
    """
    deadline, count = time.monotonic() + seconds, 4
    cases = Cases(torch.arange(len(floors), device=floors.device), box, floors)
    smallest, settled = box.radius.amax(1) * _SMALLEST_CASE, torch.full_like(floors, math.inf)
    while True:
        started, needs = time.monotonic(), need(cases)
        can_go_on = (
            started < deadline and cases.floors.numel() < _MOST_OPEN_NUMBERS + floors.numel()
        )
        is_open = (needs > 0) & (cases.box.radius.amax(1) > smallest[cases.rows]) & can_go_on
        rows, _, closed = cases.select(~is_open)
        settled.scatter_reduce_(0, rows[:, None].expand_as(closed), closed, "amin")
        if not is_open.any():
            return settled
        progress("Tightening", int(seconds - (deadline - started)), math.ceil(seconds))
        order = needs.where(is_open, 0).argsort(descending=True)[: int(is_open.sum())]
        halves, rest = _halves(cases.select(order[:count])), cases.select(order[count:])
        tighter = halves.floors.maximum(bound(halves.rows, halves.box))
        boxes = Box.joined([halves.box, rest.box])
        cases = Cases(torch.cat([halves.rows, rest.rows]), boxes, torch.cat([tighter, rest.floors]))
        if time.monotonic() - started < _SECONDS_A_ROUND:
            count = min(2 * count, math.ceil(most_at_once / 2))


def has_centre_inside(box: Box) -> Tensor:
    """`[n]`: whether the box's centre lies in its ball, if it has one."""
    return ~misses_ball(box._replace(radius=torch.zeros_like(box.radius)))


def _halves(cases: Cases) -> Cases:
    """Along each one's longest side. A half that lies outside its ball is left out."""
    box = Box.joined(halved(cases.box, cases.box.radius.argmax(1, keepdim=True)))
    return Cases(cases.rows.repeat(2), box, cases.floors.repeat(2, 1)).select(~misses_ball(box))
