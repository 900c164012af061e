"""Version 3: for each base station and range of users, a cell of structs."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from advmimo.errors import InputError
from advmimo.io.deepmimo.common import places_within, read_parameters, to_paths, to_rays
from advmimo.io.files import parsing
from advmimo.io.matlab import read_mat
from advmimo.io.rays import Grid, Paths, Rays, Selection, UserNumbers, join_paths
from advmimo.io.whole_arrays import Numbers

_NAME = re.compile(r"((?:scene_0_)?BS(\d+))_UE_(\d+)-(\d+)\.mat")
_KIND = "DeepMIMO v3 file"
# Of a dual-polarised scenario, DeepMIMO's single-polarised channel is the vertical one.
_CHANNELS = ("channels", "channels_VV")
# The rows of a struct's `p`.
_PHASE, _DELAY, _DBM, _AZIMUTH, _ZENITH = 0, 1, 2, 5, 6


class _File(NamedTuple):
    station: int
    start: int
    stop: int
    path: Path
    to_stations: Path
    """The file of the paths from this base station to the others."""


def read(folder: Path, parameter_file: Path, selection: Selection) -> Rays:
    parameters = read_parameters(parameter_file)
    stations = selection.stations_among(parameters.base_stations)
    files = sorted(
        _File(int(m[2]), int(m[3]), int(m[4]), folder / m[0], folder / f"{m[1]}_BS.mat")
        for m in filter(None, (_NAME.fullmatch(file.name) for file in folder.iterdir()))
    )
    grids, held = parameters.grids, max((file.stop for file in files), default=0)
    if folder != parameter_file.parent and 0 < held != sum(grid.size for grid in grids):
        # Moving users come and go from scene to scene, and only the files' names count them.
        grids = [Grid(1, held)]
    users = selection.users_among(grids, len(stations))
    paths, stations_m, users_m = {}, {}, {}
    for number in stations:
        paths[number], stations_m[number], users_m[number] = _read_station(
            _covering(files, number, users, folder), selection.paths, parameters.transmit_dbm
        )
    bs_m = np.stack([*stations_m.values()])
    return to_rays(paths, parameters.carrier_hz, users, bs_m, users_m[stations[0]])


def _covering(
    files: Sequence[_File], station: int, users: UserNumbers, folder: Path
) -> dict[_File, UserNumbers]:
    """The station's files that hold `users`, each with their places in it."""
    parts = {}
    for file in files:
        if file.station == station and len(users) and file.start <= users[0] < file.stop:
            parts[file] = places_within(users, file.start, file.stop)
            users = users[len(parts[file]) :]
    if len(users):
        raise InputError(
            f"{folder}: no file BS{station}_UE_<start>-<end>.mat holds user {users[0]}"
        )
    return parts


def _read_station(
    parts: Mapping[_File, UserNumbers], count: int, transmit_dbm: float
) -> tuple[Paths, Numbers, Numbers]:
    """Its paths `[user, path]`, its position, and the users' positions."""
    paths, positions, station = [], [], None
    for file, wanted in parts.items():
        variables = read_mat(file.path, [*_CHANNELS, "rx_locs", "tx_loc"])
        with parsing(file.path, _KIND):
            cells = _cells(variables, file.stop - file.start)[wanted]
            paths.append(to_paths(count, cells, partial(_arrays_of, transmit_dbm)))
            positions.append(variables["rx_locs"][wanted, :3].astype(np.float32))
            if "tx_loc" in variables:
                station = variables["tx_loc"].ravel()[:3].astype(np.float32)
    if station is None:
        station = _position_as_receiver(file)
    return join_paths(paths, 0), station, np.concatenate(positions)


def _cells(variables: Mapping[str, Numbers], count: int) -> Numbers:
    name = next((name for name in _CHANNELS if variables.get(name) is not None), None)
    if name is None:
        raise InputError("it has no cell array channels; if it was saved with -v7.3, use -v7")
    if variables[name].size != count:
        raise InputError(f"it holds {variables[name].size:,} users, not the {count:,} of its name")
    return variables[name].ravel()


def _position_as_receiver(file: _File) -> Numbers:
    if not file.to_stations.exists():
        raise InputError(
            f"{file.path}: it has no tx_loc, and there is no {file.to_stations.name} to give the "
            "base station's position"
        )
    variables = read_mat(file.to_stations, ["rx_locs"])
    with parsing(file.to_stations, _KIND):
        return np.array(variables["rx_locs"][file.station - 1, :3], np.float32)


def _arrays_of(transmit_dbm: float, cells: Numbers) -> list[Numbers]:
    """As `to_paths` takes them."""
    tables = [cell["p"].item() for cell in cells]
    padded = np.full((_ZENITH + 1, len(tables), max(table.shape[1] for table in tables)), np.nan)
    for user, table in enumerate(tables):
        if table.size:
            padded[:, user, : table.shape[1]] = table[: _ZENITH + 1]
    return [padded[_DBM] - transmit_dbm, *padded[[_PHASE, _DELAY, _AZIMUTH, _ZENITH]]]
