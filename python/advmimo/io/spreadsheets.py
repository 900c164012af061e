"""A table of numbers in CSV, as spreadsheets and people save it."""

import cmath
import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from advmimo.errors import InputError
from advmimo.io.cells import decimal_mark, is_missing, is_remark, numbers_in

MAX_BYTES = 2**30
# Not a spreadsheet's error value, such as #N/A or #DIV/0!.
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?])")
# A comma separates only where nothing else does, because it is also a decimal mark.
_SEPARATORS = (";", "\t", "|", ",", " ")
_LINES_SAMPLED = 50
_ROW_NUMBERS = ("", "index", "id", "drop", "sample")


class Table(NamedTuple):
    values: NDArray[Any]
    """`[row, column]`, float64 or complex128. A list in a cell takes a column for each number."""
    header: list[str] | None
    lines: Sequence[int]
    """Each row's line in the file, from 1."""


class _Row(NamedTuple):
    line: int
    cells: list[str]
    is_comment: bool

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    @property
    def filled(self) -> range:
        places = [at for at, cell in enumerate(self.cells) if cell]
        return range(places[0], places[-1] + 1)


class Sheet:
    """Where a file's table lies: below titles, comments and units, and between empty rows.

    Its rows are mostly numbers, unless it may have `any_columns`: one alone, or names.
    """

    def __init__(self, path: Path, *, any_columns: bool = False) -> None:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"it is larger than the limit of {MAX_BYTES:,} bytes")
        self._lines = lines = path.read_text("utf-8-sig", errors="replace").split("\n")
        self._separator = max(_SEPARATORS, key=lambda each: _fit(lines, each))
        above = []
        for first in _rows(lines, self._separator):
            if _is_data(first) and not first.is_comment:
                break
            above.append(first)
        else:
            raise InputError("it holds no row of numbers (two or more), when read as UTF-8 text")
        self._first = first.line
        self.sample = list(islice(self._body(), _LINES_SAMPLED))
        span = Counter(row.filled for row in self.sample).most_common(1)[0][0]
        self._spoilt = [row for row in above if _is_spoilt_data(row, span)]
        header = _header([row for row in above if row not in self._spoilt], self.sample, span)
        if header:
            span = range(min(span.start, header.filled.start), max(span.stop, header.filled.stop))
        self.header, self.span = header, span

    def rows(self) -> Iterator[_Row]:
        span = self.span
        for row in chain(self._spoilt, self._body()):
            if any(row.cells[: span.start]) or any(row.cells[span.stop :]):
                raise InputError(
                    f"row {row.line} has more cells than the {len(span)} of the others"
                )
            yield row

    def usual_width(self, column: int) -> int:
        """How many numbers a cell of this column holds."""
        widths = Counter(filter(None, (len(numbers_in(row.cell(column))) for row in self.sample)))
        return max(widths, key=widths.__getitem__, default=1)

    def _body(self) -> Iterator[_Row]:
        rows = _rows(self._lines, self._separator)
        return (row for row in rows if row.line >= self._first and not row.is_comment)


def read_csv(path: Path) -> Table:
    """All its numbers. Columns of remarks and of row numbers are passed over."""
    sheet = Sheet(path)
    header = sheet.header
    used = [at for at in sheet.span if not header or not _holds_remarks(sheet.sample, at)]
    if header and header.cell(used[0]).lower() in _ROW_NUMBERS:
        used = used[1:]
    widths = {column: sheet.usual_width(column) for column in used}
    values, lines = read_numbers(sheet, widths)
    return Table(values, _names(header, widths) if header else None, lines)


def _rows(lines: list[str], separator: str) -> Iterator[_Row]:
    """Those that hold something."""
    for number, line in enumerate(lines, start=1):
        comment = _COMMENT.match(line)
        line = line[bool(comment) :].replace("\N{MINUS SIGN}", "-")
        if separator == " ":
            cells = [cell.strip('"') for cell in line.split()]
        else:
            reader = csv.reader([line], delimiter=separator, skipinitialspace=True)
            cells = [cell.strip() for cell in next(reader, [])]
        if any(cells):
            yield _Row(number, cells, bool(comment))


