"""Labels as people store them: whole numbers, names or one-hot rows."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from advmimo.errors import InputError
from advmimo.io.datasets import Stored
from advmimo.tasks.classify.outputs import choices_of
from advmimo.tasks.classify.settings import MOST_CLASSES, Settings
from advmimo.tasks.supervised.dataset import Dataset, numbers
from advmimo.tasks.supervised.layout import long_axes

_ROWS_AT_ONCE = 2**18
_MOST_NAMES_SHOWN = 6


class LabelledData(Dataset):
    settings: Settings

    @property
    def labels(self) -> Stored:
        return self.stored[1]

    @property
    def is_one_hot(self) -> bool:
        return math.prod(self.labels.shape[1:]) > 1

    @cached_property
    def distinct(self) -> list[Any]:
        """The names or whole numbers in all of the labels, sorted."""
        found: set[Any] = set()
        for start in range(0, len(self), _ROWS_AT_ONCE):
            rows = np.arange(start, min(start + _ROWS_AT_ONCE, len(self)))
            found.update(np.unique(self._values(rows)).tolist())
            if len(found) > MOST_CLASSES:
                raise InputError(f"{self.labels.name} has over {MOST_CLASSES:,} distinct labels")
        return sorted(found)

    @cached_property
    def class_names(self) -> Sequence[str]:  # type: ignore[override]
        """With no setting to say otherwise: the labels that occur, sorted."""
        settings, count = self.settings, self.settings.class_count
        if settings.class_list:
            return settings.class_list
        if self.is_one_hot:
            return list(map(str, range(count or self._width)))
        if self.labels.is_text or (count is None and settings.first_label is None):
            if count not in (None, len(self.distinct)):
                raise InputError(
                    f"there are {count} classes, but {self.labels.name} has "
                    f"{len(self.distinct)} names ({listed(self.distinct)}); give all names in the "
                    "order of the outputs, as --classes A,B,..."
                )
            return list(map(str, self.distinct))
        first = settings.first_label or 0
        count = count or min(max(self.distinct[-1] - first + 1, 2), MOST_CLASSES)
        return list(map(str, range(first, first + count)))

    @property
    def is_matched_by_name(self) -> bool:
        """Whole numbers are too, where the names are numbers, such as 2,4,16,64."""
        is_numeric = all(name.removeprefix("-").isdecimal() for name in self.class_names)
        return self.labels.is_text or (is_numeric and self.settings.first_label is None)

    def targets(self, rows: Tensor) -> Tensor:
        if self.is_one_hot:
            return self._from_one_hot(rows)
        values = self._values(rows.numpy()).tolist()
        return torch.tensor([self._places[str(each)] for each in values], dtype=torch.int64)

    def misses(self, model: nn.Module, x: Tensor, rows: Tensor) -> Tensor:
        return (choices_of(model, x, self.fixed_inputs(rows)) != self.targets(rows)).double()

    @cached_property
    def _places(self) -> dict[str, int]:
        """Each label's output. All of the labels must have one, whichever rows are drawn."""
        names, first = self.class_names, self.settings.first_label or 0
        keys = names if self.is_matched_by_name else map(str, range(first, first + len(names)))
        places = {key: place for place, key in enumerate(keys)}
        if strays := [each for each in self.distinct if str(each) not in places]:
            mend = "--classes" if self.labels.is_text else "--first-label or --classes"
            raise InputError(
                f"the {len(names)} classes have the labels {listed(list(places))}, but "
                f"{self.labels.name} also has {listed(strays)}; see {mend}"
            )
        return places

    def _values(self, rows: NDArray[np.int64]) -> NDArray[Any]:
        values = np.ravel(self.labels.take(rows))
        if self.labels.is_text:
            values = np.char.strip(values.astype(str))
            for at in np.flatnonzero(values == "")[:1]:
                raise InputError(f"{self._where(rows[at])} has no label")
            return values
        with np.errstate(invalid="ignore"):
            whole = values.real.astype(np.int64)
        for at in np.flatnonzero(whole != values)[:1]:
            raise InputError(
                f"{self._where(rows[at])} has the label {values[at]:g}, but labels are whole "
                "numbers, names or one-hot rows; for other targets use --task regress"
            )
        return whole

    @property
    def _width(self) -> int:
        if self.labels.is_text or len(long_axes(self.labels.shape[1:])) > 1:
            raise InputError(
                f"a sample needs one label, or a one-hot row, but {self.labels.name} has shape "
                f"{list(self.labels.shape)}; name its column, as in --data FILE:COLUMN"
            )
        return math.prod(self.labels.shape[1:])

    def _from_one_hot(self, rows: Tensor) -> Tensor:
        if self._width != len(self.class_names):
            raise InputError(
                f"there are {len(self.class_names)} classes, but {self.labels.name} has "
                f"{self._width} numbers a sample; give one-hot rows of {len(self.class_names)} or "
                "one column of labels as the second --data, or mend --classes"
            )
        hot = numbers(self.labels, rows).flatten(1)
        is_sound = ((hot == 1).sum(1) == 1) & ((hot != 0).sum(1) == 1)
        for at in (~is_sound).nonzero()[:1, 0].tolist():
            raise InputError(
                f"{self._where(int(rows[at]))} is not one-hot, with a single 1 among 0s; name "
                "the column of labels, as in --data FILE:COLUMN, or use --task regress"
            )
        return (hot == 1).byte().argmax(1)

    def _where(self, row: int) -> str:
        return f"{self.labels.name}: {self.labels.row_name(int(row))}"


def listed(names: Sequence[Any]) -> str:
    shown = names if len(names) <= _MOST_NAMES_SHOWN else [*names[:3], "...", names[-1]]
    return ", ".join(map(str, shown))
