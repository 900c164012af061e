"""The files that hold a model: one `.h5`, one `.keras` archive, or weights beside their JSON."""

import io
import json
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py

from advmimo.errors import InputError
from advmimo.io.files import check_readable
from advmimo.io.hdf5 import member, open_hdf5, text_attribute
from advmimo.io.keras.description import Layer, describe
from advmimo.io.keras.stores import FolderStore, ListStore, Store
from advmimo.io.limits import check_unpacked_size

# Enough for the most layers that a model may have. Parsed, JSON takes up to 30 times its size.
MAX_JSON_BYTES = 2**24
_WEIGHTS_SUFFIXES = (".h5", ".hdf5")
# The words by which people tell the two files of one model apart.
_ROLES = {"model", "weight", "weights", "architecture", "arch", "config", "structure", ""}


@contextmanager
def open_model(path: Path) -> Iterator[tuple[Layer, Store]]:
    """The model's description, and where its weights are."""
    if path.suffix.lower() == ".json":
        model = _read_json(path)
        weights = _beside(path, _WEIGHTS_SUFFIXES, "holds no weights")
        with open_hdf5(check_readable(weights)) as file:
            yield model, _store(file, weights, is_paired=True)
        return
    # The content decides, since Keras 2 wrote HDF5 under the name .keras too.
    with path.open("rb") as stream:
        is_archive = stream.read(2) == b"PK"
    with _open_archive(path) if is_archive else _open_h5(path) as opened:
        yield opened


@contextmanager
def _open_h5(path: Path) -> Iterator[tuple[Layer, Store]]:
    with open_hdf5(path) as file:
        text = text_attribute(file, "model_config")
        if text is None:
            described = _beside(path, (".json",), "holds no architecture")
            try:
                model = _read_json(check_readable(described))
            except (ValueError, KeyError) as error:
                raise InputError(f"its architecture in {described.name}: {error}") from error
        else:
            _check_json_size(len(text))
            stated = (text_attribute(file, name) for name in ("keras_version", "backend"))
            model = describe(json.loads(text), *stated)
        yield model, _store(file, path, is_paired=text is None)


@contextmanager
def _open_archive(path: Path) -> Iterator[tuple[Layer, Store]]:
    def read(name: str) -> Any:
        _check_json_size(archive.getinfo(name).file_size)
        return json.loads(archive.read(name))

    with zipfile.ZipFile(path) as archive:
        check_unpacked_size(sum(entry.file_size for entry in archive.infolist()), path)
        metadata = read("metadata.json") if "metadata.json" in archive.namelist() else {}
        model = describe(read("config.json"), metadata.get("keras_version"), None)

        def weights() -> h5py.File:
            return h5py.File(io.BytesIO(archive.read("model.weights.h5")), "r")

        yield model, FolderStore(weights, path, is_paired=False)


def _store(file: h5py.File, path: Path, *, is_paired: bool) -> Store:
    if "model_weights" in file:
        return ListStore(member(file, "model_weights"), path, is_paired)
    if "layer_names" in file.attrs or "layer_names0" in file.attrs:
        return ListStore(file, path, is_paired)
    return FolderStore(lambda: file, path, is_paired)


def _read_json(path: Path) -> Layer:
    _check_json_size(path.stat().st_size)
    model = json.loads(path.read_bytes())
    # json.dump(model.to_json(), file) writes it as one string.
    model = json.loads(model) if isinstance(model, str) else model
    if not isinstance(model, dict) or "class_name" not in model:
        raise InputError("not the JSON of a Keras model, as model.to_json() gives it")
    return describe(model, model.get("keras_version"), model.get("backend"))


def _check_json_size(size: int) -> None:
    if size > MAX_JSON_BYTES:
        raise InputError(f"its architecture takes {size:,} bytes; the limit is {MAX_JSON_BYTES:,}")


def _beside(path: Path, suffixes: tuple[str, ...], lack: str) -> Path:
    """The other file of a model: `cnn.json` goes with `cnn.h5` and with `cnn_weights.h5`."""

    def stem(file: Path) -> str:
        return file.stem.removesuffix(".weights")

    def subject(file: Path) -> list[str]:
        return [word for word in re.split(r"[\W_]", file.stem.lower()) if word not in _ROLES]

    others = sorted(file for file in path.parent.iterdir() if file.suffix.lower() in suffixes)
    found = [file for file in others if stem(file) == stem(path)]
    found = found or [file for file in others if subject(file) == subject(path)]
    if len(found) > 1:
        names = " and ".join(file.name for file in found)
        raise InputError(f"{lack}, and it is unclear which of {names} goes with it")
    if not found:
        raise InputError(
            f"{lack}, and there is no {stem(path)}{suffixes[0]} beside it; write both of "
            "model.to_json() and model.save_weights(), or one file with model.save()"
        )
    return found[0]
