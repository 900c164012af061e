"""The layers that `x + y`, a slice or a function of `keras.ops` or TensorFlow leaves in a model."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from advmimo.graph.ops import arithmetic as ops
from advmimo.graph.ops.activations import Abs, Clamp, Reciprocal, Sqrt, Square
from advmimo.graph.ops.base import Unsupported
from advmimo.graph.ops.dense import Linear
from advmimo.graph.ops.pooling import Max, Mean, Reduction, Sum
from advmimo.graph.weights import parameter
from advmimo.io.keras import indexing
from advmimo.io.keras.activations import activation_function
from advmimo.io.keras.arithmetic import negative, of_all, of_two, unit_length
from advmimo.io.keras.calls import Call
from advmimo.io.keras.tensorflow_nodes import Spelling, as_function
from advmimo.io.keras.values import Value, joined

_NAMESPACES = ("", "math", "nn", "__operators__")
# The libraries' other names for the arguments of the functions here.
_ARGUMENTS = {
    **{"x1": "x", "x2": "y", "b": "y", "slice_spec": "key", "newshape": "shape", "perm": "axes"},
    **{"keep_dims": "keepdims", "multiples": "repeats", "paddings": "pad_width"},
    **{"clip_value_min": "x_min", "clip_value_max": "x_max", "ord": "order"},
}


def _power(x: Value, y: Any) -> Value:
    if isinstance(x, Value) and type(y) in (int, float):
        if y < 0:
            return _power(x, -y).apply(Reciprocal())
        if y in (0.5, 2):
            return x.apply(Sqrt() if y == 0.5 else Square())
        if y in range(1, 9):
            return of_all(ops.Multiply, [x] * int(y))
    raise Unsupported("its exponent is not ±0.5 or a small whole number")


def _reduce(kind: type[Reduction], x: Value, axis: Any = None, keepdims: bool = False) -> Value:
    return x.reduced(kind, x.axes(axis), bool(keepdims))


def _least(x: Value, axis: Any = None, keepdims: bool = False) -> Value:
    return negative(_reduce(Max, negative(x), axis, keepdims))


def _variance(x: Value, axis: Any = None, keepdims: bool = False) -> Value:
    centred = of_two(ops.Subtract, x, _reduce(Mean, x, axis, keepdims=True))
    return _reduce(Mean, centred.apply(Square()), axis, keepdims)


def _deviation(x: Value, axis: Any = None, keepdims: bool = False) -> Value:
    return _variance(x, axis, keepdims).apply(Sqrt())


def _norm(x: Value, order: Any = None, axis: Any = None, keepdims: bool = False) -> Value:
    # Over two axes, the orders 1 and 2 are those of a matrix.
    if order not in (None, "euclidean", "fro", *((1, 2) if len(x.axes(axis)) == 1 else ())):
        raise Unsupported(f"it takes the norm of order {order!r}")
    if order == 1:
        return _reduce(Sum, x.apply(Abs()), axis, keepdims)
    return _reduce(Sum, x.apply(Square()), axis, keepdims).apply(Sqrt())


def _normalize(x: Value, axis: Any = -1, order: int = 2, epsilon: float | None = None) -> Value:
    if order != 2:
        raise Unsupported(f"it takes the norm of order {order!r}")
    return unit_length(x, x.axes(axis), (epsilon or 1e-7) ** 2)


def _clip(x: Value, x_min: Any, x_max: Any) -> Value:
    if all(type(limit) in (int, float) for limit in (x_min, x_max)):
        return x.apply(Clamp(float(x_min), float(x_max)))
    return of_two(ops.Minimum, of_two(ops.Maximum, x, x_min), x_max)


def _matmul(x: Value, y: Any, transpose_a: bool = False, transpose_b: bool = False) -> Value:
    if not isinstance(x, Value):
        raise Unsupported("its first factor is a constant")
    x = indexing.swap_axes(x, -1, -2) if transpose_a else x
    if isinstance(y, Value):
        return joined(ops.MatrixProduct(), x, indexing.swap_axes(y, -1, -2) if transpose_b else y)
    matrix = torch.tensor(y, dtype=torch.float32)
    if matrix.ndim != 2:
        raise Unsupported("its constant factor is no matrix")
    weight = parameter(matrix if transpose_b else matrix.T, trainable=False)
    return x.with_last(x.rank - 1).apply(Linear(weight))


def _cast(x: Value, dtype: str) -> Value:
    if dtype not in ("float32", "float64"):
        raise Unsupported(f"it casts to {dtype}")
    return x


def _of_two(kind: type[ops.OfTwo], x: Any, y: Any) -> Value | int:
    # The sizes for a reshape are computed so too.
    if type(x) is type(y) is int and kind in (ops.Add, ops.Multiply):
        return sum((x, y)) if kind is ops.Add else math.prod((x, y))
    return of_two(kind, x, y)


_SPELLED: dict[str, Callable[..., Any]] = {
    "add": partial(_of_two, ops.Add),
    "subtract": partial(_of_two, ops.Subtract),
    "multiply": partial(_of_two, ops.Multiply),
    "divide truediv true_divide": partial(_of_two, ops.Divide),
    "maximum": partial(_of_two, ops.Maximum),
    "minimum": partial(_of_two, ops.Minimum),
    "add_n": partial(of_all, ops.Add),
    "negative": negative,
    "power pow": _power,
    "absolute": lambda x: x.apply(Abs()),
    "rsqrt": lambda x: _power(x, -0.5),
    "clip clip_by_value": _clip,
    "matmul": _matmul,
    "mean reduce_mean": partial(_reduce, Mean),
    "sum reduce_sum": partial(_reduce, Sum),
    "max amax reduce_max": partial(_reduce, Max),
    "min amin reduce_min": _least,
    "var reduce_variance": _variance,
    "std reduce_std": _deviation,
    "norm": _norm,
    "normalize": _normalize,
    "l2_normalize": lambda x, axis=None, epsilon=1e-12: unit_length(x, x.axes(axis), epsilon),
    "cast": _cast,
    "identity copy convert_to_tensor": lambda x: x,
    "get_item": indexing.get_item,
    "shape": indexing.shape_of,
    "reshape": indexing.reshape,
    "transpose": indexing.transpose,
    "swapaxes": indexing.swap_axes,
    "expand_dims": indexing.expand_dims,
    "squeeze": indexing.squeeze,
    "concatenate concat": indexing.concatenate,
    "stack": indexing.stack,
    "unstack": indexing.unstack,
    "split": indexing.split,
    "take gather": indexing.take,
    "flip reverse": indexing.flip,
    "tile": indexing.tile,
    "pad": indexing.pad,
}
_FUNCTIONS = {
    name.replace("_", ""): function
    for names, function in _SPELLED.items()
    for name in names.split()
}


def call_function(call: Call) -> list[Any]:
    """Its results: values, or the numbers of a shape. An argument that is not followed raises."""
    name, args, given = _spelled_out(call)
    key = name.lower().replace("_", "")
    function = _FUNCTIONS.get(key) or activation_function(name, call.layer.origin)
    if function is None:
        raise call.layer.unsupported(f"with the function {name}" * (name != call.layer.kind))
    renamed = _ARGUMENTS | ({"alpha": "negative_slope"} if key == "leakyrelu" else {})
    signature = inspect.signature(function)
    kwargs = {}
    for argument, value in given.items():
        own = renamed.get(argument, argument)
        # TensorFlow passes None where it means the default.
        if own in signature.parameters and (value is not None or call.layer.origin.is_keras_3):
            kwargs[own] = value
        elif not _is_idle(argument, value):
            raise call.layer.unsupported(f"with the argument {argument}")
    results: Any = function(*args, **kwargs)
    return results if key in ("split", "unstack") else [results]


def _is_idle(argument: str, value: object) -> bool:
    """Whether an argument that is not followed changes nothing. A 0 may, as in `initial=0`."""
    if value is None or value is False or argument in ("name", "training"):
        return True
    return (argument, value) in (("dtype", "float32"), ("batch_dims", 0))


def _spelled_out(call: Call) -> Spelling:
    layer, args = call.layer, list(call.args)
    if layer.kind == "TensorFlowOpLayer":
        return as_function(call)
    if "function" not in layer.config:
        return Spelling(layer.kind, args, {**layer.config, **call.kwargs})
    path = layer.config["function"].removeprefix("compat.v1.")
    namespace, _, name = path.rpartition(".")
    is_known = namespace in _NAMESPACES or path == "linalg.matmul"
    return Spelling(name if is_known else path, args, dict(call.kwargs))
