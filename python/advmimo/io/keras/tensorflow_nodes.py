"""Before TensorFlow 2.4, `x + y` left a layer that holds one node of TensorFlow's graph."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from advmimo.io.keras.calls import Call

# The function for each node that takes its inputs in the same order.
_FUNCTIONS = {
    **{"AddV2": "add", "Sub": "subtract", "Mul": "multiply", "RealDiv": "divide"},
    **{"Neg": "negative", "Pow": "power", "GatherV2": "take", "ReverseV2": "flip"},
    **{name: name for name in ("Add", "Maximum", "Minimum", "Abs", "Square", "Sqrt", "Rsqrt")},
    **{name: name for name in ("Exp", "Log", "Tanh", "Sigmoid", "Relu", "Relu6", "Elu", "Selu")},
    **{name: name for name in ("Softplus", "Softmax", "LogSoftmax", "Identity", "Shape")},
    **{name: name for name in ("Reshape", "Transpose", "ExpandDims", "Tile", "Pad")},
}


class Spelling(NamedTuple):
    """A call of a function, by its name."""

    name: str
    args: list[Any]
    kwargs: dict[str, Any]


def as_function(call: Call) -> Spelling:
    """The function that does what a `TensorFlowOpLayer` does."""
    node, args = call.config["node_def"], list[Any](call.inputs)
    for place, value in sorted((int(k), v) for k, v in call.config.get("constants", {}).items()):
        args.insert(place, value)
    own = {name: _attribute(stored) for name, stored in node.get("attr", {}).items()}
    match op := node["op"]:
        case "Mean" | "Sum" | "Max" | "Min":
            return Spelling(op, args, {"keepdims": own.get("keep_dims")})
        case "LeakyRelu":
            return Spelling(op, args, {"alpha": own.get("alpha")})
        case "Squeeze":
            return Spelling(op, args, {"axis": own.get("squeeze_dims") or None})
        case "MatMul" | "BatchMatMulV2":
            flags = ("transpose_a", "transpose_b") if op == "MatMul" else ("adj_x", "adj_y")
            return Spelling("matmul", [*args, *(own.get(flag, False) for flag in flags)], {})
        case "ConcatV2":
            return Spelling("concatenate", [args[:-1], args[-1]], {})
        case "Pack":
            return Spelling("stack", [args, own.get("axis", 0)], {})
        case "Unpack":
            return Spelling("unstack", args, {"axis": own.get("axis", 0)})
        case "Split":
            return Spelling("split", [args[1], own["num_split"], args[0]], {})
        case "SplitV":
            return Spelling("split", args[:1], {"num_or_size_splits": args[1], "axis": args[2]})
        case "StridedSlice":
            keys = [
                _key(own, 1 << at, *ends) for at, ends in enumerate(zip(*args[1:], strict=True))
            ]
            return Spelling("get_item", [args[0], keys], {})
    if op not in _FUNCTIONS:
        raise call.layer.unsupported(f"with the function {op}")
    return Spelling(_FUNCTIONS[op], args, {"batch_dims": own.get("batch_dims")})


def _attribute(stored: Mapping[str, Any]) -> Any:
    """Protobuf's JSON has a value under the letter of its type, and whole numbers as text."""
    if "list" in stored:
        return [int(each) for each in stored["list"].get("i", ())]
    return int(stored["i"]) if "i" in stored else stored.get("f", stored.get("b"))


def _key(masks: Mapping[str, Any], bit: int, start: int, stop: int, step: int) -> Any:
    """What stood in one place between the brackets."""

    def has(mask: str) -> bool:
        return bool(masks.get(f"{mask}_mask", 0) & bit)

    if has("ellipsis"):
        return ...
    if has("new_axis"):
        return None
    if has("shrink_axis"):
        return start
    return slice(None if has("begin") else start, None if has("end") else stop, step)
