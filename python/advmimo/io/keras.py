"""Graphs from Keras' `.h5` and `.keras` files, without Keras."""

import io
import json
import math
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import h5py
import torch
from torch import nn

from advmimo.errors import InputError
from advmimo.graph.core import Graph, Wiring, wired
from advmimo.graph.twin import twin
from advmimo.io.files import parsing
from advmimo.io.hdf5 import declared_bytes, member, open_hdf5, read_float32
from advmimo.io.keras_layers import Layer, check_layer
from advmimo.io.limits import check_model_size, check_unpacked_size

_WEIGHTS = ("kernel", "bias", "gamma", "beta", "moving_mean", "moving_variance")
# Keras 2.13 has another name for the layers' group, and Keras 2 on Windows another separator.
_LAYER_GROUPS = tuple(
    group + separator
    for group in ("layers", "_layer_checkpoint_dependencies")
    for separator in "/\\"
)


def load_keras(path: Path) -> nn.Module:
    """One chain of layers, as `model.save()` wrote it, in float32."""
    # The content decides, since Keras 2 wrote HDF5 under the name .keras too.
    with parsing(path, "Keras model"), path.open("rb") as file:
        return twin(_read_archive(path) if file.read(2) == b"PK" else _read_h5(path))


def _read_h5(path: Path) -> Graph:
    def weights(layer: Layer) -> list[h5py.Dataset]:
        group = member(file, f"model_weights/{layer['config']['name']}")
        names = [n.decode() if isinstance(n, bytes) else n for n in group.attrs["weight_names"]]
        return [member(group, name) for name in sorted(names, key=_weight_order)]

    with open_hdf5(path) as file:
        if "model_config" not in file.attrs:
            raise InputError(
                "holds no architecture; write it with model.save(), not save_weights()"
            )
        return _graph(json.loads(file.attrs["model_config"]), weights, path)


def _weight_order(name: str) -> int:
    """The file lists frozen weights last, so a frozen gamma would pass for beta."""
    stem = name.rpartition("/")[2]
    return next((at for at, each in enumerate(_WEIGHTS) if stem.startswith(each)), len(_WEIGHTS))


def _read_archive(path: Path) -> Graph:
    seen: Counter[str] = Counter()

    def weights(layer: Layer) -> list[h5py.Dataset]:
        """They are filed under each layer's class and its count, not under its name."""
        stem = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", layer["class_name"]).lower()
        group = member(file, f"{top}{stem}{f'_{seen[stem]}' * bool(seen[stem])}/vars")
        seen[stem] += 1
        return [member(group, str(index)) for index in range(len(group))]

    with zipfile.ZipFile(path) as archive:
        check_unpacked_size(sum(entry.file_size for entry in archive.infolist()), path)
        model = json.loads(archive.read("config.json"))
        with h5py.File(io.BytesIO(archive.read("model.weights.h5")), "r") as file:
            top = next((g for g in _LAYER_GROUPS if any(f"{n}/".startswith(g) for n in file)), "")
            return _graph(model, weights, path)


def _graph(model: Layer, weights: Callable[[Layer], list[h5py.Dataset]], path: Path) -> Graph:
    layers, sources = _layers(model)
    first = layers[0]["config"]
    rank = len(first.get("batch_shape") or first.get("batch_input_shape") or (None, None))
    kinds = [check_layer(layer, rank) for layer in layers]
    stored = [weights(each) if k.has_weights else [] for each, k in zip(layers, kinds, strict=True)]
    arrays = [array for own in stored for array in own]
    check_model_size(parameters=sum(math.prod(array.shape) for array in arrays))
    check_unpacked_size(declared_bytes(arrays), path)
    wiring: Wiring = []
    results = {-1: 0}
    for index, (layer, kind, own) in enumerate(zip(layers, kinds, stored, strict=True)):
        inputs = tuple(results[source] for source in sources[index])
        for op in kind.convert(layer["config"], *(torch.as_tensor(read_float32(a)) for a in own)):
            wiring.append((op, inputs))
            inputs = (len(wiring),)
        (results[index],) = inputs
    return wired(wiring)


def _layers(model: Layer) -> tuple[list[Layer], list[list[int]]]:
    """And for each, the places of the layers that it reads; the model's input is at -1."""
    config = model["config"]
    if model["class_name"] not in ("Sequential", "Functional", "Model"):
        raise InputError(f"a model of class {model['class_name']} is not supported")
    layers: list[Layer] = config if isinstance(config, list) else config["layers"]
    check_model_size(layers=len(layers))
    sources = in_turn = [[place] for place in range(-1, len(layers))]
    if model["class_name"] != "Sequential":
        places = {layer["config"]["name"]: place for place, layer in enumerate(layers)}
        links = [*(layer["inbound_nodes"] for layer in layers[1:]), config["output_layers"]]
        sources = [[-1], *([places[name] for name in _sources(link)] for link in links)]
    if sources != in_turn:
        raise InputError("the model branches; only a single chain of layers is supported")
    return layers, sources


def _sources(node: object) -> Iterator[str]:
    """The layers named in a piece of wiring, where a link is `[name, call, output, ...]`."""
    if isinstance(node, list) and len(node) >= 3 and isinstance(node[0], str):
        yield node[0]
    elif isinstance(node, list | dict):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _sources(child)
