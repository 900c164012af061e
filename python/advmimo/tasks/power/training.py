"""How the power task trains: its records, its recipes, and one network for all cells or each."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from advmimo.errors import InputError
from advmimo.io.files import SUFFIX
from advmimo.models.isolation import evaluating
from advmimo.models.joint import Joint, Separate, members, one_for_each
from advmimo.models.origin import keep_origin, origin_of
from advmimo.objectives import Objective, SquaredError
from advmimo.results.rows import Row
from advmimo.runtime.cache import cached_file
from advmimo.runtime.progress import Progress
from advmimo.runtime.seeding import stream
from advmimo.tasks.power import central, fit, models, networks
from advmimo.tasks.power.bounded_loss import bounded_loss
from advmimo.tasks.power.dataset import Dataset, load_dataset
from advmimo.tasks.power.drops import Drops, from_dataset
from advmimo.tasks.power.gains import Gains
from advmimo.tasks.power.generation import simulate
from advmimo.tasks.power.held_out import record_of
from advmimo.tasks.power.metrics import over_budget
from advmimo.tasks.power.settings import MAX_POWER_MW, TRAINING_DROPS, Settings
from advmimo.tasks.power.simulation import gains_for_se, optimal_powers
from advmimo.tasks.power.symmetry import Symmetries
from advmimo.tasks.power.threats import false_reports
from advmimo.tasks.power.training_attacker import WholeDrops, meets_whole_drops
from advmimo.tasks.protocol import Maker, Training
from advmimo.training import Attacker, Recipe, Records
from advmimo.version import __version__

_RECIPE = Recipe(
    steps=14_000,
    batch_size=1024,
    optimiser="muon",
    learning_rate=4e-3,
    warm_up_steps=100,
    weight_decay=0.05,
)
_PRIVATE_RECIPE = Recipe(steps=4000, batch_size=2048, learning_rate=3e-3, clip_norm=0.1)
_RECIPES = {
    "model1": replace(_RECIPE, steps=40_000, learning_rate=6e-3, weight_decay=0.01),
    "model2": _RECIPE,
}


def power_training(settings: Settings, own_drops: Callable[[], Drops | None]) -> Training:
    """Cell 0's network is trained and moved to each cell, unless the cells' networks differ.

    A central network is trained as it is. `own_drops` reads the user's data.
    """
    symmetries = Symmetries(settings.system, of_fading=settings.takes_fading)

    def new_network(generator: torch.Generator, private: bool) -> nn.Module:
        settings.check_built_in_scaling()
        return networks.new_network(settings, settings.arch, generator)

    def for_network(network: nn.Module) -> Training:
        is_separate = type(network) is Separate
        is_central = not is_separate and len(central.output_shape(network, settings)) == 2
        if settings.central and not is_central:
            raise InputError("--central is for one network that gives all cells' powers")
        if is_central != settings.central:
            return power_training(replace(settings, central=True), own_drops)
        if not is_separate:
            return training
        augment, own = partial(_for_each_cell, symmetries), attacker(is_separate=True)
        return replace(training, augment=augment, deploy=_joined, attacker=own)

    def attacker(is_separate: bool) -> Callable[[Records, torch.device, Progress], Attacker] | None:
        def made(records: Records, device: torch.device, progress: Progress) -> Attacker:
            whole_drops = WholeDrops(settings, is_separate)
            if settings.aim == "budget" and not settings.lies_through_path_loss:
                return whole_drops.attacker(None)
            drops = _drops(settings, own_drops(), len(records.inputs), device, progress)
            positions = drops.truth(settings) if settings.lies_through_path_loss else None
            return whole_drops.attacker(_gains(settings, drops, device, progress), positions)

        return made if meets_whole_drops(settings) else None

    def objective(targets: Tensor) -> Objective:
        """Only an output that is attacked alone has a threshold. `attacker` aims the others."""
        is_alone = false_reports(settings, settings.aim).per_network
        return over_budget(settings.users) if is_alone else SquaredError(targets)

    def attacked_loss(outputs: Tensor, targets: Tensor) -> Tensor:
        if settings.aim == "budget":
            return networks.excess_penalty(outputs, settings.users)
        return networks.divergence(outputs, targets, settings.users)

    training = Training(
        records=lambda *wanted: _records(settings, own_drops(), *wanted),
        recipe=lambda records, private: _recipe(settings, private),
        new_network=new_network,
        objective=objective,
        attacker=attacker(is_separate=False),
        attack_steps=5,
        loss=networks.relative_squared_error,
        attacked_loss=attacked_loss,
        bounded_loss=partial(bounded_loss, settings),
        augment=partial(_augmented, symmetries),
        deploy=partial(networks.for_every_cell, settings=settings),
        undeploy=partial(_to_train, settings),
        from_classes=partial(_from_classes, settings),
        in_output_units=partial(networks.in_milliwatts, settings=settings),
        for_network=for_network,
        input_shape=lambda: (settings.network_width,),
        output_limit=(settings.users, MAX_POWER_MW),
    )
    if settings.central:
        augment = partial(_for_all_cells, symmetries)
        training = replace(training, augment=augment, deploy=lambda network: network)
    return training


def _recipe(settings: Settings, private: bool) -> Recipe:
    if private and settings.statistics:
        raise InputError(
            "a private checkpoint would hold the figures of --statistics, which the guarantee does "
            "not cover; leave it out"
        )
    return _PRIVATE_RECIPE if private else _RECIPES[settings.arch]


def _records(
    settings: Settings,
    drops: Drops | None,
    count: int | None,
    device: torch.device,
    progress: Progress,
) -> tuple[Records, Row]:
    """A record is a drop: the model's inputs `[n, width]`, and every cell's powers `[n, L, K]`."""
    used = _drops(settings, drops, count, device, progress)
    if (powers := used.powers_mw) is None:
        # Positions alone, as a test set has them, get their optimum from the simulator.
        positions = used.positions("with no array powers_mw, training").to(device)
        powers = optimal_powers(
            positions, settings.precoder, antennas=settings.antennas, progress=progress
        )
    elif drops and not drops.names_precoder:
        _check_precoder(settings, drops)
    source = used.source | (record_of(used, settings) if settings.data else {})
    return Records(used.inputs(settings), powers.float().cpu()), source


def _drops(
    settings: Settings,
    own: Drops | None,
    count: int | None,
    device: torch.device,
    progress: Progress,
) -> Drops:
    """The first `count` of the user's, or of simulated ones."""
    if own is None:
        count = count or TRAINING_DROPS
        own = from_dataset(_cached_dataset(settings, count, device, progress), settings.precoder)
    if count is not None and count > own.size:
        raise InputError(f"the data holds {own.size:,} drops, not {count:,}")
    return own.select(slice(count))


