"""What to train, on what, and how: a value that a `Defense` turns into another."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from advmimo.errors import check_choice, check_count, check_non_negative, check_positive
from advmimo.training.optimisers import OPTIMISERS


class Records(NamedTuple):
    """Inputs and targets, with a record along the first axis of each."""

    inputs: Tensor
    targets: Tensor


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A learning rate that rises over `warm_up_steps`, and falls along a half cosine."""

    steps: int
    batch_size: int = 256
    optimiser: str = "adam"
    """adam, muon, rmsprop or sgd."""
    learning_rate: float = 1e-3
    final_share: float = 0.01
    """The last step's rate over the first's; 1 keeps it constant."""
    warm_up_steps: int = 0
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        check_count("steps", self.steps)
        check_count("batch_size", self.batch_size, most=2**20)
        check_count("warm_up_steps", self.warm_up_steps, least=0)
        check_choice("optimiser", self.optimiser, OPTIMISERS)
        check_positive("learning_rate", self.learning_rate)
        check_non_negative("final_share", self.final_share)
        check_non_negative("weight_decay", self.weight_decay)

    def rate_at(self, step: int) -> float:
        left = (1 + math.cos(math.pi * step / max(self.steps - 1, 1))) / 2
        warm = min((step + 1) / max(self.warm_up_steps, 1), 1)
        return self.learning_rate * warm * (self.final_share + (1 - self.final_share) * left)


def uniform_rows(plan: "Plan", generator: torch.Generator) -> Tensor:
    """A batch drawn with replacement, so that a resumed run needs no place in an epoch."""
    count, size = len(plan.records.inputs), (plan.recipe.batch_size,)
    return torch.randint(count, size, generator=generator, device=generator.device)


def unaugmented(batch: Records, generator: torch.Generator) -> Records:
    return batch


def clean_view(plan: "Plan", batch: Records) -> Records:
    return Records(batch.inputs[:, None], batch.targets[:, None])


def record_losses(plan: "Plan", views: Records) -> Tensor:
    """`[batch]`: each record's loss, the mean over its views `[batch, view, ...]`."""
    losses = plan.loss(plan.network(views.inputs.flatten(0, 1)), views.targets.flatten(0, 1))
    return losses.view(views.inputs.shape[:2]).mean(1)


def mean_gradient(plan: "Plan", views: Records) -> None:
    torch.autograd.backward(record_losses(plan, views).mean())


def unwrapped(network: nn.Module) -> nn.Module:
    return network


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A step is `sample`, `augment`, `views`, `gradient`, then the optimiser's update."""

    network: nn.Module
    records: Records
    loss: Callable[[Tensor, Tensor], Tensor]
    """Outputs and targets to `[rows]`."""
    recipe: Recipe
    sample: Callable[["Plan", torch.Generator], Tensor] = uniform_rows
    """The indices of the next batch's records."""
    augment: Callable[[Records, torch.Generator], Records] = unaugmented
    """One row for each record of the batch."""
    views: Callable[["Plan", Records], Records] = clean_view
    """`[batch, view, ...]`: the forms in which the network sees each record."""
    gradient: Callable[["Plan", Records], None] = mean_gradient
    """Fills the parameters' `.grad` from the views."""
    wrap: Callable[[nn.Module], nn.Module] = unwrapped
    """The model to use, from the trained network."""
