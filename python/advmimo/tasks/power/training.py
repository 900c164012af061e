"""How the power task trains: its records, its recipes, and one network for every cell."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from advmimo.errors import InputError
from advmimo.io.files import SUFFIX
from advmimo.models.joint import members
from advmimo.models.origin import keep_origin, origin_of
from advmimo.results.rows import Row
from advmimo.runtime.cache import cached_file
from advmimo.runtime.progress import Progress
from advmimo.tasks.power import fit, networks
from advmimo.tasks.power.dataset import Dataset, load_dataset
from advmimo.tasks.power.generation import simulate
from advmimo.tasks.power.geometry import to_inputs
from advmimo.tasks.power.held_out import record_of
from advmimo.tasks.power.metrics import over_budget
from advmimo.tasks.power.settings import MAX_POWER_MW, TRAINING_DROPS, Settings, System
from advmimo.tasks.power.simulation import optimal_powers
from advmimo.tasks.power.symmetry import Symmetries
from advmimo.tasks.power.user_data import Drops, from_dataset
from advmimo.tasks.protocol import Training
from advmimo.training import Recipe, Records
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
    """Cell 0's network is trained, and moved to each cell. `own_drops` reads the user's data."""

    def new_network(generator: torch.Generator, private: bool) -> nn.Module:
        settings.check_built_in_scaling()
        return networks.new_network(settings.system, settings.arch, generator)

    return Training(
        records=lambda *wanted: _records(settings, own_drops(), *wanted),
        recipe=lambda records, private: _PRIVATE_RECIPE if private else _RECIPES[settings.arch],
        new_network=new_network,
        objective=lambda targets: over_budget(settings.users),
        attack_steps=5,
        loss=networks.relative_squared_error,
        attacked_loss=lambda outputs, targets: networks.excess_penalty(outputs),
        augment=partial(_augmented, Symmetries(settings.system)),
        deploy=partial(networks.for_every_cell, system=settings.system),
        undeploy=partial(_first_network, settings.system),
        output_limit=(settings.users, MAX_POWER_MW),
    )


def _records(
    settings: Settings,
    drops: Drops | None,
    count: int | None,
    device: torch.device,
    progress: Progress,
) -> tuple[Records, Row]:
    """A record is a drop: inputs `[n, 2 L K]`, and every cell's powers `[n, L, K]`."""
    if drops is None:
        count = count or TRAINING_DROPS
        dataset = _cached_dataset(settings.system, count, device, progress)
        drops = from_dataset(dataset, settings.precoder)
    if count is not None and count > len(drops.positions_m):
        raise InputError(f"the data holds {len(drops.positions_m):,} drops, not {count:,}")
    positions, powers = drops.positions_m[:count], drops.powers_mw
    if powers is None:
        # Positions alone, as a test set has them, get their optimum from the simulator.
        powers = optimal_powers(
            positions.to(device), settings.precoder, antennas=settings.antennas, progress=progress
        )
    elif not drops.names_precoder:
        _check_precoder(settings, drops.positions_m, powers)
    source = drops.source | (record_of(positions, settings) if settings.data else {})
    return Records(to_inputs(positions, settings), powers[:count].float().cpu()), source


def _cached_dataset(
    system: System, drops: int, device: torch.device, progress: Progress
) -> Dataset:
    """At least `drops` drops."""
    name = f"power-{__version__}-L{system.cells}-K{system.users}-M{system.antennas}{SUFFIX}"
    with cached_file(name) as path:
        stored = len(load_dataset(path)) if path.exists() else 0
        return simulate(max(drops, stored), path, system=system, device=device, progress=progress)


def _check_precoder(settings: Settings, positions_m: Tensor, powers_mw: Tensor) -> None:
    first = slice(fit.SIMULATED_DROPS)
    probe = fit.probe_at(positions_m[first], settings.system)
    fit.check_order(powers_mw[first], probe, ["a part of powers_mw"] * settings.cells)
    verdict = fit.precoder_of(powers_mw[first], probe)
    if verdict.is_sure and verdict.likelier != settings.precoder:
        raise InputError(f"in the data {verdict.figures}; give --precoder {verdict.likelier}")


def _augmented(symmetries: Symmetries, batch: Records, generator: torch.Generator) -> Records:
    """A random symmetry of each drop, which also brings a random cell to place 0."""
    inputs, powers = symmetries(batch.inputs, batch.targets, generator)
    return Records(inputs, networks.with_sum(powers[:, 0]))


def _first_network(system: System, model: nn.Module) -> nn.Module:
    first = members(model)[0]
    moved, own = (each.state_dict() for each in (networks.for_every_cell(first, system), model))
    if not all(map(torch.equal, moved.values(), own.values())):
        raise InputError(
            "the cells' networks must be one network moved to each cell, as advmimo trains"
        )
    keep_origin(first, origin_of(model))
    return first
