"""Drops from a user's files, and the published MATLAB layout."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from advmimo.errors import InputError
from advmimo.io.files import SUFFIX, PathLike, parsing
from advmimo.io.matlab import write_mat
from advmimo.io.whole_arrays import Contents, Numbers, as_rows, read_arrays
from advmimo.tasks.power.dataset import Dataset, load_dataset
from advmimo.tasks.power.drops import Drops, from_dataset
from advmimo.tasks.power.fading import fading_db
from advmimo.tasks.power.geometry import base_stations
from advmimo.tasks.power.networks import with_sum
from advmimo.tasks.power.settings import CELL_WIDTH_M, MAX_POWER_MW, PRECODERS, Settings, System
from advmimo.tasks.power.user_gains import GAINS, name_of_gains, read_gains
from advmimo.tasks.samples import Samples

_POSITIONS = ("positions_m", "Input_tr")
_COLUMN = re.compile(r"(.*?)(?<![a-z])([xy])(?![a-z])(.*)")
# For positions that were rounded.
_EDGE_SLACK_M, _ROUNDED_DB = 0.5, 0.35


def stated_statistics(source: str) -> tuple[Tensor, Tensor] | None:
    """The flat arrays `mean` and `std`; None if the file has drops in their place."""
    if Path(source).suffix.lower() == SUFFIX:
        return None
    given = read_arrays(source, ("mean", "std", *_POSITIONS, *GAINS)).arrays
    if not given.keys() >= {"mean", "std"}:
        return None
    mean, std = (torch.from_numpy(given[key].astype(np.float64).ravel()) for key in ("mean", "std"))
    return mean, std


def read_drops(source: PathLike, settings: Settings) -> Drops:
    path = Path(source)
    if path.suffix.lower() == SUFFIX:
        dataset = load_dataset(path)
        if dataset.system != settings.system:
            raise InputError(f"{path} was simulated for {dataset.system}, not {settings.system}")
        return from_dataset(dataset, settings.precoder)
    outputs = _output_names(settings.precoder, settings.cells)
    contents = read_arrays(source, [*_POSITIONS, *GAINS, *outputs, "powers_mw"])
    with parsing(path, "file of positions"):
        positions, gains_db = _users(contents, settings)
        origin, names_precoder = {"source": path.name}, outputs[0] in contents.arrays
        drops = Drops(positions, None, None, origin, names_precoder, gains_db)
        return drops._replace(powers_mw=_powers(contents.arrays, outputs, drops.size, settings))


def _users(contents: Contents, settings: Settings) -> tuple[Tensor | None, Tensor | None]:
    """Their positions; or else their gains, if those follow from no positions in the file."""
    has_positions = any(name in contents.arrays for name in _POSITIONS)
    name = name_of_gains(contents, settings)
    if name is None or name in _POSITIONS or (has_positions and not settings.takes_fading):
        return _positions(_table(contents, settings), settings), None
    if not settings.takes_fading:
        raise InputError(
            f"it seems to hold gains, not the {settings.input_width} coordinates of a drop; "
            "networks that take gains need --inputs fading"
        )
    gains_db = read_gains(contents, name, settings)
    if has_positions:
        positions = _positions(_table(contents, settings), settings)
        if len(positions) != len(gains_db):
            raise InputError(f"it has {len(gains_db):,} sets of gains for {len(positions):,} drops")
        if (fading_db(positions, settings) - gains_db).abs().max() < _ROUNDED_DB:
            return positions, None
    return None, gains_db


def flat_positions(positions_m: Tensor) -> Tensor:
    """`[n, cell, ue, xy]` in the published order: every x, then every y."""
    return positions_m.movedim(-1, 1).flatten(1)


def write_published(path: PathLike, dataset: Dataset) -> None:
    """The layout of `dataset_maxprod.mat`: samples as columns, metres and mW."""
    metres, arrays = flat_positions(dataset.positions_m).T, {}
    for name, values in (("Input_tr", metres), ("Input_tr_dB", 10 * metres.log10())):
        arrays[name] = values
        arrays[f"{name}_normalized"] = (values - values.mean(1, True)) / values.std(1, keepdim=True)
    for precoder in PRECODERS:
        by_cell = with_sum(dataset.powers_mw(precoder).double()).permute(1, 2, 0)
        arrays |= dict(zip(_output_names(precoder, len(by_cell)), by_cell, strict=True))
    write_mat(path, {"Pmax": MAX_POWER_MW} | {name: each.numpy() for name, each in arrays.items()})


def _output_names(precoder: str, cells: int) -> list[str]:
    return [f"Output_tr_{precoder.upper()}_maxprod_cell_{cell + 1}" for cell in range(cells)]


def _table(contents: Contents, settings: Settings) -> Samples:
    """`[n, 2 L K]`, in the published order."""
    shape, width = (settings.cells, settings.users, 2), settings.input_width
    arrays = contents.arrays
    names = [name for name in _POSITIONS if name in arrays][:1] or list(arrays)
    if len(names) > 1:
        names = [n for n in names if width in arrays[n].shape or arrays[n].shape[1:] == shape]
    if len(names) != 1:
        gains = f", or one of gains {GAINS[0]}" * settings.takes_fading
        raise InputError(
            f"cannot tell which array holds the positions; name it {_POSITIONS[0]}{gains}, or "
            "write FILE:NAME"
        )
    array, way = arrays[names[0]], settings.samples_in
    if array.dtype.kind == "c":
        raise InputError("the positions are complex; give every x, then every y")
    if array.shape[1:] == shape:
        table, way = Samples(np.moveaxis(array, -1, 1).reshape(len(array), width)), "rows"
    else:
        table = Samples(array, contents.header, contents.lines).without_numbering(width)
        if order := _order_by_header(table.header or (), width):
            table, way = table.of_columns(order), "rows"
    return table.as_rows(names[0], width, way)


def _order_by_header(header: Sequence[str], width: int) -> list[int]:
    """The columns that are named for x or y, and numbered, in the published order."""
    matches = [_COLUMN.fullmatch(name.lower()) for name in header]
    keys = {
        at: (m[2], *map(int, re.findall(r"\d+", m[1] + " " + m[3])))
        for at, m in enumerate(matches)
        if m
    }
    if not keys:
        return []
    users = [sorted(key[1:] for key in keys.values() if key[0] == axis) for axis in "xy"]
    if len(set(keys.values())) != width or len(keys) != width or users[0] != users[1]:
        raise InputError(
            f"its header must name an x and a y for each of {width // 2} users, as x1 and y1 do"
        )
    return sorted(keys, key=keys.__getitem__)


def _positions(table: Samples, system: System) -> Tensor:
    """`[n, cell, ue, xy]`, if every user is in its own cell."""
    table.check_no_summary()
    rows = torch.from_numpy(table.values.astype(np.float64))
    positions = rows.reshape(-1, 2, system.cells, system.users).movedim(1, -1).contiguous()
    strays = _strays(positions, system)
    spread = float(positions.max() - positions.min())
    looks_scaled = spread <= 60 and positions.numel() > 8
    if looks_scaled or strays.double().mean() >= 0.25:
        wrong = "the positions are not absolute metres within each user's own cell"
        if spread <= 60:
            raise InputError(f"{wrong}: they look z-scored, or in kilometres or dB")
        if _strays(rows.reshape(positions.shape), system).double().mean() < 0.05:
            remedy = "give every x first, or a header such as x1, y1"
            raise InputError(f"{wrong}: x and y seem to alternate; {remedy}")
        if positions.abs().max() <= 0.6 * CELL_WIDTH_M:
            raise InputError(f"{wrong}: they look relative to each base station")
        if strays.flatten(1).any(1).all():
            raise InputError(f"{wrong}: cells are {CELL_WIDTH_M:g} m wide, and run along y first")
    if not strays.any():
        return positions
    drop, cell, user = strays.nonzero()[0].tolist()
    (x, y), centre = positions[drop, cell, user].tolist(), base_stations(system)[cell]
    (left, low), (right, high) = ((centre + side * CELL_WIDTH_M / 2).tolist() for side in (-1, 1))
    more = int(strays.flatten(1).any(1).sum()) - 1
    others = f"; {more:,} more of the {len(positions):,} drops have such a user" if more else ""
    raise InputError(
        f"in {table.row_name(drop)}, user {user + 1} of cell {cell + 1} is at ({x:g}, {y:g}), "
        f"outside its cell, which spans x from {left:g} to {right:g} m and y from {low:g} to "
        f"{high:g}{others}"
    )


def _strays(positions: Tensor, system: System) -> Tensor:
    """Bool `[n, cell, ue]`."""
    offsets = positions - base_stations(system)[:, None]
    return offsets.abs().amax(-1) > CELL_WIDTH_M / 2 + _EDGE_SLACK_M


def _powers(
    arrays: dict[str, Numbers], outputs: list[str], count: int, system: System
) -> Tensor | None:
    if all(name in arrays for name in outputs):
        stored = (arrays[name] for name in outputs)
        cells = [each if each.shape == (system.users + 1, count) else each.T for each in stored]
        table = np.concatenate([cell[: system.users] for cell in cells]).T
    elif "powers_mw" in arrays:
        table = arrays["powers_mw"].reshape(len(arrays["powers_mw"]), -1)
    else:
        return None
    table = as_rows(table, "the powers", system.cells * system.users, "rows")
    powers = torch.from_numpy(table.astype(np.float32)).reshape(-1, system.cells, system.users)
    if len(powers) != count:
        raise InputError(f"there are {len(powers):,} sets of powers for {count:,} drops")
    typical = float(powers.sum(-1).median())
    if not 0.5 * MAX_POWER_MW < typical < 1.01 * MAX_POWER_MW:
        raise InputError(
            f"a cell's powers sum to about {typical:.3g}; they must be in mW, near {MAX_POWER_MW:g}"
        )
    wrong = (powers.amin(-1) <= 0) | (powers.sum(-1) > 1.01 * MAX_POWER_MW)
    if wrong.any():
        drop, cell = wrong.nonzero()[0].tolist()
        raise InputError(
            f"in drop {drop + 1:,} (counting from 1), the powers of cell {cell + 1} must be "
            f"above 0 and sum to at most {MAX_POWER_MW:g} mW"
        )
    return powers
