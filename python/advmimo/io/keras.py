"""Dense networks from Keras' `.h5` and `.keras` files, without Keras."""

import io
import json
import math
import re
import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import h5py
import torch
from torch import Tensor, nn

from advmimo.errors import InputError
from advmimo.io.files import PathLike, parsing
from advmimo.io.hdf5 import declared_bytes, member
from advmimo.io.layers import affine_layer, build_layer, build_network, check_size
from advmimo.io.limits import check_unpacked_size

_Layer = Mapping[str, Any]
_ACTIVATIONS: dict[str, dict[str, float]] = {
    "elu": {"alpha": 1.0},
    "relu": {},
    "leaky_relu": {"negative_slope": 0.2},
    "tanh": {},
    "sigmoid": {},
}
_IDLE_IN_INFERENCE = ("InputLayer", "Dropout", "GaussianNoise", "GaussianDropout", "AlphaDropout")
_WITH_WEIGHTS = ("Dense", "BatchNormalization", "LayerNormalization", "Normalization")


def load_h5(path: PathLike) -> nn.Sequential:
    """One chain of layers, as `model.save("name.h5")` wrote it, in float32."""
    with parsing(path, "Keras model"), h5py.File(path, "r", locking=False) as file:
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
            weights.append([member(group, name) for name in names])
        return _network(layers, weights, path)


def load_archive(path: PathLike) -> nn.Sequential:
    """The same from a `.keras` file."""
    with parsing(path, "Keras model"), zipfile.ZipFile(path) as archive:
        check_unpacked_size(sum(entry.file_size for entry in archive.infolist()), path)
        layers = _chain(json.loads(archive.read("config.json")))
        with h5py.File(io.BytesIO(archive.read("model.weights.h5")), "r") as file:
            # Weights are filed under each layer's class and its count, not under its name.
            seen: Counter[str] = Counter()
            weights = []
            for layer in layers:
                kind, count = layer["class_name"], 0
                stem = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", kind).lower()
                if kind in _WITH_WEIGHTS:
                    group = member(file, f"layers/{stem}{f'_{seen[kind]}' * bool(seen[kind])}/vars")
                    count = len(group)
                seen[kind] += 1
                weights.append([member(group, str(index)) for index in range(count)])
            return _network(layers, weights, path)


def _network(
    layers: Sequence[_Layer], weights: Sequence[Sequence[h5py.Dataset]], path: PathLike
) -> nn.Sequential:
    arrays = [array for own in weights for array in own]
    check_size(0, sum(math.prod(array.shape) for array in arrays))
    check_unpacked_size(declared_bytes(arrays), path)
    return build_network(
        module
        for layer, own in zip(layers, weights, strict=True)
        for module in _convert(layer, [torch.as_tensor(a[()].astype("float32")) for a in own])
    )


def _chain(model: _Layer) -> Sequence[_Layer]:
    config = model["config"]
    if model["class_name"] not in ("Sequential", "Functional", "Model"):
        raise InputError(f"a model of class {model['class_name']} is not supported")
    layers: list[_Layer] = config if isinstance(config, list) else config["layers"]
    check_size(len(layers), 0)
    if model["class_name"] != "Sequential":
        names = [layer["config"]["name"] for layer in layers]
        wiring = [layer["inbound_nodes"] for layer in layers[1:]] + [config["output_layers"]]
        if [list(_sources(nodes)) for nodes in wiring] != [[name] for name in names]:
            raise InputError("the model branches; only a single chain of layers is supported")
    return layers


def _sources(node: object) -> Iterator[str]:
    """The layers named in a piece of wiring, where a link is `[name, call, output, ...]`."""
    if isinstance(node, list) and len(node) >= 3 and isinstance(node[0], str):
        yield node[0]
    elif isinstance(node, list | dict):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _sources(child)


def _convert(layer: _Layer, arrays: list[Tensor]) -> Iterator[nn.Module]:
    kind, config = layer["class_name"], layer["config"]
    last_axis = config.get("axis", -1) in (-1, 1, [-1], [1], None)
    if kind == "Dense":
        yield _dense(config, arrays)
    if kind in ("Dense", "Activation"):
        activation = config["activation"]
        if isinstance(activation, str) and activation in _ACTIVATIONS:
            yield build_layer(activation, _ACTIVATIONS[activation], {})
        elif activation != "linear":
            raise InputError(
                f"the activation {activation!r} of {config['name']!r} is not supported"
            )
    elif kind == "ELU":
        yield build_layer("elu", config, {})
    elif kind == "LeakyReLU" or (
        kind == "ReLU" and config.get("max_value") is None and not config.get("threshold")
    ):
        slope = config.get("negative_slope", config.get("alpha", 0.0))
        yield build_layer("leaky_relu" if slope else "relu", {"negative_slope": slope}, {})
    elif kind == "Rescaling":
        yield affine_layer(scale=_plain(config["scale"]), shift=_plain(config["offset"]))
    elif kind in _WITH_WEIGHTS and last_axis and not config.get("rms_scaling"):
        yield _normalisation(kind, config, arrays)
    elif kind not in _IDLE_IN_INFERENCE:
        raise InputError(f"the layer {config['name']!r} ({kind}) is not supported")


def _dense(config: _Layer, arrays: Sequence[Tensor]) -> nn.Module:
    names = ("weight", "bias") if config.get("use_bias", True) else ("weight",)
    if len(arrays) != len(names) or config.get("lora_rank") or config.get("quantization_config"):
        raise InputError(f"{config['name']!r} has other weights than a plain Dense layer")
    state = {name: array.t() for name, array in zip(names, arrays, strict=True)}
    widths = {"in_features": state["weight"].shape[1], "out_features": config["units"]}
    return build_layer("linear", widths, state).requires_grad_(config.get("trainable", True))


def _normalisation(kind: str, config: _Layer, arrays: list[Tensor]) -> nn.Module:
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
        raise InputError(f"the layer {config['name']!r} ({kind}) without weights is not supported")
    like = arrays[0]
    gamma = arrays.pop(0) if config.get("scale", True) else torch.ones_like(like)
    beta = arrays.pop(0) if config.get("center", True) else torch.zeros_like(like)
    if kind == "LayerNormalization":
        arguments = {"normalized_shape": [len(like)], "eps": config["epsilon"]}
        return build_layer("layer_norm", arguments, {"weight": gamma, "bias": beta})
    mean, variance = arrays
    return affine_layer(mean, gamma / (variance.double() + config["epsilon"]).sqrt(), beta)


def _plain(value: Any) -> Any:
    """Keras 3 wraps an array in a description of its type."""
    return value["config"]["value"] if isinstance(value, dict) else value
