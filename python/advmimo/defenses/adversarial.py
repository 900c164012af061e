"""Adversarial training: attacked copies become further views of their own record."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from advmimo.attacks.protocol import Attack
from advmimo.defenses.adversary import Adversary, Aim, Guard, Prepared, unguarded
from advmimo.defenses.private_attacks import apart
from advmimo.errors import InputError, check_count, check_non_negative
from advmimo.models.isolation import evaluating
from advmimo.models.state import copied, within
from advmimo.objectives import SquaredError
from advmimo.runtime.seeding import stream
from advmimo.training.plan import Plan, Records, Step, Views, record_losses

_ROWS_AT_ONCE = 4096
_VALIDATION_SHARE = 0.1
_MOST_VALIDATION_RECORDS = 2000


@dataclass(frozen=True)
class AttackedViews:
    """A plan's `views`: the earlier ones, and beside them one for each attack."""

    earlier: Views
    attacked: Views
    attacks: Sequence[Attack]

    def __call__(self, plan: Plan, batch: Records, step: Step) -> Records:
        return _side_by_side([self.earlier(plan, batch, step), self.attacked(plan, batch, step)])


@dataclass(frozen=True)
class AdversarialTraining:
    """Attacks each batch at the current weights. The clean view has half of a record's weight."""

    attacks: Attack | Sequence[Attack]
    """Each gives a view."""
    clean_target: bool = False
    """Takes the clean prediction, not the label, as an attacked view's target."""

    def __post_init__(self) -> None:
        if not self.every_attack:
            raise InputError("adversarial training needs an attack")

    def apply(self, plan: Plan) -> Plan:
        prepared = Prepared(self.every_attack)

        def attacked(current: Plan, batch: Records, step: Step) -> Records:
            places = current.places(step.rows)
            return self._attacked(current, prepared, batch, places, step.generator)

        views = AttackedViews(plan.views, attacked, self.every_attack)
        return self._finished_plan(replace(plan, views=views))

    @property
    def every_attack(self) -> Sequence[Attack]:
        return self.attacks if isinstance(self.attacks, Sequence) else [self.attacks]

    def _finished_plan(self, plan: Plan) -> Plan:
        adversary = Adversary.against(plan, self.every_attack)
        for attack in adversary.attacks:
            if not getattr(attack, "row_by_row", False) or getattr(attack, "generator", None):
                reason = (
                    "one record could change the others' attacked views; use an attack that has "
                    "row_by_row = True and no generator of its own"
                )
                plan = replace(plan, voids_privacy=reason)
        if adversary.attacker.one_for_all and plan.voids_privacy:
            reason = (
                "this attacker fits one perturbation to a whole batch, so one record could change "
                "the others' attacked views; train against one who knows each record"
            )
            plan = replace(plan, voids_privacy=reason)
        return replace(plan, attacked_loss=None) if self.clean_target else plan

    def _attacked(
        self,
        plan: Plan,
        prepared: Prepared,
        batch: Records,
        places: Tensor,
        generator: torch.Generator,
    ) -> Records:
        """`[batch, attack, ...]`, for the augmented records at `places` of all."""
        network, adversary = plan.network, prepared(plan, places, batch.inputs)
        if self.clean_target:
            # The outputs' distance from the clean ones could be lost in their rounding.
            adversary = replace(adversary, coarse=False)
        if adversary.attacker.augment is not None:
            batch = plan.all_records.select(places).to(batch.inputs.device)

        def attack_all(
            own: Adversary, batch: Records, aim: Aim, guard: Guard = unguarded
        ) -> Records:
            own, batch = own.augmented(batch, generator)
            if self.clean_target:
                with torch.no_grad(), evaluating(model := guard(network, batch.inputs)):
                    clean = model(batch.inputs.clone())
                    batch = batch._replace(targets=plan.decide(clean) if plan.decide else clean)
            found = own.inputs(network, batch, aim, generator, guard)
            return Records(found, torch.stack([batch.targets] * len(own.attacks), 1))

        aim = SquaredError if self.clean_target and plan.decide is None else plan.objective
        if plan.privacy is None:
            return attack_all(adversary, batch, aim)
        return apart(attack_all, adversary, network, batch, aim)


