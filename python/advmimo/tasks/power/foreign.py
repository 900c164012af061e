"""Fitting someone else's networks to the task: their input scaling, and their units."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from advmimo.errors import InputError
from advmimo.io.layers import affine_layer
from advmimo.io.tables import read_arrays
from advmimo.seeding import stream
from advmimo.tasks.power.geometry import base_stations, draw_positions, to_inputs
from advmimo.tasks.power.settings import INPUT_UNIT_M, MAX_POWER_MW, Settings
from advmimo.tasks.power.user_data import flat_positions, read_drops

_PROBE_DROPS = 200
# The published statistics are of 329,000 drops; this many come within a fifth of a percent.
_STATISTICS_DROPS = 200_000


class Decibels(nn.Module):
    def forward(self, metres: Tensor) -> Tensor:
        # An attack can move a user past the edge of the map.
        return 10 * metres.clamp_min(1e-3).log10()


def input_adapter(settings: Settings) -> list[nn.Module]:
    """Layers from the task's own inputs to the networks', so that a metre is a metre under each."""
    if settings.scaling == "zscore" and not settings.statistics:
        return []
    stations = base_stations(settings)[None, :, None].expand(1, -1, settings.users, -1)
    centres = flat_positions(stations)[0]
    if settings.scaling == "metres":
        return [affine_layer(scale=INPUT_UNIT_M, shift=centres)]
    mean, std = _statistics(settings)
    if settings.scaling == "zscore":
        return [affine_layer(scale=INPUT_UNIT_M / std, shift=(centres - mean) / std)]
    return [
        affine_layer(scale=INPUT_UNIT_M, shift=centres),
        Decibels(),
        affine_layer(mean, 1 / std),
    ]


@torch.no_grad()
def check_units(network: nn.Module, settings: Settings) -> None:
    """Refuses outputs that would give a quiet 0% or 100%."""
    positions = draw_positions(settings, _PROBE_DROPS, stream(0, "probe"))
    powers = network(to_inputs(positions, settings))[:, : settings.users]
    typical = float(powers.sum(1).nanmedian())
    if not 0.7 * MAX_POWER_MW < typical < 1.1 * MAX_POWER_MW:
        guesses = {
            "W": (0.3, 0.6),
            "shares of the budget": (0.8, 1.2),
            "dBm": (12 * settings.users, 28 * settings.users),
        }
        units = [name for name, (low, high) in guesses.items() if low < typical < high]
        cause = f"they look like {units[0]}" if units else "check their unit, and --scaling"
        raise InputError(
            f"its powers sum to about {typical:.3g}, not to nearly {MAX_POWER_MW:g} mW: {cause}"
        )
    if powers.std(0).max() < 0.005 * powers.mean():
        raise InputError("its powers hardly depend on the positions: check --scaling")


def _statistics(settings: Settings) -> tuple[Tensor, Tensor]:
    """The mean and standard deviation of each input, in metres or in dB."""
    if not settings.statistics:
        positions = draw_positions(
            settings, _STATISTICS_DROPS // settings.cells * 4, stream(0, "statistics")
        )
    else:
        path = Path(settings.statistics)
        given = read_arrays(path, ("mean", "std", "Input_tr", "positions_m")).arrays
        if given.keys() >= {"mean", "std"}:
            mean, std = (
                torch.from_numpy(given[key].astype(np.float64).ravel()) for key in ("mean", "std")
            )
            if not {len(mean), len(std)} <= {1, settings.input_width} or not (std > 0).all():
                raise InputError(
                    f"{path}: mean and std need {settings.input_width} values, and std above 0"
                )
            return mean, std
        positions = read_drops(path, settings).positions_m
    values = flat_positions(positions)
    values = Decibels()(values) if settings.scaling == "zscore_db" else values
    return values.mean(0), values.std(0)
