"""The Keras layers that are read, and the refusal of any saved option that would be lost."""

from collections.abc import Iterator, Mapping
from typing import Any

from advmimo.errors import InputError

Layer = Mapping[str, Any]
"""A layer's entry in a model's configuration."""

# For each, the option that says how strong its noise is.
NOISE = {
    "Dropout": "rate",
    "GaussianNoise": "stddev",
    "GaussianDropout": "rate",
    "AlphaDropout": "rate",
}
_SCALED = {"axis", "epsilon", "center", "scale"}
# The options that the conversion follows. Any other must be unset, or be listed as harmless.
_FOLLOWED = {
    "Dense": {"units", "activation", "use_bias"},
    "Activation": {"activation"},
    "ELU": {"alpha"},
    "ReLU": {"negative_slope"},
    "LeakyReLU": {"negative_slope", "alpha"},
    "Rescaling": {"scale", "offset"},
    "BatchNormalization": _SCALED,
    "LayerNormalization": _SCALED,
    "Normalization": {"axis", "mean", "variance", "invert"},
}
# These shape training, building or speed, and no output of the trained network.
_HARMLESS = {
    *("name", "trainable", "dtype", "autocast", "dynamic", "fused", "synchronized", "momentum"),
    *("renorm", "renorm_clipping", "renorm_momentum", "virtual_batch_size", "input_dim"),
}
_HARMLESS_ENDINGS = ("_initializer", "_regularizer", "_constraint", "_shape")
_KERAS_PACKAGES = ("keras", "tf_keras", "keras_core", "tensorflow")


def unsupported(layer: Layer, detail: str = "") -> InputError:
    name = layer["config"].get("name")
    return InputError(f"the layer {name!r} ({layer['class_name']}){detail} is not supported")


def check_layer(layer: Layer) -> None:
    """Raises unless the converted layer computes what the saved one does."""
    kind, config = layer["class_name"], layer["config"]
    if kind not in (*_FOLLOWED, *NOISE, "InputLayer"):
        raise unsupported(layer)
    if (layer.get("module", "keras") or "").partition(".")[0] not in _KERAS_PACKAGES:
        raise unsupported(layer, ", a class of your own with the name of Keras',")
    # Whole numbers are rounded or quantised. Floats of any width are computed as float32.
    dtype = config.get("dtype") or "float32"
    dtype = dtype if isinstance(dtype, str) else dtype["config"].get("name", dtype["class_name"])
    if dtype.removeprefix("mixed_") not in ("float16", "bfloat16", "float32", "float64"):
        raise unsupported(layer, f" with dtype={dtype!r}")
    for key, value in config.items() if kind in _FOLLOWED else ():
        is_known = key in _FOLLOWED[kind] or key in _HARMLESS or key.endswith(_HARMLESS_ENDINGS)
        # A cap of 0 is still a cap.
        if not is_known and (value or (key == "max_value" and value is not None)):
            raise unsupported(layer, f" with {key}={value!r}")
    trains_differently = kind == "BatchNormalization" or (
        kind in NOISE and config.get(NOISE[kind]) != 0
    )
    if trains_differently and any(call.get("training") for call in _call_options(layer)):
        raise InputError(
            f"the layer {config.get('name')!r} ({kind}) is called with training=True, so its "
            "outputs are random or depend on the batch; save the model without that argument"
        )


def _call_options(layer: Layer) -> Iterator[Mapping[str, Any]]:
    """Keras 3 stores them as `kwargs`, and Keras 2 after each `[name, call, output]`."""
    for node in layer.get("inbound_nodes", ()):
        if isinstance(node, Mapping):
            yield node.get("kwargs", {})
        else:
            for link in [node] if isinstance(node[0], str) else node:
                yield from link[3:]
