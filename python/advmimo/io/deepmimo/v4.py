"""Version 4: `params.json`, and an array for each quantity, transmitter and set of receivers."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from advmimo.errors import InputError
from advmimo.io.deepmimo.common import USERS_AT_ONCE, Numbers, to_paths, to_positions
from advmimo.io.files import parsing
from advmimo.io.matlab import read_mat
from advmimo.io.rays import Paths, Rays, Selection, join_paths
from advmimo.io.tables import read_npz

Transmitter = tuple[int, int]
"""Its set's id, and its index in the set."""


def read(parameter_file: Path, selection: Selection) -> Rays:
    folder = parameter_file.parent
    with parsing(parameter_file, "DeepMIMO parameter file"):
        parameters = json.loads(parameter_file.read_bytes())
        carrier_hz = float(parameters["rt_params"]["frequency"])
        known = transmitters(parameters)
        sets = parameters["txrx_sets"].values()
        receivers = sorted(int(s["id"]) for s in sets if s["is_rx"] and not s["is_tx"])
    stations = selection.stations_among(list(known))
    chosen = [known[number] for number in stations]

    # Rows run on from one set of receivers to the next. Sets past the last row are not opened.
    positions: dict[int, Numbers] = {}
    grids: list[tuple[int, int]] = []
    for receiver in receivers:
        first, last = selection.rows or (0, 0)
        if 1 <= first <= last <= sum(rows for rows, _ in grids):
            break
        positions[receiver] = _array(folder, "rx_pos", chosen[0], receiver)
        grids.append(_grid(positions[receiver]))
    users = selection.users_among(grids, len(stations))
    parts, first = {}, 0
    for receiver, places in positions.items():
        if users.start < first + len(places) and users.stop > first:
            parts[receiver] = slice(max(users.start - first, 0), users.stop - first)
        first += len(places)

    paths = [
        join_paths([_paths(folder, tx, rx, part, selection.paths) for rx, part in parts.items()], 0)
        for tx in chosen
    ]
    station_places = [_array(folder, "tx_pos", tx, next(iter(parts))).ravel() for tx in chosen]
    return Rays(
        join_paths(paths),
        carrier_hz,
        stations,
        to_positions(np.stack(station_places)),
        users,
        torch.cat([to_positions(positions[rx][part]) for rx, part in parts.items()]),
    )


def transmitters(parameters: Mapping[str, Any]) -> dict[int, Transmitter]:
    """By base station number. Sets named `TX_<n>` or `BS<n>` keep that number, not their id."""
    sets = sorted(
        (s for s in parameters["txrx_sets"].values() if s["is_tx"]), key=lambda s: s["id"]
    )
    names = [re.fullmatch(r"(?:TX|BS)[_ ]?(\d+)", s["name"], re.IGNORECASE) for s in sets]
    numbered = {
        int(name[1]): (int(s["id"]), 0)
        for name, s in zip(names, sets, strict=True)
        if name and s["num_points"] == 1
    }
    if len(numbered) == len(sets) and 0 not in numbered:
        return dict(sorted(numbered.items()))
    in_order = [(int(s["id"]), i) for s in sets for i in range(min(s["num_points"], 10_000))]
    return dict(enumerate(in_order, start=1))


def _grid(positions: Numbers) -> tuple[int, int]:
    """Rows, and users in a row, which ends where the first step from user to user changes."""
    steps = np.diff(positions[:, :2].astype(np.float64), axis=0)
    turns = np.flatnonzero(np.abs(steps - steps[:1]).sum(1) > 0.5 * np.abs(steps[:1]).sum())
    length = int(turns[0]) + 1 if len(turns) else len(positions)
    return (
        (len(positions) // length, length) if len(positions) % length == 0 else (1, len(positions))
    )


def _file(folder: Path, key: str, transmitter: Transmitter, receiver: int) -> Path:
    packed = folder / f"{key}_t{transmitter[0]:03}_tx{transmitter[1]:03}_r{receiver:03}.npz"
    older = packed.with_suffix(".mat")
    if not packed.exists() and not older.exists():
        raise InputError(f"{packed}: no such file, nor a .mat of that name")
    return packed if packed.exists() else older


def _array(folder: Path, key: str, transmitter: Transmitter, receiver: int) -> Numbers:
    path = _file(folder, key, transmitter, receiver)
    variables = (read_mat if path.suffix == ".mat" else read_npz)(path, [key])
    with parsing(path, "DeepMIMO v4 array"):
        array: Numbers = np.atleast_2d(variables[key])
        if array.ndim != 2 or not len(array) or (key.endswith("_pos") and array.shape[1] != 3):
            raise InputError(f"{key} has the wrong shape, {list(array.shape)}")
        return array


def _paths(
    folder: Path, transmitter: Transmitter, receiver: int, users: slice, count: int
) -> Paths:
    # What the files call elevation is the zenith angle, and their power is in dBW.
    keys = ("power", "phase", "delay", "aod_az", "aod_el")
    arrays = [_array(folder, key, transmitter, receiver)[users].copy() for key in keys]
    with parsing(_file(folder, "power", transmitter, receiver), "DeepMIMO v4 array"):
        starts = range(0, max(map(len, arrays)), USERS_AT_ONCE)
        parts = [to_paths(count, *(a[at : at + USERS_AT_ONCE] for a in arrays)) for at in starts]
        return join_paths(parts, 0)
