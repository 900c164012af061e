"""The datasets of an HDF5 file, read in part."""

import math
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from advmimo.errors import InputError
from advmimo.io.files import parsing
from advmimo.io.hdf5 import member, open_hdf5
from advmimo.io.limits import check_declared_size, check_unpacked_size
from advmimo.io.stored import BLOCK_BYTES, InMemory, Rows, Storage

_COMPLEX_FIELDS = [("r", "i"), ("re", "im"), ("real", "imag"), ("real", "imaginary"), ("i", "q")]
# HDF5's time for a selection grows with the square of the number of its pieces.
_ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class _Dataset:
    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def gather(self, rows: Rows, axis: int) -> NDArray[Any]:
        values = np.empty((*self.shape[:axis], len(rows), *self.shape[axis + 1 :]), self.dtype)
        row_bytes, before = values.nbytes // len(rows), (slice(None),) * axis
        with parsing(self.path, "HDF5 file"), open_hdf5(self.path) as file:
            dataset = member(file, self.name)
            if dataset.shape != self.shape:
                raise InputError("it changed while it was being read")
            start = 0
            while start < len(rows):
                first = rows[start]
                near = int(np.searchsorted(rows, first + BLOCK_BYTES // row_bytes))
                if near - start > _ROWS_AT_ONCE:
                    stop, span = near, slice(first, rows[near - 1] + 1)
                    part = dataset[*before, span][*before, rows[start:stop] - first]
                else:
                    stop = start + _ROWS_AT_ONCE
                    part = dataset[*before, rows[start:stop]]
                values[*before, start:stop] = _joined(part)
                start = stop
        return values


def dataset_names(path: Path) -> list[str]:
    """With their groups, as in `train/X`. Links are listed too, so as to be refused by name."""
    names = []
    with open_hdf5(path) as file:
        waiting, seen = [("", file["/"])], {file["/"].id}
        while waiting:
            prefix, group = waiting.pop(0)
            # MATLAB keeps the contents of cells and objects under #refs# and #subsystem#.
            for name in (name for name in group if not name.startswith("#")):
                is_here = isinstance(group.get(name, getlink=True), h5py.HardLink)
                if not is_here or group.get(name, getclass=True) is h5py.Dataset:
                    names.append(prefix + name)
                elif isinstance(inner := group[name], h5py.Group) and inner.id not in seen:
                    seen.add(inner.id)
                    waiting.append((f"{prefix}{name}/", inner))
    return names


def storage_of(dataset: h5py.Dataset, path: Path) -> Storage:
    """Numbers stay in the file; text of any length is read at once."""
    if "pandas_type" in dataset.parent.attrs:
        raise InputError("it is in pandas' own layout; save the table with to_csv(index=False)")
    if dataset.shape is None or (dataset.size and not dataset.id.get_storage_size()):
        raise InputError(f"no values were ever written to {dataset.name}")
    _check_filters(dataset)
    check_declared_size(dataset.size * dataset.dtype.itemsize, path)
    check_unpacked_size(math.prod(dataset.chunks or ()) * dataset.dtype.itemsize, path)
    if dataset.chunks and dataset.size and not _has_last_chunk(dataset):
        raise InputError(
            f"the end of {dataset.name} was never written, and would read as zeros; finish the "
            "file, or resize the dataset"
        )
    if dataset.dtype.subdtype or dataset.dtype.hasobject:
        check_unpacked_size(dataset.size * dataset.dtype.itemsize, path)
        if h5py.check_ref_dtype(dataset.dtype):
            raise InputError(f"{dataset.name} holds references, not values")
        return InMemory(np.asarray(_joined(dataset[...])))
    dtype = _joined(np.empty(0, dataset.dtype)).dtype
    return _Dataset(path.absolute(), dataset.name.lstrip("/"), dataset.shape, dtype)


def _has_last_chunk(dataset: h5py.Dataset) -> bool:
    """Any one at the end of the first axis. A writer that was stopped leaves none there."""
    starts = [
        range(0, size, step) for size, step in zip(dataset.shape, dataset.chunks, strict=True)
    ]
    corners = product(starts[0][-1:], *starts[1:])
    return any(dataset.id.get_chunk_info_by_coord(corner).size for corner in corners)


def _check_filters(dataset: h5py.Dataset) -> None:
    plan = dataset.id.get_create_plist()
    for code, _, _, name in map(plan.get_filter, range(plan.get_nfilters())):
        if not h5py.h5z.filter_avail(code):
            raise InputError(
                f"it is compressed with {name.decode(errors='replace')[:20] or code}, which h5py "
                "cannot unpack; save it with gzip, lzf or no compression"
            )


def _joined(values: NDArray[Any]) -> NDArray[Any]:
    """Complex numbers, if they are kept as two fields."""
    fields = {name.lower(): name for name in values.dtype.names or ()}
    for real, imaginary in _COMPLEX_FIELDS:
        if set(fields) == {real, imaginary} and values.dtype[0].kind in "fiu":
            joined = values[fields[real]].astype(np.result_type(values.dtype[0], np.complex64))
            joined.imag = values[fields[imaginary]]
            return joined
    return values
