"""Drops from a user's files, and the published MATLAB layout."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from advmimo.errors import InputError
from advmimo.io.files import SUFFIX, PathLike, parsing
from advmimo.io.matlab import write_mat
from advmimo.io.tables import Contents, Numbers, as_rows, read_arrays
from advmimo.protocols import Row
from advmimo.tasks.power.dataset import Dataset, load_dataset
from advmimo.tasks.power.gains import Gains
from advmimo.tasks.power.geometry import base_stations
from advmimo.tasks.power.networks import with_sum
from advmimo.tasks.power.settings import CELL_WIDTH_M, MAX_POWER_MW, PRECODERS, Settings, System

_POSITIONS = ("positions_m", "Input_tr")
_COLUMN = re.compile(r"(.*?)(?<![a-z])([xy])(?![a-z])(.*)")


class Drops(NamedTuple):
    positions_m: Tensor
    """`[n, cell, ue, xy]`, float64."""
    powers_mw: Tensor | None
    gains: Gains | None
    source: Row


def from_dataset(dataset: Dataset, precoder: str) -> Drops:
    source = {"source": "simulation", "seed": dataset.seed, "realisations": dataset.realisations}
    gains = dataset.gains(precoder) if dataset.has_gains else None
    return Drops(dataset.positions_m, dataset.powers_mw(precoder), gains, source)


def read_drops(path: Path, settings: Settings) -> Drops:
    if path.suffix.lower() == SUFFIX:
        dataset = load_dataset(path)
        if dataset.system != settings.system:
            raise InputError(f"{path} was simulated for {dataset.system}, not {settings.system}")
        return from_dataset(dataset, settings.precoder)
    outputs = _output_names(settings.precoder, settings.cells)
    contents = read_arrays(path, [*_POSITIONS, *outputs, "powers_mw"])
    with parsing(path, "file of positions"):
        positions = _positions(contents, settings)
        _check_positions(positions, settings)
        powers = _powers(contents.arrays, outputs, len(positions), settings)
    return Drops(positions, powers, None, {"source": path.name})


def flat_positions(positions_m: Tensor) -> Tensor:
    """`[n, cell, ue, xy]` in the published order: every x, then every y."""
    return positions_m.movedim(-1, 1).flatten(1)


def write_published(path: PathLike, dataset: Dataset) -> None:
    """The layout of `dataset_maxprod.mat`: samples as columns, metres and mW."""
    metres = flat_positions(dataset.positions_m).T

    arrays = {}
    for name, values in (("Input_tr", metres), ("Input_tr_dB", 10 * metres.log10())):
        arrays[name] = values
        arrays[f"{name}_normalized"] = (values - values.mean(1, True)) / values.std(1, keepdim=True)
    for precoder in PRECODERS:
        by_cell = with_sum(dataset.powers_mw(precoder).double()).permute(1, 2, 0)
        arrays |= dict(zip(_output_names(precoder, len(by_cell)), by_cell, strict=True))
    write_mat(
        path, {"Pmax": MAX_POWER_MW, **{name: values.numpy() for name, values in arrays.items()}}
    )


def _output_names(precoder: str, cells: int) -> list[str]:
    return [f"Output_tr_{precoder.upper()}_maxprod_cell_{cell + 1}" for cell in range(cells)]


def _positions(contents: Contents, settings: Settings) -> Tensor:
    shape, width = (settings.cells, settings.users, 2), settings.input_width
    arrays = contents.arrays
    names = [name for name in _POSITIONS if name in arrays][:1] or list(arrays)
    if len(names) > 1:
        names = [
            name for name in names if width in arrays[name].shape or arrays[name].shape[1:] == shape
        ]
    if len(names) != 1:
        raise InputError(f"cannot tell which array holds the positions; name it {_POSITIONS[0]}")
    array, way = arrays[names[0]], settings.samples_in
    if array.dtype.kind == "c":
        raise InputError("the positions are complex; give every x, then every y")
    if array.shape[1:] == shape:
        array, way = np.moveaxis(array, -1, 1).reshape(len(array), width), "rows"
    elif contents.header is not None:
        array, way = _by_header(array, contents.header, width, way)
    rows = torch.from_numpy(as_rows(array, names[0], width, way).astype(np.float64))
    return rows.reshape(-1, 2, *shape[:2]).movedim(1, -1).contiguous()


def _by_header(array: Numbers, header: list[str], width: int, way: str) -> tuple[Numbers, str]:
    """Columns that are named for x or y, and numbered, go into the published order."""
    matches = [_COLUMN.fullmatch(name.lower()) for name in header]
    keys = {
        at: (m[2], *map(int, re.findall(r"\d+", m[1] + " " + m[3])))
        for at, m in enumerate(matches)
        if m
    }
    if not keys:
        return array, way
    users = [sorted(key[1:] for key in keys.values() if key[0] == axis) for axis in "xy"]
    if len(set(keys.values())) != width or len(keys) != width or users[0] != users[1]:
        raise InputError(
            f"its header must name an x and a y for each of {width // 2} users, as x1 and y1 do"
        )
    return array[:, sorted(keys, key=keys.__getitem__)], "rows"


def _check_positions(positions: Tensor, system: System) -> None:
    def share_at_home(candidate: Tensor) -> float:
        offsets = candidate - base_stations(system)[:, None]
        return float((offsets.abs().amax(-1) <= 0.6 * CELL_WIDTH_M).double().mean())

    spread = float(positions.max() - positions.min())
    if share_at_home(positions) >= 0.95 and (spread > 60 or positions.numel() <= 8):
        return
    if spread <= 60:
        cause = "they look z-scored, or in kilometres or dB"
    elif share_at_home(flat_positions(positions).reshape(positions.shape)) >= 0.95:
        cause = "x and y seem to alternate; give every x first, or a header such as x1, y1"
    elif positions.abs().max() <= 0.6 * CELL_WIDTH_M:
        cause = "they look relative to each base station"
    else:
        cause = f"cells are {CELL_WIDTH_M:g} m wide, and run along y first"
    raise InputError(f"the positions are not absolute metres within each user's own cell: {cause}")


def _powers(
    arrays: dict[str, Numbers], outputs: list[str], count: int, system: System
) -> Tensor | None:
    if all(name in arrays for name in outputs):
        cells = [
            arrays[n] if arrays[n].shape == (system.users + 1, count) else arrays[n].T
            for n in outputs
        ]
        table = np.concatenate([cell[: system.users] for cell in cells]).T
    elif "powers_mw" in arrays:
        table = arrays["powers_mw"].reshape(len(arrays["powers_mw"]), -1)
    else:
        return None
    table = as_rows(table, "the powers", system.cells * system.users, "rows")
    powers = torch.from_numpy(table.astype(np.float32)).reshape(-1, system.cells, system.users)
    if len(powers) != count or (powers <= 0).any():
        raise InputError("the powers must be above 0, with one set for each drop")
    typical = float(powers.sum(-1).median())
    if not 0.5 * MAX_POWER_MW < typical < 1.01 * MAX_POWER_MW:
        raise InputError(
            f"a cell's powers sum to about {typical:.3g}; they must be in mW, near {MAX_POWER_MW:g}"
        )
    return powers
