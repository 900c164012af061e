"""Opening the data that a user names: part of a file, or an array in memory.

A source is `FILE`, `FILE:NAME`, `FILE:COLUMNS` or `FILE:NAME:COLUMNS`; or a NumPy array, a torch
tensor, or a pandas DataFrame or Series.
"""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import torch

from advmimo.errors import InputError
from advmimo.io.columns import Columns, NamedArrays, choose_columns, plain, stored_columns
from advmimo.io.csv.by_column import TextTable
from advmimo.io.files import PathLike, parsing
from advmimo.io.matlab_arrays import matlab_names, open_matlab
from advmimo.io.numpy_files import npz_names, open_npy, open_npz
from advmimo.io.sources import (
    HDF5_SUFFIXES,
    TEXT_SUFFIXES,
    Source,
    check_data_file,
    choose_array,
    files_of,
    is_bare_name,
    parse_source,
    places_of,
)
from advmimo.io.stored import InMemory, Stored
from advmimo.live import value_of

__all__ = ["Stored", "array_names", "beside", "files_of", "open_array", "open_arrays"]


def open_array(source: object, name: str = "the array") -> Stored:
    """Reads no numbers of HDF5, MATLAB 7.3 or `.npy`. `name` is for an array in memory."""
    return _open(value_of(source), name, ())


def open_arrays(sources: Sequence[object], names: Sequence[str] = ()) -> list[Stored]:
    """As `open_array`, but a whole table is without the columns that the other sources name."""
    given = list(map(value_of, sources))
    sources = [_without_columns(source, given) for source in given]
    named = [parse_source(each) for each in sources if isinstance(each, str | os.PathLike)]
    opened = [
        _open(source, names[at] if at < len(names) else f"array {at + 1}", named)
        for at, source in enumerate(sources)
    ]
    for first, second in combinations(opened, 2):
        _check_same_order(first, second)
    return opened


def array_names(source: object) -> list[str]:
    """The variables or datasets of a source's file; none for a CSV or `.npy` file."""
    path = files_of(source)
    if path is None:
        return []
    with parsing(check_data_file(path), _kind(path)):
        return _names(path)


def beside(name: object, sources: Sequence[object]) -> object:
    """The source that `name` stands for: itself, or a column or array of one of the `sources`."""
    if not isinstance(name, str) or not is_bare_name(name):
        return name
    refusals = []
    for source in map(value_of, sources):
        if titles := [str(title) for title in getattr(source, "columns", ())]:
            frame: Any = source
            if len(places := places_of(name, titles)) == 1:
                return frame.iloc[:, places[0]]
        if isinstance(source, str | os.PathLike):
            candidate = _within(name, source)
            try:
                open_array(candidate)
            except InputError as refusal:
                refusals.append(str(refusal))
            else:
                return candidate
    causes = ". ".join(dict.fromkeys(refusals))
    raise InputError(causes or f"the data has no column {name!r}; give an array")


def _within(name: str, source: PathLike) -> str:
    """The source for `name` in the same group or file, or else in the same array."""
    path, part = parse_source(source)
    if not (names := array_names(source)):
        return f"{path}:{name}"
    array = part.partition(":")[0]
    in_group = f"{array.rpartition('/')[0]}/{name}".strip("/")
    for variable in (in_group, name):
        if places_of(variable, names):
            return f"{path}:{variable}"
    return f"{path}:{array}:{name}" if ":" in part else f"{path}:{name}"


def _open(source: object, name: str, others: Sequence[Source]) -> Stored:
    if not isinstance(source, str | os.PathLike):
        return _usable(_in_memory(source, name))
    name, (path, part) = os.fspath(source), parse_source(source)
    with parsing(check_data_file(path), _kind(path)):
        names = _names(path)
        array, columns = _split(path, part, names)
        if vectors := _several(part, names):
            return _usable(_side_by_side(path, vectors, name))
        found = _found(path, array, name, by_number=columns[:1].isdigit())
        # Not those of another array in the same file.
        siblings = (_split(path, each.part, names) for each in others if each.path == path)
        taken = [typed for other, typed in siblings if other == array and typed]
        stored = _chosen(found, columns, name, taken)
    return _usable(stored)


def _check_same_order(first: Stored, second: Stored) -> None:
    if first.ids is None or second.ids is None or len(first) != len(second):
        return
    # One file may count from 0 and the other from 1.
    ids, others = (each - each.min() for each in (first.ids, second.ids))
    if (ids != others).any() and (np.sort(ids) == np.sort(others)).all():
        row = int((ids != others).argmax())
        raise InputError(
            f"{second.name}: {second.row_name(row)} has the id {second.ids[row]:g}, but "
            f"{first.name} has {first.ids[row]:g} there; sort both the same way"
        )


def _kind(path: Path) -> str:
    suffix = path.suffix.lower()
    return "HDF5 file" if suffix in HDF5_SUFFIXES else f"{suffix} file"


def _names(path: Path) -> list[str]:
    suffix = path.suffix.lower()
    if suffix in HDF5_SUFFIXES:
        from advmimo.io.hdf5_arrays import dataset_names  # h5py is slow to import

        return dataset_names(path)
    return {".npz": npz_names, ".mat": matlab_names}.get(suffix, lambda _: [])(path)


