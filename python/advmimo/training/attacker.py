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
    x: Tensor
    objective: Objective
    to_inputs: Callable[[Tensor], Tensor] = _as_they_are


@dataclass(frozen=True, kw_only=True)
class Attacker:
    """What every training attack is held to. The attack gives the budget."""

    threat: Threat = field(default_factory=Threat)
    """Where it has arrays with a row for each record, a batch gets its own rows of them."""
    data: Data = ()
    """For `augment` and `meet`, which get the batch's rows."""
    augment: Callable[[Records, Data, torch.Generator], tuple[Records, Data]] | None = None
    """In place of the plan's, for attacked views, where that changes what `data` means."""
    meet: Callable[[nn.Module, Records, Data], Encounter] | None = None
    """By default the attack meets the network in training, with the plan's objective."""
    enclose: Callable[[Data, float], tuple[Tensor, Tensor]] | None = None
    """For certified training, where `meet`'s way to the network's inputs is not affine: the least
    and the most of each input, from the batch's data and a budget."""
    one_for_all: bool = False
    """It does not know the records, so one variable is fitted to a whole batch."""
