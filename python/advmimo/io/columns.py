"""A table's columns: those that the user named, or those that a whole table stands for."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from advmimo.errors import InputError
from advmimo.io.limits import check_name_length
from advmimo.io.sources import listed, places_of
from advmimo.io.stored import InMemory, Stored

# A beam's index is a measurement, as a time of arrival is.
_NUMBERING = re.compile(
    r"|#|n|unnamed(:? \d+)?|level \d+|(user|ue|row|sample|drop|record|frame|scene|seq)(s| ?id)?"
    r"|(?!.*beam)(.* )?(id|uid|idx|index|no|nr|num|number)"
)
_TIMES = re.compile(
    r"date( ?time)?|time ?stamp.*|time( ?[(\[]?(s|ms|secs?|seconds|utc|unix|step)[)\]]?)?"
)
_REMARKS = re.compile(r"(remark|note|comment)s?")
_NUMBERED = re.compile(r"(.*?)([0-9]{1,6})(\D*)")
_LABELS = re.compile(r"(class|label|target|category)(s|es| (id|idx|index|no|nr|num|number))?")
WIDE = 8
"""Among this many columns or more, one that looks unlike the rest is no coordinate."""


class Columns(Protocol):
    @property
    def header(self) -> Sequence[str] | None:
        """A name for each place from 0, which may be empty."""

    @property
    def places(self) -> Sequence[int]:
        """Of the columns, from 0."""

    @property
    def lines(self) -> Sequence[int] | None: ...

    def holds_text(self, place: int) -> bool: ...

    def read(self, places: Sequence[int]) -> list[NDArray[Any]]:
        """Each is `[row]`, or `[row, ...]` if its cells hold lists."""


class NamedArrays:
    """The columns of a data frame, or the fields of an array."""

    lines = None

    def __init__(self, header: Sequence[str], arrays: Sequence[NDArray[Any]]) -> None:
        self.header, self.places = header, range(len(header))
        self._arrays = arrays

    def holds_text(self, place: int) -> bool:
        return self.read([place])[0].dtype.kind not in "bfiuc"

    def read(self, places: Sequence[int]) -> list[NDArray[Any]]:
        return [plain(self._arrays[at], f"column {self.header[at]!r}") for at in places]


def plain(values: NDArray[Any], name: str) -> NDArray[Any]:
    """Text or numbers in place of Python's objects, as pandas and h5py hold text and lists."""
    if values.dtype.kind in "MmT":
        values = np.array([str(item) for item in values.flat]).reshape(values.shape)
    if values.dtype.kind != "O" or not values.size:
        return values
    items = [np.asarray(item) for item in values.flat]
    kinds = [(item.dtype.kind in "SU", item.shape) for item in items]
    for at, item in enumerate(items):
        if kinds[at] != kinds[0] or item.dtype.kind not in "bfiucSU":
            raise InputError(
                f"{name}: entry {at + 1:,} (counting from 1) is missing, or is not of the same "
                "kind and length as the first"
            )
    check_name_length(max(np.char.str_len(item).max() for item in items) if kinds[0][0] else 0)
    return np.array(items).reshape(*values.shape, *items[0].shape)


def stored_columns(table: Columns, typed: str, name: str, taken: Collection[int] = ()) -> Stored:
    """With none `typed`, all but those `taken`, row numbers, times and remarks."""
    ids = None
    if typed:
        places = choose_columns(typed, table.header, max(table.places, default=-1) + 1)
        columns = dict(zip(places, table.read(places), strict=True))
    else:
        columns, ids = _whole(table, name, taken)
    header, arrays = table.header, list(columns.values())
    texts = [at for at, array in columns.items() if array.dtype.kind in "SU"]
    if 0 < len(texts) < len(columns):
        raise InputError(
            f"column {_title(table, texts[0])} holds text, and others hold numbers; leave it out"
        )
    names = header and [
        header[at] + f"[{index}]" * (array.ndim > 1)
        for at, array in columns.items()
        for index in range(array[:1].size)
    ]
    values = arrays[0]
    if len(arrays) > 1:
        values = np.hstack([array.reshape(len(array), -1) for array in arrays])
    names = names if values.ndim < 3 else None
    return Stored(name, InMemory(values), header=names, lines=table.lines, ids=ids)


def choose_columns(typed: str, header: Sequence[str] | None, count: int) -> list[int]:
    """From 0, for names, numbers from 1 and ranges of either, with commas between them."""
    names = header or ()
    places: list[int] = []
    for item in [typed] if places_of(typed, names) else typed.split(","):
        ends = [item] if places_of(item, names) else [end.strip() for end in item.split("..", 1)]
        places += _range(ends[0], ends[-1], names, count)
    if len(set(places)) < len(places):
        raise InputError(f"{typed} names a column twice")
    return places


