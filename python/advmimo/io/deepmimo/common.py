"""What the versions share: InSite's units, and the parameter file of versions 2 and 3."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from advmimo.errors import InputError
from advmimo.io.files import parsing
from advmimo.io.matlab import read_mat
from advmimo.io.rays import Grid, Paths, UserNumbers, strongest_paths

Numbers = NDArray[Any]
USERS_AT_ONCE = 20_000


class Parameters(NamedTuple):
    carrier_hz: float
    transmit_dbm: float
    base_stations: range
    grids: list[Grid]


def read_parameters(path: Path) -> Parameters:
    variables = read_mat(path)
    with parsing(path, "DeepMIMO parameter file"):
        # Some are stored as 8- or 16-bit integers, which would overflow.
        grids = variables["user_grids"].astype(np.int64).tolist()
        # A fourth number, where there is one, marks a grid that is stored column by column.
        if not all(len(grid) in (3, 4) and grid[0] <= grid[1] and grid[2] > 0 for grid in grids):
            raise InputError("each of user_grids must be a first row, a last, and users in a row")
        return Parameters(
            float(variables["carrier_freq"].item()),
            float(variables["transmit_power"].item()),
            range(1, min(int(variables["num_BS"].item()), 10_000) + 1),
            [Grid(last - first + 1, length, any(mark)) for first, last, length, *mark in grids],
        )


def to_paths(
    count: int,
    power_db: Numbers,
    phase: Numbers,
    delay_s: Numbers,
    azimuth: Numbers,
    zenith: Numbers,
) -> Paths:
    """From `[user, path]` arrays with angles in degrees, and a power of NaN for no path."""
    power, *others = (
        torch.from_numpy(np.array(array, dtype=np.float64))
        for array in (power_db, phase, delay_s, azimuth, zenith)
    )
    if any(other.shape != power.shape for other in others):
        raise InputError("its arrays differ in their numbers of users or paths")
    paths = strongest_paths(count, power, *others)
    if not all(part.isfinite().all() for part in paths) or (paths.delay_s < 0).any():
        raise InputError("a path has a negative delay, or a value that is NaN or infinite")
    return paths


def places_within(users: UserNumbers, start: int, stop: int) -> UserNumbers:
    """Where those of `users` stand in a file that holds users `start` to `stop - 1`."""
    return users[(start <= users) & (users < stop)] - start


def to_positions(coordinates: Numbers) -> torch.Tensor:
    return torch.from_numpy(np.array(coordinates, dtype=np.float32))
