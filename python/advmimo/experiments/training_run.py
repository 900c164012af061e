"""Training a task's model, from its records to a checkpoint."""

import hashlib
import shutil
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch
from torch import nn

from advmimo.devices import resolve_device
from advmimo.errors import check_count
from advmimo.io.checkpoints import save_checkpoint
from advmimo.io.files import SUFFIX, PathLike, check_destination, partial_folder
from advmimo.progress import Progress, silent
from advmimo.protocols import Defense, Task
from advmimo.seeding import stream
from advmimo.training import Plan, Recipe, Records, train
from advmimo.version import __version__


def train_model(
    task: Task,
    out: PathLike | None = None,
    *,
    data: PathLike | None = None,
    samples: int | None = None,
    recipe: Recipe | None = None,
    defenses: Sequence[Defense] = (),
    seed: int = 0,
    device: torch.device | str = "cpu",
    overwrite: bool = False,
    progress: Progress = silent,
) -> nn.Module:
    """Trains on `samples` records of `data`, or of the task's own source.

    With `out`, the model is stored there, and the same call resumes after an interrupt.
    """
    device = resolve_device(device)
    if samples is not None:
        check_count("samples", samples)
    if out is not None:
        out = check_destination(out, overwrite=overwrite)
    network = task.new_network(stream(seed, "weights"))
    records, source = task.records(None if data is None else Path(data), samples, device, progress)
    plan = Plan(
        network=network,
        records=records,
        loss=task.loss,
        recipe=recipe or task.recipe(),
        augment=task.augment,
        wrap=task.deploy,
    )
    for defense in defenses:
        plan = defense.apply(plan)
    if out is None:
        return train(plan, seed=seed, device=device, progress=progress)

    info = {
        "advmimo": __version__,
        "task": task.name,
        "settings": asdict(task),
        "data": source | {"records": len(records.inputs)},
        "recipe": asdict(plan.recipe),
        "defenses": [repr(defense) for defense in defenses],
        "seed": seed,
    }
    folder = partial_folder(out, info | {"device": device.type, "digest": _digest(records)})
    state_file = folder / f"state{SUFFIX}"
    model = train(plan, seed=seed, device=device, state_file=state_file, progress=progress)
    save_checkpoint(out, model, info)
    shutil.rmtree(folder, ignore_errors=True)
    return model


def _digest(records: Records) -> str:
    """So that a run never resumes on other data."""
    digest = hashlib.sha256()
    for tensor in records:
        digest.update(tensor.cpu().contiguous().numpy().data)
    return digest.hexdigest()
