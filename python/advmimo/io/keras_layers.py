"""The Keras layers that are read, as ops; and the refusal of a saved option that would be lost."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from advmimo.errors import InputError
from advmimo.graph.ops.activations import ELU, LeakyReLU, ReLU, activation_named
from advmimo.graph.ops.base import Op
from advmimo.graph.ops.dense import Linear
from advmimo.graph.ops.normalisation import LayerNorm
from advmimo.graph.weights import affine, parameter, standardising

Layer = Mapping[str, Any]
"""A layer's entry in a model's configuration."""
Config = Mapping[str, Any]
"""Its options."""

# For each, the option that says how strong its noise is.
_NOISE = {
    "Dropout": "rate",
    "GaussianNoise": "stddev",
    "GaussianDropout": "rate",
    "AlphaDropout": "rate",
}
# These shape training, building or speed, and no output of the trained network.
_HARMLESS = {
    *("name", "trainable", "dtype", "autocast", "dynamic", "fused", "synchronized", "momentum"),
    *("renorm", "renorm_clipping", "renorm_momentum", "virtual_batch_size", "input_dim"),
}
_HARMLESS_ENDINGS = ("_initializer", "_regularizer", "_constraint", "_shape")
_KERAS_PACKAGES = ("keras", "tf_keras", "keras_core", "tensorflow")
# Where Keras' function has another default than torch's, or does nothing.
_OWN_ACTIVATIONS: dict[str | None, list[Op]] = {
    "leaky_relu": [LeakyReLU(0.2)],
    "linear": [],
    None: [],
}


def _dense(config: Config, *arrays: Tensor) -> list[Op]:
    if len(arrays) != 1 + config.get("use_bias", True) or arrays[0].shape[1:] != (config["units"],):
        raise InputError(f"{config['name']!r} has other weights than a plain Dense layer")
    weights = (parameter(array.t(), config.get("trainable", True)) for array in arrays)
    return [Linear(*weights), *_activation(config)]


def _activation(config: Config) -> list[Op]:
    given = config["activation"]
    if isinstance(given, dict):
        if given.get("class_name") in ("ELU", "ReLU", "LeakyReLU"):
            return check_layer(given).convert(given["config"])
    elif given in _OWN_ACTIVATIONS:
        return _OWN_ACTIVATIONS[given]
    # To Keras 2, a name with capitals is a layer's, and has that layer's defaults.
    elif given.islower() and (kind := activation_named(given)):
        return [kind()]
    raise InputError(f"the activation {given!r} of {config['name']!r} is not supported")


def _rectifier(config: Config) -> list[Op]:
    slope = config.get("negative_slope", config.get("alpha", 0.0))
    return [LeakyReLU(float(slope)) if slope else ReLU()]


def _rescaling(config: Config) -> list[Op]:
    return [affine(scale=_plain(config["scale"]), shift=_plain(config["offset"]))]


def _normalization(config: Config, *arrays: Tensor) -> list[Op]:
    given = (config.get(key) for key in ("mean", "variance"))
    mean, variance = [torch.tensor(_plain(v)) for v in given if v is not None] or arrays[:2]
    spread = variance.double().sqrt().clamp_min(1e-7)
    return [affine(scale=spread, shift=mean) if config.get("invert") else affine(mean, 1 / spread)]


def _batch_normalization(config: Config, *arrays: Tensor) -> list[Op]:
    # Renormalisation adds more arrays, for training only.
    gamma, beta, mean, variance, *_ = _with_gamma_and_beta(config, list(arrays))
    return [standardising(mean, variance, config["epsilon"], gamma, beta)]


def _layer_normalization(config: Config, *arrays: Tensor) -> list[Op]:
    gamma, beta, *_ = _with_gamma_and_beta(config, list(arrays))
    return [LayerNorm((len(gamma),), weight=gamma, bias=beta, eps=float(config["epsilon"]))]


def _with_gamma_and_beta(config: Config, arrays: list[Tensor]) -> list[Tensor]:
    if not arrays:
        raise InputError(f"the layer {config.get('name')!r} without weights is not supported")
    if not config.get("scale", True):
        arrays.insert(0, torch.ones_like(arrays[0]))
    if not config.get("center", True):
        arrays.insert(1, torch.zeros_like(arrays[0]))
    return arrays


def _plain(value: Any) -> Any:
    """Keras 3 wraps an array in a description of its type."""
    return value["config"]["value"] if isinstance(value, dict) else value


class Conversion(NamedTuple):
    convert: Callable[..., list[Op]]
    """From the options and then each weight, to ops of which the first takes the layer's inputs."""
    options: Collection[str] | None
    """Those that it follows. Any other must be unset or harmless; with None, all are harmless."""
    has_weights: bool = False


