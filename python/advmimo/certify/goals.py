"""What a search over cases sets out to prove, and what it hands back."""

from typing import NamedTuple

import torch
from torch import Tensor

from advmimo.graph.rounding import SMALLEST, Magnitude, relative_error


class Goal(NamedTuple):
    """A score made of linear functions of the last node's outputs, after its activation.

    A row is safe where its score is at most a threshold.
    """

    weights: Tensor
    """Float64 `[n or 1, functions, outputs]`."""
    needs_all: bool = True
    """The score is the most of the functions, so all must stay below the threshold.

    Otherwise it is their least. Then in each case any one will do, or a convex combination.
    """
    roundings: int = 1
    """How many a term goes through as the objective adds it up in float32."""

    def select(self, rows: Tensor | slice) -> "Goal":
        return self if len(self.weights) == 1 else self._replace(weights=self.weights[rows])

    def combine(self, values: Tensor) -> Tensor:
        """The score `[n]` from the values `[n, functions]`; or its limit, from theirs."""
        values = values.nan_to_num(torch.inf, torch.inf, -torch.inf)
        return values.amax(1) if self.needs_all else values.amin(1)

    def score(self, outputs: Tensor) -> Tensor:
        """`[n]`, of `outputs` `[n, outputs]`."""
        return self.combine((self.weights @ outputs[..., None])[..., 0])

    def allowance(self, outputs: Magnitude) -> Tensor:
        """`[n, functions]`: what the last activation's rounding and the objective's can add."""
        size, error = outputs
        error = torch.zeros_like(size) if error is None else error
        each = relative_error(self.roundings) * (size + error) + error + 4 * SMALLEST
        return (self.weights.abs() @ each[..., None])[..., 0]


class Found(NamedTuple):
    limit: Tensor
    """Float64 `[n]`: no point of the box scores higher."""
    point: Tensor
    """Float64 `[n, d]`: the point of the box with the highest score among those tried."""


def sum_goal(counts: Tensor) -> Goal:
    """Of `SumAbove`, which counts each output `counts` `[outputs]` times."""
    return Goal(counts.double().view(1, 1, -1), roundings=int(counts.sum()) + 1)


def margin_goal(labels: Tensor, classes: int, targeted: bool) -> Goal:
    """Of `Margin`, for `labels` `[n]`: each other class less the label's, or the reverse."""
    one_hot = torch.eye(classes, dtype=torch.float64, device=labels.device)
    others = torch.arange(classes - 1, device=labels.device)
    leads = one_hot[others + (others >= labels[:, None])] - one_hot[labels, None]
    return Goal(-leads if targeted else leads, needs_all=not targeted, roundings=2)
