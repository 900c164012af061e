"""What the versions share: InSite's units, and the parameter file of versions 2 and 3."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from advmimo.errors import InputError
from advmimo.io.files import parsing
from advmimo.io.matlab import read_mat
from advmimo.io.rays import Paths, strongest_paths

Numbers = NDArray[Any]
USERS_AT_ONCE = 20_000


class Parameters(NamedTuple):
    carrier_hz: float
    transmit_dbm: float
    base_stations: range
    grids: list[tuple[int, int]]
    """Rows, and users in a row."""


def read_parameters(path: Path) -> Parameters:
    variables = read_mat(path)
    with parsing(path, "DeepMIMO parameter file"):
        # Some are stored as 8- or 16-bit integers, which would overflow.
        grids = variables["user_grids"].astype(np.int64).reshape(-1, 3).tolist()
        return Parameters(
            float(variables["carrier_freq"].item()),
            float(variables["transmit_power"].item()),
            range(1, min(int(variables["num_BS"].item()), 10_000) + 1),
            [(last - first + 1, length) for first, last, length in grids],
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


def to_positions(coordinates: Numbers) -> torch.Tensor:
    return torch.from_numpy(np.array(coordinates, dtype=np.float32))
