"""What differential privacy asks of a plan, and how it makes a record's views."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from advmimo.attacks.protocol import Attack
from advmimo.backends.training_kernel import KernelNetwork
from advmimo.defenses import mixing
from advmimo.defenses.adversarial import AttackedViews
from advmimo.defenses.adversary import Adversary, inputs_of_one
from advmimo.defenses.clipping import record_gradient
from advmimo.defenses.kernel_clipping import clipping_kernel
from advmimo.defenses.per_record.alone import at_once, in_turn, on_zeros
from advmimo.defenses.per_record.snapshot import unchanged
from advmimo.defenses.private_attacks import has_users_hooks, is_built_in, is_standard
from advmimo.defenses.smoothing import NoisyViews
from advmimo.errors import InputError
from advmimo.runtime.seeding import global_generators_at, stream
from advmimo.training.plan import Plan, Records, Step, clean_view, unaugmented


def private_views(plan: Plan, batch: Records, step: Step) -> Records:
    """`[batch, view, ...]`. A user's own `augment` and `views` get one record at a time."""
    if isinstance(noisy := plan.views, NoisyViews):
        earlier = private_views(replace(plan, views=noisy.earlier), batch, step)
        return noisy.added_to(earlier, step.generator)
    if not len(batch.inputs):
        # Much code fails on an empty batch, and a failure would show that it was empty.
        first = plan.records.select(slice(1)).to(batch.inputs.device)
        return private_views(plan, first, step._replace(rows=step.rows.new_zeros(1))).select(
            slice(0)
        )
    apart = plan if plan.augment is unaugmented else replace(plan, augment=partial(_augment, plan))
    batch = apart.augment(batch, step.generator)
    if plan.views is clean_view:
        return clean_view(plan, batch, step)

    def views(inputs: Tensor, targets: Tensor, rows: Tensor) -> Records:
        return plan.views(apart, Records(inputs, targets), step._replace(rows=rows))

    with unchanged(plan.network):
        if _attacks(plan)[1]:
            return plan.views(apart, batch, step)
        found = in_turn(views, *batch, step.rows, holder=(plan.network, plan.views))
        on_zeros(views, *batch, step.rows)
    return Records(*found)


def check_plan(plan: Plan) -> None:
    """Refuses whatever needs the records of a batch to meet, with the cause."""
    if isinstance(plan.views, NoisyViews):  # Its noise depends on no record.
        plan = replace(plan, views=plan.views.earlier)
    network, records = plan.network, _trial_records(plan)
    device = records.inputs.device
    with torch.enable_grad(), global_generators_at(0, device):
        mixing.check_stage("the augmentation", plan.augment, mixing.Trials(records), plan.augment)
        with unchanged(plan.augment):
            records = plan.augment(records, stream(0, "trial", device=device))
        trials = mixing.Trials(records)
        if any(map(nn.parameter.is_lazy, network.parameters())):
            with mixing.failures_of("the network"):
                network(torch.zeros_like(records.inputs))
        if not _is_proven(plan, records.inputs):
            mixing.check_network(network, trials)
        with unchanged(network):
            outputs = network.train()(records.inputs.clone()).detach()
            _check_losses(plan, Records(outputs, records.targets))
        with unchanged(network):
            _check_views(plan, trials)
        _check_gradients(plan, trials.batch)


def _is_proven(plan: Plan, inputs: Tensor) -> bool:
    """Standard layers that the kernels take row by row in both modes need no trial."""
    with unchanged(plan.network):
        on_kernel = replace(plan, kernel=KernelNetwork(plan.network.train()))
        return bool(clipping_kernel(on_kernel, inputs)) and is_standard(plan.network, inputs)


def _augment(plan: Plan, batch: Records, generator: torch.Generator) -> Records:
    def augment(*record: Tensor) -> Records:
        return plan.augment(Records(*record), generator)

    try:
        with unchanged(plan.augment):
            found = at_once(augment, *batch)
    except Exception:
        found = in_turn(augment, *batch, holder=plan.augment)
    on_zeros(augment, *batch)
    return Records(*found)


def _attacks(plan: Plan) -> tuple[list[Attack], bool]:
    """Those that can be seen in the plan's views, and whether these are all advmimo's own."""
    views = plan.views
    attacks: list[Attack] = []
    while isinstance(views, AttackedViews):
        attacks += views.attacks
        views = views.earlier
    return attacks, views is clean_view


def _trial_rows(plan: Plan) -> Tensor:
    return torch.linspace(0, len(plan.records.inputs) - 1, 2 * mixing.TRIAL_RECORDS).long()


def _trial_records(plan: Plan) -> Records:
    rows = _trial_rows(plan)
    return plan.records.select(rows).to(next(plan.network.parameters(), rows).device)


def _check_losses(plan: Plan, outputs: Records) -> None:
    trials = mixing.Trials(outputs)
    mixing.check_loss("the loss", plan.loss, trials)
    if plan.views is not clean_view and plan.attacked_loss is not None:
        mixing.check_loss("the attacked loss", plan.attacked_loss, trials)
    if _attacks(plan)[0]:

        def scores(batch: Records, generator: torch.Generator) -> list[Tensor]:
            objective = plan.objective(batch.targets)
            values, threshold = objective(batch.inputs), getattr(objective, "threshold", None)
            return [values, torch.full_like(values, threshold or 0)]

        mixing.check_stage("the training attack's objective", scores, trials, plan.objective)


def _check_views(plan: Plan, trials: mixing.Trials) -> None:
    attacks, built_in = _attacks(plan)

    tried = plan.keeping(_trial_rows(plan)[: mixing.TRIAL_RECORDS])

    def changes(adversary: Adversary, batch: Records, generator: torch.Generator) -> list[Tensor]:
        adversary, batch = adversary.augmented(batch, generator)
        found = adversary.inputs(plan.network, batch, plan.objective, generator)
        return [found[:, 0] - batch.inputs]

    def views(batch: Records, generator: torch.Generator) -> Records:
        rows = torch.arange(len(batch.inputs), device=batch.inputs.device)
        only_these = replace(tried, records=batch, augment=unaugmented)
        return plan.views(only_these, batch, Step(0, rows, generator))

    places = tried.places(torch.arange(mixing.TRIAL_RECORDS))
    for attack in attacks:
        adversary = Adversary.against(plan, [attack])
        if not is_built_in(adversary.attacks[0]) or has_users_hooks(adversary.attacker):
            own = adversary.select(places, inputs_of_one(plan.network, trials.batch.inputs))
            met = trials if own.attacker.augment is None else mixing.Trials(_trial_records(plan))
            mixing.check_stage("the training attack", partial(changes, own), met, own)
    if not built_in:
        mixing.check_stage("a defence's views", views, trials, plan.views)


def _check_gradients(plan: Plan, batch: Records) -> None:
    """Records with no finite gradient are left out, so a run of only those would learn nothing."""
    for inputs, targets in zip(*batch, strict=True):
        with unchanged(plan.network, plan.loss):
            plan.network.train()
            gradients = record_gradient(plan, inputs[None], targets[None])
        if all(each.isfinite().all() for each in gradients):
            return
    raise InputError(
        "the gradient is NaN or infinite for every record tried, as that of a square root or a "
        "norm is at 0; add a small constant there"
    )
