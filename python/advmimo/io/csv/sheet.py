"""Where the table lies in a CSV file, as spreadsheets and people save it."""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice, pairwise, takewhile
from pathlib import Path
from typing import NamedTuple

from advmimo.errors import InputError
from advmimo.io.csv.cells import (
    decimal_mark,
    is_missing,
    is_remark,
    numbers_in,
    spelling,
    unwrapped,
)

MAX_BYTES = 2**30
# Not a spreadsheet's error value, such as #N/A or #DIV/0!.
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?])")
_NUMBERED_NAME = re.compile(r"^#\d+(?= *[;,\t|]| +[-+.\d]|\s*$)")
_STARTS_AS_NUMBER = re.compile(r'\s*"?[-+(\[]*\.?\d')
# A comma separates only where nothing else does, because it is also a decimal mark.
_SEPARATORS = (";", "\t", "|", ",", " ")
_LINES_SAMPLED = 50
# A line that tells Excel the separator, and the fence round a table that was copied from a page.
_NO_ROW = re.compile(r"sep=.$|```\w*$")
_FRACTION = re.compile(r"[-+(]?\d+[.,]\d+[-)]?")
_TWO_HALVES = re.compile(r"\d+[;\t|] ?[-+]?\d[\d.]*")


class Row(NamedTuple):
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
    """A table below titles, comments and units, and between empty rows.

    Its rows are mostly numbers, unless it may have `any_columns`: one alone, or names.
    """

    def __init__(self, path: Path, *, any_columns: bool = False) -> None:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"it is larger than the limit of {MAX_BYTES:,} bytes")
        lines = unwrapped(path.read_text("utf-8-sig", errors="replace")).split("\n")
        self._lines = lines = _with_numbered_names(lines)
        if "\0" in lines[0]:
            raise InputError("it is not UTF-8 text; save it as CSV UTF-8")
        self.separator = _separator_of_numbers(lines)
        is_sample: Callable[[Row], bool] = _is_data
        if any_columns and not _is_typical(_is_data, lines, self.separator):
            self.separator = _separator_of_names(lines, path.suffix.lower() == ".txt")
            is_sample = _sample_test(lines, self.separator)
        above = list(takewhile(lambda row: row.is_comment or not is_sample(row), self._all_rows()))
        self._last_above = above[-1].line if above else 0
        self.sample = list(islice(self._body(), _LINES_SAMPLED))
        if not self.sample:
            wanted = "samples" if any_columns else "numbers (two or more)"
            raise InputError(f"it holds no row of {wanted}, when read as UTF-8 text")
        if any_columns and _numbers_columns(self.sample):
            above.append(self.sample.pop(0))
            self._last_above = above[-1].line
        span = Counter(row.filled for row in self.sample).most_common(1)[0][0]
        self._spoilt = [row for row in above if _is_spoilt_data(row, self.sample, span)]
        if above and above[-1] not in self._spoilt and _is_mistyped(above[-1], self.sample[0]):
            self._spoilt.append(above[-1])
        header = _header([row for row in above if row not in self._spoilt], self.sample, span)
        if header:
            span = range(min(span.start, header.filled.start), max(span.stop, header.filled.stop))
        self.header, self.span = header, span
        self._check_comments()

    def rows(self) -> Iterator[Row]:
        span = self.span
        for row in chain(self._spoilt, self._body()):
            if any(row.cells[: span.start]) or any(row.cells[span.stop :]):
                raise InputError(
                    f"row {row.line} has more cells than the {len(span)} of the others"
                )
            yield row

    def last_rows(self, count: int) -> list[Row]:
        start = max(len(self._lines) - _LINES_SAMPLED, self._last_above)
        return list(self._body(start))[-count:]

    def usual_width(self, column: int) -> int:
        """How many numbers a cell of this column holds."""
        widths = Counter(filter(None, (len(numbers_in(row.cell(column))) for row in self.sample)))
        return max(widths, key=widths.__getitem__, default=1)

    def _check_comments(self) -> None:
        """Where rows begin with names, # may begin a name as well as switch a row off."""
        if any(numbers_in(row.cell(0)) or not row.cell(0) for row in self.sample):
            return
        first = self.sample[0]
        numeric = [at for at, cell in enumerate(first.cells) if numbers_in(cell)]
        marked = [line if re.match(r"#[^\s#]", line) else "" for line in self._lines]
        for row in _rows(marked, self.separator) if any(marked) else ():
            is_alike = len(row.cells) == len(first.cells) and (numeric or row.line > first.line)
            is_sample = is_alike and all(numbers_in(row.cell(at)) for at in numeric)
            if is_sample and row.is_comment and row != self.header:
                raise InputError(
                    f"row {row.line} could be a sample or a comment; remove it, or put "
                    f"{'#' + row.cells[0][:40]!r} in double quotes"
                )

    def _all_rows(self) -> Iterator[Row]:
        return _rows(self._lines, self.separator)

    def _body(self, start: int = 0) -> Iterator[Row]:
        rows = _rows(self._lines, self.separator, start or self._last_above)
        return (row for row in rows if not row.is_comment)


