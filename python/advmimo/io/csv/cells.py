"""What one cell of a CSV file holds: a number, a complex number, a list of numbers, or text."""

import math
import re
import unicodedata
from collections.abc import Sequence

_UNSIGNED = r"(?:\d+[.,]?\d*|[.,]\d+)(?:e[-+]?\d+)?"
_POINTED = _UNSIGNED.replace("[.,]", r"\.")
_REAL = re.compile(rf"[-+]?(?:{_UNSIGNED}|nan|inf)", re.IGNORECASE)
# As MATLAB writes it, or Python within brackets.
_COMPLEX = re.compile(rf"\(?((?:[-+]?{_POINTED} ?[-+] ?|[-+]?){_POINTED})[ij]\)?", re.IGNORECASE)
# As pandas writes a column of lists, tuples or arrays.
_LIST = re.compile(r"\[(.+)\]|\((.+,.*)\)")
# From a quoted list to the end of its row, with any further lists.
_WRAPPED = re.compile(r'(?:"\[[^"]*+(?<=\])"(?:[^"\n]|"(?!\[))*+)+')
_MISSING = re.compile(r"n/?a|null|none|#N/A|#[A-Z/0]+[!?]", re.IGNORECASE)
_WITH_UNIT = rf"{_UNSIGNED} ?[a-z/µ°%]{{1,5}}"
_IN_THOUSANDS = r"\d{1,3}(?:[ ,.'\xa0]\d{3})+(?:[.,]\d+)?"
_AS_ACCOUNTANTS_DO = rf"\({_UNSIGNED}\)|{_UNSIGNED}-"
_NEARLY_NUMERIC = re.compile(
    rf"[-+]?(?:{_WITH_UNIT}|{_IN_THOUSANDS})|{_AS_ACCOUNTANTS_DO}|\[.*\d.*", re.IGNORECASE
)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def numbers_in(cell: str) -> list[float] | list[complex]:
    """Empty for text."""
    if _REAL.fullmatch(cell):
        return [float(cell.replace(",", "."))]
    if match := _COMPLEX.fullmatch(cell):
        return [complex(match[1].replace(" ", "") + "j")]
    if match := _LIST.fullmatch(cell):
        inner = (match[1] or match[2]).replace("[", " ").replace("]", " ")
        items = inner.replace(",", " ").split()
        if all(_REAL.fullmatch(item) for item in items):
            return [float(item) for item in items]
        # Only between commas, since NumPy prints spaces within a complex number.
        parts = [_COMPLEX.fullmatch(item.strip()) for item in inner.split(",")]
        if all(parts):
            return [complex(part[1].replace(" ", "") + "j") for part in parts if part]
    return []


def plain_numbers(cells: Sequence[str]) -> list[float] | None:
    """A short cut for a row whose every cell is a finite number, with a point if anything."""
    try:
        numbers = list(map(float, cells))
    except ValueError:
        return None
    return numbers if math.isfinite(sum(numbers)) and "_" not in "".join(cells) else None


def unwrapped(text: str) -> str:
    """With each list on one line, which NumPy prints on several. Other rows keep their lines."""
    return _WRAPPED.sub(lambda row: row[0].replace("\n", " ") + "\n" * row[0].count("\n"), text)


def is_missing(cell: str) -> bool:
    """It stands for a number that is not there, as `NA` and `#DIV/0!` do."""
    return bool(_MISSING.fullmatch(cell))


def is_remark(cell: str) -> bool:
    """Text, and not a number with a unit, with grouped digits or in a list that cannot be read."""
    return bool(cell) and not (
        numbers_in(cell) or is_missing(cell) or _NEARLY_NUMERIC.fullmatch(cell)
    )


def spelling(name: str) -> str:
    """What a name has in common with the same one as someone else typed it."""
    return unicodedata.normalize("NFKC", name).casefold().removesuffix(".")


def decimal_mark(cell: str) -> str:
    """Of a plain number: ".", ",", "?" for a comma that may group thousands, or "" for none."""
    if "," not in cell:
        return "." * ("." in cell)
    return "?" if _GROUPED.fullmatch(cell) else "," * bool(_REAL.fullmatch(cell))
