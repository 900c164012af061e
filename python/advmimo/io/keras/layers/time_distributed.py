"""A layer that is applied at each time."""

from advmimo.io.keras.calls import CONVERSIONS, Call, converts
from advmimo.io.keras.description import Layer
from advmimo.io.keras.indexing import unstack
from advmimo.io.keras.values import Value, concatenated


@converts("TimeDistributed", "layer")
def _time_distributed(call: Call) -> Value:
    return _at_each_time(call, call.layer.parts["layer"], call.x)


def _at_each_time(call: Call, layer: Layer, x: Value) -> Value:
    if layer.kind == "Sequential":
        for part in layer.parts.values():
            x = _at_each_time(call, part, x)
        return x
    if layer.kind == "InputLayer":
        return x
    if layer.kind == "Flatten" and layer.config.get("data_format") != "channels_first":
        return x.reshaped([x.shape[0], -1])
    if layer.kind == "Reshape":
        return x.reshaped([x.shape[0], *layer.config["target_shape"]])
    # Keras 2 stores the last axis by its number.
    if layer.config.get("axis") in (x.rank - 1, [x.rank - 1]):
        layer.config = {**layer.config, "axis": -1}
    if all(_spans_time(part) for _, part in layer.walk()):
        result: Value = call.run(layer, x)[0]
        return result
    # Any other is repeated for each time, with the same parameters.
    return concatenated([call.run(layer, step)[0].expanded(0) for step in unstack(x, axis=1)], 0)


def _spans_time(layer: Layer) -> bool:
    """Only an axis that is counted from the end stays the same with time before it."""
    given = layer.config.get("axis") or []
    axes = given if isinstance(given, list) else [given]
    return CONVERSIONS[layer.kind].spans_time and all(axis < 0 for axis in axes)
