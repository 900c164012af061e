"""Dense layers, activations, dropout and noise."""

from advmimo.errors import InputError
from advmimo.graph.ops.activations import ELU, PReLU
from advmimo.graph.ops.base import Unsupported
from advmimo.graph.ops.dense import Linear
from advmimo.graph.ops.layout import AlphaDropout, Dropout, Dropout1d, Dropout2d
from advmimo.io.keras.activations import activation_function, relu, softmax
from advmimo.io.keras.calls import Call, converts
from advmimo.io.keras.description import is_from_keras
from advmimo.io.keras.values import Value, joined


def activated(call: Call, x: Value) -> Value:
    """After the layer's option `activation`: a name, a function of Keras's, or a layer."""
    if "activation" in call.layer.parts:
        result: Value = call.run(call.layer.parts["activation"], x)[0]
        return result
    given = name = call.config.get("activation") or "linear"
    options = {}
    if isinstance(given, dict):
        name = given["config"] if given["class_name"] == "function" else given["class_name"]
        # This one alone has another default among the ops than among the activations.
        if name == "gelu" and "ops" in given["module"].split("."):
            options["approximate"] = True
    # To Keras 2, a name with capitals is a layer's, whose options the file has lost.
    is_keras = (not isinstance(given, dict) or is_from_keras(given)) and str(name).islower()
    if not is_keras or not (function := activation_function(name, call.layer.origin)):
        raise InputError(f"the activation {name!r} of {call.layer.name!r} is not supported")
    return function(x, **options)


@converts("Dense", "units activation use_bias", spans_time=True)
def _dense(call: Call) -> Value:
    x, units = call.x, call.config["units"]
    if not x.rank:
        raise Unsupported("its input has no axis but the batch's")
    kernel = call.array("kernel", x.shape[-1], units).T
    if x.rank > 1:
        op = Linear(call.parameter("kernel", kernel), call.bias(units))
        return activated(call, x.with_last(x.rank - 1).apply(op))
    # After a Flatten the weights move, once, and not the numbers of each row.
    form = None if list(x.order) == sorted(x.order) else (x.order, x.stored_shape)
    kernel = kernel.unflatten(1, x.unviewed_shape or (1,))
    kernel = kernel.permute(0, *(axis + 1 for axis in x.order or (0,))).flatten(1)
    as_stored = Value(x.draft, x.index, tuple(sorted(x.order))).reshaped([-1])
    op = Linear(call.parameter("kernel", kernel, form), call.bias(units))
    return activated(call, joined(op, as_stored))


@converts("Activation", "activation", spans_time=True)
def _activation(call: Call) -> Value:
    return activated(call, call.x)


@converts("ELU", "alpha", spans_time=True)
def _elu(call: Call) -> Value:
    return call.x.apply(ELU(float(call.config["alpha"])))


@converts("ReLU", "negative_slope max_value", spans_time=True)
@converts("LeakyReLU", "negative_slope alpha", spans_time=True)
def _relu(call: Call) -> Value:
    if call.config.get("max_value") == 0:
        raise call.layer.refused("max_value")
    slope = call.config.get("negative_slope", call.config.get("alpha"))
    return relu(call.x, slope or 0.0, call.config.get("max_value"))


@converts("PReLU", "shared_axes")
def _prelu(call: Call) -> Value:
    x = call.x.settled()
    shared = x.axes(call.config.get("shared_axes") or [])
    sizes = (1 if axis in shared else size for axis, size in enumerate(x.shape))
    slopes = x.placed(call.array("alpha", *sizes))
    slopes = slopes.flatten() if slopes.numel() == len(slopes) else slopes
    return x.apply(PReLU(call.parameter("alpha", slopes, x.order)))


@converts("Softmax", "axis", spans_time=True)
def _softmax(call: Call) -> Value:
    return softmax(call.x, call.config.get("axis", -1))


@converts("Dropout AlphaDropout", "rate", spans_time=True)
@converts("SpatialDropout1D SpatialDropout2D", "rate data_format")
def _dropout(call: Call) -> Value:
    if not (rate := float(call.config.get("rate", 0))):
        return call.x
    call.check_not_training()
    match call.layer.kind:
        case "SpatialDropout1D":
            return call.planes(1).apply(Dropout1d(rate))
        case "SpatialDropout2D":
            return call.planes(2).apply(Dropout2d(rate))
        case "AlphaDropout":
            return call.x.apply(AlphaDropout(rate))
    return call.x.apply(Dropout(rate))


@converts("GaussianNoise GaussianDropout", "stddev rate", spans_time=True)
def _noise(call: Call) -> Value:
    if call.config.get("stddev", call.config.get("rate")) != 0:
        call.check_not_training()
    return call.x


@converts("InputLayer", "batch_size sparse optional")
@converts("Identity ActivityRegularization", "l1 l2", spans_time=True)
def _unchanged(call: Call) -> Value:
    return call.x
