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
    """Trains on attacked copies of each batch, beside the clean one.

    Every step attacks its batch at the current weights, and a record's loss is

        (loss(clean) + mean over the attacks of loss(attacked)) / 2

    The model learns to withstand such attacks, but that is no proof: see `CertifiedTraining`.

    Example:
        >>> import torch
        >>> from advmimo.attacks import FGSM
        >>> from advmimo.defenses import AdversarialTraining
        >>> from advmimo.training import Plan, Recipe, Records, train
        >>> x = torch.linspace(-1, 1, 1000)[:, None]
        >>> network = torch.nn.Linear(1, 1, bias=False)
        >>> recipe = Recipe(steps=60, optimiser="sgd", learning_rate=0.3)
        >>> plan = Plan(network=network, records=Records(x, 2 * x), recipe=recipe)
        >>> model = train(AdversarialTraining(FGSM(eps=1.0)).apply(plan))
        >>> round(model.weight.item(), 1)  # not 2: a gentler slope passes on less of an attack
        0.5
    """

    attacks: Attack | Sequence[Attack]
    """One attack with its budget, such as `PGD(eps=0.1)`, or several. Each gives one attacked copy
    of a record."""
    clean_target: bool = False
    """Trains an attacked copy toward the network's own clean prediction, and not the label."""

    def __post_init__(self) -> None:
        if not self.every_attack:
            raise InputError("adversarial training needs an attack")

    def apply(self, plan: Plan) -> Plan:
        """Adds the attacked copies to a training plan.

        Args:
            plan: The plan so far. Its `objective` is what the attacks maximise.

        Returns:
            A new plan, with one more view of each record for each attack.
        """
        prepared = Prepared(self.every_attack)

        def attacked(current: Plan, batch: Records, step: Step) -> Records:
            places = current.places(step.rows)
            return self._attacked(current, prepared, batch, places, step.generator)

        views = AttackedViews(plan.views, attacked, self.every_attack)
        return self._finished_plan(replace(plan, views=views))

    @property
    def every_attack(self) -> Sequence[Attack]:
        """`attacks` as a sequence, even if one was given alone."""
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
    """Adversarial training in rounds, each of which attacks every record only once.

    A round makes its attacked copies at its start, and then trains on them and on the clean
    records. The recipe's steps are shared among the rounds. With `PGD`, this is the "Iterative PGD"
    of the paper on beam prediction.

    A tenth of the records, and at most 2,000, are held out. Training stops when a round no longer
    lowers their loss by `tolerance`. Under differential privacy that loss would be a leak, so none
    are held out and every round is run.
    """

    rounds: int = 5
    """The most rounds to run."""
    tolerance: float = 0.01
    """The share of the best held-out loss so far by which a round must lower it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("rounds", self.rounds)
        check_non_negative("tolerance", self.tolerance)

    def apply(self, plan: Plan) -> Plan:
        """Adds the rounds to a training plan.

        Args:
            plan: The plan so far. Apply any `DifferentialPrivacy` first.

        Returns:
            A new plan, whose learning rate starts afresh in each round.
        """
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
