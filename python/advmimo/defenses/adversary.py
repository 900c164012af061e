"""Training attacks, held to a task's attacker, with the arrays of the records that they meet."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Self

import torch
from torch import Tensor, nn

from advmimo.attacks.base import BudgetedAttack, held_to
from advmimo.attacks.gradient_sign import examples
from advmimo.attacks.one_for_all import Universal
from advmimo.attacks.protocol import Attack
from advmimo.backends.logits import OnLogits
from advmimo.defenses.per_record.alone import RowByRow
from advmimo.errors import InputError
from advmimo.models.joint import Joint, Separate
from advmimo.objectives import Objective, takes_logits
from advmimo.threats.threat import LIMITS_NEED_A_BUILT_IN_ATTACK, Threat
from advmimo.training import Attacker, Plan, Records

Aim = Callable[[Tensor], Objective]
"""From a batch's targets."""
Guard = Callable[[nn.Module, Tensor], nn.Module]
"""What an attack gets in place of a model, from that and its inputs."""


def unguarded(model: nn.Module, x: Tensor) -> nn.Module:
    return model


@dataclass(frozen=True)
class Adversary:
    """Any array of its threats and of its attacker has a row for each of `count` records."""

    attacks: Sequence[Attack]
    attacker: Attacker
    count: int
    coarse: bool = True
    """Its steps may take their directions from 16-bit products."""

    @classmethod
    def against(cls, plan: Plan, attacks: Sequence[Attack]) -> Self:
        """For all the records that `plan` was first given."""
        attacker, count = plan.attacker(), len(plan.all_records.inputs)
        if any(len(each) != count for each in attacker.data):
            raise InputError(f"an attacker's data needs a row for each of the {count:,} records")
        return cls([_held(each, attacker, plan.network) for each in attacks], attacker, count)

    @property
    def knows_records(self) -> bool:
        """Whether it may hold something of a record."""
        threats = (each.threat_model for each in self.attacks if isinstance(each, BudgetedAttack))
        return bool(self.attacker.data) or any(map(_may_have_rows, threats))

    def select(self, rows: Tensor | slice, inputs: Tensor) -> Self:
        """For the records `rows`, on the CPU. One network's inputs are shaped as `inputs`."""
        every = inputs[:1].expand(self.count, *inputs.shape[1:])

        def own(attack: Attack) -> Attack:
            if isinstance(attack, BudgetedAttack) and _may_have_rows(attack.threat_model):
                return attack.under(attack.threat_model.select(every, rows))
            return attack

        data = tuple(each[rows].to(inputs.device) for each in self.attacker.data)
        # The attacks have the threat by now.
        attacker = replace(self.attacker, threat=Threat(), data=data)
        count = len(range(self.count)[rows] if isinstance(rows, slice) else rows)
        return replace(self, attacks=list(map(own, self.attacks)), attacker=attacker, count=count)

    def augmented(self, batch: Records, generator: torch.Generator) -> tuple[Self, Records]:
        """By the attacker's own `augment`, if it has one."""
        if self.attacker.augment is None:
            return self, batch
        batch, data = self.attacker.augment(batch, self.attacker.data, generator)
        return replace(self, attacker=replace(self.attacker, data=tuple(data))), batch

    def inputs(
        self,
        network: nn.Module,
        batch: Records,
        aim: Aim,
        generator: torch.Generator,
        guard: Guard = unguarded,
    ) -> Tensor:
        """`[batch, attack, ...]`: what the network sees under each attack."""
        found = [self._by(each, network, batch, aim, generator, guard) for each in self.attacks]
        for each in found:
            if each.shape != batch.inputs.shape:
                raise InputError(
                    f"the threat gives inputs of shape {list(each.shape[1:])}, but the network "
                    f"trains on records of shape {list(batch.inputs.shape[1:])}"
                )
        return torch.stack(found, 1).to(batch.inputs.dtype)

    def _by(
        self,
        attack: Attack,
        network: nn.Module,
        batch: Records,
        aim: Aim,
        generator: torch.Generator,
        guard: Guard,
    ) -> Tensor:
        if isinstance(attack, BudgetedAttack):
            # So that the seed decides the run.
            attack = replace(attack, generator=attack.generator or generator)

        def run(model: nn.Module, x: Tensor, objective: Objective) -> Tensor:
            def guarded(part: nn.Module) -> nn.Module:
                part = guard(part, x)
                on_logits = type(part) is RowByRow and takes_logits(objective)
                return RowByRow(OnLogits(part.get_submodule("network"))) if on_logits else part

            met = (
                attack.threat_model.targets(model) if isinstance(attack, BudgetedAttack) else model
            )
            models = list(map(guarded, met)) if isinstance(met, list) else guarded(met)
            return examples(attack, models, x, objective, self.coarse)

        if self.attacker.meet is not None:
            model, x, objective, to_inputs = self.attacker.meet(network, batch, self.attacker.data)
            return to_inputs(run(model, x, objective))
        if type(network) is not Separate:
            return run(network, batch.inputs, aim(batch.targets))
        aims = map(aim, batch.targets.unbind(1))
        return torch.stack(list(map(run, network, batch.inputs.unbind(1), aims)), 1)


class Prepared:
    """Some attacks' `Adversary` for each batch. Its arrays are converted and moved only once."""

    def __init__(self, attacks: Sequence[Attack]) -> None:
        self._attacks = attacks
        self._whole: tuple[object, Adversary] | None = None

    def __call__(self, plan: Plan, places: Tensor, inputs: Tensor) -> Adversary:
        """For the records at `places` of all, whose augmented inputs are like `inputs`."""
        inputs = inputs_of_one(plan.network, inputs)
        # A later defence may have given the plan another attacker.
        key = plan.attacker, len(plan.all_records.inputs), inputs.device
        if self._whole is None or self._whole[0] != key:
            self._whole = key, Adversary.against(plan, self._attacks).select(slice(None), inputs)
        return self._whole[1].select(places, inputs)


def inputs_of_one(network: nn.Module, inputs: Tensor) -> Tensor:
    """The `inputs` of the first of several networks that train side by side, or of the one."""
    return inputs[:, 0] if type(network) is Separate else inputs


def _held(attack: Attack, attacker: Attacker, network: nn.Module) -> Attack:
    threat = attacker.threat
    if not isinstance(attack, BudgetedAttack):
        if not threat.is_only_a_budget or attacker.one_for_all:
            raise InputError(LIMITS_NEED_A_BUILT_IN_ATTACK)
        return attack
    trains_on_one_input = attacker.meet is None and threat.per_network
    if attack.threat_model.per_network or (trains_on_one_input and type(network) is Joint):
        raise InputError(
            "all networks train on one input, so they cannot train against a perturbation for "
            "each; give a threat with no per_network"
        )
    if trains_on_one_input:
        threat = replace(threat, per_network=False)
    if not threat.is_only_a_budget or threat.per_network or threat.fixed_norm:
        attack = attack.under(held_to(attack, threat))
    if attacker.one_for_all and attack.is_aimed and not isinstance(attack, Universal):
        steps = getattr(attack, "steps", Universal.steps)
        shared = {"generator": attack.generator, "backend": attack.backend}
        return Universal(threat=attack.threat_model, steps=steps, **shared)  # type: ignore[arg-type]
    return attack


def _may_have_rows(threat: Threat) -> bool:
    limits = (threat.eps, threat.free, *(threat.bounds or ()))
    return type(threat) is not Threat or not all(isinstance(e, Real | None) for e in limits)
