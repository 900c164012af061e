"""How the beam task trains: its records, its recipes and its new networks."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import nn

from advmimo.errors import InputError
from advmimo.models.joint import Joint, one_for_each
from advmimo.objectives import SquaredError
from advmimo.results.rows import Row
from advmimo.runtime.progress import Progress
from advmimo.tasks.beam.bounded_loss import bounded_loss
from advmimo.tasks.beam.held_out import record_of
from advmimo.tasks.beam.input_checks import check_learnable
from advmimo.tasks.beam.models import behind, fitting
from advmimo.tasks.beam.networks import new_networks
from advmimo.tasks.beam.settings import Settings
from advmimo.tasks.beam.threats import over_the_air
from advmimo.tasks.beam.transmitter import Transmitter
from advmimo.tasks.beam.users import SplitUsers, Users
from advmimo.tasks.protocol import Maker, Training
from advmimo.training import Attacker, Recipe, Records

_PAPER_BATCH = 100
_RECIPE = Recipe(steps=1200, batch_size=512, learning_rate=3e-3, warm_up_steps=20)
_PRIVATE_RECIPE = Recipe(steps=250, batch_size=2048, learning_rate=3e-3, clip_norm=1e-3)


def beam_training(
    settings: Settings, users: Callable[[], SplitUsers], transmitter: Callable[[], Transmitter]
) -> Training:
    """All base stations' networks are trained together. `users` reads the data."""

    def scaled(network: nn.Module) -> nn.Module:
        positions = users().positions
        return network if positions is None else behind(positions.area.to_unit_width(), network)

    def new_network(generator: torch.Generator, private: bool) -> nn.Module:
        stations, width = users().stations, users().inputs.shape[1]
        batch_norm = settings.recipe == "paper" and not private
        return Joint(
            map(scaled, new_networks(stations, width, users().beams, batch_norm, generator))
        )

    def from_classes(makers: Sequence[Maker]) -> nn.Module:
        networks = one_for_each(makers, users().stations, "base stations")
        return Joint(scaled(fitting(users(), network)) for network in networks)

    def attacker(records: Records, device: torch.device, progress: Progress) -> Attacker:
        own, phases = users(), None
        if settings.knowledge == "full":
            assert isinstance(own, Users)
            phases = own.common_phases[own.train[: len(records.inputs)]]
        # One draw a step: each record is met many times.
        threat = over_the_air(settings, transmitter(), phases, draws=1)
        return Attacker(threat=threat, one_for_all=settings.knowledge == "no_user")

    return Training(
        records=lambda count, device, progress: _records(users(), count),
        recipe=partial(_recipe, settings, users),
        new_network=new_network,
        from_classes=from_classes,
        objective=SquaredError,
        bounded_loss=bounded_loss,
        attack_steps=_attack_steps(settings),
        attacker=attacker if settings.is_over_the_air else None,
        public_facts=("source", "split", "area"),
        units_depend_on_data=not (
            settings.is_over_the_air
            or settings.takes_positions
            or settings.budget_against == "user"
        ),
    )


def _attack_steps(settings: Settings) -> int:
    """On the pilots themselves a third step adds a sixth to the time, and nothing to the rate."""
    if settings.knowledge == "no_user":
        return 10
    return 3 if settings.is_over_the_air or settings.takes_positions else 2


def check_trainable(settings: Settings) -> None:
    if settings.split == "all":
        raise InputError("--split all leaves no users to train on; give --model")


def _records(users: SplitUsers, count: int | None) -> tuple[Records, Row]:
    """A record is a user's location: inputs `[n, d]` and targets `[n, bs, beam]`."""
    check_trainable(users.settings)
    if count is not None and count > len(users.train):
        raise InputError(f"the scenario has {len(users.train):,} training users, not {count:,}")
    records = Records(users.inputs[users.train[:count]], users.train_targets[:count])
    source: Row = {"source": "arrays"}
    if isinstance(users, Users):
        source = {"source": users.scenario.name, "input_scale": users.scale}
    elif users.positions is None:
        check_learnable(records.inputs)
    if users.positions is not None:
        source["area"] = users.positions.area.text
    return records, source | record_of(users)


def _check_private(settings: Settings, users: Callable[[], SplitUsers]) -> None:
    if settings.splits_by_group:
        raise InputError(
            "with --split-by one record can move a group in or out of the training, which voids "
            "privacy; train on a file of the training groups, and test on another"
        )
    if settings.takes_positions and not (settings.area or settings.is_shipped):
        raise InputError(
            "the data's own corners would give away its outermost users; give public ones as --area"
        )
    if settings.data and settings.beams is None and users().has_labels:
        raise InputError("the highest label would give away a record; give --beams")
    if settings.split in ("numbered", "area") and not settings.is_shipped:
        raise InputError(
            f"with --split {settings.split} one user can move others in or out of the "
            "training, which voids privacy; leave it out"
        )
    if settings.is_over_the_air and not settings.is_shipped:
        raise InputError(
            "a transmitter's channel is that of one of the scenario's users, and would reach every "
            "record's gradient, which voids privacy; train against the digital threat"
        )


def _recipe(
    settings: Settings, users: Callable[[], SplitUsers], records: int, private: bool
) -> Recipe:
    if private:
        _check_private(settings, users)
    if settings.recipe == "default":
        return _PRIVATE_RECIPE if private else _RECIPE
    return Recipe(
        steps=(15 if private else 10) * math.ceil(records / _PAPER_BATCH),
        batch_size=_PAPER_BATCH,
        optimiser="sgd" if private else "rmsprop",
        learning_rate=5e-4 if private else 0.25,
        final_share=1.0,
    )
