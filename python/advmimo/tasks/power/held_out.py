"""Keeping the drops that a model was trained on out of its test."""

from functools import lru_cache

import torch
from torch import Tensor

from advmimo.errors import InputError
from advmimo.results.rows import Row
from advmimo.tasks.fingerprints import SeenRows, fingerprints, likenesses
from advmimo.tasks.power.gains import Gains
from advmimo.tasks.power.generation import seeded_positions
from advmimo.tasks.power.geometry import to_inputs
from advmimo.tasks.power.settings import System
from advmimo.tasks.power.user_data import Drops

# With fewer inputs, unrelated drops can share a likeness.
_LEAST_WIDTH = 12
_PROBED_DROPS = 100


def record_of(positions_m: Tensor, system: System) -> Row:
    """For the checkpoint of a model that is trained on these drops."""
    keys = _keys(positions_m, system)
    return {"fingerprints": SeenRows(keys[:0], keys, keys[:0]).stored()}


def without_training_drops(drops: Drops, info: Row, system: System) -> Drops:
    """`info` is the checkpoint's of the model to test."""
    keys = _keys(drops.positions_m, system)
    trainings = (each.get("data", {}) for each in (info, *info.get("earlier", ())))
    seen = torch.cat([_training_keys(data, drops, keys, system) for data in trainings])
    new = ~torch.isin(keys, seen)
    if not new.any():
        raise InputError(
            "the model was trained on every drop of this data; give other drops, as from "
            "`simulate` with another --seed, or leave out --data to test on fresh ones"
        )
    return drops._replace(
        positions_m=drops.positions_m[new],
        powers_mw=None if drops.powers_mw is None else drops.powers_mw[new],
        gains=drops.gains and Gains(*(part[new] for part in drops.gains)),
    )


def _training_keys(data: Row, drops: Drops, keys: Tensor, system: System) -> Tensor:
    """Of the training that `data` describes: at least those that are among `keys`."""
    if "fingerprints" in data:
        return SeenRows.restore(data["fingerprints"]).training_likenesses
    if data.get("source") != "simulation" or not data.keys() >= {"records", "seed"}:
        return keys[:0]
    # Drawing them all again takes seconds, so that waits for a sign of the same seed.
    first = _simulated_keys(system, data["seed"], min(data["records"], _PROBED_DROPS))
    if drops.source.get("seed") == data["seed"] or torch.isin(first, keys).any():
        return _simulated_keys(system, data["seed"], data["records"])
    return first


@lru_cache(maxsize=4)
def _simulated_keys(system: System, seed: int, count: int) -> Tensor:
    return _keys(seeded_positions(system, seed, range(count)), system)


def _keys(positions_m: Tensor, system: System) -> Tensor:
    known_by = likenesses if system.input_width >= _LEAST_WIDTH else fingerprints
    return known_by(to_inputs(positions_m, system))
