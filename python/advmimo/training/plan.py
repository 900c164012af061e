"""What to train, on what, and how: a value that a `Defense` turns into another."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from advmimo.backends.image_layers import image_layers
from advmimo.backends.training_kernel import KernelNetwork, forward_only
from advmimo.errors import InputError, check_count, check_non_negative, check_positive, choose
from advmimo.graph.ops.base import Unsupported
from advmimo.objectives import Objective, SquaredError
from advmimo.results.rows import Row
from advmimo.training.attacker import Attacker
from advmimo.training.enclosure import BoundedLoss
from advmimo.training.optimisers import OPTIMISERS
from advmimo.training.records import Records as Records

Loss = Callable[[Tensor, Tensor], Tensor]
"""Outputs and targets to `[rows]`."""


class Selection(NamedTuple):
    """Which of some records a plan has kept."""

    records: Records
    rows: Tensor


class Step(NamedTuple):
    """What a plan's `views` is told of the training step that it serves."""

    number: int
    """The step's number, from 0."""
    rows: Tensor
    """`[batch]`: the places of the batch's records in the plan's `records`."""
    generator: torch.Generator
    """The source of any randomness, so that a resumed run draws the same numbers."""


Views = Callable[["Plan", Records, Step], Records]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How long and how fast to train: the optimiser and its schedule.

    The learning rate rises linearly over `warm_up_steps`, and falls along a half cosine from
    `learning_rate` to `final_share` times that.

    Example:
        >>> from advmimo.training import Recipe
        >>> recipe = Recipe(steps=101, learning_rate=0.1, final_share=0.0)
        >>> [round(recipe.rate_at(step), 3) for step in (0, 50, 100)]
        [0.1, 0.05, 0.0]
    """

    steps: int
    """The number of optimiser steps, of one batch each."""
    batch_size: int = 256
    """The records of a step, drawn with replacement. Under differential privacy each record joins a
    batch by chance, and this is the mean size."""
    optimiser: str = "adam"
    """adam, muon, rmsprop or sgd."""
    learning_rate: float = 1e-3
    """The peak of the schedule."""
    final_share: float = 0.01
    """The last step's rate over `learning_rate`; 1 keeps the rate constant."""
    warm_up_steps: int = 0
    """The number of steps over which the rate rises at the start of a cycle."""
    weight_decay: float = 0.0
    """The optimiser's weight decay, which pulls the weights toward 0."""
    cycles: int = 1
    """The schedule runs this many times within `steps`."""
    clip_norm: float = 1.0
    """Under differential privacy, the largest L2 norm that one record's gradient can have."""

    def __post_init__(self) -> None:
        check_count("steps", self.steps)
        check_count("batch_size", self.batch_size, most=2**20)
        check_count("warm_up_steps", self.warm_up_steps, least=0)
        check_count("cycles", self.cycles)
        check_positive("clip_norm", self.clip_norm)
        object.__setattr__(self, "optimiser", choose("optimiser", self.optimiser, OPTIMISERS))
        check_positive("learning_rate", self.learning_rate)
        check_non_negative("final_share", self.final_share)
        check_non_negative("weight_decay", self.weight_decay)

    @property
    def cycle_steps(self) -> int:
        """The number of steps in one run of the schedule."""
        return math.ceil(self.steps / self.cycles)

    def rate_at(self, step: int) -> float:
        """Reads the schedule.

        Args:
            step: The step's number, from 0.

        Returns:
            The learning rate of that step.
        """
        step %= self.cycle_steps
        left = (1 + math.cos(math.pi * step / max(self.cycle_steps - 1, 1))) / 2
        warm = min((step + 1) / max(self.warm_up_steps, 1), 1)
        return self.learning_rate * warm * (self.final_share + (1 - self.final_share) * left)


class Privacy(Protocol):
    """Takes the place of a plan's sampling and gradient, so that no other defence can undo it."""

    def start(self, plan: "Plan", /) -> Row:
        """Checks the finished plan, keys its randomness afresh, and gives the account of a run."""

    def sample(self, count: int, /) -> Tensor:
        """The indices of the next batch, among `count` records."""

    def views(self, plan: "Plan", batch: Records, step: Step, /) -> Records:
        """The plan's `augment` and then its `views`, with the records kept apart."""

    def gradient(self, plan: "Plan", views: Records, /) -> None: ...


