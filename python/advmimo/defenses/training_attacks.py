"""Running an attack on a training batch; under privacy, with its records kept apart."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from advmimo.attacks.base import BudgetedAttack
from advmimo.backends.lowering import lower_group
from advmimo.defenses.alone import RowByRow, each_alone, in_turn
from advmimo.objectives import SumAbove
from advmimo.protocols import Attack, Objective
from advmimo.training.plan import Records

Aim = Callable[[Tensor], Objective]
"""From a batch's targets."""


def attacked_inputs(
    attack: Attack, network: nn.Module, batch: Records, aim: Aim, generator: torch.Generator
) -> Tensor:
    """An attack with no generator of its own takes the step's, so that the seed decides the run."""
    if isinstance(attack, BudgetedAttack) and attack.generator is None:
        attack = replace(attack, generator=generator)
    return attack(network, batch.inputs, aim(batch.targets)).x_adv


def privately_attacked(
    attack: Attack, network: nn.Module, batch: Records, aim: Aim, generator: torch.Generator
) -> Tensor:
    """Only advmimo's own attacks and objectives see the whole batch. `network` is `rows_apart`."""
    if not is_built_in(attack):
        return in_turn(
            lambda *record: [attacked_inputs(attack, network, Records(*record), aim, generator)],
            *batch,
        )[0]

    def aim_of_each(targets: Tensor) -> Objective:
        whole = aim(targets)
        if is_built_in(whole):
            return whole
        return _OfEach(aim, targets, getattr(whole, "threshold", None))

    return attacked_inputs(attack, network, batch, aim_of_each, generator)


def rows_apart(network: nn.Module, inputs: Tensor) -> nn.Module:
    """A chain of dense layers is left as it is, since it cannot mix rows and has a kernel."""
    lowered = lower_group(network, SumAbove(0.0), inputs, inputs.shape[1:])
    return RowByRow(network) if lowered is None else network


def is_built_in(part: object) -> bool:
    """Unlike a user's subclass, or a private wrapper round a user's function."""
    return type(part).__module__.startswith("advmimo.") and type(part).__name__[0] != "_"


@dataclass(frozen=True)
class _OfEach:
    """Each row's score, from an objective that was made for that row alone."""

    aim: Aim
    targets: Tensor
    threshold: float | None

    def __call__(self, outputs: Tensor) -> Tensor:
        return each_alone(lambda y, targets: [self.aim(targets)(y)], outputs, self.targets)[0]

    def select(self, rows: Tensor | slice) -> "_OfEach":
        return replace(self, targets=self.targets[rows])
