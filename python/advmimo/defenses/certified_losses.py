"""The loss of the worst outputs that a bound allows, for each built-in objective."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from advmimo.errors import InputError
from advmimo.objectives import (
    ChoiceCost,
    LabelObjective,
    Margin,
    SquaredError,
    SumAbove,
    class_axis,
)
from advmimo.training.enclosure import OutputBounds, compressed
from advmimo.training.plan import Plan


def is_on_logits(plan: Plan, targets: Tensor) -> bool:
    """Whether its loss takes the bounds from before a last softmax."""
    return plan.bounded_loss is None and isinstance(plan.objective(targets), LabelObjective)


def bounded_loss(plan: Plan, bounds: OutputBounds, targets: Tensor) -> Tensor:
    """`[rows]`: the task's own, or else that which follows from what its attacker maximises."""
    if plan.bounded_loss is not None:
        return plan.bounded_loss(bounds, targets)
    objective, shape = plan.objective(targets), bounds.centre.shape
    if isinstance(objective, LabelObjective):
        return compressed(_cross_entropy(objective, bounds))
    if len(shape) == 1 + bounds.is_stacked:
        bounds = bounds.reshaped(1)
    centre = bounds.centre
    if isinstance(objective, SquaredError):
        worst = bounds.farthest_from(objective.data_for(centre.shape, centre))
    elif isinstance(objective, SumAbove):
        # The outputs that count share the sum's rise.
        counts = objective.weights(centre.shape[-1:], centre)
        rise = bounds.most_sum(counts) - (centre * counts).sum(-1, keepdim=True)
        worst = centre + rise * (counts > 0) / counts.sum()
    elif isinstance(objective, ChoiceCost):
        cheapest = objective.data_for(centre.shape, centre).argmin(-1, keepdim=True)
        worst = centre.gather(-1, cheapest) + bounds.most_leads(cheapest)
    else:
        raise InputError(
            f"certified training has no loss for the objective {type(objective).__name__}; use a "
            "built-in one, or give the task a bounded_loss"
        )
    return compressed((plan.attacked_loss or plan.loss)(worst.reshape(shape), targets))


def _cross_entropy(objective: LabelObjective, bounds: OutputBounds) -> Tensor:
    """Of the logits with each as far above the label's as it can be."""
    centre = bounds.centre
    labels = objective.labels_for(centre.shape, centre.device)
    classes = centre.shape[class_axis(centre.shape) or 0]
    bounds = bounds.reshaped(-1, classes)
    labels = labels.reshape(*bounds.centre.shape[:-1], 1)
    if isinstance(objective, Margin) and objective.targeted:
        # Some other class has to stay above the attacker's: the one that leads at the centre.
        rival = bounds.centre.scatter(-1, labels, -math.inf).argmax(-1, keepdim=True)
        return F.softplus(bounds.most_leads(rival).gather(-1, labels)).flatten(1).mean(1)
    return torch.logsumexp(bounds.most_leads(labels), -1).flatten(1).mean(1)
