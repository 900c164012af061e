"""Running an attack on a training batch; under privacy, with its records kept apart."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from advmimo.attacks.base import BudgetedAttack
from advmimo.attacks.protocol import Attack
from advmimo.backends.logits import OnLogits
from advmimo.backends.lowering import lower_groups
from advmimo.defenses.per_record.alone import (
    RowByRow,
    at_once,
    has_backward_hooks,
    in_turn,
    on_zeros,
)
from advmimo.defenses.per_record.snapshot import unchanged
from advmimo.errors import InputError
from advmimo.graph.ops.base import Unsupported
from advmimo.models.joint import Separate
from advmimo.objectives import Objective, SumAbove, takes_logits
from advmimo.training.plan import Records

Aim = Callable[[Tensor], Objective]
"""From a batch's targets."""


def attacked_inputs(
    attack: Attack, network: nn.Module, batch: Records, aim: Aim, generator: torch.Generator
) -> Tensor:
    """An attack with no generator of its own takes the step's, so that the seed decides the run."""
    if type(network) is Separate:
        batches = map(Records, batch.inputs.unbind(1), batch.targets.unbind(1))
        pairs = zip(network, batches, strict=True)
        return torch.stack([attacked_inputs(attack, *pair, aim, generator) for pair in pairs], 1)
    if isinstance(attack, BudgetedAttack):
        if attack.threat_model.per_network:
            raise InputError("all networks train on one input; give a threat with no per_network")
        attack = replace(attack, generator=attack.generator or generator)
    objective = aim(batch.targets)
    if type(network) is RowByRow and takes_logits(objective):
        network = RowByRow(OnLogits(network.network))
    return attack(network, batch.inputs, objective).x_adv


def apart(
    work: Callable[[nn.Module, Records, Aim], Records],
    network: nn.Module,
    batch: Records,
    aim: Aim,
    attacks: Sequence[Attack],
) -> Records:
    """`work(network, batch, aim)`, such that no record can change the result of another.

    If the work's `attacks` are built in, it gets the whole batch, provided that the network and the
    objective go row by row too, or run under `vmap`. Otherwise it gets one record at a time.
    """

    def aim_of_each(targets: Tensor) -> Objective:
        whole = aim(targets)
        if is_built_in(whole):
            return whole
        return _OfEach(aim, targets, getattr(whole, "threshold", None), takes_logits(whole))

    if all(map(is_built_in, attacks)) and not has_backward_hooks(network):
        model = _row_by_row(network, batch.inputs)
        with suppress(Exception):
            return work(model, batch, aim_of_each)

    def alone(*record: Tensor) -> Records:
        return work(network, Records(*record), aim)

    with unchanged(network):
        found = in_turn(alone, *batch, holder=(network, attacks, aim))
        on_zeros(alone, *batch)
    return Records(*found)


def is_built_in(part: object) -> bool:
    """Unlike a user's subclass, or a private wrapper round a user's function."""
    if isinstance(part, BudgetedAttack) and not part.threat_model.is_plain:
        return False  # Its map to the model's input may mix rows.
    return type(part).__module__.startswith("advmimo.") and type(part).__name__[0] != "_"


def _row_by_row(network: nn.Module, inputs: Tensor) -> nn.Module:
    if type(network) is Separate:
        return Separate(map(_row_by_row, network, inputs.unbind(1)))
    return network if _is_standard(network, inputs) else RowByRow(network)


def _is_standard(network: nn.Module, inputs: Tensor) -> bool:
    """A graph with no code of the user's, which cannot mix rows, and keeps its kernel."""
    homes = (type(module).__module__ for module in network.modules())
    if not all(home.startswith(("torch.nn.", "advmimo.")) for home in homes):
        return False
    try:
        lower_groups([network], [SumAbove(0.0)], inputs, inputs.shape[1:])
    except Unsupported:
        return False
    return True


@dataclass(frozen=True)
class _OfEach:
    """Each row's score, from an objective that was made for that row alone."""

    aim: Aim
    targets: Tensor
    threshold: float | None
    on_logits: bool

    def __call__(self, outputs: Tensor) -> Tensor:
        return at_once(lambda y, targets: [self.aim(targets)(y)], outputs, self.targets)[0]

    def select(self, rows: Tensor | slice) -> "_OfEach":
        return replace(self, targets=self.targets[rows])
