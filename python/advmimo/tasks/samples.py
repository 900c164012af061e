"""A user's table as samples: without its numbering, and with a name for each row and column."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from advmimo.errors import InputError
from advmimo.io.columns import WIDE, is_counting, is_whole, names_ids, names_times
from advmimo.io.whole_arrays import Numbers, as_rows

_SUMMARIES: dict[str, Callable[..., Any]] = {
    "sum": np.sum,
    "mean": np.mean,
    "median": np.median,
    "minimum": np.min,
    "maximum": np.max,
}
_MOST_SUMMARY_ROWS = 6


@dataclass(frozen=True)
class Samples:
    values: Numbers
    header: Sequence[str] | None = None
    lines: Sequence[int] | None = None
    """Each row's line in a text file."""
    columns: Sequence[int] | None = None
    """Each column's number in the array that was read, from 1."""
    ids: Numbers | None = None
    """A column that numbered the rows."""

    def row_name(self, index: int) -> str:
        if self.lines is None:
            return f"sample {index + 1:,} (counting from 1)"
        return f"row {self.lines[index]}"

    def column_name(self, index: int) -> str:
        if self.header is not None and self.header[index]:
            return f"column {self.header[index]!r}"
        return f"column {index + 1 if self.columns is None else self.columns[index]}"

    def of_columns(self, chosen: Sequence[int]) -> "Samples":
        numbers = self.columns or range(1, self.values.shape[1] + 1)
        return replace(
            self,
            values=self.values[:, chosen],
            header=self.header and [self.header[at] for at in chosen],
            columns=[numbers[at] for at in chosen],
        )

    def without_numbering(self, width: int | None = None) -> "Samples":
        """Leaves out a header of numbers, and columns that number the rows.

        A table that is `width` wide, which is what is wanted, loses no column for its values alone.
        """
        if self.values.ndim != 2 or not self.values.size:
            return self
        table = self
        if self._starts_with_numbering():
            table = replace(self, values=self.values[1:], lines=self.lines and self.lines[1:])
        count = table.values.shape[1]
        edges = (0, count - 1) if count >= WIDE and count != width else ()
        ids = [at for at in range(count) if table._names_ids(at)]
        ids += [at for at in edges if is_counting(table.values[:, at])]
        kept = [at for at in range(count) if at not in ids and not table._names_times(at)]
        if len(kept) in (0, count):
            return table
        return replace(table.of_columns(kept), ids=table.values[:, ids[0]].real if ids else None)

    def as_rows(self, name: str, width: int, samples_in: str) -> "Samples":
        """`[n, width]` and finite; `samples_in` is auto, rows or columns."""
        rows = as_rows(self.values, name, width, samples_in)
        turned = rows.shape != self.values.shape or samples_in == "columns"
        return Samples(rows) if turned else self

    def check_no_summary(self) -> None:
        """A spreadsheet's last rows are often totals or averages, which can pass for samples."""
        values, count = self.values.real, len(self.values)
        for end in range(max(count - _MOST_SUMMARY_ROWS, 3), count):
            varying = np.flatnonzero((values[: min(end, 100)] != values[0]).any(0))
            for name in _SUMMARIES if len(varying) >= WIDE else ():
                # Column by column, because the first nearly always rules the row out.
                fits = all(_is_summary(name, values[:end, at], values[end, at]) for at in varying)
                if fits and _stands_apart(name, values[:end], values[end]):
                    raise InputError(
                        f"{self.row_name(end)} is no sample, but the {name} of those before it; "
                        "remove it"
                    )

    def _starts_with_numbering(self) -> bool:
        # The corner, above a column of ids, can hold anything.
        first = self.values[0]
        heads = first[1:] if len(first) >= WIDE else first
        if len(self.values) < WIDE or len(heads) < 2 or heads[0] not in (0, 1, 2):
            return False
        counts = np.array_equal(heads - heads[0], np.arange(len(heads)))
        return counts and (len(heads) > 3 or not is_whole(self.values[1:WIDE]))

    def _names_ids(self, column: int) -> bool:
        named = self.header is not None and names_ids(self.header[column])
        return named and is_whole(self.values[:, column])

    def _names_times(self, column: int) -> bool:
        return self.header is not None and names_times(self.header[column])


def _is_summary(name: str, column: Numbers, value: float) -> bool:
    """To within rounding. The last of some steadily rising samples is close to their maximum."""
    column = column.astype(np.float64)
    slack = (0.002 if name in ("minimum", "maximum") else 0.02) * column.std()
    return bool(np.isclose(value, _SUMMARIES[name](column), rtol=1e-4, atol=slack))


def _stands_apart(name: str, others: Numbers, row: Numbers) -> bool:
    """Users with a weak path, or none, are all close to the mean and the median of channels."""
    summary = _SUMMARIES[name](others.astype(np.float64), axis=0)
    nearest = np.linalg.norm(others - summary, axis=1).min()
    return bool(row.any() and np.linalg.norm(row - summary) < nearest / 4)
