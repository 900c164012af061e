"""NumPy's files, without pickle, and in part where they are large."""

import math
import struct
import zipfile
from collections.abc import Collection
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from advmimo.errors import InputError
from advmimo.io.files import parsing
from advmimo.io.limits import check_unpacked_size
from advmimo.io.sources import wanted_among
from advmimo.io.stored import BLOCK_BYTES, InMemory, Rows, Stored

_PICKLED = (
    "it holds Python objects, which are not read since they could run code; "
    "save array.astype(str) for names, or array.astype(float) for numbers"
)


class _Header(NamedTuple):
    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype[Any]


@dataclass(frozen=True)
class _Mapped:
    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def gather(self, rows: Rows, axis: int) -> NDArray[Any]:
        before, after = self.shape[:axis], self.shape[axis + 1 :]
        outer, count, inner = math.prod(before), self.shape[axis], math.prod(after)
        values = np.empty((outer, len(rows), inner), self.dtype)
        rows_at_once = max(BLOCK_BYTES // (inner * self.dtype.itemsize), 1)
        step = max(rows_at_once // count, 1)
        edges = [0, *(np.flatnonzero(np.diff(rows // rows_at_once)) + 1), len(rows)]
        with parsing(self.path, "NumPy file"), self.path.open("rb") as file:
            for first in range(0, outer, step):
                for start, stop in pairwise(edges):
                    # Mapped anew for each block, or every page that was touched would stay.
                    whole = np.memmap(file, self.dtype, "r", self.offset, (outer, count, inner))
                    block = slice(first, first + step)
                    values[block, start:stop] = whole[block, rows[start:stop]]
        return values.reshape(*before, len(rows), *after)


def open_npy(path: Path, name: str) -> Stored:
    with path.open("rb") as stream:
        return _mapped(path, name, _header(stream, path.stat().st_size, "it"), stream.tell())


def npz_names(path: Path) -> list[str]:
    with zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def open_npz(path: Path, variable: str, name: str) -> Stored:
    """A large array that is not compressed is read in part, and so without its checksum."""
    with zipfile.ZipFile(path) as archive, archive.open(f"{variable}.npy") as stream:
        entry = archive.getinfo(f"{variable}.npy")
        header = _header(stream, entry.file_size, variable)
        if entry.compress_type != zipfile.ZIP_STORED or entry.file_size <= BLOCK_BYTES:
            check_unpacked_size(entry.file_size, path)
            values = read_npy(stream, entry.file_size, variable)
            if values is None:
                raise InputError(_PICKLED)
            return Stored(name, InMemory(values))
        within = stream.tell()
    with path.open("rb") as file:
        # A zip entry's own header has 30 bytes, which end in the lengths of two more fields.
        file.seek(entry.header_offset + 26)
        start = entry.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
    return _mapped(path, name, header, start + within)


def read_npy(stream: IO[bytes], size: int, name: str) -> NDArray[Any] | None:
    """None for pickled objects, which could run code."""
    if _header(stream, size, name).dtype.hasobject:
        return None
    stream.seek(0)
    return np.lib.format.read_array(stream, allow_pickle=False)


def _header(stream: IO[bytes], size: int, name: str) -> _Header:
    formats = np.lib.format
    stream.seek(0)
    major, _ = formats.read_magic(stream)
    read_header = formats.read_array_header_1_0 if major == 1 else formats.read_array_header_2_0
    header = _Header(*read_header(stream))
    declared = math.prod(header.shape) * header.dtype.itemsize
    if not header.dtype.hasobject and declared > size - stream.tell():
        raise ValueError(f"{name} declares the shape {list(header.shape)}, but holds less")
    return header


def _mapped(path: Path, name: str, header: _Header, offset: int) -> Stored:
    if header.dtype.hasobject:
        raise InputError(_PICKLED)
    shape = header.shape[::-1] if header.is_fortran else header.shape
    return Stored(name, _Mapped(path.absolute(), offset, shape, header.dtype), header.is_fortran)


def read_npz(path: Path, names: Collection[str] | None) -> dict[str, NDArray[Any] | None]:
    """Whole arrays, as `wanted_among` chooses them; None for one of pickled objects."""
    with parsing(path, ".npz file"), zipfile.ZipFile(path) as archive:
        entries = {entry.filename.removesuffix(".npy"): entry for entry in archive.infolist()}
        wanted = wanted_among(entries, names)
        check_unpacked_size(sum(entries[name].file_size for name in wanted), path)
        arrays = {}
        for name in wanted:
            with archive.open(entries[name]) as stream:
                arrays[name] = read_npy(stream, entries[name].file_size, name)
        return arrays
