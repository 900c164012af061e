"""An array of samples, of which only the rows that are asked for are read."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from advmimo.errors import InputError
from advmimo.io.limits import MAX_BYTES

Rows = NDArray[np.int64]
BLOCK_BYTES = 2**25
"""About how much of a file is in memory at once, beside what was asked for."""


class Storage(Protocol):
    """Values, with their axes in the order in which they are kept."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def gather(self, rows: Rows, axis: int) -> NDArray[Any]:
        """As `numpy.take`; `rows` rise, and there is at least one."""


@dataclass(frozen=True, eq=False)
class InMemory:
    values: NDArray[Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    def gather(self, rows: Rows, axis: int) -> NDArray[Any]:
        return self.values[(slice(None),) * axis + (rows,)]


@dataclass(frozen=True, eq=False)
class Stored:
    """Samples along the first axis. It holds no file open, and can be sent to a worker."""

    name: str
    """For messages, as the user wrote it."""
    storage: Storage
    is_reversed: bool = False
    """Whether the user's program saw the axes in the opposite order, as MATLAB does."""
    header: Sequence[str] | None = None
    """The names of a table's columns."""
    lines: Sequence[int] | None = None
    """Each row's line in a text file."""
    ids: NDArray[Any] | None = None
    """A column that numbered a table's rows, and was left out."""
    _columns: Sequence[int] | None = None
    _turns: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        """As the user's program saw it. One chosen column is `[n]`."""
        shape = tuple(self.storage.shape[axis] for axis in self._axes)
        if self._columns is None:
            return shape
        return shape[:1] if len(self._columns) == 1 else (shape[0], len(self._columns))

    @property
    def dtype(self) -> np.dtype[Any]:
        """Of what `take` gives: in this machine's byte order, and `uint8` for booleans."""
        if self.is_text:
            return np.dtype(str)
        kept = self.storage.dtype
        return np.dtype(np.uint8) if kept.kind == "b" else kept.newbyteorder("=")

    @property
    def is_text(self) -> bool:
        """Whether it holds names, such as those of classes or drives."""
        return self.storage.dtype.kind in "SU"

    def __len__(self) -> int:
        return self.shape[0]

    def take(self, rows: Rows | slice) -> NDArray[Any]:
        """A copy of these samples, in this order: `[len(rows), *shape[1:]]`. It may hold NaN."""
        wanted = range(len(self))[rows] if isinstance(rows, slice) else rows
        size = len(wanted) * self._row_bytes
        if size > MAX_BYTES:
            raise InputError(
                f"{self.name}: {len(wanted):,} samples take {size:,} bytes, and the limit is "
                f"{MAX_BYTES:,}; ask for fewer with --samples"
            )
        if not len(wanted):
            return np.empty((0, *self.shape[1:]), self.dtype)
        if isinstance(wanted, range):
            wanted = np.arange(wanted.start, wanted.stop, wanted.step)
        rows = np.asarray(wanted).astype(np.int64, casting="same_kind")
        if rows.min() < 0 or rows.max() >= len(self):
            raise IndexError(f"{self.name} has {len(self)} samples")
        if (rows[1:] > rows[:-1]).all():
            return self._read(rows)
        rising, places = np.unique(rows, return_inverse=True)
        return self._read(rising)[places]

    def blocks(self) -> Iterator[NDArray[Any]]:
        """All samples in order, a few at a time, to go through more than memory holds."""
        step = max(BLOCK_BYTES // self._row_bytes, 1)
        return (self.take(slice(start, start + step)) for start in range(0, len(self), step))

    def row_name(self, index: int) -> str:
        if self.lines is None:
            return f"sample {index + 1:,} (counting from 1)"
        return f"row {self.lines[index]}"

    def samples_last(self) -> "Stored":
        """The same with the last axis as the samples; the other axes keep their order."""
        if len(self.shape) == 1:
            return self
        if self._columns is not None:
            return Stored(self.name, InMemory(self.take(slice(None)).T))
        return replace(self, header=None, lines=None, ids=None, _turns=self._turns + 1)

    def of_columns(self, columns: Sequence[int]) -> "Stored":
        """Of an array with two axes, counting from 0."""
        kept = self._columns or range(self.shape[1])
        header = self.header and [self.header[at] for at in columns]
        return replace(self, header=header, _columns=[kept[at] for at in columns])

    @property
    def _axes(self) -> list[int]:
        axes = list(range(len(self.storage.shape)))[:: -1 if self.is_reversed else 1]
        return [axes[(at - self._turns) % len(axes)] for at in range(len(axes))]

    @property
    def _row_bytes(self) -> int:
        count = math.prod(self.storage.shape[axis] for axis in self._axes[1:])
        return max(count * self.storage.dtype.itemsize, 1)

    def _read(self, rows: Rows) -> NDArray[Any]:
        values = self.storage.gather(rows, self._axes[0]).transpose(self._axes)
        if self._columns is not None:
            values = values[:, self._columns].reshape(len(rows), *self.shape[1:])
        if not self.is_text:
            return np.ascontiguousarray(values, self.dtype)
        if values.dtype.kind == "S":
            values = np.char.decode(values, "utf-8", "backslashreplace")
        # MATLAB and Fortran pad names with spaces.
        return np.char.strip(values)
