"""Dense networks from Keras' HDF5 files, without TensorFlow."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import h5py
import torch
from torch import nn

from advmimo.errors import InputError
from advmimo.io.files import PathLike, parsing
from advmimo.io.layers import build_layer, build_network, check_size

_Layer = Mapping[str, Any]
_ACTIVATIONS: dict[str, dict[str, float]] = {
    "elu": {"alpha": 1.0},
    "relu": {},
    "leaky_relu": {"negative_slope": 0.2},
    "tanh": {},
    "sigmoid": {},
}
_IDLE_IN_INFERENCE = ("InputLayer", "Dropout", "GaussianNoise", "GaussianDropout", "AlphaDropout")


def load_keras(path: PathLike) -> nn.Sequential:
    """A chain of Dense and activation layers, as `model.save("name.h5")` wrote it, in float32."""
    with parsing(path, "Keras model"), h5py.File(path, "r", locking=False) as file:
        if "model_config" not in file.attrs:
            raise InputError(
                "holds no architecture; write it with model.save(), not save_weights()"
            )
        layers = _chain(json.loads(file.attrs["model_config"]))
        check_size(len(layers), 0)
        weights = [_weights(file, layer) for layer in layers]
        check_size(0, sum(math.prod(array.shape) for arrays in weights for array in arrays))
        return build_network(
            module
            for layer, arrays in zip(layers, weights, strict=True)
            for module in _convert(layer, arrays)
        )


def _chain(model: _Layer) -> Sequence[_Layer]:
    config = model["config"]
    layers: list[_Layer] = config if isinstance(config, list) else config["layers"]
    if model["class_name"] == "Sequential":
        return layers
    if model["class_name"] not in ("Functional", "Model"):
        raise InputError(f"a model of class {model['class_name']} is not supported")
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


def _weights(file: h5py.File, layer: _Layer) -> list[h5py.Dataset]:
    if layer["class_name"] != "Dense":
        return []
    group = _member(file, f"model_weights/{layer['config']['name']}")
    names = (n.decode() if isinstance(n, bytes) else n for n in group.attrs["weight_names"])
    arrays = [_member(group, name) for name in names]
    if any(array.external or array.is_virtual for array in arrays):
        raise InputError("its weights are stored in other files")
    return arrays


def _member(group: h5py.Group, path: str) -> Any:
    """`group[path]`, but never through a link, which could lead to another file."""
    for name in path.split("/"):
        if not isinstance(group.get(name, getlink=True), h5py.HardLink):
            raise InputError(f"the weights {path!r} are missing")
        group = group[name]
    return group


def _convert(layer: _Layer, arrays: Sequence[h5py.Dataset]) -> Iterator[nn.Module]:
    kind, config = layer["class_name"], layer["config"]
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
    elif kind not in _IDLE_IN_INFERENCE:
        raise InputError(f"the layer {config['name']!r} ({kind}) is not supported")


def _dense(config: _Layer, arrays: Sequence[h5py.Dataset]) -> nn.Module:
    names = ("weight", "bias") if config.get("use_bias", True) else ("weight",)
    if len(arrays) != len(names) or any(array.dtype.kind != "f" for array in arrays):
        raise InputError(f"{config['name']!r} has other weights than a plain Dense layer")
    state = {
        name: torch.from_numpy(array[()].astype("float32").T)
        for name, array in zip(names, arrays, strict=True)
    }
    widths = {"in_features": state["weight"].shape[1], "out_features": config["units"]}
    return build_layer("linear", widths, state).requires_grad_(config.get("trainable", True))
