"""Whole datasets of drops and their optimal powers, in shards that any worker can make."""

import shutil
from collections import deque
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from advmimo.errors import InputError, check_count
from advmimo.io.destinations import partial_folder, reserved
from advmimo.io.files import SUFFIX, PathLike
from advmimo.runtime.devices import resolve_device
from advmimo.runtime.progress import Progress, silent
from advmimo.runtime.seeding import stream
from advmimo.runtime.workers import Cluster, open_workers
from advmimo.tasks.power.dataset import Dataset, concatenate, load_dataset
from advmimo.tasks.power.gains import MAX_REALISATIONS
from advmimo.tasks.power.geometry import draw_positions
from advmimo.tasks.power.settings import PRECODERS, System
from advmimo.tasks.power.simulation import seeded_gains
from advmimo.tasks.power.solver import max_product_powers
from advmimo.tasks.power.user_data import write_published
from advmimo.version import __version__

MAX_DROPS = 10_000_000
# An interrupt loses at most one shard a worker.
_SHARD_DROPS = 50
# Fewer would be done before the processes had started.
_FEWEST_SHARDS_TO_SHARE = 5


def simulate(
    drops: int,
    out: PathLike | None = None,
    *,
    system: System | None = None,
    realisations: int = 100,
    seed: int = 0,
    keep_gains: bool = False,
    device: torch.device | str = "cpu",
    workers: int | None = None,
    cluster: Cluster = None,
    overwrite: bool = False,
    progress: Progress = silent,
) -> Dataset:
    """Makes a dataset: draws drops, and solves each for the optimal powers under both precoders.

    Drop `i` depends only on the settings, the seed and the kind of device, and not on how the work
    is shared.

    Args:
        drops: How many, up to 10 million.
        out: A `.safetensors` file to write. Finished work is then kept as it goes: the same call
            resumes after an interrupt, and one with more drops extends the file. A name that ends
            in `.mat` gets the published MATLAB layout instead, and cannot be extended.
        system: The numbers of cells, users and antennas; by default 4, 5 and 100.
        realisations: The number of draws of the fading that each drop's gains are averaged over.
        seed: Decides the positions and the fading.
        keep_gains: Keep the channel gains too, which spectral efficiency needs.
        device: The torch device to simulate on.
        workers: The number of processes on this machine. By default there is one for each of
            torch's threads, up to 16, or one for a GPU or a small job.
        cluster: A Dask scheduler's address or a cluster object, in place of `workers`.
        overwrite: Replace the file at `out`, and do not extend it.
        progress: Called as `progress(label, done, total)` while the job runs.

    Returns:
        All the drops, on the CPU.

    Example:
        >>> from advmimo.tasks import power
        >>> dataset = power.simulate(2, system=power.System(antennas=8), realisations=10)
        >>> dataset.positions_m.shape, dataset.powers_mw("mr").shape
        (torch.Size([2, 4, 5, 2]), torch.Size([2, 4, 5]))
    """
    check_count("drops", drops, most=MAX_DROPS)
    check_count("realisations", realisations, most=MAX_REALISATIONS)
    device = device if cluster is not None else resolve_device(device)
    blank = Dataset(system or System(), seed, realisations, {})
    make = partial(_shards, blank, keep_gains, device, workers, cluster, progress)
    if out is None:
        return concatenate(make(range(drops), None))
    for_matlab = Path(out).suffix.lower() == ".mat"
    if for_matlab:
        check_count("the drops of a .mat file", drops, least=2, most=MAX_DROPS // 4)
    suffix = ".mat" if for_matlab else SUFFIX
    with reserved(out, overwrite=overwrite, extend=not for_matlab, suffix=suffix) as destination:
        out = destination.path
        extends = out.exists() and not overwrite
        stored = [_extensible(out, blank, drops, keep_gains)] if extends else []
        missing = range(sum(map(len, stored)), drops)
        # Another version or kind of device draws other numbers, so its shards are not mixed in.
        maker = {"advmimo": __version__, "device": str(device).partition(":")[0]}
        folder = partial_folder(out, blank.header() | {"keep_gains": keep_gains} | maker)
        dataset = concatenate([*stored, *make(missing, folder)])
        if for_matlab:
            destination.store(lambda draft: write_published(draft, dataset))
        elif missing:
            destination.store(dataset.save)
        shutil.rmtree(folder, ignore_errors=True)
    return dataset


def _shards(
    blank: Dataset,
    keep_gains: bool,
    device: torch.device | str,
    workers: int | None,
    cluster: Cluster,
    progress: Progress,
    drops: range,
    folder: Path | None,
) -> list[Dataset]:
    """Those that `folder` does not hold yet are made, and kept there."""
    starts = range(drops.start // _SHARD_DROPS * _SHARD_DROPS, drops.stop, _SHARD_DROPS)
    spans = (range(max(at, drops.start), min(at + _SHARD_DROPS, drops.stop)) for at in starts)
    files = {
        span: folder and folder / f"{span.start}-{span.stop}{SUFFIX}" for span in spans if span
    }
    parts = {span: load_dataset(file) for span, file in files.items() if file and file.exists()}
    waiting = deque(span for span in files if span not in parts)
    done = drops.start + sum(map(len, parts))
    progress("Simulating", done, drops.stop)
    if workers is None and cluster is None and len(waiting) < _FEWEST_SHARDS_TO_SHARE:
        workers = 1
    with open_workers(len(waiting), device, workers, cluster) as pool:
        for finished in pool.drain(
            waiting, lambda span: partial(_simulate_shard, blank, span, keep_gains, device)
        ):
            if finished.error is not None:
                raise finished.error
            parts[finished.tag] = finished.value
            if file := files[finished.tag]:
                finished.value.save(file)
            done += len(finished.tag)
            progress("Simulating", done, drops.stop)
    return [parts[span] for span in files]


def _simulate_shard(
    blank: Dataset, drops: range, keep_gains: bool, device: torch.device | str
) -> Dataset:
    system, seed = blank.system, blank.seed
    positions = seeded_positions(system, seed, drops)
    tensors = {"positions_m": positions}
    all_gains = seeded_gains(
        positions.to(resolve_device(device)), system, PRECODERS, blank.realisations, seed, drops
    )
    for precoder, gains in all_gains.items():
        results = {"powers_mw": max_product_powers(gains.interference)}
        results |= gains._asdict() if keep_gains else {}
        tensors |= {f"{name}_{precoder}": value.float().cpu() for name, value in results.items()}
    return replace(blank, tensors=tensors)


def _extensible(path: Path, blank: Dataset, drops: int, keep_gains: bool) -> Dataset:
    existing = load_dataset(path)
    same = existing.header() == blank.header() and existing.has_gains == keep_gains
    if not same or len(existing) > drops:
        raise InputError(
            f"{path} holds a dataset with {'more drops' if same else 'other settings'}; "
            "choose another name, or overwrite it with --overwrite"
        )
    return existing


def seeded_positions(system: System, seed: int, drops: range) -> torch.Tensor:
    """`[drops, cell, ue, xy]` in metres: where `simulate` puts the users of these drops."""
    return torch.cat([draw_positions(system, 1, stream(seed, "positions", i)) for i in drops])
