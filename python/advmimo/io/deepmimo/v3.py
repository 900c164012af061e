"""Version 3: for each base station and range of users, a cell of structs."""

import re
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from advmimo.errors import InputError
from advmimo.io.deepmimo.common import (
    USERS_AT_ONCE,
    Numbers,
    read_parameters,
    to_paths,
    to_positions,
)
from advmimo.io.files import parsing
from advmimo.io.matlab import read_mat
from advmimo.io.rays import Paths, Rays, Selection, join_paths

_NAME = re.compile(r"(?:scene_0_)?BS(\d+)_UE_(\d+)-(\d+)\.mat")
# The rows of a struct's `p`.
_PHASE, _DELAY, _DBM, _AZIMUTH, _ZENITH = 0, 1, 2, 5, 6


def read(parameter_file: Path, selection: Selection) -> Rays:
    parameters = read_parameters(parameter_file)
    stations = selection.stations_among(parameters.base_stations)
    users = selection.users_among(parameters.grids, len(stations))
    read_ones = [
        _read_station(
            parameter_file.parent, number, users, selection.paths, parameters.transmit_dbm
        )
        for number in stations
    ]
    paths, bs_positions, user_positions = zip(*read_ones, strict=True)
    return Rays(
        join_paths(paths),
        parameters.carrier_hz,
        stations,
        torch.stack(bs_positions),
        users,
        user_positions[0],
    )


def _read_station(
    folder: Path, number: int, users: range, count: int, transmit_dbm: float
) -> tuple[Paths, Tensor, Tensor]:
    """Its paths `[user, path]`, its position, and the users' positions."""
    matches = filter(None, (_NAME.fullmatch(file.name) for file in folder.iterdir()))
    files = sorted((int(m[2]), int(m[3]), m[0]) for m in matches if int(m[1]) == number)
    paths, positions, reached = [], [], users.start
    for start, end, name in files:
        if not start <= reached < min(end, users.stop):
            continue
        variables = read_mat(folder / name)
        with parsing(folder / name, "DeepMIMO v3 file"):
            cells, wanted = (
                variables["channels"].ravel(),
                slice(reached - start, users.stop - start),
            )
            if len(cells) != end - start:
                raise InputError(
                    f"it holds {len(cells):,} users, not the {end - start:,} of its name"
                )
            for first in range(0, len(cells[wanted]), USERS_AT_ONCE):
                table = _padded(cells[wanted][first : first + USERS_AT_ONCE])
                others = (table[row] for row in (_PHASE, _DELAY, _AZIMUTH, _ZENITH))
                paths.append(to_paths(count, table[_DBM] - transmit_dbm, *others))
            positions.append(to_positions(variables["rx_locs"][wanted, :3]))
            station = to_positions(variables["tx_loc"].ravel()[:3])
        reached = min(end, users.stop)
    if reached < users.stop:
        raise InputError(f"{folder}: no file BS{number}_UE_<start>-<end>.mat holds user {reached}")
    return join_paths(paths, 0), station, torch.cat(positions)


def _padded(cells: Numbers) -> Numbers:
    """`[row of p, user, path]`, with NaN for no path."""
    tables = [cell["p"].item() for cell in cells]
    padded = np.full((_ZENITH + 1, len(tables), max(table.shape[1] for table in tables)), np.nan)
    for user, table in enumerate(tables):
        if table.size:
            padded[:, user, : table.shape[1]] = table[: _ZENITH + 1]
    return padded