def _split(path: Path, part: str, names: Sequence[str]) -> tuple[str, str]:
    """The array's name as the file spells it, and the columns as they were typed."""
    if path.suffix.lower() in (".npy", *TEXT_SUFFIXES):
        return "", part
    if _several(part, names):
        return part, ""
    array, _, columns = (part, "", "") if places_of(part, names) else part.partition(":")
    if len(names) == 1 and array[:1].isdigit() and not places_of(array, names):
        return names[0], part
    return choose_array(array, names, path), columns


def _several(part: str, names: Sequence[str]) -> list[str]:
    """The arrays that `lat,lon` names, if it is no single one's name."""
    places = [places_of(each.strip(), names) for each in part.split(",")]
    is_list = len(places) > 1 and all(len(each) == 1 for each in places)
    return [names[at] for (at,) in places] if is_list and not places_of(part, names) else []


def _side_by_side(path: Path, arrays: Sequence[str], name: str) -> Stored:
    """Vectors, as the columns of a table."""
    vectors = [_chosen(_found(path, each, each, by_number=False), "", each) for each in arrays]
    count = max(vectors[0].shape, default=0)
    for each in vectors:
        if sorted(each.shape) not in ([count], [1, count]):
            raise InputError(
                f"{each.name} has shape {list(each.shape)}, but arrays that are named together "
                "must be vectors of one length"
            )
    table = NamedArrays(arrays, [each.take(slice(None)).ravel() for each in vectors])
    return stored_columns(table, f"#1..#{len(arrays)}", name)


def _found(path: Path, array: str, name: str, *, by_number: bool) -> Stored | Columns:
    suffix = path.suffix.lower()
    if suffix in TEXT_SUFFIXES:
        return TextTable(path, by_number=by_number)
    if suffix in HDF5_SUFFIXES:
        from advmimo.io.hdf5 import member, open_hdf5
        from advmimo.io.hdf5_arrays import storage_of

        with open_hdf5(path) as file:
            return Stored(name, storage_of(member(file, array), path))
    if suffix == ".mat":
        return open_matlab(path, array, name)
    return open_npy(path, name) if suffix == ".npy" else open_npz(path, array, name)


def _chosen(found: Stored | Columns, typed: str, name: str, taken: Sequence[str] = ()) -> Stored:
    if isinstance(found, Stored) and (fields := found.dtype.names) and len(found.shape) == 1:
        # Named fields, as numpy.genfromtxt and pandas' to_records give, are a table's columns.
        records = found.take(slice(None))
        found = NamedArrays(fields, [records[field] for field in fields])
    if not isinstance(found, Stored):
        count = max(found.places) + 1
        gone = {at for each in taken for at in choose_columns(each, found.header, count)}
        return stored_columns(found, typed, name, gone)
    if isinstance(found.storage, InMemory):
        found = replace(found, storage=InMemory(plain(found.storage.values, name)))
    if not typed and not taken:
        return found
    if len(found.shape) != 2:
        raise InputError(f"columns need an array of two axes, not of shape {list(found.shape)}")
    count = found.shape[1]
    gone = {at for each in taken for at in choose_columns(each, None, count)}
    rest = (at for at in range(count) if at not in gone)
    return found.of_columns(choose_columns(typed, None, count) if typed else list(rest))


def _without_columns(source: Any, others: Sequence[Any]) -> Any:
    """A DataFrame, less each column that is among `others` as a Series."""
    if not (hasattr(source, "columns") and hasattr(source, "iloc")):
        return source
    columns = (column for _, column in source.items())
    series = [each for each in others if hasattr(each, "iloc") and each.ndim == 1]
    kept = [not any(one.name == s.name and one.equals(s) for s in series) for one in columns]
    return source if all(kept) else source.loc[:, kept]


def _in_memory(source: Any, name: str) -> Stored:
    if isinstance(source, Stored):
        return source
    if hasattr(source, "columns") and hasattr(source, "iloc"):
        if not source.size:
            raise InputError(f"{name} is empty: its shape is {list(source.shape)}")
        header = [str(title) for title in source.columns]
        arrays = [source.iloc[:, at].to_numpy() for at in range(len(header))]
        return _chosen(NamedArrays(header, arrays), "", name)
    if isinstance(source, torch.Tensor):
        # NumPy has neither of these types.
        wider = {torch.bfloat16: torch.float32, torch.complex32: torch.complex64}
        source = source.to(wider.get(source.dtype, source.dtype)).to_dense().numpy(force=True)
    if np.ma.is_masked(source):
        raise InputError(f"{name} has masked values; fill them, or leave their samples out")
    try:
        values = np.asarray(source)
    except ValueError as error:
        raise InputError(f"{name}: its samples differ in shape") from error
    if not values.ndim:
        raise InputError(f"{name} must be an array or a file's name, not {type(source).__name__}")
    return _chosen(Stored(name, InMemory(values)), "", name)


def _usable(stored: Stored) -> Stored:
    if not stored.storage.shape:
        raise InputError(f"{stored.name} is a single value, not an array of samples")
    if not math.prod(stored.shape):
        raise InputError(f"{stored.name} is empty: its shape is {list(stored.shape)}")
    if stored.dtype.kind not in "fiucU":
        raise InputError(f"{stored.name} holds {stored.dtype}, not numbers or names")
    return stored
