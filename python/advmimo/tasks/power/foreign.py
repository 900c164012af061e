"""Fitting someone else's networks to the task: their input scaling, and their units."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import lru_cache

from torch import Tensor, nn

from advmimo.errors import InputError
from advmimo.graph.ops.activations import Clamp, Exp, Log
from advmimo.graph.weights import affine
from advmimo.io.files import parsing
from advmimo.models.widths import outputs_on
from advmimo.runtime.seeding import stream
from advmimo.tasks.power import fit
from advmimo.tasks.power.foreign_fading import fading_adapter, other_fading_readings
from advmimo.tasks.power.geometry import base_stations, draw_positions, to_positions
from advmimo.tasks.power.settings import (
    CELL_WIDTH_M,
    INPUT_UNIT_M,
    MAX_POWER_MW,
    SCALINGS,
    Settings,
    System,
)
from advmimo.tasks.power.user_data import flat_positions, read_drops, stated_statistics

# The published statistics are of 329,000 drops; this many come within a fifth of a percent.
_STATISTICS_DROPS = 200_000


def decibels() -> nn.Module:
    # An attack can move a user past the edge of the map.
    ops = Clamp(1e-3, math.inf), Log(), affine(scale=10 / math.log(10))
    return nn.Sequential(*(op.module() for op in ops))


def input_adapter(settings: Settings, cell: int = 0) -> nn.Sequential:
    """From the task's own inputs to a network's, so that a metre or a dB is the same under each."""
    if settings.takes_fading:
        return fading_adapter(settings, cell)
    if settings.scaling == "zscore" and not settings.statistics:
        return nn.Sequential()
    stations = base_stations(settings)[None, :, None].expand(1, -1, settings.users, -1)
    centres = flat_positions(stations)[0]
    to_metres = affine(scale=INPUT_UNIT_M, shift=centres).module()
    if settings.scaling == "metres":
        return nn.Sequential(to_metres).eval()
    mean, std = _statistics(settings)
    if settings.scaling == "zscore":
        to_scores = affine(scale=INPUT_UNIT_M / std, shift=(centres - mean) / std)
        return nn.Sequential(to_scores.module()).eval()
    return nn.Sequential(to_metres, decibels(), affine(mean, 1 / std).module()).eval()


def output_adapter(settings: Settings) -> nn.Sequential:
    """From a network's outputs to mW."""
    if settings.powers_in == "dbm":
        return nn.Sequential(affine(scale=math.log(10) / 10).module(), Exp().module()).eval()
    factors = {"mw": [], "w": [1000.0], "shares": [MAX_POWER_MW]}[settings.powers_in]
    return nn.Sequential(*(affine(scale=each).module() for each in factors)).eval()


def check_networks(
    networks: Sequence[nn.Module],
    bare: Sequence[nn.Module],
    names: Sequence[str],
    settings: Settings,
    central: nn.Module | None = None,
) -> None:
    """Stops at a wrong order, scaling or unit. `bare` are the networks with no `input_adapter`.

    There is one of each for every cell, also where they are parts of a `central` model.
    """
    probe = fit.probe_of(settings.system)
    inputs = probe.inputs_for(settings)
    powers = fit.powers_of(networks, inputs, settings)
    if settings.takes_fading or fit.correlation(powers, probe) < fit.GOOD_FIT:
        readings = _other_readings(networks, bare, inputs, settings)
        others = {cause: fit.powers_of(*reading, settings) for cause, reading in readings}
        if central is not None:
            others |= _other_output_orders(outputs_on(central, inputs), settings.users)
        if settings.takes_fading and (closer := fit.closer_reading(powers, others, probe)):
            reading, own_mw, other_mw = closer
            raise InputError(
                f"the networks' powers miss the optimum by {own_mw:.0f} mW, but by "
                f"{other_mw:.0f} mW {reading}"
            )
        if cause := fit.better_reading(powers, others, probe):
            raise InputError(
                f"the networks' powers correlate {fit.correlation(powers, probe):.2f} with the "
                f"optimum, but {fit.correlation(others[cause], probe):.2f} {cause}"
            )
    for name, own in zip(names, powers.unbind(1), strict=True):
        with parsing(name, "network"):
            _check_units(own, settings)
    fit.check_order(powers, probe, names)
    if cells := fit.unrelated_cells(powers, probe):
        order = "that it takes every x and then every y, cell by cell"
        raise InputError(
            f"{names[cells[0]]}: its powers have nothing to do with the optimum in any cell; check "
            f"--scaling and --statistics, and {'--links' if settings.takes_fading else order}"
        )


