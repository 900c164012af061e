"""MATLAB files, of versions 5 to 7.3."""

import io
import math
import re
import struct
import zlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from advmimo.errors import InputError
from advmimo.io.files import PathLike, check_readable, parsing, write_atomically
from advmimo.io.limits import check_unpacked_size
from advmimo.io.sources import wanted_among

_COMPRESSED, _OBJECT = 15, 17
_TEXT = re.compile(rb"# Created by Octave|\s*-?\d\.\d+e[-+]\d")


class Variable(NamedTuple):
    name: str
    shape: tuple[int, ...]
    kind: str


def read_mat(path: PathLike, names: Collection[str] | None = None) -> dict[str, Any]:
    """Its variables with MATLAB's shapes: those of `names` if it has any of them, else all.

    An object is None, and so is any variable of version 7.3 that is no numeric array.
    """
    import scipy.io  # slow to import
    import scipy.sparse

    with parsing(check_readable(path), "MATLAB file"):
        if is_hdf5(path):
            return _read_hdf5(path, names)
        check_unpacked_size(_inflated_bytes(path), path)
        shapes = {name: shape for name, shape, _ in list_variables(path)}
        wanted = wanted_among(shapes, names)
        check_unpacked_size(sum(8 * math.prod(shapes[name]) for name in wanted), path)
        variables = scipy.io.loadmat(path, appendmat=False, variable_names=wanted)
        return dict.fromkeys(wanted) | {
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


def list_variables(path: PathLike) -> list[Variable]:
    """Of a file before version 7.3. SciPy lists none at all if one is an object."""
    import scipy.io

    variables = []
    for order, start, inner in _elements(path):
        if struct.unpack_from(f"{order}I", inner, 16)[0] & 0xFF == _OBJECT:
            (tag,) = struct.unpack_from(f"{order}I", inner, 24)
            # A name of up to four letters shares a word with its length.
            name = inner[28:] if tag >> 16 else inner[32:]
            length = tag >> 16 or struct.unpack_from(f"{order}I", inner, 28)[0]
            variables.append(Variable(name[:length].decode(), (), "object"))
        else:
            variables += map(Variable._make, scipy.io.whosmat(io.BytesIO(start + inner)))
    return variables or [*map(Variable._make, scipy.io.whosmat(path, appendmat=False))]


def _elements(path: PathLike) -> Iterator[tuple[str, bytes, bytes]]:
    """For each variable: the byte order, the file's header, and its own start, unpacked."""
    with Path(path).open("rb") as file:
        header = file.read(128)
        order = {b"IM": "<", b"MI": ">"}.get(header[126:])
        while order and len(tag := file.read(8)) == 8:
            kind, length = struct.unpack(f"{order}II", tag)
            end, start = file.tell() + length, file.read(min(length, 4096))
            is_packed = kind == _COMPRESSED
            yield (
                order,
                header,
                zlib.decompressobj().decompress(start, 4096) if is_packed else tag + start,
            )
            file.seek(end)


def _inflated_bytes(path: PathLike) -> int:
    """What the variables declare. A cell's or a struct's shape says nothing of that."""
    return sum(struct.unpack_from(f"{order}II", inner)[1] for order, _, inner in _elements(path))


def _is_numeric(attributes: Mapping[str, Any]) -> bool:
    """Text, objects such as tables, and empty arrays are stored as integers too."""
    is_other = "MATLAB_object_decode" in attributes or "MATLAB_empty" in attributes
    return not is_other and attributes.get("MATLAB_class") != b"char"


def _read_hdf5(path: PathLike, names: Collection[str] | None) -> dict[str, Any]:
    import h5py

    from advmimo.io.hdf5 import declared_bytes, member, open_hdf5

    with open_hdf5(path) as file:
        members = {name: member(file, name) for name in wanted_among(list(file), names)}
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