def _gains(
    settings: Settings, drops: Drops, device: torch.device, progress: Progress
) -> Gains | None:
    """Only an aim at SE needs them."""
    if settings.aim == "budget":
        return None
    positions = drops.positions(f"--aim {settings.aim}").to(device)
    return drops.gains or gains_for_se(positions, settings, progress)


def _cached_dataset(
    settings: Settings, drops: int, device: torch.device, progress: Progress
) -> Dataset:
    """At least `drops` drops; with their gains, which are large, only for an aim at SE."""
    system, keep_gains = settings.system, settings.aim != "budget"
    name = f"power-{__version__}-L{system.cells}-K{system.users}-M{system.antennas}"
    with cached_file(name + "-gains" * keep_gains + SUFFIX) as path:
        count = max(drops, len(load_dataset(path)) if path.exists() else 0)
        return simulate(
            count, path, system=system, keep_gains=keep_gains, device=device, progress=progress
        )


def _check_precoder(settings: Settings, drops: Drops) -> None:
    """Gains alone have no optimum to set the powers beside."""
    if drops.positions_m is None or (powers_mw := drops.powers_mw) is None:
        return
    first = slice(fit.SIMULATED_DROPS)
    probe = fit.probe_at(drops.positions_m[first], settings.system)
    fit.check_order(powers_mw[first], probe, ["a part of powers_mw"] * settings.cells)
    verdict = fit.precoder_of(powers_mw[first], probe)
    if verdict.is_sure and verdict.likelier != settings.precoder:
        raise InputError(f"in the data {verdict.figures}; give --precoder {verdict.likelier}")


def _augmented(symmetries: Symmetries, batch: Records, generator: torch.Generator) -> Records:
    """A random symmetry of each drop, which also brings a random cell to place 0."""
    inputs, powers = symmetries(batch.inputs, batch.targets, generator)
    return Records(inputs, networks.with_sum(powers[:, 0]))


def _for_all_cells(symmetries: Symmetries, batch: Records, generator: torch.Generator) -> Records:
    """A random symmetry of each drop, with targets `[n, L, K + 1]`."""
    inputs, powers = symmetries(batch.inputs, batch.targets, generator)
    return Records(inputs, networks.with_sum(powers))


def _for_each_cell(symmetries: Symmetries, batch: Records, generator: torch.Generator) -> Records:
    """A random symmetry of each drop: inputs `[n, L, width]`, and targets `[n, L, K + 1]`."""
    inputs, powers = symmetries(batch.inputs, batch.targets, generator)
    return Records(inputs[:, None].repeat(1, powers.shape[1], 1), networks.with_sum(powers))


def _joined(network: nn.Module) -> nn.Module:
    assert isinstance(network, Separate)
    return Joint(network)


@torch.no_grad()
def _to_train(settings: Settings, model: nn.Module) -> nn.Module:
    """Cell 0's network if the others are that one, moved; or else all of them."""
    if type(model) is not Joint:
        return model
    first = members(model)[0]
    shape = 16, settings.network_width
    inputs = torch.randn(shape, generator=stream(0, "cells"), dtype=torch.float32)
    inputs = inputs.to(next(model.parameters(), inputs).device)
    moved = networks.for_every_cell(first, settings)
    with evaluating(model), evaluating(moved):
        is_one = torch.allclose(moved(inputs), model(inputs), rtol=1e-5, atol=1e-3)
    network = first if is_one else Separate(model)
    keep_origin(network, origin_of(model))
    return network


def _from_classes(settings: Settings, makers: Sequence[Maker]) -> nn.Module:
    """One class gives cell 0's network, or a central one."""
    if len(makers) == 1 and not isinstance(network := makers[0](), Joint):
        is_central = models.is_central(settings, network.float())
        network = models.adapted(settings, network, 0)
        return central.as_central(network, settings) if is_central else network
    each = [
        models.adapted(settings, models.for_one_cell(settings, network), cell)
        for cell, network in enumerate(one_for_each(makers, settings.cells, "cells"))
    ]
    return Separate(models.alike(settings, each))
