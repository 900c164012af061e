"""Version 2: flat vectors of N, then for each user its id, n, and n x 4 values."""

from pathlib import Path

import numpy as np

from advmimo.errors import InputError
from advmimo.io.deepmimo.common import read_parameters, to_paths, to_rays
from advmimo.io.files import parsing
from advmimo.io.matlab import read_mat
from advmimo.io.rays import Paths, Rays, Selection, UserNumbers
from advmimo.io.whole_arrays import Numbers

_KIND = "DeepMIMO v2 file"
_MOST_PATHS_A_USER = 1000


def read(folder: Path, parameter_file: Path, selection: Selection) -> Rays:
    parameters = read_parameters(parameter_file)
    stations = selection.stations_among(parameters.base_stations)
    users = selection.users_among(parameters.grids, len(stations))
    stem = str(folder / parameter_file.name).removesuffix(".params.mat")
    paths = {
        number: _station_paths(f"{stem}.{number}", users, selection.paths, parameters.transmit_dbm)
        for number in stations
    }
    stations_m = _locations(stem, "TX_Loc", np.array(stations) - 1)
    return to_rays(paths, parameters.carrier_hz, users, stations_m, _locations(stem, "Loc", users))


def _array(stem: str, name: str) -> Numbers:
    path = f"{stem}.{name}.mat"
    variables = read_mat(path, [f"{name}_array_full"])
    with parsing(path, _KIND):
        # DeepMIMO takes a file's only variable, whatever its name.
        if len(variables) != 1:
            raise InputError(f"it has no variable {name}_array_full")
        (values,) = variables.values()
        return np.asarray(values, dtype=np.float64)


def _locations(stem: str, name: str, indices: Numbers) -> Numbers:
    table = _array(stem, name)
    with parsing(f"{stem}.{name}.mat", _KIND):
        return table[indices, 1:4]


def _station_paths(stem: str, users: UserNumbers, count: int, transmit_dbm: float) -> Paths:
    responses, departures = (_array(stem, name).ravel() for name in ("CIR", "DoD"))

    def arrays_of(starts: Numbers) -> list[Numbers]:
        counts = responses[starts + 1]
        index = np.arange(max(int(counts.max()), 1))
        present = index < counts
        at = np.where(present, starts + 2 + 4 * index, 0)
        power_db = np.where(present, responses[at + 3 * present] - transmit_dbm, np.nan)
        phase, delay_s = responses[at + 1], responses[at + 2]
        return [power_db, phase, delay_s, departures[at + 1], departures[at + 2]]

    with parsing(f"{stem}.CIR.mat", _KIND):
        if len(responses) != len(departures):
            raise InputError(f"its length differs from that of {Path(stem).name}.DoD.mat")
        return to_paths(count, _user_starts(responses, int(users[-1]) + 1)[users, None], arrays_of)


def _user_starts(flat: Numbers, count: int) -> Numbers:
    """Where the ids of the first `count` users stand."""
    if flat[0] < count or 2 * count >= len(flat):
        raise InputError(f"it holds fewer than the {count:,} users that the rows need")
    values, at, starts = flat.data, 1, []
    for user in range(count):
        paths = values[at + 1]
        if not 0 <= paths <= _MOST_PATHS_A_USER or paths != int(paths):
            raise InputError(f"user {user} has {paths} paths")
        starts.append(at)
        at += 2 + 4 * int(paths)
    return np.array(starts)