@runtime_checkable
class Adopting(Protocol):
    """A `Privacy` that can resume a run whose noise was calibrated by another version."""

    def adopts(self, account: Row, /) -> bool:
        """Goes on under a stored account in place of that from `start`, if it meets the target."""


def trainable(network: nn.Module) -> list[Tensor]:
    return [parameter for parameter in network.parameters() if parameter.requires_grad]


def squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    """`[rows]`: the mean over each row's outputs."""
    if outputs.ndim != targets.ndim and targets.ndim:
        # Broadcasting would set each row against the others' targets.
        if outputs.numel() != targets.numel():
            raise InputError(
                f"the outputs are {list(outputs.shape)}, but the targets {list(targets.shape)}"
            )
        targets = targets.reshape(outputs.shape)
    errors = outputs - targets
    squares = (errors.abs() if errors.is_complex() else errors).square()
    return squares.flatten(1).mean(1) if squares.ndim > 1 else squares


def record_losses(plan: "Plan", views: Records) -> Tensor:
    """`[batch]` from `[batch, view, ...]`. The first view is clean, and has half the weight."""
    inputs, targets = views
    outputs = plan.network(inputs.flatten(0, 1))
    return losses_of(plan, outputs.unflatten(0, inputs.shape[:2]), targets)


def losses_of(plan: "Plan", outputs: Tensor, targets: Tensor) -> Tensor:
    """The loss of each record, from what the network made of its views.

    Args:
        plan: Has the losses.
        outputs: `[batch, view, ...]`. The first view is clean, and has half the weight.
        targets: `[batch, view, ...]`.

    Returns:
        `[batch]`.
    """
    clean = plan.loss(outputs[:, 0], targets[:, 0])
    if outputs.shape[1] == 1:
        return clean
    attacked = (plan.attacked_loss or plan.loss)(
        outputs[:, 1:].flatten(0, 1), targets[:, 1:].flatten(0, 1)
    )
    if attacked.numel() != outputs[:, 1:].shape[:2].numel():
        raise InputError(
            'with several views the loss must be per row; use reduction="none", and average over '
            "all axes but the first"
        )
    return (clean.reshape(-1) + attacked.reshape(outputs[:, 1:].shape[:2]).mean(1)) / 2


def has_squared_error(plan: "Plan") -> bool:
    """Whether `squared_error` is the loss of every view."""
    return plan.loss is squared_error and plan.attacked_loss in (None, squared_error)


def squared_error_gradient(
    plan: "Plan", outputs: Tensor, targets: Tensor, divisor: int = 1
) -> Tensor | None:
    """The gradient of the sum of `losses_of` in closed form, where autograd would take ten passes.

    Args:
        plan: Has the losses.
        outputs: `[batch, view, ...]`, with no gradient. The result takes their place.
        targets: `[batch, view, ...]`.
        divisor: Of the sum; the batch's size gives the mean.

    Returns:
        None unless the plan `has_squared_error`, on constant targets that are like the outputs.
    """
    is_alike = outputs.shape == targets.shape and outputs.dtype is targets.dtype
    if not has_squared_error(plan) or not is_alike or targets.requires_grad:
        return None
    errors, attacked = outputs.sub_(targets), outputs.shape[1] - 1
    errors.mul_((1 if attacked else 2) / (divisor * errors.shape[2:].numel()))
    if attacked > 1:
        errors[:, 1:].div_(attacked)
    return errors


def unaugmented(batch: Records, generator: torch.Generator) -> Records:
    return batch


def clean_view(plan: "Plan", batch: Records, step: Step) -> Records:
    return Records(batch.inputs[:, None], batch.targets[:, None])


def _mean_gradient(plan: "Plan", views: Records) -> None:
    if not _fills_gradient_on_kernel(plan, views):
        with image_layers(plan.network):
            losses = record_losses(plan, views)
        torch.autograd.backward(losses.mean())


def _fills_gradient_on_kernel(plan: "Plan", views: Records) -> bool:
    (inputs, targets), kernel = views, plan.kernel
    if kernel is None or kernel.network is not plan.network:
        return False
    buffers = [] if has_squared_error(plan) else list(plan.network.buffers())
    before = [buffer.clone() for buffer in buffers]
    if (outputs := kernel(inputs.flatten(0, 1))) is None:
        return False
    in_views = outputs.unflatten(0, inputs.shape[:2])
    errors = squared_error_gradient(plan, in_views.detach(), targets, len(inputs))
    if errors is not None:
        torch.autograd.backward(outputs, errors.view_as(outputs))
        return True
    try:
        with forward_only(outputs):
            losses = losses_of(plan, in_views, targets)
    except Unsupported:
        # Torch takes the batch again, which must count once in BatchNorm's statistics.
        for buffer, values in zip(buffers, before, strict=True):
            buffer.copy_(values)
        return False
    torch.autograd.backward(losses.mean())
    return True


