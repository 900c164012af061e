"""A table of numbers in CSV, as spreadsheets and people save it."""

import csv
import math
import re
from array import array
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from advmimo.errors import InputError

MAX_BYTES = 2**30
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?|[-+]?(nan|inf)", re.IGNORECASE)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
# Not a spreadsheet's error value, such as #N/A or #DIV/0!.
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?])")
# A comma separates only where nothing else does, because it is also a decimal mark.
_SEPARATORS = (";", "\t", "|", ",", " ")
_LINES_SAMPLED = 50
_ROW_NUMBERS = ("", "index", "id", "drop", "sample")


def read_csv(path: Path) -> tuple[NDArray[Any], list[str] | None]:
    """The numbers, and the row above them if it names their columns.

    Titles, comments, empty rows, remarks and row numbers are passed over.
    """
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"it is larger than the limit of {MAX_BYTES:,} bytes")
    lines = path.read_text("utf-8-sig", errors="replace").splitlines()
    separator = max(_SEPARATORS, key=lambda each: _fit(lines, each))
    rows = _rows(lines, separator)
    header: list[str] = []
    for number, cells, is_comment in rows:  # noqa: B007
        if _is_data(cells) and not is_comment:
            break
        header = header if is_comment and (header or _is_data(cells)) else cells
    else:
        raise InputError("it holds no row of numbers, when read as UTF-8 text")
    body = chain([(number, cells)], ((at, row) for at, row, comment in rows if not comment))
    sample = list(islice(body, _LINES_SAMPLED))
    span, header = _span([cells for _, cells in sample], header)
    # A named column with text all the way down is a remark, not a damaged number.
    used = [
        column
        for column in span
        if not header or not all(_is_text(_cell(cells, column)) for _, cells in sample)
    ]
    if header and _cell(header, used[0]).lower() in _ROW_NUMBERS:
        used = used[1:]
    values, marks = array("d"), set()
    for number, cells in chain(sample, body):
        if any(cells[: span.start]) or any(cells[span.stop :]):
            raise InputError(f"row {number} has more cells than the {len(span)} of the others")
        for column in used:
            cell = _cell(cells, column)
            value = float(cell.replace(",", ".")) if _NUMBER.fullmatch(cell) else math.nan
            if not math.isfinite(value):
                problem = f"{cell!r} is not a finite number" if cell else "the cell is empty"
                raise InputError(f"row {number}, column {column + 1}: {problem}")
            marks.add(
                "." if "." in cell else "?" if _GROUPED.fullmatch(cell) else "," * ("," in cell)
            )
            values.append(value)
    if {".", ","} <= marks or ("?" in marks and "," not in marks):
        raise InputError("a comma could be a decimal mark or group thousands; save plain numbers")
    names = [_cell(header, column) for column in used] if header else None
    return np.frombuffer(values).reshape(-1, len(used)).copy(), names


def _rows(lines: list[str], separator: str) -> Iterator[tuple[int, list[str], bool]]:
    """Those that hold something: the number in the file, the cells, and whether it is a comment."""
    for number, line in enumerate(lines, start=1):
        comment = _COMMENT.match(line)
        line = line[bool(comment) :].replace("\N{MINUS SIGN}", "-")
        if separator == " ":
            cells = line.split()
        else:
            reader = csv.reader([line], delimiter=separator, skipinitialspace=True)
            cells = [cell.strip() for cell in next(reader, [])]
        if any(cells):
            yield number, cells, bool(comment)


def _span(sample: list[list[str]], above: list[str]) -> tuple[range, list[str]]:
    """The columns that most rows fill, and the row `above` if it names them."""

    def filled(cells: list[str]) -> range:
        places = [at for at, cell in enumerate(cells) if cell]
        return range(places[0], places[-1] + 1)

    span = Counter(map(filled, sample)).most_common(1)[0][0]
    # A column of row numbers often has no name.
    if sum(map(bool, above)) < max(len(span) - 1, 2):
        return span, []
    return range(min(span.start, filled(above).start), max(span.stop, filled(above).stop)), above


def _cell(cells: list[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def _is_text(cell: str) -> bool:
    return bool(cell) and not _NUMBER.fullmatch(cell)


def _is_data(cells: list[str]) -> bool:
    numbers = [cell for cell in cells if _NUMBER.fullmatch(cell)]
    # pandas heads unnamed columns 0, 1, 2 and so on.
    counting = len(numbers) > 3 and numbers == [str(index) for index in range(len(numbers))]
    return len(numbers) > 1 and 2 * len(numbers) > sum(map(bool, cells)) and not counting


def _fit(lines: list[str], separator: str) -> int:
    """How many of the first rows this separator makes into numbers."""
    rows = islice(_rows(lines[:2000], separator), _LINES_SAMPLED)
    return sum(_is_data(cells) for _, cells, _ in rows)
