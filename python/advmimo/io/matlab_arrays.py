"""One variable of a MATLAB file: numbers, names, or a field of a struct, as in `data/X`."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from advmimo.errors import InputError
from advmimo.io.limits import check_name_length, check_unpacked_size
from advmimo.io.matlab import is_hdf5, list_variables, read_mat
from advmimo.io.stored import InMemory, Stored

_OBJECT = (
    "it is a categorical, string, table or other object, which only MATLAB can read; "
    "save cellstr(labels) for names, or table2array(table) for numbers"
)
_CELLS = "a cell array must hold one name in each cell; join numbers with cat or cell2mat"


def matlab_names(path: Path) -> list[str]:
    if is_hdf5(path):
        from advmimo.io.hdf5_arrays import dataset_names

        return dataset_names(path)
    names: list[str] = []
    for name, shape, kind in list_variables(path):
        if kind == "struct" and shape == (1, 1):
            names += _fields(name, read_mat(path, [name])[name])
        elif not name.startswith("__"):
            names.append(name)
    return names


def open_matlab(path: Path, variable: str, name: str) -> Stored:
    if is_hdf5(path):
        return _open_hdf5(path, variable, name)
    top = variable.partition("/")[0]
    value = _fields(top, read_mat(path, [top])[top])[variable]
    if type(value) is not np.ndarray:
        raise InputError(_OBJECT)
    if value.dtype.names:
        raise InputError(f"{variable} is an array of structs; save a field, as [{top}.field]")
    if value.dtype.hasobject:
        if not all(np.asarray(cell).dtype.kind == "U" and cell.size == 1 for cell in value.flat):
            raise InputError(_CELLS)
        value = _names([cell.item() for cell in value.flat], value.shape)
    return Stored(name, InMemory(value))


def _fields(name: str, value: Any) -> dict[str, Any]:
    if type(value) is not np.ndarray or not value.dtype.names or value.size != 1:
        return {name: value}
    inner = (_fields(f"{name}/{field}", value[field].item()) for field in value.dtype.names)
    return {path: array for fields in inner for path, array in fields.items()}


def _names(cells: list[str], shape: tuple[int, ...]) -> NDArray[Any]:
    """`[n]`, for a row or a column of cells."""
    check_name_length(max(map(len, cells), default=0))
    return np.array(cells).reshape(-1 if len(cells) in shape else shape)


def _open_hdf5(path: Path, variable: str, name: str) -> Stored:
    from advmimo.io.hdf5 import declared_bytes, member, open_hdf5
    from advmimo.io.hdf5_arrays import storage_of

    with open_hdf5(path) as file:
        array = member(file, variable)
        kind = array.attrs.get("MATLAB_class")
        if "MATLAB_object_decode" in array.attrs:
            raise InputError(_OBJECT)
        if "MATLAB_sparse" in array.parent.attrs:
            raise InputError("the array is sparse; save full(array)")
        if "MATLAB_empty" in array.attrs:
            raise InputError(f"{variable} is empty")
        if kind not in (b"char", b"cell"):
            # MATLAB stores by column, so HDF5 sees the axes reversed.
            return Stored(name, storage_of(array, path), is_reversed=True)
        size = declared_bytes([array])
        check_unpacked_size(size, path)
        if kind == b"char":
            return Stored(name, InMemory(np.array([_text(row) for row in array[()].T])))
        names = []
        for reference in array[()].T.flat:
            cell = file[reference]
            is_name = cell.attrs.get("MATLAB_class") == b"char" and cell.shape[1:] == (1,)
            if not is_name or cell.external or cell.is_virtual:
                raise InputError(_CELLS)
            size += declared_bytes([cell])
            check_unpacked_size(size, path)
            names.append(_text(cell[()]))
        return Stored(name, InMemory(_names(names, array.shape[::-1])))


def _text(codes: NDArray[Any]) -> str:
    return codes.astype("<u2").tobytes().decode("utf-16-le")