def _never(plan: "Plan", steps_done: int) -> bool:
    return False


def _unwrapped(network: nn.Module) -> nn.Module:
    return network


@dataclass(frozen=True, kw_only=True)
class Plan:
    """All that `train` needs: a network, its records, a recipe, and the parts of a step.

    A step draws a batch, then runs `augment`, `views`, `gradient` and the optimiser. A view is one
    form in which the network sees a record, such as clean or attacked. Only `network`, `records`
    and `recipe` must be given. A defence's `apply` gives a new plan with some parts replaced, so
    defences can be stacked. `train` has an example.
    """

    network: nn.Module
    """The module to train, which `train` changes in place."""
    records: Records
    """The inputs and targets to train on, `[records, ...]` each."""
    recipe: Recipe
    """The number of steps, the optimiser and its schedule."""
    loss: Loss = squared_error
    """From outputs and targets `[rows, ...]` to each row's loss `[rows]`; by default the mean
    squared error."""
    attacked_loss: Loss | None = None
    """The loss of attacked views, where that is not `loss`."""
    bounded_loss: BoundedLoss | None = None
    """The loss of certified training, from the outputs' bounds and the targets to `[rows]`. By
    default it follows from `objective` and `attacked_loss`."""
    objective: Callable[[Tensor], Objective] = SquaredError
    """Makes what a training attack maximises, from a batch's targets."""
    decide: Callable[[Tensor], Tensor] | None = None
    """Targets from outputs, where they differ in kind, as class numbers do from scores."""
    attacker: Callable[[], Attacker] = Attacker
    """Makes the `Attacker` that training attacks are held to. That can be costly, so only a defence
    that attacks calls it."""
    augment: Callable[[Records, torch.Generator], Records] = unaugmented
    """Changes a batch at random, as by a symmetry, and gives one row for each of its records."""
    views: Views = clean_view
    """Gives `[batch, view, ...]`: the forms in which the network sees each record. The first is the
    clean one, and beside others it has half of the record's weight in the loss."""
    gradient: Callable[["Plan", Records], None] = _mean_gradient
    """Fills the parameters' `.grad` from the views."""
    finished: Callable[["Plan", int], bool] = _never
    """Whether to stop early. It is asked after each step, with the number done, but never in a
    private run."""
    wrap: Callable[[nn.Module], nn.Module] = _unwrapped
    """Makes the model that `train` returns, from the trained network."""
    memory: dict[str, Tensor] = field(default_factory=dict)
    """What a defence keeps between steps. A resumed run gets it back, unless it is private."""
    voids_privacy: str | None = None
    """Why a privacy guarantee for this plan would be false, with the remedy."""
    privacy: Privacy | None = None
    """Set by `DifferentialPrivacy`. It takes over the drawing of batches and the gradient."""
    taken_from: Selection | None = None
    """Set by `keeping`: the records first given, to which a threat's arrays belong, and the rows of
    them that `records` holds."""
    kernel: KernelNetwork | None = None
    """Set by `train`, where the CPU kernel can stand in for `network`."""

    @property
    def all_records(self) -> Records:
        """The records as they were first given, before any were set aside."""
        return self.records if self.taken_from is None else self.taken_from.records

    def places(self, rows: Tensor) -> Tensor:
        """Finds some of `records` among `all_records`.

        Args:
            rows: `[m]`, indices into `records`.

        Returns:
            `[m]`, indices into `all_records`, on the CPU.
        """
        return rows.cpu() if self.taken_from is None else self.taken_from.rows[rows.cpu()]

    def keeping(self, rows: Tensor) -> "Plan":
        """Sets the other records aside, as for validation.

        Args:
            rows: `[m]`, the indices into `records` of those to keep.

        Returns:
            A plan with only these records, which still knows their places among `all_records`.
        """
        kept = Selection(self.all_records, self.places(rows))
        return replace(self, records=self.records.select(rows), taken_from=kept)
