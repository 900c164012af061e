"""Which rows a model is tested on: never one that it is known to have been trained on."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from advmimo.errors import InputError
from advmimo.models.origin import origin_of, was_trained_here
from advmimo.results.rows import Row
from advmimo.runtime.seeding import stream
from advmimo.tasks.supervised.dataset import Dataset
from advmimo.tasks.supervised.seen import Seen, keys_of
from advmimo.tasks.supervised.sides import Sides

DEFAULT_SAMPLES = 1000
_IF_NEW = "if no row of it was trained on, give --split all"


def rows_to_test(
    data: Dataset, model: nn.Module, count: int | None, seed: int, first: bool
) -> Tensor:
    """Int64 `[count]`; for None, up to `DEFAULT_SAMPLES`. At random, or the file's `first`."""
    sides, everything = Sides(data), split_for(data, model) == "all"
    known = [Seen.restore(each["seen"]) for each in _trainings(model) if "seen" in each]

    def may_be_tested(rows: Tensor) -> Tensor:
        clear = torch.ones_like(rows, dtype=torch.bool) if everything else sides.is_held_out(rows)
        if known and clear.any():
            keys = sides.keys(rows[clear])
            clear[clear.clone()] = ~torch.isin(keys, torch.cat([each.rows for each in known]))
        if known and not everything and sides.groups is not None:
            clear &= ~torch.isin(sides.groups[rows], torch.cat([each.groups for each in known]))
        return clear

    generator = stream(seed, "test rows")
    order = torch.arange(len(data)) if first else torch.randperm(len(data), generator=generator)
    rows = sides.first(count or DEFAULT_SAMPLES, order, may_be_tested)
    if not len(rows):
        raise InputError(
            "no sample is left to test on, since the model was trained on every one; give other "
            "--data"
            if known
            else "so few distinct samples leave none to test on"
        )
    if count is not None and count > len(rows):
        raise InputError(f"the data has {len(rows):,} test rows, not {count:,}; lower --samples")
    return rows


def split_for(data: Dataset, model: nn.Module) -> str:
    """`random`, for the held-out side, or `all`, as for data that is new to `model`."""
    settings, trainings = data.settings, _trainings(model)
    if not trainings:
        is_whole = settings.split == "all" or (settings.split == "auto" and not settings.split_by)
        return "all" if is_whole else "random"
    _check_columns(data, trainings[0].get("columns", ()))
    sides = Sides(data)
    own = [
        _is_its_data(sides, each, is_last=each is trainings[0])
        if "seen" in each
        else _is_its_private_data(sides, each["split"], is_last=each is trainings[0])
        for each in trainings
    ]
    return ("random" if any(own) else "all") if settings.split == "auto" else settings.split


def _trainings(model: nn.Module) -> list[Row]:
    """What is recorded of the data of each training that went into it, the last one first."""
    info = origin_of(model)
    every = (info, *info.get("earlier", ())) if was_trained_here(info) else ()
    return [each["data"] for each in every if each["data"].keys() & {"seen", "split"}]


def _check_columns(data: Dataset, headers: Sequence[Sequence[str] | None]) -> None:
    for stored, trained in zip(data.stored, headers, strict=False):
        then, now = ([name.lower() for name in each or ()] for each in (trained, stored.header))
        if any(name in then and then.index(name) != now.index(name) for name in now):
            raise InputError(
                f"{stored.name} has its columns in another order than the model was trained on; "
                f"name them, as --data FILE:{','.join(trained or ())}"
            )


def _is_its_data(sides: Sides, record: Row, is_last: bool) -> bool:
    if sides.data.settings.split == "all":
        return False  # The user vouches for it, and rows that are known are left out all the same.
    seen, rows = Seen.restore(record["seen"]), sides.order[: sides.rows_at_once]
    inputs = sides.data.inputs(rows)
    keys = keys_of(inputs)
    trained = torch.isin(keys, seen.rows)
    if seen.may_be_rounded_in(inputs, trained):
        raise InputError(
            "the data resembles the model's training data but for small changes, as by rounding, "
            f"so the rows that were held out cannot be told; give it as it was or, {_IF_NEW}"
        )
    if is_last and trained.any():
        groups = sides.groups
        if groups is None and len(seen.groups):
            raise InputError("the model was trained with --split-by; give the same here")
        if groups is not None and not _lie_in(seen.groups, keys[trained], groups[rows[trained]]):
            raise InputError(
                f"the model was not trained with --split-by {sides.data.settings.split_by}, so it "
                "has met those groups; train it with that option"
            )
    return bool(trained.any())


def _lie_in(wanted: Tensor, keys: Tensor, groups: Tensor) -> bool:
    """Whether nearly all distinct rows occur in the `wanted` groups, whatever copies exist."""
    return len(keys[torch.isin(groups, wanted)].unique()) >= 0.9 * len(keys.unique())


def _is_its_private_data(sides: Sides, counts: Row, is_last: bool) -> bool:
    """A private checkpoint has only counts, which rows added at the file's end leave the same."""
    size, is_all = len(sides.data), sides.data.settings.split == "all"
    may_be_same = size == counts["rows"] if is_all else size >= counts["rows"]
    is_same = may_be_same and sides.counts(counts["rows"]) == counts
    if is_all and is_same:
        raise InputError("this is the data that the model was trained on; leave out --split all")
    if not is_all and not is_same and is_last:
        raise InputError(
            "the data or --split-by is not what the model was trained with, and a private model "
            "keeps no record of its rows, so those that were held out cannot be told; give both "
            f"as they were or, {_IF_NEW}"
        )
    return True
