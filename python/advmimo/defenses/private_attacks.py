"""Attacking a training batch under privacy, with its records kept apart."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map, tree_map_only

from advmimo.attacks.base import BudgetedAttack
from advmimo.attacks.protocol import Attack
from advmimo.backends.cuda_plan import keep_whole_loop
from advmimo.backends.lowering import lower_groups
from advmimo.defenses.adversary import Adversary, Aim, inputs_of_one
from advmimo.defenses.per_record.alone import (
    RowByRow,
    at_once,
    has_backward_hooks,
    in_turn,
    on_zeros,
    vectorised,
)
from advmimo.defenses.per_record.snapshot import unchanged
from advmimo.graph.containment import has_users_code
from advmimo.graph.ops.base import Unsupported
from advmimo.models.joint import Separate
from advmimo.objectives import Objective, SumAbove, takes_logits
from advmimo.threats import Baseband, Through
from advmimo.training import Attacker, Records

Work = Callable[..., Records]
"""From an adversary, a batch, an aim, and perhaps a `Guard` for each model that it runs."""


def apart(
    work: Work, adversary: Adversary, network: nn.Module, batch: Records, aim: Aim
) -> Records:
    """`work(adversary, batch, aim)`, such that no record can change the result of another.

    If the adversary is built in, it gets the whole batch, provided that the network and the
    objective go row by row too, or run under `vmap`. Otherwise it gets one record at a time.
    """

    def aim_of_each(targets: Tensor) -> Objective:
        whole = aim(targets)
        if is_built_in(whole):
            return whole
        return _OfEach(aim, targets, getattr(whole, "threshold", None), takes_logits(whole))

    is_ours = all(map(_can_go_row_by_row, adversary.attacks)) and not has_users_hooks(
        adversary.attacker
    )
    if is_ours and not has_backward_hooks(network):
        whole = replace(adversary, attacks=list(map(_under_vmap, adversary.attacks)))
        # On a GPU the choice of kernel, and so a row's rounding, would follow the batch's size.
        with suppress(Exception), keep_whole_loop():
            return work(whole, batch, aim_of_each, _row_by_row)

    def alone(inputs: Tensor, targets: Tensor, rows: Tensor) -> Records:
        own = adversary.select(rows, inputs_of_one(network, inputs))
        return work(own, Records(inputs, targets), aim)

    rows = torch.arange(len(batch.inputs))
    with unchanged(network):
        found = in_turn(alone, *batch, rows, holder=(network, adversary, aim))
        # Zeros would meet the first record's arrays.
        if not adversary.knows_records:
            on_zeros(alone, *batch, rows)
    return Records(*found)


def _can_go_row_by_row(attack: Attack) -> bool:
    if isinstance(attack, BudgetedAttack) and type(attack.threat_model) is Through:
        return _is_our_class(attack)
    return is_built_in(attack)


def _under_vmap(attack: Attack) -> Attack:
    """With a `Through` whose own code meets one record at a time."""
    if not isinstance(attack, BudgetedAttack) or type(threat := attack.threat_model) is not Through:
        return attack
    draw = threat.draw and _of_each(threat.draw)
    return attack.under(replace(threat, front=_of_each(threat.front), draw=draw))


def _of_each(function: Callable[..., Any]) -> Callable[..., Any]:
    """For arguments that are tensors with rows, or collections of them, or hold no tensor."""

    def of_record(*record: Any) -> Any:
        found = function(*tree_map_only(Tensor, lambda part: part[None].clone(), record))
        return tree_map_only(Tensor, lambda part: part.view(part.shape[1:]), found)

    def of_batch(*batch: Any) -> Any:
        axes = tree_map(lambda part: 0 if isinstance(part, Tensor) else None, batch)
        with unchanged(function):
            return vectorised(of_record, *batch, in_dims=axes)

    return of_batch


def _is_our_class(part: object) -> bool:
    return type(part).__module__.startswith("advmimo.") and type(part).__name__[0] != "_"


def _is_our_function(function: object) -> bool:
    while isinstance(function, partial):
        function = function.func
    return getattr(function, "__module__", "").startswith("advmimo.")


def is_built_in(part: object) -> bool:
    """Unlike a user's subclass, or a private wrapper round a user's function."""
    if not isinstance(part, BudgetedAttack) or (threat := part.threat_model).is_plain:
        return _is_our_class(part)
    # A user's map to the model's input may mix rows.
    stages = threat.stages if isinstance(threat, Baseband) else ()
    return not isinstance(threat, Through) and all(map(_is_our_class, (part, threat, *stages)))


def has_users_hooks(attacker: Attacker) -> bool:
    return not all(map(_is_our_function, filter(None, (attacker.augment, attacker.meet))))


def _row_by_row(network: nn.Module, inputs: Tensor) -> nn.Module:
    if type(network) is Separate:
        return Separate(map(_row_by_row, network, inputs.unbind(1)))
    return network if is_standard(network, inputs) else RowByRow(network)


def is_standard(network: nn.Module, inputs: Tensor) -> bool:
    """A graph with no code of the user's, which cannot mix rows, and keeps its kernel."""
    if has_users_code(network):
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
