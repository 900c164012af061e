"""From a model's description to its graph."""

from typing import Any

import advmimo.io.keras.layers  # noqa: F401  Importing it fills the registry.
from advmimo.errors import InputError
from advmimo.graph.core import Graph
from advmimo.graph.ops.base import Shape, Unsupported
from advmimo.io.keras.calls import CONVERSIONS, Call, check_layer
from advmimo.io.keras.description import Layer
from advmimo.io.keras.functions import call_function
from advmimo.io.keras.values import Draft, Value
from advmimo.io.keras.weights import Weights
from advmimo.io.keras.wiring import input_names
from advmimo.io.limits import check_model_size, within_limits


def build(model: Layer, input_shape: Shape, weights: Weights) -> Graph:
    """The graph, if it is within the limits. `input_shape` is that of a row."""
    for _, layer in model.walk():
        if not layer.is_function:
            check_layer(layer)
    if model.kind != "Sequential" and len(names := input_names(model)) != 1:
        raise InputError(
            f"it has {len(names)} inputs ({', '.join(names)}), and a model here has one; "
            "wrap it in a model that slices them from one keras.Input"
        )
    count = 0

    def evaluate(call: Call) -> list[Any]:
        # Models that each call the next twice make far more calls than they have layers.
        nonlocal count
        count += 1
        check_model_size(layers=count)
        try:
            return call_function(call) if call.layer.is_function else _call_layer(call)
        except Unsupported as error:
            raise InputError(f"{call.layer}: {error}") from error

    draft = Draft(input_shape)
    outputs = evaluate(Call(model, [draft.input], {}, weights, evaluate))
    if len(outputs) != 1 or not isinstance(outputs[0], Value):
        raise InputError(
            f"it has {len(outputs)} outputs, and a model here gives one tensor; "
            "save keras.Model(model.input, model.outputs[0]), or concatenate them"
        )
    return within_limits(draft.finished(outputs[0]))


def _call_layer(call: Call) -> list[Value]:
    conversion = CONVERSIONS[call.layer.kind]
    for name, given in call.kwargs.items():
        # Keras 3 gives a layer of several inputs a list of empty masks.
        unset = all(
            n is None or n is False for n in (given if isinstance(given, list) else [given])
        )
        if not unset and name not in conversion.arguments:
            raise call.layer.unsupported(f"called with {name}")
    results = conversion.convert(call)
    return results if isinstance(results, list) else [results]