def _other_output_orders(outputs: Tensor, users: int) -> dict[str, Tensor]:
    """The powers `[n, cell, ue]`, if a central model's `[n, cell, width]` lie otherwise."""
    count, cells, width = outputs.shape
    flat, must = outputs.flatten(1), "; the outputs must run cell by cell"
    orders = {f"with every cell's first user first{must}": flat.view(count, width, cells).mT}
    if width > users:
        sums_last = flat[:, : cells * users].view(count, cells, users)
        orders[f"with the sums last{must}, each with its sum or none"] = sums_last
    return {cause: powers[..., :users] for cause, powers in orders.items()}


def _other_readings(
    networks: Sequence[nn.Module], bare: Sequence[nn.Module], inputs: Tensor, settings: Settings
) -> Iterator[tuple[str, tuple[Sequence[nn.Module], Tensor]]]:
    """Other ways in which the networks may take their input, each with what to tell the user."""
    if settings.takes_fading:
        for cause, gains in other_fading_readings(inputs, settings):
            yield cause, (bare, gains.float())
        return
    for scaling in SCALINGS:
        if scaling != settings.scaling or settings.statistics:
            other = Settings(**asdict(settings.system), scaling=scaling)
            cause = f"with --scaling {scaling}" + " and no --statistics" * bool(settings.statistics)
            yield cause, (bare, input_adapter(other)(inputs))
    metres = flat_positions(to_positions(inputs, settings)).float()
    side = CELL_WIDTH_M * max(settings.grid)
    for mean, std in ((0, 1000), (0, side), (side / 2, side / 2), (side / 2, side / 12**0.5)):
        cause = f"with a --statistics file whose mean is {mean:g} and std {std:.4g}"
        yield cause, (bare, (metres - mean) / std)
    for unit in (1, 50, 100, CELL_WIDTH_M / 2, CELL_WIDTH_M, 1000):
        cause = f"on offsets from the base station over {unit:g} m; give --statistics"
        yield cause, (bare, inputs * (INPUT_UNIT_M / unit))
    parts, must = inputs.unflatten(1, (2, settings.cells, -1)), "; they must take every x first"
    yield f"with x and y in turn{must}", (networks, parts.movedim(1, -1).flatten(1))
    yield f"with every y first{must}", (networks, parts.flip(1).flatten(1))


def _check_units(powers: Tensor, settings: Settings) -> None:
    """Refuses outputs `[n, ue]` that would give a quiet 0% or 100%."""
    typical = float(powers.sum(1).nanmedian())
    if not 0.7 * MAX_POWER_MW < typical < 1.1 * MAX_POWER_MW:
        guesses = {
            "W; give --powers-in w": (0.3, 0.6),
            "shares of the budget; give --powers-in shares": (0.8, 1.2),
            "dBm; give --powers-in dbm": (12 * settings.users, 28 * settings.users),
        }
        units = [name for name, (low, high) in guesses.items() if low < typical < high]
        is_likely = units and settings.powers_in == "mw"
        cause = f"they look like {units[0]}" if is_likely else "check --powers-in and --scaling"
        raise InputError(
            f"its powers sum to about {typical:.3g}, not to nearly {MAX_POWER_MW:g} mW: {cause}"
        )
    if powers.std(0).max() < 0.005 * powers.mean():
        raise InputError(f"its powers hardly depend on the {settings.inputs}: check --scaling")


def _statistics(settings: Settings) -> tuple[Tensor, Tensor]:
    """The mean and standard deviation of each input, in metres or in dB."""
    if not settings.statistics:
        return _simulated_statistics(settings.system, settings.scaling)
    path = settings.statistics
    if (stated := stated_statistics(path)) is None:
        return _statistics_of(read_drops(path, settings).positions(), settings.scaling)
    mean, std = stated
    if not {len(mean), len(std)} <= {1, settings.input_width} or not (std > 0).all():
        raise InputError(
            f"{path}: mean and std need {settings.input_width} values, and std above 0"
        )
    return mean, std


@lru_cache(maxsize=4)
def _simulated_statistics(system: System, scaling: str) -> tuple[Tensor, Tensor]:
    drops = _STATISTICS_DROPS // system.cells * 4
    return _statistics_of(draw_positions(system, drops, stream(0, "statistics")), scaling)


def _statistics_of(positions_m: Tensor, scaling: str) -> tuple[Tensor, Tensor]:
    values = flat_positions(positions_m)
    values = decibels()(values) if scaling == "zscore_db" else values
    return values.mean(0), values.std(0)