def _with_numbered_names(lines: list[str]) -> list[str]:
    """With quotes round a first cell such as #1, unless it switches off a row of numbers."""
    if not any(map(_NUMBERED_NAME.match, lines)):
        return lines
    plain = (line for line in lines if line.strip() and not line.startswith("#"))
    first = list(islice(plain, _LINES_SAMPLED))
    if any(map(_STARTS_AS_NUMBER.match, first[len(first) // 2 :])):
        return lines
    return [_NUMBERED_NAME.sub(r'"\g<0>"', line) for line in lines]


def _rows(lines: list[str], separator: str, start: int = 0) -> Iterator[Row]:
    """Those that hold something."""
    for number, line in enumerate(islice(lines, start, None), start=start + 1):
        comment = _COMMENT.match(line)
        line = line[bool(comment) :].replace("\N{MINUS SIGN}", "-")
        if separator == " ":
            cells = [cell.strip('"') for cell in line.split()]
        else:
            reader = csv.reader([line], delimiter=separator, skipinitialspace=True)
            cells = [cell.strip() for cell in next(reader, [])]
        if any(cells) and not _NO_ROW.match(line):
            yield Row(number, cells, bool(comment))


def _separator_of_numbers(lines: list[str]) -> str:
    # Split at its decimal commas, 1,5;2,5 would be two numbers with a remark between them.
    is_split = _is_typical(lambda row: any(map(_TWO_HALVES.fullmatch, row.cells)), lines, ",")
    marks = [each for each in _SEPARATORS if each != "," or not is_split]
    return max(marks, key=lambda each: _fit(lines, each))


def _fit(lines: list[str], separator: str) -> int:
    """How many of the first rows this separator makes into numbers."""
    return sum(map(_is_data, islice(_rows(lines[:2000], separator), _LINES_SAMPLED)))


def _is_data(row: Row) -> bool:
    counts = {at: len(numbers_in(cell)) for at, cell in enumerate(row.cells) if cell}
    numeric = [row.cells[at] for at, count in counts.items() if count]
    # pandas heads unnamed columns 0, 1, 2 and so on.
    counting = len(numeric) > 3 and numeric == [str(index) for index in range(len(numeric))]
    return sum(counts.values()) > max(len(counts) - len(numeric), 1) and not counting


def _typical_rows(lines: list[str], separator: str) -> list[Row]:
    """The later half of the first rows, which is clear of titles."""
    rows = (row for row in _rows(lines, separator) if not row.is_comment)
    first = list(islice(rows, _LINES_SAMPLED))
    return first[len(first) // 2 :]


def _is_typical(test: Callable[[Row], bool], lines: list[str], separator: str) -> bool:
    rows = _typical_rows(lines, separator)
    return 2 * sum(map(test, rows)) > len(rows)


def _separator_of_names(lines: list[str], may_be_space: bool) -> str:
    """Of a table that is not mostly numbers. For a single column any other one will do."""
    marks = _SEPARATORS if may_be_space else _SEPARATORS[:-1]
    splitting = (each for each in marks if _is_typical(lambda row: len(row.cells) > 1, lines, each))
    return next(splitting, _SEPARATORS[0])


def _sample_test(lines: list[str], separator: str) -> Callable[[Row], bool]:
    """What tells the first sample from a header, in a table that is not mostly numbers."""
    typical = _typical_rows(lines, separator)
    counts = Counter(at for row in typical for at, cell in enumerate(row.cells) if numbers_in(cell))
    if numeric := [at for at, count in counts.items() if 2 * count > len(typical)]:
        return lambda row: any(numbers_in(row.cell(at)) for at in numeric)
    # Among names alone, a header is known by not coming again, and a title by a gap below it.
    rows = [row for row in _rows(lines, separator) if not row.is_comment]
    uses = Counter(place for row in rows for place in enumerate(map(spelling, row.cells)))

    def recurs(row: Row) -> bool:
        return any(uses[at, spelling(cell)] > 1 for at, cell in enumerate(row.cells) if cell)

    full = [row for row in rows if len(row.filled) >= len(typical[-1].filled)]
    top = list(takewhile(lambda row: not recurs(row), full[:_LINES_SAMPLED]))
    below_gaps = [row for before, row in pairwise(top) if row.line > before.line + 1]
    header_line = [*top[:1], *below_gaps[:1]][-1].line if top else 0
    return lambda row: row.line > header_line and row.line >= full[0].line


def _numbers_columns(sample: Sequence[Row]) -> bool:
    """Whether the first row is a header of 0, 1, 2 or 1, 2, 3, and not a sample."""
    heads = {at: cell for at, cell in enumerate(sample[0].cells) if numbers_in(cell)}
    counts = list(heads.values()) in (
        [str(first + at) for at in range(len(heads))] for first in (0, 1)
    )
    below = [row.cell(at) for row in sample[1:] for at in heads]
    if not counts or not below:
        return False
    has_corner = not sample[0].cell(0) and all(row.cell(0) for row in sample[1:])
    return len(heads) > 3 or has_corner or (len(heads) > 1 and all(map(decimal_mark, below)))


def _is_spoilt_data(row: Row, sample: Sequence[Row], span: range) -> bool:
    """Of a row above the first that is mostly numbers: whether it is no title, but a sample."""
    if row.is_comment or len(row.cells) < span.stop:
        return False
    cells = [row.cell(column) for column in span]
    names = [at for at in span if is_remark(row.cell(at))]
    others = [each for each in sample if each.cells != row.cells]
    if names and all(any(each.cell(at) == row.cell(at) for each in others) for at in names):
        return True
    has_fraction = any(numbers_in(cell) and decimal_mark(cell) for cell in cells)
    return (has_fraction or any(map(is_missing, cells))) and not any(map(is_remark, cells))


def _is_mistyped(row: Row, first: Row) -> bool:
    """Of the row just above the first sample: it has a fraction, as no header or unit does."""
    if row.is_comment or row.line + 1 < first.line or len(row.cells) != len(first.cells):
        return False
    below = [cell for at, cell in enumerate(row.cells) if numbers_in(first.cell(at))]
    # Among several columns, "f 2.4" is a name.
    endings = [cell.rpartition(" ")[2] for cell in below] if len(below) == 1 else below
    return any(_FRACTION.fullmatch(unicodedata.normalize("NFKC", cell)) for cell in endings)


def _header(above: Sequence[Row], sample: Sequence[Row], span: range) -> Row | None:
    """The row that tells the most columns apart, which one of units or of groups does not."""
    # A column of row numbers often has no name. A comment is a header only if it fits exactly.
    rows = [
        row
        for row in above
        if (sum(map(bool, row.cells)) >= max(len(span) - 1, 2) or _heads_one(row, span))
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


def _heads_one(row: Row, span: range) -> bool:
    """A single column, perhaps after one of row numbers."""
    return len(span) <= 2 and row.filled == span[-1:]