def _fit(lines: list[str], separator: str) -> int:
    """How many of the first rows this separator makes into numbers."""
    return sum(map(_is_data, islice(_rows(lines[:2000], separator), _LINES_SAMPLED)))


def _is_data(row: _Row) -> bool:
    counts = {at: len(numbers_in(cell)) for at, cell in enumerate(row.cells) if cell}
    numeric = [row.cells[at] for at, count in counts.items() if count]
    # pandas heads unnamed columns 0, 1, 2 and so on.
    counting = len(numeric) > 3 and numeric == [str(index) for index in range(len(numeric))]
    return sum(counts.values()) > max(len(counts) - len(numeric), 1) and not counting


def _is_spoilt_data(row: _Row, span: range) -> bool:
    """Of a row above the first that is mostly numbers: whether it is no title, but a sample."""
    if row.is_comment or len(row.cells) < span.stop:
        return False
    cells = [row.cell(column) for column in span]
    has_fraction = any(numbers_in(cell) and decimal_mark(cell) for cell in cells)
    return (has_fraction or any(map(is_missing, cells))) and not any(map(is_remark, cells))


def _header(above: Sequence[_Row], sample: Sequence[_Row], span: range) -> _Row | None:
    """The row that tells the most columns apart, which one of units or of groups does not."""
    # A column of row numbers often has no name. A comment is a header only if it fits exactly.
    rows = [
        row
        for row in above
        if sum(map(bool, row.cells)) >= max(len(span) - 1, 2)
        and not (row.is_comment and (_is_data(row) or row.filled.stop > span.stop))
    ]
    if not rows:
        return None
    header = max(
        rows, key=lambda row: (not row.is_comment, len({row.cell(at) for at in span}), row.line)
    )
    # R's write.table leaves out the empty cell above its row names.
    has_row_names = all(row.cell(0).isdigit() or is_remark(row.cell(0)) for row in sample)
    if len(header.cells) == span.stop - 1 and header.cells[0] and has_row_names:
        return header._replace(cells=["", *header.cells])
    return header


def _holds_remarks(sample: Sequence[_Row], column: int) -> bool:
    cells = [row.cell(column) for row in sample]
    return any(map(is_remark, cells)) and not any(map(numbers_in, cells))


def _names(header: _Row, widths: dict[int, int]) -> list[str]:
    return [
        header.cell(column) + f"[{index}]" * (width > 1)
        for column, width in widths.items()
        for index in range(width)
    ]


def read_numbers(sheet: Sheet, widths: dict[int, int]) -> tuple[NDArray[Any], list[int]]:
    """`widths` has the count of numbers in a cell, for each column that is read."""
    parts: list[NDArray[Any]] = []
    lines, marks = [], set()
    for row in sheet.rows():
        values: list[complex] = []
        for column, width in widths.items():
            cell = row.cell(column)
            numbers = numbers_in(cell)
            if len(numbers) != width or not all(map(cmath.isfinite, numbers)):
                problem = _problem(cell, numbers, width)
                raise InputError(f"row {row.line}, column {column + 1}: {problem}")
            marks.add(decimal_mark(cell))
            values += numbers
        parts.append(np.array(values))
        lines.append(row.line)
    if {".", ","} <= marks or ("?" in marks and "," not in marks):
        raise InputError("a comma could be a decimal mark or group thousands; save plain numbers")
    return np.stack(parts), lines


def _problem(cell: str, numbers: Sequence[complex], width: int) -> str:
    if not cell:
        return "the cell is empty"
    if numbers and len(numbers) != width:
        return f"it holds {len(numbers)} numbers, where the other rows hold {width}"
    return f"{cell[:40]!r} is not a finite number"
