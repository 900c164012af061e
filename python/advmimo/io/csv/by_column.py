"""A CSV file whose columns are read by choice, be they numbers, lists or names."""

import re
import sys
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from advmimo.errors import InputError
from advmimo.io.csv.cells import is_missing, is_remark, numbers_in, spelling
from advmimo.io.csv.numbers import read_numbers
from advmimo.io.csv.sheet import Sheet
from advmimo.io.limits import check_name_length

_TRUTHS = {"false": 0, "true": 1}
_SUMMARY = re.compile(
    r"((grand |sub)?totals?|sum|mean|average|avg|median|min(imum)?|max(imum)?|std):?", re.IGNORECASE
)
_MOST_SUMMARY_ROWS = 6
_MAY_BE_DECIMAL = re.compile(r"[-+]?\d+(,\d+(e[-+]?\d+)?)?", re.IGNORECASE)


class TextTable:
    """What is wrong in a column only counts if that column is read."""

    def __init__(self, path: Path, *, by_number: bool) -> None:
        self._sheet = sheet = Sheet(path, any_columns=True)
        self.places = sheet.span
        self.header = sheet.header and [sheet.header.cell(at) for at in range(sheet.span.stop)]
        self.lines: Sequence[int] | None = None
        _check_no_summary(sheet)
        if not by_number and _may_be_decimals(sheet):
            raise InputError(
                f"its commas could be decimal marks, or lie between two columns; save it with "
                f"decimal points, or write {path.name}:1..2"
            )

    def holds_text(self, place: int) -> bool:
        """Not a column of numbers with units, or of empty cells, which must not be passed over."""
        cells = self._sampled(place)
        is_text = self._is_names(place) and any(map(is_remark, cells))
        return (is_text and not any(map(numbers_in, cells))) or _are_long_ids(cells)

    def read(self, places: Sequence[int]) -> list[NDArray[Any]]:
        columns = {}
        numeric = [at for at in places if not self._is_names(at) and not self._is_truths(at)]
        if numeric:
            widths = {at: self._sheet.usual_width(at) for at in numeric}
            values, self.lines = read_numbers(self._sheet, widths)
            parts = np.split(values, np.cumsum(list(widths.values()))[:-1], axis=1)
            columns = {at: _narrowed(part) for at, part in zip(numeric, parts, strict=True)}
        if others := [at for at in places if at not in columns]:
            columns |= self._read_names(others)
        return [columns[at] for at in places]

    def _read_names(self, places: Sequence[int]) -> dict[int, NDArray[Any]]:
        cells: dict[int, list[Any]] = {at: [] for at in places}
        truths, lines = set(filter(self._is_truths, places)), []
        for row in self._sheet.rows():
            lines.append(row.line)
            for at in places:
                cell = row.cell(at)
                if problem := _problem(cell, at in truths):
                    raise InputError(f"row {row.line}, column {at + 1}: {problem}")
                cells[at].append(_TRUTHS[cell.lower()] if at in truths else cell)
        self.lines = lines
        return {
            at: np.array(column if at in truths else _spelt_alike(column, lines))
            for at, column in cells.items()
        }

    def _sampled(self, place: int) -> list[str]:
        return [cell for row in self._sheet.sample if (cell := row.cell(place))]

    def _is_truths(self, place: int) -> bool:
        cells = self._sampled(place)
        return bool(cells) and all(cell.lower() in _TRUTHS for cell in cells)

    def _is_names(self, place: int) -> bool:
        """16QAM is a name, though it looks like a number with a unit."""
        cells = [cell for cell in self._sampled(place) if not _is_absent(cell)]
        numbers = sum(bool(numbers_in(cell)) or cell.startswith("[") for cell in cells)
        is_numeric = 2 * numbers >= len(cells) or (numbers and not any(map(is_remark, cells)))
        return (not is_numeric and not self._is_truths(place)) or _are_long_ids(cells)


def _check_no_summary(sheet: Sheet) -> None:
    last = sheet.last_rows(_MOST_SUMMARY_ROWS)
    for row in last:
        for at, cell in enumerate(row.cells):
            if _SUMMARY.fullmatch(cell) and sum(each.cell(at) == cell for each in sheet.rows()) < 2:
                raise InputError(f"row {row.line} is no sample, but marked {cell!r}; remove it")


def _may_be_decimals(sheet: Sheet) -> bool:
    if sheet.separator != "," or (sheet.header and len(sheet.header.cells) > 1):
        return False
    lines = [",".join(row.cells) for row in sheet.sample]
    has_pairs = any(len(row.cells) == 2 for row in sheet.sample)
    return has_pairs and all(map(_MAY_BE_DECIMAL.fullmatch, lines))


def _spelt_alike(names: Sequence[str], lines: Sequence[int]) -> list[str]:
    """A slip of the keyboard would make a class of its own."""
    names = [unicodedata.normalize("NFC", name) for name in names]
    check_name_length(max(map(len, names)))
    known: dict[str, str] = {}
    for name in dict.fromkeys(names):
        other = known.setdefault(spelling(name), name)
        if other != name and len(name) > 1:
            raise InputError(
                f"row {lines[names.index(name)]} has {name!r}, and row "
                f"{lines[names.index(other)]} has {other!r}; spell them alike"
            )
    return names


def _are_long_ids(cells: Sequence[str]) -> bool:
    """As floats, whole numbers of more digits would merge."""
    return all(map(str.isdigit, cells)) and max(map(len, cells), default=0) > sys.float_info.dig


def _is_absent(cell: str) -> bool:
    """`none` can be a class, as that of no jammer."""
    return cell.lower() == "nan" or (is_missing(cell) and cell.lower() != "none")


def _problem(cell: str, is_truth: bool) -> str | None:
    if not cell:
        return "the cell is empty"
    if is_truth and cell.lower() not in _TRUTHS:
        return f"{cell[:40]!r} is neither true nor false"
    if "\N{REPLACEMENT CHARACTER}" in cell:
        return "the name is not in UTF-8; save the file as CSV UTF-8"
    if any(unicodedata.category(letter) == "Cc" for letter in cell):
        return f"{cell[:40]!r} holds a control character"
    return f"{cell!r} stands for a missing value" if _is_absent(cell) else None


def _narrowed(cells: NDArray[Any]) -> NDArray[Any]:
    """`[row, number]` of one column: real or whole if all are, and `[row]` unless it has lists."""
    if np.iscomplexobj(cells) and not cells.imag.any():
        cells = cells.real
    if not np.iscomplexobj(cells) and ((cells == cells.round()) & (abs(cells) < 2**53)).all():
        cells = cells.astype(np.int64)
    return cells[:, 0] if cells.shape[1] == 1 else cells