@dataclass(frozen=True)
class IterativeTraining(AdversarialTraining):
    """The second paper's "Iterative PGD": each round attacks every record once, and trains on both.

    It stops when a round no longer lowers the loss on held-out records by `tolerance`. Under
    differential privacy that loss would be a leak, so every round is run.
    """

    rounds: int = 5
    tolerance: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("rounds", self.rounds)
        check_non_negative("tolerance", self.tolerance)

    def apply(self, plan: Plan) -> Plan:
        records, held_out = plan.records, None
        count = min(int(_VALIDATION_SHARE * len(records.inputs)), _MOST_VALIDATION_RECORDS)
        if plan.privacy is None and count:
            order = torch.randperm(len(records.inputs), generator=stream(0, "validation"))
            plan, held_out = plan.keeping(order[count:]), plan.keeping(order[:count])
            plan = replace(
                plan, voids_privacy="apply it before iterative training holds records out"
            )
        rounds = _Rounds(self, held_out)

        def stored(current: Plan, batch: Records, step: Step) -> Records:
            return rounds.examples(current, step).select(step.rows)

        views = AttackedViews(plan.views, stored, self.every_attack)
        recipe = replace(plan.recipe, cycles=self.rounds)
        return self._finished_plan(
            replace(plan, recipe=recipe, views=views, finished=rounds.is_stable)
        )


class _Rounds:
    def __init__(self, defense: IterativeTraining, held_out: Plan | None) -> None:
        self._defense, self._held_out = defense, held_out
        self._prepared = Prepared(defense.every_attack)
        self._examples: tuple[int, Records] | None = None
        self._records: Records | None = None

    def examples(self, plan: Plan, step: Step) -> Records:
        """This round's attacked views, in the order of the records."""
        number = step.number // plan.recipe.cycle_steps
        if (
            self._examples is None
            or self._examples[0] != number
            or self._records is not plan.records
        ):
            self._records, parts = plan.records, []
            plan, generator = self._at_start_of(number, plan, step)
            for rows in torch.arange(len(plan.records.inputs)).split(_ROWS_AT_ONCE):
                part = plan.augment(plan.records.select(rows).to(step.rows.device), generator)
                parts.append(self._attacked(plan, part, plan.places(rows), generator))
            self._examples = number, Records(*map(torch.cat, zip(*parts, strict=True)))
        return self._examples[1]

    def _attacked(
        self, plan: Plan, batch: Records, places: Tensor, generator: torch.Generator
    ) -> Records:
        return self._defense._attacked(plan, self._prepared, batch, places, generator)

    def _at_start_of(self, number: int, plan: Plan, step: Step) -> tuple[Plan, torch.Generator]:
        """A run that resumes within a round makes the same examples, from what it then had."""
        if plan.privacy is not None:
            return plan, step.generator
        memory = plan.memory
        if step.number % plan.recipe.cycle_steps and memory.get("round") == number:
            network = copied(plan.network)
            network.load_state_dict(within(memory, "weights/"))
            generator = torch.Generator(step.generator.device).set_state(memory["generator"])
            return replace(plan, network=network), generator
        weights = plan.network.state_dict().items()
        memory.update({f"weights/{k}": v.clone() for k, v in weights if isinstance(v, Tensor)})
        memory.update(round=torch.tensor(number), generator=step.generator.get_state())
        return plan, step.generator

    def is_stable(self, plan: Plan, steps_done: int) -> bool:
        if self._held_out is None or steps_done % plan.recipe.cycle_steps:
            return False
        device = next(plan.network.parameters()).device
        generator = stream(0, "validation", device=device)
        batch = plan.augment(self._held_out.records.to(device), generator)
        places = self._held_out.places(torch.arange(len(batch.inputs)))
        clean = Records(batch.inputs[:, None], batch.targets[:, None])
        views = _side_by_side([clean, self._attacked(plan, batch, places, generator)])
        with torch.no_grad(), evaluating(plan.network):
            loss = float(record_losses(plan, views).mean())
        best = float(plan.memory.get("best loss", math.inf))
        plan.memory["best loss"] = torch.tensor(min(loss, best), dtype=torch.float64)
        return not loss < best * (1 - self._defense.tolerance)


def _side_by_side(views: Sequence[Records]) -> Records:
    return Records(*(torch.cat(same, 1) for same in zip(*views, strict=True)))
