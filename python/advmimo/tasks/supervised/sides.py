"""The two sides of a user's data, read a few rows at a time, and the rows to train on."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from advmimo.errors import InputError
from advmimo.results.rows import Row
from advmimo.runtime.seeding import stream
from advmimo.tasks.splits import group_keys, in_test_groups, in_test_share
from advmimo.tasks.supervised.dataset import Dataset
from advmimo.tasks.supervised.seen import keys_of

MOST_RECORDS, MOST_NUMBERS = 100_000, 2**26
"""Of a training with no `--samples`."""
_ROWS_AT_ONCE, _NUMBERS_AT_ONCE = 4096, 2**21
_ROWS_COUNTED, _COUNTS = 4096, 8


class Sides:
    """A row's own inputs decide its side, or else its group does. Its place does not."""

    def __init__(self, data: Dataset) -> None:
        self.data = data
        self._width = data.inputs(data.probe[:1]).numel()
        self.rows_at_once = min(max(_NUMBERS_AT_ONCE // self._width, 16), _ROWS_AT_ONCE)

    @cached_property
    def groups(self) -> Tensor | None:
        """`group_keys` of all rows, under `split_by`."""
        source = self.data.settings.split_by
        return None if source is None else group_keys(self.data.column(source).take(slice(None)))

    @cached_property
    def order(self) -> Tensor:
        """In which rows are drawn for training, from all over a file that may be sorted."""
        return torch.randperm(len(self.data), generator=stream(0, "training rows"))

    def keys(self, rows: Tensor) -> Tensor:
        return torch.cat([keys_of(self.data.inputs(part)) for part in self.parts(rows)])

    def parts(self, rows: Tensor) -> Sequence[Tensor]:
        return torch.split(rows, self.rows_at_once)

    def is_held_out(self, rows: Tensor) -> Tensor:
        return in_test_share(self.keys(rows)) if self.groups is None else self._in_test_groups[rows]

    def first(self, count: int, rows: Tensor, wanted: Callable[[Tensor], Tensor]) -> Tensor:
        """Up to `count` of `rows` for which `wanted` is true. The rest are not read."""
        found, missing = [], count
        for part in self.parts(rows):
            found.append(part[wanted(part)][:missing])
            if not (missing := missing - len(found[-1])):
                break
        return torch.cat(found)

    def for_training(self, count: int | None, private: bool = False) -> Tensor:
        """Up to `count` rows; for None, as many as suit a small machine's memory."""
        if count is None:
            width = self._width + self.data.targets(self.data.probe[:1]).numel()
            count = min(max(MOST_NUMBERS // width, 1), MOST_RECORDS)
        order = self.order
        if private:
            # By the rows' numbers, one record more in the file would change all that are drawn.
            order = self.keys(torch.arange(len(self.data))).argsort(descending=True, stable=True)
        if self.data.settings.split == "all":
            return order[:count]
        if not len(rows := self.first(count, order, lambda part: ~self.is_held_out(part))):
            raise InputError("so few distinct samples leave none to train on")
        return rows

    def training_groups(self) -> Tensor:
        """Their keys, once for each of their rows."""
        if self.groups is None or self.data.settings.split == "all":
            return torch.zeros(0, dtype=torch.int64)
        return self.groups[~self._in_test_groups]

    def counts(self, rows: int) -> Row:
        """Of the held-out ones among the first `rows`: they change if the rows change sides."""
        counted = min(rows, _ROWS_COUNTED) if self.groups is None else rows
        parts = self.is_held_out(torch.arange(counted)).tensor_split(_COUNTS)
        return {"rows": rows, "held_out": [int(part.sum()) for part in parts]}

    @cached_property
    def _in_test_groups(self) -> Tensor:
        assert self.groups is not None
        return in_test_groups(self.groups, str(self.data.settings.split_by))
