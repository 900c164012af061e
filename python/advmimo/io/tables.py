"""Users' arrays: `.npy`, `.npz`, `.mat` and CSV."""

import math
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from advmimo.errors import InputError
from advmimo.io.files import PathLike, check_readable, parsing
from advmimo.io.limits import check_unpacked_size
from advmimo.io.matlab import read_mat
from advmimo.io.spreadsheets import read_csv

Numbers = NDArray[Any]
SUFFIXES = (".npy", ".npz", ".mat", ".csv", ".tsv", ".txt")


class Contents(NamedTuple):
    arrays: dict[str, Numbers]
    header: list[str] | None = None
    """The names of a CSV file's columns."""


def read_arrays(path: PathLike, names: Collection[str] | None = None) -> Contents:
    """A file's numeric arrays: those of `names` if it has any of them, else all."""
    path = check_readable(path)
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(
            f"{path}: not a kind of data file that advmimo reads ({', '.join(SUFFIXES)})"
        )
    if suffix == ".mat":
        arrays = read_mat(path, names)
    elif suffix == ".npz":
        arrays = read_npz(path, names)
    else:
        with parsing(path, f"{suffix} file"):
            if suffix != ".npy":
                values, header = read_csv(path)
                return Contents({path.stem: values}, header)
            # Mapped, so that a shape that the file cannot fill is refused and not allocated.
            arrays = {path.stem: np.array(np.load(path, mmap_mode="r", allow_pickle=False))}
    numeric = {
        k: v for k, v in arrays.items() if isinstance(v, np.ndarray) and v.dtype.kind in "fiuc"
    }
    return Contents(numeric)


def read_npz(path: Path, names: Collection[str] | None = None) -> dict[str, Numbers]:
    with parsing(path, ".npz file"), zipfile.ZipFile(path) as archive:
        entries = {entry.filename.removesuffix(".npy"): entry for entry in archive.infolist()}
        wanted = [name for name in entries if name in (names or ())] or list(entries)
        check_unpacked_size(sum(entries[name].file_size for name in wanted), path)
        arrays = {}
        for name in wanted:
            with archive.open(entries[name]) as stream:
                major, _ = np.lib.format.read_magic(stream)
                formats = np.lib.format
                read_header = (
                    formats.read_array_header_1_0 if major == 1 else formats.read_array_header_2_0
                )
                shape, _, dtype = read_header(stream)
                if math.prod(shape) * dtype.itemsize > entries[name].file_size:
                    raise InputError(f"{name} declares the shape {list(shape)}, but holds less")
                stream.seek(0)
                arrays[name] = formats.read_array(stream, allow_pickle=False)
        return arrays


def as_rows(array: Numbers, name: str, width: int, samples_in: str) -> Numbers:
    """`[n, width]`, whichever way the file has it; `samples_in` is auto, rows or columns."""
    array = np.atleast_2d(array)
    ways = {"rows": array, "columns": array.T} if array.ndim == 2 else {}
    fitting = [
        way for key, way in ways.items() if way.shape[1] == width and samples_in in ("auto", key)
    ]
    if len(fitting) > 1:
        raise InputError(
            f"{name} is {width} by {width}; say --samples-in rows or --samples-in columns"
        )
    if not fitting or not fitting[0].size:
        where = "" if samples_in == "auto" else f", in {samples_in}"
        raise InputError(
            f"{name} has shape {list(array.shape)}, not samples of {width} numbers{where}"
        )
    bad = ~np.isfinite(fitting[0]).all(1)
    if bad.any():
        raise InputError(
            f"{name} holds NaN or infinity in sample {bad.argmax() + 1}, counting from 1"
        )
    return fitting[0]
