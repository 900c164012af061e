"""What the versions share: InSite's units, and the parameter file of versions 2 and 3."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from advmimo.errors import InputError
from advmimo.io.files import parsing
from advmimo.io.matlab import read_mat
from advmimo.io.rays import Grid, Paths, Rays, UserNumbers, join_paths, strongest_paths
from advmimo.io.whole_arrays import Numbers

_USERS_AT_ONCE = 20_000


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
    count: int, users: Numbers, arrays_of: Callable[[Numbers], Sequence[Numbers]]
) -> Paths:
    """The `count` strongest of each user, `[user, path]`. `users` go through a part at a time.

    `arrays_of` a part are `[user, path]`: power in dB (NaN for no path), phase, delay, azimuth and
    zenith, with angles in degrees.
    """
    parts = []
    for first in range(0, len(users), _USERS_AT_ONCE):
        arrays = arrays_of(users[first : first + _USERS_AT_ONCE])
        if len({array.shape for array in arrays}) > 1:
            raise InputError("its arrays differ in their numbers of users or paths")
        tensors = (torch.from_numpy(np.array(array, dtype=np.float64)) for array in arrays)
        parts.append(paths := strongest_paths(count, *tensors))
        if not all(part.isfinite().all() for part in paths) or (paths.delay_s < 0).any():
            raise InputError("a path has a negative delay, or a value that is NaN or infinite")
    return join_paths(parts, 0)


def places_within(users: UserNumbers, start: int, stop: int) -> UserNumbers:
    """Where those of `users` stand in a file that holds users `start` to `stop - 1`."""
    return users[(start <= users) & (users < stop)] - start


def to_rays(
    paths: Mapping[int, Paths], carrier_hz: float, users: Numbers, bs_m: Numbers, users_m: Numbers
) -> Rays:
    """`paths` are by base station number, and `bs_m` and `users_m` are positions."""
    bs_at, users_at = (torch.from_numpy(np.array(each, np.float32)) for each in (bs_m, users_m))
    span = range(users[0], users[-1] + 1)
    numbers = span if len(span) == len(users) else tuple(users.tolist())
    return Rays(join_paths([*paths.values()]), carrier_hz, [*paths], bs_at, numbers, users_at)
