"""Whether a checkpoint of 0.1.0, whose split went by row numbers, still has its test users."""

import math

import torch
from torch import Tensor, nn

from advmimo.errors import InputError
from advmimo.io.datasets import files_of
from advmimo.results.rows import Row
from advmimo.results.stored import defense_names
from advmimo.tasks.beam.fit import beats_constant_beam
from advmimo.tasks.beam.outputs import outputs_of
from advmimo.tasks.beam.splits import numbered_split, numbered_test_size
from advmimo.tasks.beam.users import SplitUsers

IF_NEW = "if no row of this data was trained on, give --split all"
_ROWS_COMPARED = 4000
_STANDARD_ERRORS = 4.0


def check_numbered_split(users: SplitUsers, model: nn.Module, info: Row) -> None:
    """The checkpoint recorded only a count, so the model itself is the witness: it has a lower
    error on the rows that it was trained on."""
    served = users.on_either_side
    records = info["data"]["records"]

    def remembers(train: Tensor, test: Tensor) -> bool:
        return _has_lower_error(users, model, train[:records], test)

    def remembers_split_of(count: int) -> bool:
        train, test = (served[side[side < len(served)]] for side in numbered_split(count))
        return remembers(train, test)

    if users.settings.split == "all":
        if remembers_split_of(len(served)):
            raise InputError("the model was trained on this data; leave out --split all")
        return
    if remembers(users.train, users.test) or not beats_constant_beam(users, model, users.train):
        return
    sizes = [
        count
        for count in range(max(len(served) - 3, 1), len(served) + 4)
        if records_of(count - numbered_test_size(count), info) == records
    ]
    if records_of(len(users.train), info) != records or any(map(remembers_split_of, sizes)):
        cause = f"the data no longer seems to have the {records:,} training rows that it had"
    elif _last_change(users) > info.get("written", math.inf):
        cause = "the data was written after the checkpoint"
    else:
        return
    raise InputError(
        f"the model is from advmimo 0.1.0, which held rows out by their numbers, and {cause}, so "
        "the test could be on training rows. Train it again; or, if no row was added, removed or "
        f"moved, give --split numbered; or, {IF_NEW}"
    )


def records_of(training: int, info: Row) -> int:
    """What 0.1.0 recorded for that many training rows: its iterative training set some aside."""
    iterative = "IterativeTraining" in defense_names(info)
    return training - min(training // 10, 2000) * (iterative and not info.get("privacy"))


def _last_change(users: SplitUsers) -> float:
    places = filter(None, map(files_of, users.settings.data or [users.settings.scenario]))
    files = (file for place in places for file in (place, *place.rglob("*")) if file.is_file())
    return max((file.stat().st_mtime for file in files), default=-math.inf)


def _has_lower_error(users: SplitUsers, model: nn.Module, train: Tensor, test: Tensor) -> bool:
    """By the Mann-Whitney test."""
    ones, others = (
        (outputs_of(model, users.inputs[rows]) - users.targets(rows)).square().mean((1, 2))
        for rows in (train[:_ROWS_COMPARED], test[:_ROWS_COMPARED])
    )
    pairs = len(ones) * len(others)
    wins = float(torch.searchsorted(ones.sort().values, others).sum()) - pairs / 2
    return wins > _STANDARD_ERRORS * math.sqrt(pairs * (len(ones) + len(others) + 1) / 12)
