"""Reading HDF5 without following it into other files."""

import math
from collections.abc import Iterable
from typing import Any

import h5py

from advmimo.errors import InputError


def member(group: h5py.Group, path: str) -> Any:
    """`group[path]`, but never through a link."""
    for name in path.split("/"):
        if not isinstance(group.get(name, getlink=True), h5py.HardLink):
            raise InputError(f"the values {path!r} are missing")
        group = group[name]
    if isinstance(group, h5py.Dataset) and (group.external or group.is_virtual):
        raise InputError("its values are stored in other files")
    return group


def declared_bytes(arrays: Iterable[h5py.Dataset]) -> int:
    return sum(math.prod(array.shape or ()) * array.dtype.itemsize for array in arrays)
