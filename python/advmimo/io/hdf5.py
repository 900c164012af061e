"""Reading HDF5 without following it into other files."""

import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from advmimo.errors import InputError
from advmimo.io.files import PathLike


@contextmanager
def open_hdf5(path: PathLike) -> Iterator[h5py.File]:
    """As a plain stream, so it takes no lock and clashes with nobody who has the file open."""
    # What this process has written to it may not have reached the disk yet.
    for handle in h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE):
        if Path(os.fsdecode(handle.name)).resolve() == Path(path).resolve():
            h5py.h5f.flush(handle)
    with Path(path).open("rb") as stream, h5py.File(stream, "r") as file:
        yield file


def member(group: h5py.Group, path: str) -> Any:
    """`group[path]`, but never through a link."""
    for name in path.split("/"):
        link = group.get(name, getlink=True)
        if not isinstance(link, h5py.HardLink):
            cause = "" if link is None else f": {name} is a link, and links are not followed"
            raise InputError(f"the values {path!r} are missing{cause}")
        group = group[name]
    if isinstance(group, h5py.Dataset) and (group.external or group.is_virtual):
        raise InputError("its values are stored in other files")
    return group


def text_attribute(group: h5py.Group, name: str) -> str | None:
    value = group.attrs.get(name)
    return None if value is None else _text(value)


def text_list_attribute(group: h5py.Group, name: str) -> list[str]:
    """Keras splits one that is too long for HDF5 into `name0`, `name1` and so on."""
    numbered = takewhile(group.attrs.__contains__, (f"{name}{index}" for index in count()))
    return [_text(each) for piece in [*numbered] or [name] for each in group.attrs[piece]]


def _text(value: object) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def read_float32(array: h5py.Dataset) -> NDArray[np.float32]:
    values = np.asarray(array[()])
    if values.dtype.kind == "V" and values.dtype.itemsize == 2:
        # Keras stores bfloat16 as two opaque bytes: the upper half of a float32.
        return (values.view("<u2").astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32)


def declared_bytes(arrays: Iterable[h5py.Dataset]) -> int:
    """A chunk is unpacked whole, and may be far larger than its array."""
    return sum(
        max(math.prod(array.shape or ()), math.prod(array.chunks or ())) * array.dtype.itemsize
        for array in arrays
    )