_SCALED = {"axis", "epsilon", "center", "scale"}
CONVERSIONS = {
    "Dense": Conversion(_dense, {"units", "activation", "use_bias"}, True),
    "Activation": Conversion(_activation, {"activation"}),
    "ELU": Conversion(lambda config: [ELU(float(config["alpha"]))], {"alpha"}),
    "ReLU": Conversion(_rectifier, {"negative_slope"}),
    "LeakyReLU": Conversion(_rectifier, {"negative_slope", "alpha"}),
    "Rescaling": Conversion(_rescaling, {"scale", "offset"}),
    "BatchNormalization": Conversion(_batch_normalization, _SCALED, True),
    "LayerNormalization": Conversion(_layer_normalization, _SCALED, True),
    "Normalization": Conversion(_normalization, {"axis", "mean", "variance", "invert"}, True),
} | dict.fromkeys((*_NOISE, "InputLayer"), Conversion(lambda config: [], None))


def check_layer(layer: Layer, rank: int = 2) -> Conversion:
    """Raises unless its ops compute what it does, on inputs of `rank` axes with the batch's."""
    kind, config = layer["class_name"], layer["config"]
    the_layer = f"the layer {config.get('name')!r} ({kind})"

    def unsupported(detail: str = "") -> InputError:
        return InputError(f"{the_layer}{detail} is not supported")

    if kind not in CONVERSIONS:
        raise unsupported()
    if (layer.get("module", "keras") or "").partition(".")[0] not in _KERAS_PACKAGES:
        raise unsupported(", a class of your own with the name of Keras',")
    # Whole numbers are rounded or quantised. Floats of any width are computed as float32.
    dtype = config.get("dtype") or "float32"
    dtype = dtype if isinstance(dtype, str) else dtype["config"].get("name", dtype["class_name"])
    if dtype.removeprefix("mixed_") not in ("float16", "bfloat16", "float32", "float64"):
        raise unsupported(f" with dtype={dtype!r}")
    followed = CONVERSIONS[kind].options or config
    for key, value in config.items():
        is_known = key in followed or key in _HARMLESS or key.endswith(_HARMLESS_ENDINGS)
        if key == "axis" and value not in (-1, rank - 1, [-1], [rank - 1], None, []):
            raise unsupported(f" with axis={value}")
        # A cap of 0 is still a cap.
        if not is_known and (value or (key == "max_value" and value is not None)):
            raise unsupported(f" with {key}={value!r}")
    is_noisy = kind in _NOISE and config.get(_NOISE[kind]) != 0
    trains_differently = is_noisy or kind == "BatchNormalization"
    if trains_differently and any(call.get("training") for call in _call_options(layer)):
        raise InputError(
            f"{the_layer} is called with training=True, so its outputs are random or depend on "
            "the batch; save the model without that argument"
        )
    return CONVERSIONS[kind]


def _call_options(layer: Layer) -> Iterator[Mapping[str, Any]]:
    """Keras 3 stores them as `kwargs`, and Keras 2 after each `[name, call, output]`."""
    for node in layer.get("inbound_nodes", ()):
        if isinstance(node, Mapping):
            yield node.get("kwargs", {})
        else:
            for link in [node] if isinstance(node[0], str) else node:
                yield from link[3:]
