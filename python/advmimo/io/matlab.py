"""MATLAB files, of versions 5 to 7.3."""

import io
import math
import re
import struct
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from advmimo.errors import InputError
from advmimo.io.files import PathLike, check_readable, parsing, write_atomically
from advmimo.io.limits import check_unpacked_size

_COMPRESSED = 15
_TEXT = re.compile(rb"# Created by Octave|\s*-?\d\.\d+e[-+]\d")


def read_mat(path: PathLike, names: Collection[str] | None = None) -> dict[str, Any]:
    """Its variables with MATLAB's shapes: those of `names` if it has any of them, else all.

    Of version 7.3 only numeric arrays are read, and any other variable is None.
    """
    import scipy.io  # slow to import
    import scipy.sparse

    with parsing(check_readable(path), "MATLAB file"):
        if is_hdf5(path):
            return _read_hdf5(path, names)
        check_unpacked_size(_inflated_bytes(path), path)
        shapes = {name: shape for name, shape, _ in scipy.io.whosmat(path, appendmat=False)}
        wanted = _wanted(shapes, names)
        check_unpacked_size(sum(8 * math.prod(shapes[name]) for name in wanted), path)
        variables = scipy.io.loadmat(path, appendmat=False, variable_names=wanted)
        return {
            name: value.toarray() if scipy.sparse.issparse(value) else value
            for name, value in variables.items()
            if name in wanted
        }


def is_hdf5(path: PathLike) -> bool:
    """Whether it is of version 7.3."""
    import scipy.io

    with Path(path).open("rb") as file:
        if _TEXT.match(file.read(64)):
            raise InputError("it is text, from Octave's save or save -ascii; use save -v7")
    return bool(scipy.io.matlab.matfile_version(path, appendmat=False)[0] == 2)


def write_mat(path: PathLike, variables: Mapping[str, Any]) -> None:
    import scipy.io

    content = io.BytesIO()
    scipy.io.savemat(content, dict(variables))
    write_atomically(path, content.getvalue())


def _inflated_bytes(path: PathLike) -> int:
    """What the compressed variables declare. A cell's or a struct's shape says nothing of that."""
    total = 0
    with Path(path).open("rb") as file:
        order = {b"IM": "<", b"MI": ">"}.get(file.read(128)[126:])
        while order and len(tag := file.read(8)) == 8:
            kind, length = struct.unpack(f"{order}II", tag)
            end = file.tell() + length
            if kind == _COMPRESSED:
                inner = zlib.decompressobj().decompress(file.read(min(length, 4096)), 8)
                total += struct.unpack(f"{order}II", inner)[1]
            file.seek(end)
    return total


def _wanted(present: Collection[str], names: Collection[str] | None) -> list[str]:
    return [name for name in present if name in (names or ())] or list(present)


def _is_numeric(attributes: Mapping[str, Any]) -> bool:
    """Text, objects such as tables, and empty arrays are stored as integers too."""
    is_other = "MATLAB_object_decode" in attributes or "MATLAB_empty" in attributes
    return not is_other and attributes.get("MATLAB_class") != b"char"


def _read_hdf5(path: PathLike, names: Collection[str] | None) -> dict[str, Any]:
    import h5py

    from advmimo.io.hdf5 import declared_bytes, member, open_hdf5

    with open_hdf5(path) as file:
        members = {name: member(file, name) for name in _wanted(list(file), names)}
        arrays = {name: array for name, array in members.items() if isinstance(array, h5py.Dataset)}
        check_unpacked_size(declared_bytes(arrays.values()), path)
        variables: dict[str, Any] = dict.fromkeys(name for name in members if name[0] != "#")
        for name, array in arrays.items():
            # MATLAB stores by column, so HDF5 sees the axes reversed.
            if array.dtype.names == ("real", "imag"):
                variables[name] = (array["real"] + 1j * array["imag"]).T
            elif array.dtype.kind in "fiu" and _is_numeric(array.attrs):
                variables[name] = array[()].T
        return variables
