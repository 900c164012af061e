"""Dense networks from Keras' `.h5` and `.keras` files, without Keras."""

import io
import json
import math
import re
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import h5py
import torch
from torch import Tensor, nn

from advmimo.errors import InputError
from advmimo.io.files import PathLike, check_readable, parsing
from advmimo.io.hdf5 import declared_bytes, member, open_hdf5, read_float32
from advmimo.io.keras_options import Layer, check_layer, unsupported
from advmimo.io.layers import affine_layer, build_layer, build_network, check_size
from advmimo.io.limits import check_unpacked_size

_ACTIVATIONS: dict[str, dict[str, float]] = {
    "elu": {"alpha": 1.0},
    "relu": {},
    "leaky_relu": {"negative_slope": 0.2},
    "tanh": {},
    "sigmoid": {},
}
_ACTIVATION_LAYERS = ("ELU", "ReLU", "LeakyReLU")
_WITH_WEIGHTS = ("Dense", "BatchNormalization", "LayerNormalization", "Normalization")
_WEIGHTS = ("kernel", "bias", "gamma", "beta", "moving_mean", "moving_variance")
# Keras 2.13 has another name for the layers' group, and Keras 2 on Windows another separator.
_LAYER_GROUPS = tuple(
    group + separator
    for group in ("layers", "_layer_checkpoint_dependencies")
    for separator in "/\\"
)


def load_keras(path: PathLike) -> nn.Sequential:
    """One chain of layers, as `model.save()` wrote it, in float32."""
    # The content decides, since Keras 2 wrote HDF5 under the name .keras too.
    with check_readable(path).open("rb") as file:
        is_archive = file.read(2) == b"PK"
    return _load_archive(path) if is_archive else _load_h5(path)


def _load_h5(path: PathLike) -> nn.Sequential:
    with parsing(path, "Keras model"), open_hdf5(path) as file:
        if "model_config" not in file.attrs:
            raise InputError(
                "holds no architecture; write it with model.save(), not save_weights()"
            )
        layers, weights = _chain(json.loads(file.attrs["model_config"])), []
        for layer in layers:
            names: list[str] = []
            if layer["class_name"] in _WITH_WEIGHTS:
                group = member(file, f"model_weights/{layer['config']['name']}")
                names = [
                    n.decode() if isinstance(n, bytes) else n for n in group.attrs["weight_names"]
                ]
            weights.append([member(group, name) for name in sorted(names, key=_weight_order)])
        return _network(layers, weights, path)


def _weight_order(name: str) -> int:
    """The file lists frozen weights last, so a frozen gamma would pass for beta."""
    stem = name.rpartition("/")[2]
    return next((at for at, each in enumerate(_WEIGHTS) if stem.startswith(each)), len(_WEIGHTS))


def _load_archive(path: PathLike) -> nn.Sequential:
    with parsing(path, "Keras model"), zipfile.ZipFile(path) as archive:
        check_unpacked_size(sum(entry.file_size for entry in archive.infolist()), path)
        layers = _chain(json.loads(archive.read("config.json")))
        with h5py.File(io.BytesIO(archive.read("model.weights.h5")), "r") as file:
            # Weights are filed under each layer's class and its count, not under its name.
            seen: Counter[str] = Counter()
            weights = []
            top = next((g for g in _LAYER_GROUPS if any(f"{n}/".startswith(g) for n in file)), "")
            for layer in layers:
                kind, count = layer["class_name"], 0
                stem = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", kind).lower()
                if kind in _WITH_WEIGHTS:
                    group = member(file, f"{top}{stem}{f'_{seen[kind]}' * bool(seen[kind])}/vars")
                    count = len(group)
                seen[kind] += 1
                weights.append([member(group, str(index)) for index in range(count)])
            return _network(layers, weights, path)


def _network(
    layers: Sequence[Layer], weights: Sequence[Sequence[h5py.Dataset]], path: PathLike
) -> nn.Sequential:
    arrays = [array for own in weights for array in own]
    check_size(0, sum(math.prod(array.shape) for array in arrays))
    check_unpacked_size(declared_bytes(arrays), path)
    first = layers[0]["config"]
    rank = len(first.get("batch_shape") or first.get("batch_input_shape") or (None, None))
    return build_network(
        module
        for layer, own in zip(layers, weights, strict=True)
        for module in _convert(layer, [torch.as_tensor(read_float32(a)) for a in own], rank)
    )


