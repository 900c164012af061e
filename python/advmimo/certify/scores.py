"""Floors on scores that are no linear function of a model's outputs, as spectral efficiency is.

The caller knows how to put a line below its score. This gives it the bounds on the outputs, and
where the attacker has few numbers to choose, halves the region for as long as that pays.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from advmimo.attacks.gradient_sign import pgd
from advmimo.backends.dispatch import Backend
from advmimo.certify.linear import Box, Crown
from advmimo.certify.networks import Part, bounded_problem, relaxed_parts
from advmimo.models.isolation import evaluating, weight_dtype
from advmimo.objectives import Objective, SumAbove
from advmimo.runtime.progress import Progress, silent
from advmimo.threats.region import Region
from advmimo.threats.threat import Threat

_MOST_FEATURES_TO_SPLIT = 6
_SECONDS_A_ROUND = 0.25
# As a share of its row's region. What is left of a gap there is rounding, which no halving takes.
_SMALLEST_CASE = 2.0**-10
# What float64 can lose in a sum of 2²⁰ terms, as a share of their sizes.
_ROUNDING = 2.0**-32


class Outputs:
    """Bounds on linear functions of the flat outputs of a model's networks, for some cases.

    A case is one of the part's `rows`, with a `box` that lies within that row's.
    """

    def __init__(self, part: Part, rows: Tensor, box: Box, backend: Backend) -> None:
        self.networks, self.width = len(part.networks), math.prod(part.networks[0][0].shape())
        self._variable, self._shifts = box, part.shifts
        pairs = zip(part.networks, part.shifts, strict=True)
        self._boxes = [_narrowed(own.select(rows), box, shift) for (_, own), shift in pairs]
        pairs = zip(part.networks, self._boxes, strict=True)
        self._lines = [Crown(graph, own) for (graph, _), own in pairs]

    def least_of_each(self, weights: Tensor) -> Tensor:
        """`[cases, k, networks]`, of `weights` `[k, width]` times each network's outputs."""
        each = (lines.above(-weights.to(self._variable.centre)) for lines in self._lines)
        pairs = zip(each, self._boxes, strict=True)
        return torch.stack([-offset - box.most(slopes) for (slopes, offset), box in pairs], 2)

    def least(self, weights: Tensor, apart: bool) -> Tensor:
        """`[cases, k]`, of `weights` `[cases, k, networks, width]` times all the outputs.

        The networks meet one variable, so what one gains the next may lose; or if they are
        `apart`, each meets its own.
        """
        features = self._variable.centre.shape[1]
        most = weights.new_zeros(weights.shape[:2])
        on_variable = weights.new_zeros(*most.shape, features)
        for index, (lines, box) in enumerate(zip(self._lines, self._boxes, strict=True)):
            used, shift = weights[:, :, index].any(2).any(0), self._shifts[index]
            if not used.any():
                continue
            slopes, offset = lines.above(-weights[:, used, index])
            reach = box.centre.abs() + box.radius
            reach[:, :features] += shift.abs()
            size = offset.abs() + (slopes.abs() @ reach[..., None])[..., 0]
            most[:, used] += offset + _ROUNDING * size
            if apart:
                most[:, used] += box.most(slopes)
            else:
                fixed = Box(box.centre[:, features:], box.radius[:, features:])
                most[:, used] += slopes[..., :features] @ shift + fixed.most(slopes[..., features:])
                on_variable[:, used] += slopes[..., :features]
        return -most - self._variable.most(on_variable)


def _narrowed(whole: Box, variable: Box, shift: Tensor) -> Box:
    """A network's box, with its first features, the shifted variable, held to `variable`."""
    features, centre = len(shift), variable.centre + shift
    radius = variable.radius + 2.0**-52 * centre.abs() * (variable.radius > 0)
    return Box(
        torch.cat([centre, whole.centre[:, features:]], 1),
        torch.cat([radius, whole.radius[:, features:]], 1),
        whole.ball,
    )


@dataclass(frozen=True)
class Scores:
    floors: Callable[[Outputs, Tensor], Tensor]
    """`[cases, scores]`, from the cases' outputs and their rows of x. Never NaN."""
    cases_at_once: int
    lead: Callable[[Tensor], Tensor]
    """`[cases]`, from those floors: that of the score which the attacker is after."""
    objective: Objective | None
    """The negative of that score, of the model's outputs. With None, no region is halved."""
    near: Callable[[Tensor], Tensor]
    """From the score of a point: a floor that is near enough to it."""


class _Cases(NamedTuple):
    rows: Tensor
    box: Box
    floors: Tensor

    def select(self, chosen: Tensor) -> "_Cases":
        return _Cases(self.rows[chosen], self.box.select(chosen), self.floors[chosen])


