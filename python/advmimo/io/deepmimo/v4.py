"""Version 4: `params.json`, and an array for each quantity, transmitter and set of receivers."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from advmimo.errors import InputError
from advmimo.io.deepmimo.common import places_within, to_paths, to_rays
from advmimo.io.files import check_readable, parsing
from advmimo.io.rays import Grid, Paths, Rays, Selection, UserNumbers, join_paths
from advmimo.io.whole_arrays import Numbers, read_arrays

_PARAMETERS = "DeepMIMO parameter file"
Transmitter = tuple[int, int]
"""Its set's id, and its index in the set."""


def read(folder: Path, parameter_file: Path, selection: Selection) -> Rays:
    with parsing(check_readable(parameter_file), _PARAMETERS):
        parameters = json.loads(parameter_file.read_bytes())
        carrier_hz = float(parameters["rt_params"]["frequency"])
        known = transmitters(parameters)
        sets = parameters["txrx_sets"].values()
        receivers = sorted(int(s["id"]) for s in sets if s["is_rx"] and not s["is_tx"])
        if not receivers:
            raise InputError("it has no users: every set of receivers is also one of transmitters")
    chosen = {number: known[number] for number in selection.stations_among(list(known))}

    # Rows run on from one set of receivers to the next. Sets past the last row are not opened.
    positions: dict[int, Numbers] = {}
    grids: list[Grid] = []
    for receiver in receivers:
        first, last = selection.rows or (0, 0)
        if 1 <= first <= last <= sum(grid.rows for grid in grids):
            break
        positions[receiver] = _array(folder, "rx_pos", next(iter(chosen.values())), receiver)
        grids.append(_grid(positions[receiver], is_first=not grids))
    users = selection.users_among(grids, len(chosen))
    parts, first = {}, 0
    for receiver, places in positions.items():
        if len(wanted := places_within(users, first, first + len(places))):
            parts[receiver] = wanted
        first += len(places)

    paths = {
        number: join_paths([_paths(folder, tx, rx, parts[rx], selection.paths) for rx in parts], 0)
        for number, tx in chosen.items()
    }
    stations_m = [_array(folder, "tx_pos", tx, min(parts)).ravel() for tx in chosen.values()]
    users_m = np.concatenate([positions[rx][part] for rx, part in parts.items()])
    return to_rays(paths, carrier_hz, users, np.stack(stations_m), users_m)


def transmitters(parameters: Mapping[str, Any]) -> dict[int, Transmitter]:
    """By base station number. Sets named `TX_<n>` or `BS<n>` keep that number, not their id."""
    sets = sorted(
        (s for s in parameters["txrx_sets"].values() if s["is_tx"]), key=lambda s: int(s["id"])
    )
    names = [re.fullmatch(r"(?:TX|BS)[_ ]?(\d+)", s["name"], re.IGNORECASE) for s in sets]
    numbered = {
        int(name[1]): (int(s["id"]), 0)
        for name, s in zip(names, sets, strict=True)
        if name and int(s["num_points"]) == 1
    }
    if len(numbered) == len(sets) and 0 not in numbered:
        return dict(sorted(numbered.items()))
    in_order = [(int(s["id"]), i) for s in sets for i in range(min(int(s["num_points"]), 10_000))]
    return dict(enumerate(in_order, start=1))


def scene_count(parameter_file: Path) -> int:
    with parsing(check_readable(parameter_file), _PARAMETERS):
        return int(json.loads(parameter_file.read_bytes()).get("scene", {}).get("num_scenes", 1))


def _grid(positions: Numbers, *, is_first: bool) -> Grid:
    """The rows of a set of receivers, as versions 2 and 3 number them.

    The first set's rows are its runs of equal steps. Later sets are cross streets, whose rows run
    along y however the file is ordered. Users that form no rectangle are one row.
    """
    places = positions[:, :2].astype(np.float64)
    steps = np.diff(places, axis=0)
    turns = np.flatnonzero(np.abs(steps - steps[:1]).sum(1) > 0.5 * np.abs(steps[:1]).sum())
    run = int(turns[0]) + 1 if len(turns) else len(places)
    if run == 1 or len(places) % run or ((turns + 1) % run).any():
        return Grid(1, len(places))
    if not is_first and abs(steps[0, 0]) > abs(steps[0, 1]):
        return Grid(run, len(places) // run, by_column=True)
    return Grid(len(places) // run, run)


def _file(folder: Path, key: str, transmitter: Transmitter, receiver: int) -> Path:
    stem = f"{key}_t{transmitter[0]:03}_tx{transmitter[1]:03}_r{receiver:03}"
    for suffix in (".npz", ".mat", ".npy"):
        if (folder / f"{stem}{suffix}").exists():
            return folder / f"{stem}{suffix}"
    raise InputError(f"{folder / stem}.npz: no such file, nor a .mat or .npy of that name")


def _array(folder: Path, key: str, transmitter: Transmitter, receiver: int) -> Numbers:
    path = _file(folder, key, transmitter, receiver)
    variables = read_arrays(path, [key]).arrays
    with parsing(path, "DeepMIMO v4 array"):
        array: Numbers = np.atleast_2d(variables[path.stem if path.suffix == ".npy" else key])
        if array.ndim != 2 or not len(array) or (key.endswith("_pos") and array.shape[1] != 3):
            raise InputError(f"{key} has the wrong shape, {list(array.shape)}")
        return array


def _paths(
    folder: Path, transmitter: Transmitter, receiver: int, users: UserNumbers, count: int
) -> Paths:
    # What the files call elevation is the zenith angle, and their power is in dBW.
    arrays = []
    for key in ("power", "phase", "delay", "aod_az", "aod_el"):
        array = _array(folder, key, transmitter, receiver)
        if len(array) <= users[-1]:
            path = _file(folder, key, transmitter, receiver)
            raise InputError(f"{path}: it holds {len(array):,} users, fewer than rx_pos has")
        arrays.append(array[users])
    with parsing(_file(folder, "power", transmitter, receiver), "DeepMIMO v4 array"):
        return to_paths(count, np.arange(len(users)), lambda part: [each[part] for each in arrays])
