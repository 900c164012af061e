"""The numbers of a CSV file: all of them, or those of some columns."""

import cmath
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from advmimo.errors import InputError
from advmimo.io.columns import check_in_order
from advmimo.io.csv.cells import decimal_mark, is_remark, numbers_in, plain_numbers
from advmimo.io.csv.sheet import Row, Sheet

_ROW_NUMBERS = ("", "index", "id", "drop", "sample")


class Table(NamedTuple):
    values: NDArray[Any]
    """`[row, column]`, float64 or complex128. A list in a cell takes a column for each number."""
    header: list[str] | None
    lines: Sequence[int]
    """Each row's line in the file, from 1."""


def read_csv(path: Path) -> Table:
    """All its numbers. Columns of remarks and of row numbers are passed over."""
    sheet = Sheet(path)
    header = sheet.header
    used = [at for at in sheet.span if not header or not _holds_remarks(sheet.sample, at)]
    if header and header.cell(used[0]).lower() in _ROW_NUMBERS:
        used = used[1:]
    if header and used:
        check_in_order({at: header.cell(at) for at in used}, str(path))
    widths = {column: sheet.usual_width(column) for column in used}
    values, lines = read_numbers(sheet, widths)
    return Table(values, _names(header, widths) if header else None, lines)


def _holds_remarks(sample: Sequence[Row], column: int) -> bool:
    cells = [row.cell(column) for row in sample]
    return any(map(is_remark, cells)) and not any(map(numbers_in, cells))


def _names(header: Row, widths: dict[int, int]) -> list[str]:
    return [
        header.cell(column) + f"[{index}]" * (width > 1)
        for column, width in widths.items()
        for index in range(width)
    ]


def read_numbers(sheet: Sheet, widths: dict[int, int]) -> tuple[NDArray[Any], list[int]]:
    """`widths` has the count of numbers in a cell, for each column that is read."""
    parts: list[NDArray[Any]] = []
    lines, marks = [], set()
    has_lists = max(widths.values(), default=1) > 1
    for row in sheet.rows():
        lines.append(row.line)
        cells = [row.cell(column) for column in widths]
        if not has_lists and (plain := plain_numbers(cells)) is not None:
            marks.add("." * ("." in "".join(cells)))
            parts.append(np.array(plain))
            continue
        values: list[complex] = []
        for cell, (column, width) in zip(cells, widths.items(), strict=True):
            numbers = numbers_in(cell)
            if len(numbers) != width or not all(map(cmath.isfinite, numbers)):
                problem = _problem(cell, numbers, width)
                raise InputError(f"row {row.line}, column {column + 1}: {problem}")
            marks.add(decimal_mark(cell))
            values += numbers
        parts.append(np.array(values))
    if {".", ","} <= marks or ("?" in marks and "," not in marks):
        raise InputError("a comma could be a decimal mark or group thousands; save plain numbers")
    return np.stack(parts), lines


def _problem(cell: str, numbers: Sequence[complex], width: int) -> str:
    if not cell:
        return "the cell is empty"
    if numbers and len(numbers) != width:
        return f"it holds {len(numbers)} numbers, where the other rows hold {width}"
    return f"{cell[:40]!r} is not a finite number"
