"""Users' arrays, read whole and found by the names that a task expects."""

import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured
from numpy.typing import NDArray

from advmimo.errors import InputError
from advmimo.io.csv.numbers import read_csv
from advmimo.io.datasets import array_names, open_array
from advmimo.io.files import PathLike, parsing
from advmimo.io.limits import check_unpacked_size
from advmimo.io.matlab import read_mat
from advmimo.io.numpy_files import read_npy, read_npz
from advmimo.io.sources import HDF5_SUFFIXES, check_data_file, parse_source, wanted_among
from advmimo.live import Live

Numbers = NDArray[Any]
_NUMERIC = "bfiuc"


class Contents(NamedTuple):
    arrays: dict[str, Numbers]
    header: list[str] | None = None
    """The names of a table's columns."""
    lines: Sequence[int] | None = None
    """Each row's line in a CSV file, from 1."""


def read_arrays(path: PathLike, names: Collection[str] | None = None) -> Contents:
    """A file's numeric arrays: those of `names` if it has any of them, else all.

    Of `FILE:NAME` or `FILE:COLUMNS`, only that one.
    """
    file, part = parse_source(path)
    if isinstance(path, Live):
        file, part = Path(path), "array"
    if part:
        stored = open_array(path)
        contents = _numeric({part: stored.take(slice(None))}, file)
        header = None if stored.header is None else list(stored.header)
        return Contents(contents.arrays, header, stored.lines)
    path = check_data_file(file)
    suffix = path.suffix.lower()
    if suffix in HDF5_SUFFIXES:
        return _numeric(_read_hdf5(path, names), path)
    if suffix == ".mat":
        return _numeric(read_mat(path, names), path)
    if suffix == ".npz":
        return _numeric(read_npz(path, names), path)
    with parsing(path, f"{suffix} file"):
        if suffix != ".npy":
            table = read_csv(path)
            return Contents({path.stem: table.values}, table.header, table.lines)
        with path.open("rb") as stream:
            array = read_npy(stream, path.stat().st_size, "it")
        # Named fields, as numpy.genfromtxt and pandas' to_records give, are a table's columns.
        if array is not None and array.dtype.names and array.ndim == 1:
            fields = [name for name in array.dtype.names if array.dtype[name].kind in _NUMERIC]
            return Contents({path.stem: structured_to_unstructured(array[fields])}, fields)
    return _numeric({path.stem: array}, path)


def _numeric(variables: dict[str, Any], path: Path) -> Contents:
    arrays = {
        name: array.astype(np.uint8) if array.dtype.kind == "b" else array
        for name, array in variables.items()
        if isinstance(array, np.ndarray) and array.dtype.kind in _NUMERIC
    }
    if not arrays:
        held = f", only text, cells, structs or pickled objects: {', '.join(variables)}"
        raise InputError(f"{path}: it holds no plain array of numbers{held * bool(variables)}")
    return Contents(arrays)


def _read_hdf5(path: Path, names: Collection[str] | None) -> dict[str, Numbers]:
    wanted = wanted_among(array_names(path), names)
    arrays = {name: open_array(f"{path}:{name}") for name in wanted}
    with parsing(path, "HDF5 file"):
        sizes = (math.prod(each.shape) * each.dtype.itemsize for each in arrays.values())
        check_unpacked_size(sum(sizes), path)
    return {name: each.take(slice(None)) for name, each in arrays.items()}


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
