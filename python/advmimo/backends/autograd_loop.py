"""The gradient-sign loop for any model and objective: autograd, then a backend's step."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from advmimo.arrays import can_read
from advmimo.backends import reference
from advmimo.backends.averaging import scorer_for
from advmimo.backends.reference import Iterate, Limits, Projector
from advmimo.backends.scoring import Scorer, may_look
from advmimo.backends.search import (
    Outcome,
    Search,
    better_of,
    check_values,
    fixed_shares,
)
from advmimo.errors import InputError
from advmimo.models.isolation import (
    Model,
    check_weights,
    differentiable,
    evaluating,
    named_weights,
)
from advmimo.objectives import Objective, can_select, is_broken

Step = Callable[[Iterate, Tensor, Tensor | None], Tensor]

# Dropping broken rows copies the rest, so it waits until this share of them is broken.
_DROP_AT_SHARE = 1 / 8


def attack_loop(
    models: Sequence[Model],
    objectives: Sequence[Objective],
    search: Search,
    step: Step,
    limits_of: Callable[[Search], Limits],
) -> tuple[Outcome, bool]:
    """The outcome, and whether a model has a step that its gradient does not show."""
    if search.schedule is not None and not can_read(search.schedule.scales):
        raise InputError(
            "a CUDA graph can capture auto only on the whole-loop kernel; outside the graph, the "
            "result's `reason` says why that did not run"
        )
    if not check_values(search, [weight for each in models for _, weight in named_weights(each)]):
        for model in models:
            check_weights(model)
    outcomes, discrete, limits = [], False, limits_of(search)
    for group, (model, objective) in enumerate(zip(models, objectives, strict=True)):
        new_scorer = partial(
            scorer_for, model, objective, search.region, can_query=search.can_query
        )
        with evaluating(model), differentiable(model):
            scorer = new_scorer(rounding_slope=1)
            outcome = _search(scorer, search, limits, group, step)
            if scorer.rounding.rounded:
                # Where rounding wraps a phase, as in x - round(x), the true gradient is the guide.
                true = _search(new_scorer(rounding_slope=0), search, limits, group, step)
                outcome = better_of(outcome, true)
        outcomes.append(outcome)
        discrete |= scorer.rounding.discrete or scorer.rounding.detached
    return Outcome(*(torch.stack(parts) for parts in zip(*outcomes, strict=True))), discrete


def _first_iterate(
    search: Search, limits: Limits, projector: Projector, group: int, objective: Objective
) -> Iterate:
    x = projector.project(search.region.centre if search.start is None else search.start[group])
    return Iterate(
        x=x,
        low=limits.low,
        high=limits.high,
        step_size=limits.step_size,
        momentum=None if search.decay is None else torch.zeros_like(x),
        decay=search.decay or 0.0,
        threshold=math.inf if objective.threshold is None else objective.threshold,
        early_stop=search.early_stop,
        unrounded=x.to(torch.float64, copy=True) if search.region.norm == "l2" else None,
    )


def _search(scorer: Scorer, search: Search, limits: Limits, group: int, step: Step) -> Outcome:
    projector = Projector(search.region, limits)
    iterate = _first_iterate(search, limits, projector, group, scorer.objective)
    if not len(iterate.x):
        # Many models cannot take an empty batch, and there is nothing to ask them.
        value = iterate.x.new_empty(0)
        return Outcome(iterate.x, value, value.bool(), step(iterate, value, None), value.bool())
    rows = _LiveRows(iterate, projector, search, step, scorer)
    scales = [1.0] * search.steps if search.schedule is None else search.schedule.scales.tolist()
    for taken, scale in enumerate(scales):
        if not (rows.restart(int(-1 - scale)) if scale < 0 else rows.step(scale, taken == 0)):
            break
    points = rows.finish()
    # The two searches of a model that rounds are compared by their values.
    is_read = not search.points_only or scorer.rounding.rounded or not scales
    with torch.no_grad():
        value = scorer.value(points) if is_read else points.new_zeros(len(points))
    success = is_broken(value, iterate.threshold)
    return Outcome(points, value, success, step(iterate, value, None), rows.stuck & ~success)


class _LiveRows:
    """The rows that are still being attacked, and the result so far of every row.

    `step` and `restart` return False once there is nothing left to do.
    """

    def __init__(
        self, iterate: Iterate, projector: Projector, search: Search, step: Step, scorer: Scorer
    ) -> None:
        self._iterate, self._search, self._step = iterate, search, step
        self._scorer = self._whole_scorer = scorer
        self._ball = projector if search.region.norm == "l2" else None
        self._rows = torch.arange(len(iterate.x), device=iterate.x.device)
        self._result = iterate.x.clone()
        self._best_value: Tensor | None = None
        self.stuck = torch.zeros_like(self._rows, dtype=torch.bool)

    def step(self, scale: float, is_first: bool) -> bool:
        live = self._iterate
        value, gradient = self._scorer.value_and_gradient(live.x)
        if is_first:
            value, gradient = self._leave_flat_starts(value, gradient)
            if self._search.schedule is None and may_look(value) and self.stuck.all():
                return False
        if not may_look(gradient):
            self.stuck |= ~gradient.isfinite().all(1)  # It could not be mended.
        # Under chance the best step would be the luckiest, so only the ends of runs are compared.
        if self._search.region.chance is None:
            self._keep(value)
        scaled = live if scale == 1 else replace(live, step_size=live.step_size * scale)
        if self._ball is not None:
            return self._goes_on(value, reference.sign_step(scaled, value, gradient, self._ball))
        return self._goes_on(value, self._step(scaled, value, gradient))

    @torch.no_grad()
    def restart(self, index: int) -> bool:
        live, schedule = self._iterate, self._search.schedule
        assert schedule is not None
        value = self._scorer.value(live.x)
        self._keep(value)
        broken = is_broken(value, live.threshold)
        self._move(~(broken & live.early_stop), self._point_at(schedule.restarts[index]))
        if live.momentum is not None:
            live.momentum.zero_()
        return self._goes_on(value, broken.sum())

    @torch.no_grad()
    def finish(self) -> Tensor:
        if self._best_value is None:
            self._result[self._rows] = self._iterate.x
        else:
            self._keep(self._scorer.value(self._iterate.x))
        return self._result

    def _leave_flat_starts(self, value: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """Moves a row with no direction to the spare start, if it has one there."""
        live = self._iterate
        flat = self._is_flat(value, gradient)
        if may_look(flat) and not flat.any():
            return value, gradient
        spare = self._point_at(fixed_shares(1, live.x.shape[1], live.x.device))
        tried = torch.where(flat[:, None], spare, live.x)
        there, its_gradient = self._scorer.value_and_gradient(tried)
        self.stuck = flat & self._is_flat(there, its_gradient)
        moves = flat & ~self.stuck
        self._move(moves, spare)
        return torch.where(moves, there, value), torch.where(moves[:, None], its_gradient, gradient)

    def _is_flat(self, value: Tensor, gradient: Tensor) -> Tensor:
        live = self._iterate
        has_direction = ((gradient.abs() > 0) & (live.low < live.high)).any(1)
        return ~has_direction & ~is_broken(value, live.threshold)

    def _point_at(self, shares: Tensor) -> Tensor:
        low, high = self._iterate.low, self._iterate.high
        point = low + shares.to(low) * (high - low)
        return self._ball.project(point) if self._ball else point.clamp(low, high)

    def _move(self, rows: Tensor, points: Tensor) -> None:
        for iterate in (self._iterate.x, self._iterate.unrounded):
            if iterate is not None:
                iterate.copy_(torch.where(rows[:, None], points, iterate))

    def _goes_on(self, value: Tensor, broken: Tensor) -> bool:
        live = self._iterate
        if not live.early_stop or not may_look(broken):
            return True
        if broken == len(live.x):
            return False
        can_drop = can_select(self._scorer.objective) and not self._ball
        if can_drop and broken >= len(live.x) * _DROP_AT_SHARE:
            self._drop_broken(value)
        return True

    def _keep(self, value: Tensor) -> None:
        """A search with a schedule returns its best point."""
        if self._search.schedule is None:
            return
        best = value if self._best_value is None else self._best_value
        better = (is_broken(value, best) & ~best.isnan()) | (self._best_value is None)
        self._best_value = torch.where(better, value, best)
        self._result[self._rows] = torch.where(
            better[:, None], self._iterate.x, self._result[self._rows]
        )

    def _drop_broken(self, value: Tensor) -> None:
        if self._best_value is None:
            self._result[self._rows] = self._iterate.x
        unbroken = is_broken(value, self._iterate.threshold).logical_not().nonzero()[:, 0]
        self._iterate, self._rows = self._iterate.select(unbroken), self._rows[unbroken]
        self._best_value = None if self._best_value is None else self._best_value[unbroken]
        self._scorer = self._whole_scorer.select(self._rows)
