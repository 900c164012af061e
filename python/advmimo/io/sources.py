"""How users name their data: `FILE`, `FILE:NAME`, `FILE:COLUMNS` or `FILE:NAME:COLUMNS`."""

import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from advmimo.errors import InputError
from advmimo.io.csv.cells import spelling
from advmimo.io.files import check_readable
from advmimo.live import value_of

TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5")
DATA_SUFFIXES = (".npy", ".npz", ".mat", *HDF5_SUFFIXES, *TEXT_SUFFIXES)
_MOST_LISTED = 12


class Source(NamedTuple):
    path: Path
    part: str = ""
    """What follows the file's name and a colon."""

    def __str__(self) -> str:
        return f"{self.path}:{self.part}" if self.part else str(self.path)


def parse_source(source: str | os.PathLike[str]) -> Source:
    """The file is the longest start that exists, or else the first with a data file's suffix."""
    text = os.fspath(source)
    ends = [at for at, letter in enumerate(text) if letter == ":" and at] + [len(text)]
    # Unlike Path's, these take a name that is too long for a file, as a list of columns can be.
    found = [end for end in ends if os.path.isfile(text[:end])]  # noqa: PTH113
    if os.path.exists(text):  # noqa: PTH110
        found = [len(text)]
    likely = (end for end in ends if text[:end].lower().endswith(DATA_SUFFIXES))
    end = found[-1] if found else next(likely, len(text))
    return Source(Path(text[:end]), text[end + 1 :])


def files_of(source: object) -> Path | None:
    """The file that a source names; None for an array in memory."""
    source = value_of(source)
    return parse_source(source).path if isinstance(source, str | os.PathLike) else None


def is_bare_name(source: object) -> bool:
    """As `snr` is, which stands for a column or an array beside the other data."""
    path = files_of(source)
    return path is not None and path.suffix.lower() not in DATA_SUFFIXES


def check_data_file(path: Path) -> Path:
    if check_readable(path).suffix.lower() not in DATA_SUFFIXES:
        raise InputError(
            f"{path}: not a kind of data file that advmimo reads ({', '.join(DATA_SUFFIXES)})"
        )
    return path


def places_of(typed: str, names: Sequence[str]) -> list[int]:
    """Where `names` has what was typed: exactly, or else in any letter case and spacing."""
    exact = [at for at, name in enumerate(names) if name == typed]
    wanted = _letters(typed)
    return exact or [at for at, name in enumerate(names) if _letters(name) == wanted]


def _letters(name: str) -> str:
    return re.sub(r"[_\s]+", " ", spelling(name.strip()))


def choose_array(typed: str, names: Sequence[str], file: Path) -> str:
    """The array that was named, or the only one."""
    places = places_of(typed.strip("/"), names) if typed else range(len(names))
    if len(places) == 1:
        return names[places[0]]
    if not names:
        raise InputError("it holds no array")
    problem = "it holds several arrays" if places else f"it has no array {typed!r}, only"
    shown = [names[at] for at in places] or names
    raise InputError(f"{problem}: {listed(shown)}; name one, as in {file.name}:{shown[0]}")


def wanted_among(present: Collection[str], names: Collection[str] | None) -> list[str]:
    """A file's arrays: those of `names` if it has any of them, else all."""
    return [name for name in present if name in (names or ())] or list(present)


def listed(names: Sequence[str]) -> str:
    shown = [name if name.isprintable() and name else repr(name) for name in names]
    if len(shown) > _MOST_LISTED:
        shown[_MOST_LISTED - 4 : -3] = [f"{len(shown) - _MOST_LISTED + 1:,} more"]
    return ", ".join(shown)
