"""How a task's attacker meets a training batch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from advmimo.objectives import Objective
from advmimo.threats.threat import Threat
from advmimo.training.records import Records

Data = tuple[Tensor, ...]
"""Arrays with a row for each record."""


def _as_they_are(inputs: Tensor) -> Tensor:
    return inputs


class Encounter(NamedTuple):
    """One call of an attack, and the way back from its `x_adv` to the network's inputs."""

    model: nn.Module
    """What the attack meets: the network in training, with any layers put round it."""
    x: Tensor
    """`[batch, ...]`: the clean inputs of `model`."""
    objective: Objective
    """What the attack maximises, as a function of the outputs of `model`."""
    to_inputs: Callable[[Tensor], Tensor] = _as_they_are
    """Turns the attack's `x_adv` into the network's inputs; by default they are the same."""


@dataclass(frozen=True, kw_only=True)
class Attacker:
    """A task's attacker, as the attacks of a defence meet it during training.

    It says what may be changed in a batch, and the defence's own attack gives the budget. The
    default may change every number of the input.
    """

    threat: Threat = field(default_factory=Threat)
    """What it may do, with no budget. Where the threat has arrays with a row for each record, a
    batch gets its own rows of them."""
    data: Data = ()
    """Further arrays `[records, ...]`. `augment`, `meet` and `enclose` get a batch's rows of
    them."""
    augment: Callable[[Records, Data, torch.Generator], tuple[Records, Data]] | None = None
    """Replaces the plan's `augment` for attacked views, where augmenting a record must change its
    `data` too."""
    meet: Callable[[nn.Module, Records, Data], Encounter] | None = None
    """Makes an `Encounter` from the network, a batch and its data. By default the attack meets the
    network in training, with the plan's objective."""
    enclose: Callable[[Data, float], tuple[Tensor, Tensor]] | None = None
    """For certified training, where `meet`'s way to the network's inputs is not affine: the least
    and the most of each input, from the batch's data and a budget."""
    one_for_all: bool = False
    """It does not know the records, so one variable is fitted to a whole batch."""
