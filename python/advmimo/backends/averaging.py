"""An objective's mean over what the attacker does not know."""

from collections.abc import Iterator
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from advmimo.backends.scoring import Scorer
from advmimo.models.isolation import Model
from advmimo.objectives import Objective, as_objective, can_select
from advmimo.threats.chance import Sampler
from advmimo.threats.region import Region


def scorer_for(model: Model, objective: Objective, region: Region, **options: Any) -> Scorer:
    return (Scorer if region.chance is None else MeanScorer)(model, objective, region, **options)


class MeanScorer(Scorer):
    """For a region with a `Chance`. It never meets the draw that a result is scored on."""

    def __init__(self, model: Model, objective: Objective, region: Region, **options: Any) -> None:
        super().__init__(model, objective, region, **options)
        self._sampler = Sampler(region)
        self._of_batch = Scorer(model, objective, region, **options)
        self.rounding = self._of_batch.rounding

    def select(self, rows: Tensor) -> Self:
        part = super().select(rows)
        part._sampler = Sampler(part.region)
        return part

    def value(self, x: Tensor) -> Tensor:
        """On the same draws at every call, so that luck does not decide between two points."""
        values = [self._of_batch.value(points) for points in self._batches(x, are_new=False)]
        return torch.cat(values).view(-1, len(x)).mean(0)

    def on_new_draws(self, x: Tensor) -> Iterator[Tensor]:
        """`[some draws, n]`, until there have been those of one step."""
        for points in self._batches(x, are_new=True):
            yield self._of_batch.value(points).view(-1, len(x))

    def value_and_gradient(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """On new draws: the mean's gradient, and the least value, so that a row counts as broken
        only if every draw breaks it."""
        values, total = [], torch.zeros_like(x)
        for points in self._batches(x, are_new=True):
            value, gradient = self._of_batch.value_and_gradient(points)
            values.append(value)
            # A draw whose value is NaN has broken the row, and has no direction to add.
            total += gradient.nan_to_num(0).view(-1, *x.shape).sum(0)
        by_draw = torch.cat(values).view(-1, len(x))
        return by_draw.where(~by_draw.isnan(), torch.inf).amin(0), total / len(by_draw)

    def _batches(self, x: Tensor, are_new: bool) -> Iterator[Tensor]:
        """The points of each batch, with the scorer of batches set up for them."""
        scorer, whole = self._of_batch, self.objective
        for rows, scorer.region, points in self._sampler.batches(x, are_new):
            if can_select(whole):
                scorer.objective = whole.select(rows)
            else:
                scorer.objective = as_objective(partial(_draw_by_draw, whole, len(x)))
            yield points


def _draw_by_draw(objective: Objective, rows: int, outputs: Any) -> Any:
    """A plain callable may close over data for each row, so it gets them once each, in order."""
    values = [objective(part) for part in _split(outputs, rows)]
    fits = all(isinstance(each, Tensor) and each.ndim for each in values)
    return torch.cat(values) if fits else values[0]


def _split(outputs: Any, rows: int) -> list[Any]:
    if isinstance(outputs, dict):
        parts = _split(tuple(outputs.values()), rows)
        return [dict(zip(outputs, part, strict=True)) for part in parts]
    if isinstance(outputs, (tuple, list)):
        return list(zip(*(_split(each, rows) for each in outputs), strict=True))
    return list(outputs.split(rows))
