"""Floors on scores that are no linear function of a model's outputs, as spectral efficiency is.

The caller knows how to put a line below its score. This gives it the bounds on the outputs, and
where the attacker has few numbers to choose, halves the region for as long as that pays.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from advmimo.attacks.gradient_sign import pgd
from advmimo.backends.dispatch import Backend
from advmimo.certify.linear import Box
from advmimo.certify.networks import Part, attack_backend, bounded_problem, relaxed_parts
from advmimo.certify.planes import Planes
from advmimo.certify.refinement import Cases, has_centre_inside, is_worth_halving, refined
from advmimo.models.isolation import evaluating, weight_dtype
from advmimo.objectives import Objective, SumAbove
from advmimo.runtime.progress import Progress, silent
from advmimo.threats.region import Region
from advmimo.threats.threat import Threat

# What float64 can lose in a sum of 2²⁰ terms, as a share of their sizes.
_ROUNDING = 2.0**-32


class Outputs:
    """Bounds on linear functions of the flat outputs of a model's networks, for some cases.

    A case is one of a part's `rows`, with a `box` for the variable that lies within that row's.
    """

    def __init__(self, whole: list[Planes], shifts: list[Tensor], rows: Tensor, box: Box) -> None:
        self.networks, self.width = len(whole), math.prod(whole[0].graph.shape())
        self._variable, self._shifts = box, shifts
        self._planes = [
            planes.over(_narrowed(planes.box.select(rows), box, shift))
            for planes, shift in zip(whole, shifts, strict=True)
        ]

    def least_of_each(self, weights: Tensor) -> Tensor:
        """`[cases, k, networks]`, of `weights` `[k, width]` times each network's outputs."""
        negated, found = -weights.to(self._variable.centre), []
        for planes in self._planes:
            slopes, offset = planes.above(negated)
            found.append(-torch.fmin(offset + planes.box.most(slopes), _plainly(planes, negated)))
        return torch.stack(found, 2)

    def least(self, weights: Tensor, apart: bool) -> Tensor:
        """`[cases, k]`, of `weights` `[cases, k, networks, width]` times all the outputs.

        The networks meet one variable, so what one gains the next may lose; or if they are
        `apart`, each meets its own.
        """
        features = self._variable.centre.shape[1]
        most = weights.new_zeros(weights.shape[:2])
        on_variable = weights.new_zeros(*most.shape, features)
        for index, (planes, shift) in enumerate(zip(self._planes, self._shifts, strict=True)):
            used, box = weights[:, :, index].any(2).any(0), planes.box
            if not used.any():
                continue
            slopes, offset = planes.above(-weights[:, used, index])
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


def _plainly(planes: Planes, weights: Tensor) -> Tensor:
    """The most of `weights` times the outputs, from their intervals."""
    low, high = planes.output_interval()
    rounding = _ROUNDING * torch.maximum(-low, high)
    return Box((low + high) / 2, (high - low) / 2 + rounding).most(weights)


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
        few = [
            each for each, part in zip(searches, parts, strict=True) if is_worth_halving(part.box)
        ]
        if few and time_limit_s and scores.objective is not None:
            deadline = time.monotonic() + time_limit_s
            attack = pgd(model, x, scores.objective, threat=threat, backend=attack_backend(backend))
            least = -attack.value.double()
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
        self._scores, self._networks = scores, [Planes(*each, backend) for each in part.networks]
        self._rows = torch.arange(len(part.box.centre), device=part.box.centre.device)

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
        least, scores = least[self._part.rows].clone(), self._scores

        def bound(rows: Tensor, box: Box) -> Tensor:
            least.scatter_reduce_(0, rows, self._at_centres(rows, box), "amin")
            return self._bound(rows, box)

        def need(cases: Cases) -> Tensor:
            return scores.near(least)[cases.rows] - scores.lead(cases.floors)

        limits = seconds, scores.cases_at_once, progress
        self.floors = refined(self._part.box, self.floors, bound, need, *limits)

    def _bound(self, rows: Tensor, box: Box) -> Tensor:
        outputs = Outputs(self._networks, self._part.shifts, rows, box)
        return self._scores.floors(outputs, rows + self._part.rows.start)

    def _at_centres(self, rows: Tensor, box: Box) -> Tensor:
        """The score; infinite for a centre outside its ball."""
        assert self._scores.objective is not None
        rows = rows + self._part.rows.start
        inputs = self._region.select(rows).inputs(box.centre.to(self._region.centre))
        with evaluating(self._model):
            outputs = self._model(inputs.to(weight_dtype(self._model) or inputs.dtype))
        score = -self._scores.objective.select(rows)(outputs).double()
        return score.where(has_centre_inside(box), math.inf)