def score_floors(
    model: nn.Module,
    x: Tensor,
    scores: Scores,
    threat: Threat,
    time_limit_s: float = 0.0,
    backend: Backend = "auto",
    progress: Progress = silent,
) -> Tensor:
    """Float64 `[n, scores]`: no point within the threat's budget scores lower."""
    region = bounded_problem(model, x, SumAbove(0.0), threat).region
    with torch.inference_mode(False), torch.no_grad():
        parts = relaxed_parts(model, region)
        searches = [_Search(model, region, part, scores, backend) for part in parts]
        for search in searches:
            search.bound_whole(progress)
        few = [each for each in searches if 0 < each.moving_features <= _MOST_FEATURES_TO_SPLIT]
        if few and time_limit_s and scores.objective is not None:
            deadline = time.monotonic() + time_limit_s
            least = -pgd(model, x, scores.objective, threat=threat, backend=backend).value.double()
            for done, search in enumerate(few):
                search.halve(least, (deadline - time.monotonic()) / (len(few) - done), progress)
    return torch.cat([each.floors for each in searches])


class _Search:
    """On one part's rows."""

    floors: Tensor

    def __init__(
        self, model: nn.Module, region: Region, part: Part, scores: Scores, backend: Backend
    ) -> None:
        self._model, self._region, self._part = model, region, part
        self._scores, self._backend = scores, backend
        self._dtype = weight_dtype(model) or region.centre.dtype
        self._rows = torch.arange(len(part.box.centre), device=part.box.centre.device)
        self.moving_features = int((part.box.radius > 0).any(0).sum())

    def bound_whole(self, progress: Progress) -> None:
        found = []
        for rows in self._rows.split(self._scores.cases_at_once):
            progress("Bounding", self._part.rows.start + int(rows[0]), len(self._region.centre))
            found.append(self._bound(rows, self._part.box.select(rows)))
        self.floors = torch.cat(found)

    def halve(self, least: Tensor, seconds: float, progress: Progress) -> None:
        """Cases go by how far they are below the `least` score `[n]` that a point is known to have.

        It falls as the cases' centres are tried.
        """
        deadline, count, least = time.monotonic() + seconds, 4, least[self._part.rows].clone()
        cases = _Cases(self._rows, self._part.box, self.floors)
        smallest = self._part.box.radius.amax(1) * _SMALLEST_CASE
        self.floors = torch.full_like(self.floors, math.inf)
        while True:
            started = time.monotonic()
            gaps = self._scores.near(least)[cases.rows] - self._scores.lead(cases.floors)
            is_wide = cases.box.radius.amax(1) > smallest[cases.rows]
            is_open = (gaps > 0) & is_wide & (started < deadline)
            rows, _, closed = cases.select(~is_open)
            self.floors.scatter_reduce_(0, rows[:, None].expand_as(closed), closed, "amin")
            if not is_open.any():
                return
            progress("Tightening", int(seconds - (deadline - started)), math.ceil(seconds))
            order = gaps.where(is_open, 0).argsort(descending=True)[: int(is_open.sum())]
            halves, rest = _halves(cases.select(order[:count])), cases.select(order[count:])
            tighter = halves.floors.maximum(self._bound(halves.rows, halves.box))
            least.scatter_reduce_(0, halves.rows, self._at_centres(halves), "amin")
            boxes = Box.joined([halves.box, rest.box])
            cases = _Cases(
                torch.cat([halves.rows, rest.rows]), boxes, torch.cat([tighter, rest.floors])
            )
            if time.monotonic() - started < _SECONDS_A_ROUND:
                count = min(2 * count, math.ceil(self._scores.cases_at_once / 2))

    def _bound(self, rows: Tensor, box: Box) -> Tensor:
        outputs = Outputs(self._part, rows, box, self._backend)
        return self._scores.floors(outputs, rows + self._part.rows.start)

    def _at_centres(self, cases: _Cases) -> Tensor:
        """The score; infinite for a centre outside its ball."""
        assert self._scores.objective is not None
        rows, (centre, radius, ball) = cases.rows + self._part.rows.start, cases.box
        region = self._region.select(rows)
        with evaluating(self._model):
            outputs = self._model(region.inputs(centre.to(region.centre)).to(self._dtype))
        score = -self._scores.objective.select(rows)(outputs).double()
        return score.where(~_is_outside(Box(centre, 0 * radius, ball)), math.inf)


def _halves(cases: _Cases) -> _Cases:
    """Along each one's longest side. A half that lies outside its ball is left out."""
    twice = cases.select(torch.arange(len(cases.rows), device=cases.rows.device).repeat(2))
    centre, radius, ball = twice.box
    longest = radius.argmax(1, keepdim=True)
    half = torch.zeros_like(radius).scatter(1, longest, radius.gather(1, longest) / 2)
    sides = radius.new_tensor([-1.0, 1.0]).repeat_interleave(len(cases.rows))[:, None]
    centre = centre + sides * half
    radius = radius - half + 2.0**-52 * (centre.abs() + half) * (half > 0)
    halves = twice._replace(box=Box(centre, radius, ball))
    return halves.select(~_is_outside(halves.box))


def _is_outside(box: Box) -> Tensor:
    """`[n]`: whether the box misses its ball, by far more than float64's rounding."""
    centre, radius, ball = box
    if ball is None:
        return torch.zeros_like(centre[:, 0], dtype=torch.bool)
    beyond = ((centre - ball.centre).abs() - radius).clamp_min(0)
    return (beyond / ball.radius).nan_to_num(0).norm(dim=1) > 1 + 1e-6
