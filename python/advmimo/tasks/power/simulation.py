"""From positions to optimal powers, and whole datasets of them."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from advmimo.arrays import as_tensor
from advmimo.devices import resolve_device
from advmimo.errors import InputError, check_choice, check_count
from advmimo.io.files import SUFFIX, PathLike, check_destination, partial_folder
from advmimo.progress import Progress, silent
from advmimo.seeding import stream
from advmimo.tasks.power.dataset import Dataset, concatenate, load_dataset
from advmimo.tasks.power.gains import MAX_REALISATIONS, Gains, average_gains
from advmimo.tasks.power.geometry import draw_positions, wrapped_offsets
from advmimo.tasks.power.settings import MIN_DISTANCE_M, PRECODERS, System
from advmimo.tasks.power.solver import max_product_powers
from advmimo.tasks.power.user_data import write_published

MAX_DROPS = 10_000_000
# An interrupt loses at most one shard.
_SHARD_DROPS = 50
# Nearer than this, the path loss model means nothing, and it diverges at the base station.
_NEAREST_M = 1.0


def channel_gains(
    positions_m: Tensor | ArrayLike,
    precoder: str = "mr",
    realisations: int = 100,
    *,
    antennas: int = 100,
    seed: int = 0,
) -> Gains:
    """The average gains of users at `positions_m` `[n, cell, ue, xy]`, on that tensor's device."""
    positions, system = _checked_positions(positions_m, antennas)
    check_count("the number of drops", len(positions))
    drops = range(len(positions))
    return _seeded_gains(positions, system, [precoder], realisations, seed, drops)[precoder]


def optimal_powers(
    positions_m: Tensor | ArrayLike,
    precoder: str = "mr",
    realisations: int = 100,
    *,
    antennas: int = 100,
    seed: int = 0,
    progress: Progress = silent,
) -> Tensor:
    """Max-product powers: `[n, cell, ue, xy]` in metres to float64 `[n, cell, ue]` in mW."""
    check_choice("precoder", precoder, PRECODERS)
    positions, system = _checked_positions(positions_m, antennas)
    powers = positions.new_empty(positions.shape[:3])
    for first in range(0, len(positions), _SHARD_DROPS):
        drops = range(first, min(first + _SHARD_DROPS, len(positions)))
        part = slice(drops.start, drops.stop)
        progress("Solving", first, len(positions))
        gains = _seeded_gains(positions[part], system, [precoder], realisations, seed, drops)
        powers[part] = max_product_powers(gains[precoder].interference)
    return powers


def simulate(
    drops: int,
    out: PathLike | None = None,
    *,
    system: System | None = None,
    realisations: int = 100,
    seed: int = 0,
    keep_gains: bool = False,
    device: torch.device | str = "cpu",
    overwrite: bool = False,
    progress: Progress = silent,
) -> Dataset:
    """Draws drops and solves each for both precoders.

    Drop `i` depends only on the settings, the seed and the kind of device. With `out`, finished
    work is kept as it goes: the same call resumes after an interrupt, and one with more drops
    extends the file. A name that ends in `.mat` gets the published MATLAB layout instead.
    """
    check_count("drops", drops, most=MAX_DROPS)
    as_matlab = None
    if out is not None and Path(out).suffix.lower() == ".mat":
        check_count("the drops of a .mat file", drops, least=2, most=MAX_DROPS // 4)
        as_matlab = check_destination(out, overwrite=overwrite, suffix=".mat")
        out = as_matlab.with_name(f"{as_matlab.name}.partial") / f"drops{SUFFIX}"
        overwrite = True
    check_count("realisations", realisations, most=MAX_REALISATIONS)
    device = resolve_device(device)
    blank = Dataset(system or System(), seed, realisations, {})
    parts: list[Dataset] = []
    folder = None
    if out is not None:
        out = check_destination(out, overwrite=True)
        if out.exists() and not overwrite:
            parts.append(_extensible(out, blank, drops, keep_gains))
        folder = partial_folder(out, blank.header() | {"keep_gains": keep_gains})
    done = stored = sum(map(len, parts))
    progress("Simulating", done, drops)
    while done < drops:
        shard = range(done, min((done // _SHARD_DROPS + 1) * _SHARD_DROPS, drops))
        saved = folder and folder / f"{shard.start}-{shard.stop}{SUFFIX}"
        if saved and saved.exists():
            parts.append(load_dataset(saved))
        else:
            parts.append(_simulate_shard(blank, shard, keep_gains, device))
            if saved:
                parts[-1].save(saved)
        done = shard.stop
        progress("Simulating", done, drops)
    dataset = concatenate(parts)
    if out is not None and folder is not None and stored < drops:
        dataset.save(out)
        shutil.rmtree(folder, ignore_errors=True)
    if as_matlab is not None:
        write_published(as_matlab, dataset)
        shutil.rmtree(as_matlab.with_name(f"{as_matlab.name}.partial"), ignore_errors=True)
    return dataset


def _simulate_shard(
    blank: Dataset, drops: range, keep_gains: bool, device: torch.device
) -> Dataset:
    system, seed = blank.system, blank.seed
    positions = torch.cat([draw_positions(system, 1, stream(seed, "positions", i)) for i in drops])
    tensors = {"positions_m": positions}
    all_gains = _seeded_gains(
        positions.to(device), system, PRECODERS, blank.realisations, seed, drops
    )
    for precoder, gains in all_gains.items():
        results = {"powers_mw": max_product_powers(gains.interference)}
        results |= gains._asdict() if keep_gains else {}
        tensors |= {f"{name}_{precoder}": value.float().cpu() for name, value in results.items()}
    return replace(blank, tensors=tensors)


def _seeded_gains(
    positions_m: Tensor,
    system: System,
    precoders: Sequence[str],
    realisations: int,
    seed: int,
    drops: range,
) -> dict[str, Gains]:
    generators = [stream(seed, "fading", drop, device=positions_m.device) for drop in drops]
    return average_gains(positions_m, system, precoders, realisations, generators)


def _extensible(path: Path, blank: Dataset, drops: int, keep_gains: bool) -> Dataset:
    existing = load_dataset(path)
    same = existing.header() == blank.header() and existing.has_gains == keep_gains
    if not same or len(existing) > drops:
        raise InputError(
            f"{path} holds a dataset with {'more drops' if same else 'other settings'}; "
            "choose another name, or overwrite it with --overwrite"
        )
    return existing


def _checked_positions(positions_m: Tensor | ArrayLike, antennas: int) -> tuple[Tensor, System]:
    positions = as_tensor(positions_m, "positions_m").double()
    if positions.ndim != 4 or positions.shape[-1] != 2:
        raise InputError(f"positions_m must be [n, cell, ue, 2], not {list(positions.shape)}")
    if not positions.isfinite().all():
        raise InputError("positions_m holds NaN or infinity")
    system = System(cells=positions.shape[1], users=positions.shape[2], antennas=antennas)
    for part in positions.split(_SHARD_DROPS):
        if (wrapped_offsets(part, system).norm(dim=-1) < _NEAREST_M).any():
            raise InputError(f"a user is within {_NEAREST_M:g} m of a base station")
    if system.cells > 1 and len(positions) and positions.abs().max() < MIN_DISTANCE_M:
        raise InputError(
            f"every user is within {MIN_DISTANCE_M:g} m of the origin: positions_m must be "
            "absolute and in metres, not z-scored or in kilometres"
        )
    return positions, system
