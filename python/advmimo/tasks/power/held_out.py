"""Keeping the drops that a model was trained on out of its test."""

from dataclasses import asdict
from functools import lru_cache

import torch
from torch import Tensor

from advmimo.errors import InputError
from advmimo.results.rows import Row
from advmimo.tasks.fingerprints import SeenRows, fingerprints, likenesses
from advmimo.tasks.power.drops import Drops
from advmimo.tasks.power.generation import seeded_positions
from advmimo.tasks.power.settings import Settings, System

# With fewer inputs, unrelated drops can share a likeness.
_LEAST_WIDTH = 12
_PROBED_DROPS = 100


def record_of(drops: Drops, settings: Settings) -> Row:
    """For the checkpoint of a model that is trained on these drops."""
    keys = _keys(drops, settings)
    return {"fingerprints": SeenRows(keys[:0], keys, keys[:0]).stored()}


def without_training_drops(drops: Drops, info: Row, settings: Settings) -> Drops:
    """`info` is the checkpoint's of the model to test."""
    keys = _keys(drops, settings)
    trainings = (each.get("data", {}) for each in (info, *info.get("earlier", ())))
    seen = torch.cat([_training_keys(data, drops, keys, settings) for data in trainings])
    new = ~torch.isin(keys, seen)
    if not new.any():
        raise InputError(
            "the model was trained on every drop of this data; give other drops, as from "
            "`simulate` with another --seed, or leave out --data to test on fresh ones"
        )
    return drops.select(new)


def _training_keys(data: Row, drops: Drops, keys: Tensor, settings: Settings) -> Tensor:
    """Of the training that `data` describes: at least those that are among `keys`."""
    if "fingerprints" in data:
        return SeenRows.restore(data["fingerprints"]).training_likenesses
    if data.get("source") != "simulation" or not data.keys() >= {"records", "seed"}:
        return keys[:0]
    # Drawing them all again takes seconds, so that waits for a sign of the same seed.
    known_by = settings.system, settings.inputs
    first = _simulated_keys(*known_by, data["seed"], min(data["records"], _PROBED_DROPS))
    if drops.source.get("seed") == data["seed"] or torch.isin(first, keys).any():
        return _simulated_keys(*known_by, data["seed"], data["records"])
    return first


@lru_cache(maxsize=4)
def _simulated_keys(system: System, inputs: str, seed: int, count: int) -> Tensor:
    drops = Drops(seeded_positions(system, seed, range(count)), None, None, {})
    return _keys(drops, Settings(**asdict(system), inputs=inputs))


def _keys(drops: Drops, settings: Settings) -> Tensor:
    """Of the model's inputs, so that a drop is known both by its positions and by its gains."""
    width = min(settings.input_width, settings.network_width)
    return (likenesses if width >= _LEAST_WIDTH else fingerprints)(drops.inputs(settings))
