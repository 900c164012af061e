"""The test rows in groups, by a column such as the SNR."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from advmimo.errors import InputError

MOST_GROUPS = 64
_MOST_RANGES = 12
_LEAST_PRIVATE_GROUP = 10
_RANGE = re.compile(r"(-?\d[\d.]*(?:e[-+]\d+)?) to (-?\d[\d.]*(?:e[-+]\d+)?)")


class Groups(NamedTuple):
    values: Sequence[str | float]
    """In order: each group's name or number, or its range, as in "5 to 10"."""
    of_row: Tensor

    @classmethod
    def of(cls, column: NDArray[Any], source: str) -> Self:
        """A group for each value of `column` `[n]`; for many numbers, for each round range."""
        is_text = column.dtype.kind in "OSUT"
        if not is_text and (np.iscomplexobj(column) or not np.isfinite(column).all()):
            raise InputError(f"--by needs names or finite real numbers, which {source} has not")
        values, of_row = np.unique(column if is_text else column + 0.0, return_inverse=True)
        if is_text:
            if len(values) > MOST_GROUPS:
                raise InputError(f"--by takes up to {MOST_GROUPS} names, but {source} has more")
            return cls(values.tolist(), torch.from_numpy(of_row))
        is_continuous = len(values) > _MOST_RANGES and (values != values.round(2)).any()
        if len(values) <= MOST_GROUPS and not (is_continuous and 2 * len(values) > len(column)):
            # By way of text, so that float32's 0.1 is 0.1.
            return cls([float(str(each)) for each in values], torch.from_numpy(of_row))
        step = _round_step(float(values[-1] - values[0]) / _MOST_RANGES)
        starts, of_row = np.unique(np.floor(column / step) * step + 0.0, return_inverse=True)
        names = [f"{start:.7g} to {start + step:.7g}" for start in starts]
        return cls(names, torch.from_numpy(of_row))

    def check_none_stands_out(self) -> None:
        """For a private model, whose results may be of no single record."""
        if (fewest := int(self.of_row.bincount().min())) < _LEAST_PRIVATE_GROUP:
            raise InputError(
                f"the model is private, and a group of --by has only {fewest} test samples, of "
                f"the {_LEAST_PRIVATE_GROUP} needed; raise --samples, or give --disclose"
            )

    def split(self, values: Tensor) -> list[Tensor]:
        return [values[self.of_row == group] for group in range(len(self.values))]


def place_of(value: str | float) -> str | float:
    """Where a group lies on a figure's axis: a range, at its middle."""
    ends = _RANGE.fullmatch(value) if isinstance(value, str) else None
    return (float(ends[1]) + float(ends[2])) / 2 if ends else value


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least)
