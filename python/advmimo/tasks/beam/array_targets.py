"""A user's targets, whether labels or powers, as each beam's share of the best one's."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from advmimo.errors import InputError
from advmimo.tasks.beam.radio import MOST_BEAMS
from advmimo.tasks.beam.settings import Settings
from advmimo.tasks.samples import Samples

MAX_TARGET_BYTES = 2**33
# Beyond any receiver's range, so a mark for a missing value.
_LARGEST_DB = 300


class Targets(NamedTuple):
    values: Tensor
    """Int64 labels `[n, bs]`, as the file has them; or linear powers `[n, bs * beam]`."""
    last_axis: int | None = None
    """Its length, for powers that came with an axis of base stations."""

    @classmethod
    def of(cls, table: Samples, kind: str, last_axis: int | None) -> Self:
        """`kind` is the task's `targets_are`."""
        values = table.values
        if values.dtype.kind == "c":
            raise InputError("the targets are complex; give each beam's power, or the best beam")
        if kind == "labels" or (kind == "auto" and values.shape[1] == 1):
            is_wrong = (values != values.round()) | (values < 0) | (values > MOST_BEAMS)
            _check(table, is_wrong, f"a label must be a beam's number, from 0 to {MOST_BEAMS:,}")
            return cls(torch.from_numpy(values.astype(np.int64)))
        if kind == "db" or (kind == "auto" and values.max() <= 0 and values.min() < 0):
            is_wrong = (values < -_LARGEST_DB) | (values > _LARGEST_DB)
            _check(table, is_wrong, f"a power must lie within ±{_LARGEST_DB} dB")
            powers = 10 ** (values.astype(np.float64) / 10)
        elif kind == "linear":
            _check(table, values < 0, "a linear power cannot be negative")
            powers = values
        else:
            remedy = "; if that is no mistake, give --targets-are linear, db or labels"
            rule = "the targets must be linear powers from 0 to 1, or powers below 0 dB"
            is_db = np.median(values) < 0
            _check(table, values > 0 if is_db else (values < 0) | (values > 1.001), rule, remedy)
            powers = values
        precision = np.float32 if powers.dtype == np.float32 else np.float64
        return cls(torch.from_numpy(np.array(powers, precision, order="C")), last_axis)

    @property
    def are_labels(self) -> bool:
        return not self.values.is_floating_point()

    def shares(self, settings: Settings) -> Tensor:
        """Float32 `[n, bs, beam]`: 1 for the best beam, and all 0 where none has power."""
        if self.are_labels:
            return _one_hot(self.values, settings)
        powers: Tensor = self.values.unflatten(1, (-1, self._codebook_size(settings)))
        best = powers.amax(-1, keepdim=True)
        return (powers / best.masked_fill(best == 0, 1)).float()

    def _codebook_size(self, settings: Settings) -> int:
        width = self.values.shape[1]
        is_the_arrays = width % settings.codebook_size == 0
        beams = settings.beams or self.last_axis or (settings.codebook_size * is_the_arrays)
        if not beams:
            self._check_one_station()
            return width
        if width % beams:
            raise InputError(
                f"the targets have {width} powers a sample, which is no multiple of --beams {beams}"
            )
        if width // beams > beams and not settings.beams:
            raise InputError(
                f"the targets would be of {width // beams} base stations with {beams} beams each; "
                f"save them as [sample, base station, beam], or give --beams {beams}"
            )
        return beams

    def _check_one_station(self) -> None:
        """Shares that reach 1 in each of several equal parts are of as many base stations."""
        width = self.values.shape[1]
        for count in (count for count in range(16, 1, -1) if width % count == 0):
            best = self.values.unflatten(1, (count, -1)).amax(-1)
            if ((best == 1) | (best == 0)).all() and ((best == 1).sum(1) > 1).any():
                raise InputError(
                    f"the targets look like {count} base stations' side by side; give "
                    f"--beams {width // count}, or --beams {width} if they are one's"
                )


def check_size(rows: int, stations: int, beams: int) -> None:
    if (size := 4 * rows * stations * beams) > MAX_TARGET_BYTES:
        raise InputError(
            f"the targets take {size / 1e9:.0f} GB; choose fewer base stations or rows"
        )


def _one_hot(labels: Tensor, settings: Settings) -> Tensor:
    first, lowest, highest = settings.first_beam or 0, int(labels.min()), int(labels.max())
    beams = settings.beams or highest + 1 - first
    if lowest < first or highest >= first + beams:
        if lowest >= 1 and highest == beams:
            remedy = "if they count from 1, give --first-beam 1"
        else:
            remedy = "give --first-beam 0" if lowest < first else "check the model, or --beams"
        raise InputError(
            f"the labels run from {lowest} to {highest}, but the {beams} beams are numbered "
            f"{first} to {first + beams - 1}; {remedy}"
        )
    if beams < 2:
        raise InputError(f"every label is {lowest}, so there is no choice of beam; give --beams")
    check_size(len(labels), labels.shape[1], beams)
    shares = torch.zeros(*labels.shape, beams, dtype=torch.float32)
    return shares.scatter_(-1, labels[..., None] - first, 1.0)


def _check(table: Samples, is_wrong: np.ndarray, rule: str, remedy: str = "") -> None:
    if is_wrong.any():
        row, column = np.unravel_index(is_wrong.argmax(), is_wrong.shape)
        raise InputError(
            f"{rule}, but {table.row_name(int(row))}, {table.column_name(int(column))} is "
            f"{table.values[row, column]:g}{remedy}"
        )
