"""The gradient-sign loop for any model and objective: autograd, then a backend's step."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from advmimo.backends import reference
from advmimo.backends.isolation import (
    Model,
    check_weights,
    differentiable,
    evaluating,
    named_weights,
    weight_dtype,
)
from advmimo.backends.reference import Iterate, Region
from advmimo.backends.search import Outcome, Search, check_values
from advmimo.errors import InputError
from advmimo.objectives import can_select, is_broken
from advmimo.protocols import Objective

Step = Callable[[Iterate, Tensor, Tensor | None], Tensor]

# Dropping broken rows copies the rest, so it waits until this share of them is broken.
_DROP_AT_SHARE = 1 / 8


def attack_loop(
    models: Sequence[Model],
    objectives: Sequence[Objective],
    search: Search,
    row_shape: Sequence[int],
    step: Step,
) -> Outcome:
    if not check_values(search, [weight for each in models for _, weight in named_weights(each)]):
        for model in models:
            check_weights(model)
    outcomes = []
    for group, (model, objective) in enumerate(zip(models, objectives, strict=True)):
        with evaluating(model), differentiable(model):
            outcomes.append(_search(Scorer(model, row_shape), objective, search, group, step))
    return Outcome(*(torch.stack(parts) for parts in zip(*outcomes, strict=True)))


class Scorer:
    """The objective of the model's outputs, for flat rows."""

    def __init__(self, model: Model, row_shape: Sequence[int]) -> None:
        self._model, self._row_shape = model, row_shape
        self._dtype = weight_dtype(model)

    def value(self, x: Tensor, objective: Objective) -> Tensor:
        # A copy, in case the model writes to its input.
        inputs = x.view(len(x), *self._row_shape).to(self._dtype or x.dtype, copy=True)
        value = objective(self._model(inputs))
        if not isinstance(value, Tensor) or value.shape not in ((len(x),), (len(x), 1)):
            found = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
            raise InputError(f"the objective must give one score a row, [{len(x)}], not {found}")
        return value.reshape(len(x))

    def value_and_gradient(self, x: Tensor, objective: Objective) -> tuple[Tensor, Tensor]:
        x = x.detach().requires_grad_()
        value, gradient = self.value(x, objective), None
        if value.requires_grad:
            (gradient,) = torch.autograd.grad(value.sum(), x, allow_unused=True)
        if gradient is None:
            raise InputError(
                "the objective has no gradient with respect to x: the model or the objective "
                "detaches, uses no_grad, or leaves torch"
            )
        return value.detach(), gradient


def _first_iterate(search: Search, region: Region, group: int, objective: Objective) -> Iterate:
    x, size = search.x, search.step_size
    return Iterate(
        x=region.project(x if search.start is None else search.start[group]),
        low=region.low,
        high=region.high,
        step_size=size.to(x.dtype) if isinstance(size, Tensor) else size,
        momentum=None if search.decay is None else torch.zeros_like(x),
        decay=search.decay or 0.0,
        threshold=math.inf if objective.threshold is None else objective.threshold,
        early_stop=search.early_stop,
    )


def _search(
    scorer: Scorer, objective: Objective, search: Search, group: int, step: Step
) -> Outcome:
    region = Region(search)
    iterate = _first_iterate(search, region, group, objective)
    if not len(iterate.x):
        # Many models cannot take an empty batch, and there is nothing to ask them.
        value = iterate.x.new_empty(0)
        return Outcome(iterate.x, value, value.bool(), step(iterate, value, None))
    rows = _LiveRows(iterate, region, objective, search, step)
    blind = None
    for scale in (
        [1.0] * search.steps if search.schedule is None else search.schedule.scales.tolist()
    ):
        value, gradient = scorer.value_and_gradient(rows.iterate.x, rows.objective)
        blind = _blind_rows(value, gradient) if blind is None else blind
        if not rows.advance(value, gradient, scale):
            break
    with torch.no_grad():
        x_adv = rows.finish(scorer)
        value = scorer.value(x_adv, objective)
    value = value if blind is None else value.masked_fill(blind, math.nan)
    return Outcome(x_adv, value, is_broken(value, iterate.threshold), step(iterate, value, None))


class _LiveRows:
    """The rows that are still being attacked, and the result so far of every row."""

    def __init__(
        self, iterate: Iterate, region: Region, objective: Objective, search: Search, step: Step
    ) -> None:
        self.iterate, self.objective = iterate, objective
        self._whole_objective, self._search, self._step = objective, search, step
        self._ball = region if search.norm == "l2" else None
        self._rows = torch.arange(len(iterate.x), device=iterate.x.device)
        self._result = iterate.x.clone()
        self._best_value: Tensor | None = None

    def advance(self, value: Tensor, gradient: Tensor, scale: float) -> bool:
        """Takes a step or a restart; False once every row has stopped."""
        live, schedule = self.iterate, self._search.schedule
        if schedule is not None:
            self._keep(value)
        if schedule is not None and scale < 0:
            point = live.low + schedule.restarts[int(-1 - scale)].to(live.x) * (
                live.high - live.low
            )
            point = self._ball.project(point) if self._ball else point.clamp(live.low, live.high)
            frozen = is_broken(value, live.threshold) & live.early_stop
            live.x.copy_(torch.where(frozen[:, None], live.x, point))
            return True
        scaled = live if scale == 1 else replace(live, step_size=live.step_size * scale)
        if self._ball is not None:
            broken = reference.sign_step(scaled, value, gradient, self._ball)
        else:
            broken = self._step(scaled, value, gradient)
        # On a GPU, reading the count would make the host wait at every step.
        if not live.early_stop or not live.x.is_cpu:
            return True
        if broken == len(live.x):
            return False
        if broken >= len(live.x) * _DROP_AT_SHARE and can_select(self.objective) and not self._ball:
            self._drop_broken(value)
        return True

    def finish(self, scorer: Scorer) -> Tensor:
        if self._search.schedule is None:
            self._result[self._rows] = self.iterate.x
        else:
            self._keep(scorer.value(self.iterate.x, self.objective))
        return self._result

    def _keep(self, value: Tensor) -> None:
        best = value if self._best_value is None else self._best_value
        better = is_broken(value, best) & ~best.isnan()
        self._best_value = torch.where(better, value, best)
        self._result[self._rows] = torch.where(
            better[:, None], self.iterate.x, self._result[self._rows]
        )

    def _drop_broken(self, value: Tensor) -> None:
        if self._search.schedule is None:
            self._result[self._rows] = self.iterate.x
        unbroken = is_broken(value, self.iterate.threshold).logical_not().nonzero()[:, 0]
        self.iterate, self._rows = self.iterate.select(unbroken), self._rows[unbroken]
        self._best_value = None if self._best_value is None else self._best_value[unbroken]
        self.objective = self._whole_objective.select(self._rows)


def _blind_rows(value: Tensor, gradient: Tensor) -> Tensor:
    """Rows that could not move for a NaN gradient, and so would pass for robust.

    On a GPU, where asking would make the host wait, they get a NaN value and count as broken.
    """
    blind = gradient.isnan().any(1) & value.isfinite()
    if blind.is_cpu and blind.any():
        raise InputError(
            f"the gradient is NaN at row {int(blind.nonzero()[0])} of x, as that of a square root "
            "or a norm is at 0; add a small constant there, or start off x with random_start"
        )
    return blind