def _chain(model: Layer) -> Sequence[Layer]:
    config = model["config"]
    if model["class_name"] not in ("Sequential", "Functional", "Model"):
        raise InputError(f"a model of class {model['class_name']} is not supported")
    layers: list[Layer] = config if isinstance(config, list) else config["layers"]
    check_size(len(layers), 0)
    if model["class_name"] != "Sequential":
        names = [layer["config"]["name"] for layer in layers]
        wiring = [layer["inbound_nodes"] for layer in layers[1:]] + [config["output_layers"]]
        if [list(_sources(nodes)) for nodes in wiring] != [[name] for name in names]:
            raise InputError("the model branches; only a single chain of layers is supported")
    for layer in layers:
        check_layer(layer)
    return layers


def _sources(node: object) -> Iterator[str]:
    """The layers named in a piece of wiring, where a link is `[name, call, output, ...]`."""
    if isinstance(node, list) and len(node) >= 3 and isinstance(node[0], str):
        yield node[0]
    elif isinstance(node, list | dict):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _sources(child)


def _convert(layer: Layer, arrays: list[Tensor], rank: int) -> Iterator[nn.Module]:
    """`rank` counts the axes of its input, with the batch's."""
    kind, config = layer["class_name"], layer["config"]
    if kind == "Dense":
        yield _dense(config, arrays)
    if kind in ("Dense", "Activation"):
        yield from _activation(config, rank)
    elif kind == "ELU":
        yield build_layer("elu", config, {})
    elif kind in ("LeakyReLU", "ReLU"):
        slope = config.get("negative_slope", config.get("alpha", 0.0))
        yield build_layer("leaky_relu" if slope else "relu", {"negative_slope": slope}, {})
    elif kind == "Rescaling":
        yield affine_layer(scale=_plain(config["scale"]), shift=_plain(config["offset"]))
    elif kind in _WITH_WEIGHTS:
        if config.get("axis") not in (-1, rank - 1, [-1], [rank - 1], None, []):
            raise unsupported(layer, f" with axis={config['axis']}")
        yield _normalisation(layer, arrays)


def _activation(config: Layer, rank: int) -> Iterator[nn.Module]:
    activation = config["activation"]
    if isinstance(activation, dict) and activation.get("class_name") in _ACTIVATION_LAYERS:
        check_layer(activation)
        yield from _convert(activation, [], rank)
    elif isinstance(activation, str) and activation in _ACTIVATIONS:
        yield build_layer(activation, _ACTIVATIONS[activation], {})
    elif activation not in ("linear", None):
        raise InputError(f"the activation {activation!r} of {config['name']!r} is not supported")


def _dense(config: Layer, arrays: Sequence[Tensor]) -> nn.Module:
    names = ("weight", "bias") if config.get("use_bias", True) else ("weight",)
    if len(arrays) != len(names):
        raise InputError(f"{config['name']!r} has other weights than a plain Dense layer")
    state = {name: array.t() for name, array in zip(names, arrays, strict=True)}
    widths = {"in_features": state["weight"].shape[1], "out_features": config["units"]}
    return build_layer("linear", widths, state).requires_grad_(config.get("trainable", True))


def _normalisation(layer: Layer, arrays: list[Tensor]) -> nn.Module:
    kind, config = layer["class_name"], layer["config"]
    if kind == "Normalization":
        given = [
            torch.tensor(_plain(config[key]))
            for key in ("mean", "variance")
            if config.get(key) is not None
        ]
        mean, variance = given or arrays[:2]
        spread = variance.double().sqrt().clamp_min(1e-7)
        if config.get("invert"):
            return affine_layer(scale=spread, shift=mean)
        return affine_layer(centre=mean, scale=1 / spread)
    if not arrays:
        raise unsupported(layer, " without weights")
    like = arrays[0]
    gamma = arrays.pop(0) if config.get("scale", True) else torch.ones_like(like)
    beta = arrays.pop(0) if config.get("center", True) else torch.zeros_like(like)
    if kind == "LayerNormalization":
        arguments = {"normalized_shape": [len(like)], "eps": config["epsilon"]}
        return build_layer("layer_norm", arguments, {"weight": gamma, "bias": beta})
    mean, variance = arrays[:2]  # Renormalisation adds more, for training only.
    return affine_layer(mean, gamma / (variance.double() + config["epsilon"]).sqrt(), beta)


def _plain(value: Any) -> Any:
    """Keras 3 wraps an array in a description of its type."""
    return value["config"]["value"] if isinstance(value, dict) else value