def _range(start: str, end: str, names: Sequence[str], count: int) -> Sequence[int]:
    """`p0..p63` is those 64 in the order of their numbers, wherever they stand."""
    # No column has the number 0, so a range from 0 is one of names.
    sign = "=" * (start == "0" and "0" in names)
    first, last = (_place(sign + each, names, count) for each in (start, end))
    low, high = (_NUMBERED.fullmatch(names[at] if names else "") for at in (first, last))
    is_named = all(re.fullmatch(r"#?\d+", sign + each) is None for each in (start, end))
    if is_named and low and high and low.group(1, 3) == high.group(1, 3):
        numbered = [
            (int(match[2]), at)
            for at, match in enumerate(map(_NUMBERED.fullmatch, names))
            if match and match.group(1, 3) == low.group(1, 3)
        ]
        places = [at for number, at in sorted(numbered) if int(low[2]) <= number <= int(high[2])]
    else:
        places = list(range(first, last + 1))
    if not places:
        raise InputError(f"column {end} comes before column {start}; turn {start}..{end} round")
    return places


def _place(typed: str, names: Sequence[str], count: int) -> int:
    named = places_of(typed, names) or places_of(typed.removeprefix("="), names)
    number = re.fullmatch(r"#?([0-9]{1,9})", typed)
    if number and 1 <= int(number[1]) <= count:
        if named and named != [int(number[1]) - 1]:
            raise InputError(
                f"{typed} is one column's number and another's name; write #{typed} for the "
                f"number, counting from 1, or ={typed} for the name"
            )
        return int(number[1]) - 1
    if len(named) > 1:
        numbers = listed([str(at + 1) for at in named])
        raise InputError(f"columns {numbers} are all headed {typed!r}; give the number of one")
    if not named:
        known = f"{listed([name for name in names if name])}; or " if any(names) else ""
        raise InputError(f"it has no column {typed!r}; choose from {known}1..{count}")
    return named[0]


def _whole(
    table: Columns, name: str, taken: Collection[int]
) -> tuple[dict[int, NDArray[Any]], NDArray[Any] | None]:
    """The columns by their places, and the rows' ids if a column has them."""
    header = table.header
    places = [at for at in table.places if at not in taken]
    places = [at for at in places if not (header and _names_an_aside(header[at]))] or places
    texts = [at for at in places if table.holds_text(at)]
    numeric = [at for at in places if at not in texts]
    columns = dict(zip(numeric, table.read(numeric), strict=True))
    ids = [at for at in numeric if header and _numbers_rows(header[at], columns[at])]
    edges = (numeric[0], numeric[-1]) if len(numeric) >= WIDE else ()
    ids += [at for at in edges if columns[at].ndim == 1 and is_counting(columns[at])]
    distinct = [at for at in ids if len(np.unique(columns[at])) == len(columns[at])]
    numbers = columns[distinct[0]].real if distinct else None
    # With little else in the table, a device's id that comes again may well be what is meant.
    dropped = ids if sum(columns[at][:1].size for at in numeric if at not in ids) > 1 else distinct
    if len(places) > 1:
        columns = {at: values for at, values in columns.items() if at not in dropped}
    if not columns and len(texts) == 1:
        return {texts[0]: table.read(texts)[0]}, numbers
    width = sum(values[:1].size for values in columns.values())
    labels = [at for at in columns if header and _LABELS.fullmatch(words_of(header[at]))]
    labels += [at for at in ids if at in columns]
    if not columns or (texts and width == 1) or (labels and len(columns) > 1):
        titles = [_title(table, at) for at in table.places]
        example = _title(table, (labels or texts or table.places)[-1])
        raise InputError(f"say which of its columns {listed(titles)}, as in {name}:{example}")
    if header and table.lines is not None:
        check_in_order({at: header[at] for at in columns}, name)
    return columns, numbers


def check_in_order(titles: Mapping[int, str], name: str) -> None:
    """Sorted as text, p10 comes before p2, and a model may have been trained on either order."""
    matches = [match for title in titles.values() if (match := _NUMBERED.fullmatch(title))]
    if len(matches) < len(titles) or len({match.group(1, 3) for match in matches}) > 1:
        return
    numbers = [int(match[2]) for match in matches]
    if numbers != sorted(numbers) and max(numbers) - min(numbers) == len(numbers) - 1:
        first, last = (matches[numbers.index(end(numbers))][0] for end in (min, max))
        raise InputError(
            f"its columns are not in the order of their numbers; write {name}:{first}..{last} for "
            f"that order, or {name}:{min(titles) + 1}..{max(titles) + 1} for the file's"
        )


def _numbers_rows(title: str, values: NDArray[Any]) -> bool:
    is_named = names_ids(title) and not _LABELS.fullmatch(words_of(title))
    return is_named and values.ndim == 1 and is_whole(values)


def _names_an_aside(title: str) -> bool:
    return names_times(title) or bool(_REMARKS.fullmatch(words_of(title)))


def _title(table: Columns, place: int) -> str:
    return (table.header[place] if table.header else "") or str(place + 1)


def names_ids(title: str) -> bool:
    return bool(_NUMBERING.fullmatch(words_of(title)))


def names_times(title: str) -> bool:
    return bool(_TIMES.fullmatch(words_of(title)))


def is_whole(values: NDArray[Any]) -> bool:
    return values.dtype.kind == "b" or bool((values == values.real.round()).all())


def is_counting(column: NDArray[Any]) -> bool:
    """Consecutive whole numbers, in any order."""
    return len(column) > 2 and is_whole(column) and bool((np.diff(np.sort(column.real)) == 1).all())


def words_of(name: str) -> str:
    """userID, User_Id and "user id." are all "user id"."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[-_.\s]+", " ", name).strip().lower()
