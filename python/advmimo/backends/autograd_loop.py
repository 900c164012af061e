"""The gradient-sign loop for any model and objective: autograd, then a backend's step."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from advmimo.backends.isolation import (
    Model,
    check_weights,
    differentiable,
    evaluating,
    named_weights,
    weight_dtype,
)
from advmimo.backends.reference import Iterate
from advmimo.backends.search import Outcome, Search, box, check_values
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
            iterate = _first_iterate(search, group, objective)
            outcomes.append(_search(_Scorer(model, row_shape), objective, iterate, search, step))
    return Outcome(*(torch.stack(parts) for parts in zip(*outcomes, strict=True)))


class _Scorer:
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


def _first_iterate(search: Search, group: int, objective: Objective) -> Iterate:
    x, size = search.x, search.step_size
    low, high = box(search, x.dtype)
    return Iterate(
        x=(x if search.start is None else search.start[group]).clamp(low, high),
        low=low,
        high=high,
        step_size=size.to(x.dtype) if isinstance(size, Tensor) else size,
        momentum=None if search.decay is None else torch.zeros_like(x),
        decay=search.decay or 0.0,
        threshold=math.inf if objective.threshold is None else objective.threshold,
        early_stop=search.early_stop,
    )


def _search(
    scorer: _Scorer, objective: Objective, iterate: Iterate, search: Search, step: Step
) -> Outcome:
    x_adv = iterate.x
    if not len(x_adv):
        # Many models cannot take an empty batch, and there is nothing to ask them.
        value = x_adv.new_empty(0)
        return Outcome(x_adv, value, value.bool(), step(iterate, value, None))
    # On a GPU, reading the count would make the host wait at every step.
    drops_rows = search.early_stop and x_adv.is_cpu
    live, live_objective, rows = iterate, objective, torch.arange(len(x_adv), device=x_adv.device)
    blind = None
    for _ in range(search.steps):
        value, gradient = scorer.value_and_gradient(live.x, live_objective)
        blind = _blind_rows(value, gradient) if blind is None else blind
        broken = step(live, value, gradient)
        if drops_rows and broken == len(rows):
            break
        if drops_rows and broken >= len(rows) * _DROP_AT_SHARE and can_select(objective):
            if live is not iterate:
                x_adv[rows] = live.x
            unbroken = is_broken(value, live.threshold).logical_not().nonzero()[:, 0]
            live, rows = live.select(unbroken), rows[unbroken]
            live_objective = objective.select(rows)
    if live is not iterate:
        x_adv[rows] = live.x
    with torch.no_grad():
        value = scorer.value(x_adv, objective)
    value = value if blind is None else value.masked_fill(blind, math.nan)
    return Outcome(x_adv, value, is_broken(value, iterate.threshold), step(iterate, value, None))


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
