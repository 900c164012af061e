"""A network's graph as a file holds it: JSON that names the tensors."""

import inspect
import reprlib
from collections.abc import Mapping, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import fields
from itertools import starmap
from types import UnionType
from typing import Any, Literal, Union, cast, get_args, get_origin

import numpy as np
from torch import Tensor, nn

from advmimo.errors import InputError, check_choice
from advmimo.graph.core import Graph, Node, Wiring, wired
from advmimo.graph.ops.base import OPS, OPS_BY_LAYER, Op, OpModule, Shape, Unsupported
from advmimo.graph.ops.layout import Dropout, Rearrangement
from advmimo.graph.ops.windows import Windowed
from advmimo.graph.twin import GraphModule, twin_input_shape
from advmimo.models.isolation import is_untouched

_LEARNED = ("weight", "bias", "running")


def graph_of_layers(network: nn.Module, input_shape: Shape | None = None) -> Graph:
    """Of standard layers, however nested. Unlike a trace, its twin also trains as they do.

    `input_shape`, of one row, is needed unless the network is a twin or its layers tell it.
    """
    wiring = _wiring_of(network)
    if input_shape is not None:
        return wired(wiring, input_shape)
    # Layers that were put before a twin may take other rows.
    with suppress(Unsupported):
        return wired(wiring, twin_input_shape(network))
    try:
        return wired(wiring)
    except Unsupported as error:
        if all(_keeps_axes(op) for op, _ in wiring):
            raise
        raise Unsupported(
            "its layers do not tell its input's shape, so it must be given"
        ) from error


def chained_ops(layers: nn.Module) -> list[Op] | None:
    """Those of a chain of standard layers, if they can be stored without their rows' shapes."""
    with suppress(Unsupported):
        wiring = _wiring_of(layers)
        if all(op.name and inputs == (at,) for at, (op, inputs) in enumerate(wiring)):
            return [op for op, _ in wiring]
    return None


def _wiring_of(network: nn.Module) -> Wiring:
    wiring: Wiring = []

    def add(module: nn.Module, *inputs: int) -> int:
        if not is_untouched(module):
            raise Unsupported(f"its {type(module).__name__} has a hook, or a replaced method")
        if type(module) is nn.Sequential:
            for layer in module:
                inputs = (add(layer, *inputs),)
            return inputs[0]
        if type(module) is GraphModule:
            values = [*inputs]
            for layer, own in zip(module.layers, module.inputs, strict=True):
                values.append(add(layer, *(values[value] for value in own)))
            return values[-1]
        if type(module) is OpModule:
            wiring.append((module.op(), inputs))
        elif type(module) in OPS_BY_LAYER:
            wiring.append((OPS_BY_LAYER[type(module)].from_module(module), inputs))
        else:
            raise Unsupported(f"its {type(module).__name__} is no standard layer")
        return len(wiring)

    add(network, 0)
    return wiring


def _keeps_axes(op: Op) -> bool:
    return isinstance(op, Dropout) or not isinstance(op, Windowed | Rearrangement)


def describe(graph: Graph, names: dict[Tensor, str], prefix: str) -> dict[str, Any]:
    """`names` has the name that each tensor is stored under; one that it lacks is entered."""

    def entry(index: int, node: Node) -> dict[str, Any]:
        own = node.op.tensors()
        parameters = {name: each for name, each in own.items() if isinstance(each, nn.Parameter)}
        return {
            "op": node.op.name,
            "inputs": node.inputs,
            "arguments": {k: _for_json(v) for k, v in node.op.arguments().items()},
            "tensors": {k: names.setdefault(v, f"{prefix}.{index}.{k}") for k, v in own.items()},
            "trainable": {name: each.requires_grad for name, each in parameters.items()},
        }

    nodes = [*starmap(entry, enumerate(graph.nodes))]
    return {"input_shape": _for_json(graph.input_shape), "nodes": nodes}


def restore(description: Mapping[str, Any], tensors: MutableMapping[str, Tensor]) -> Graph:
    """From what `describe` gave, or from anything else in a file. See `held` for the tensors."""
    wiring: Wiring = []
    for index, node in enumerate(description["nodes"]):
        if not node["inputs"] or not _is_shape(node["inputs"], least=0):
            raise InputError(f"node {index} reads {node['inputs']!r}, which is no list of values")
        op, count = restore_op(node, tensors), len(node["inputs"])
        try:
            inspect.signature(op.forward).bind(*node["inputs"])
        except TypeError:
            raise InputError(f"node {index} gives {count} inputs to {op.name}") from None
        wiring.append((op, tuple(node["inputs"])))
    shape = description["input_shape"]
    if shape is not None and not _is_shape(shape):
        raise InputError(f"{shape!r} is no shape of an input")
    return wired(wiring, None if shape is None else tuple(shape))


def held(node: Mapping[str, Any], stored: MutableMapping[str, Tensor]) -> dict[str, Tensor]:
    """Those that a node names. Each becomes a parameter once, so what was shared still is."""
    for name, trains in node["trainable"].items():
        tensor = stored[key := node["tensors"][name]]
        if not isinstance(tensor, nn.Parameter):
            can_train = tensor.is_floating_point() or tensor.is_complex()
            stored[key] = nn.Parameter(tensor, bool(trains) and can_train)
    return {name: stored[key] for name, key in node["tensors"].items()}


def restore_op(node: Mapping[str, Any], stored: MutableMapping[str, Tensor]) -> Op:
    check_choice("op", node["op"], OPS)
    tensors = held(node, stored)
    arguments = {k: tuple(v) if isinstance(v, list) else v for k, v in node["arguments"].items()}
    op = OPS[node["op"]].from_parts(tensors, arguments)
    for field in fields(cast(Any, op)):
        value = getattr(op, field.name)
        try:
            setattr(op, field.name, _as_type(value, field.type))
        except TypeError:
            shown = "a tensor" if isinstance(value, Tensor) else reprlib.repr(value)
            raise InputError(f"the {field.name} of a {op.name} layer cannot be {shown}") from None
    for name, tensor in tensors.items():
        is_learned = any(part in name for part in _LEARNED)
        if tensor.is_complex() or (is_learned and not tensor.is_floating_point()):
            raise InputError(f"the {name} of a {op.name} layer cannot be of {tensor.dtype}")
    return op


def _as_type(value: Any, kind: Any) -> Any:
    """The same value, or a TypeError. torch takes no 1 for True, and no number past 64 bits."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        for part in parts:
            with suppress(TypeError):
                return _as_type(value, part)
    elif origin is Literal:
        if value in parts:
            return value
    elif origin is tuple:
        if isinstance(value, tuple):
            return tuple(_as_type(each, parts[0]) for each in value)
    elif isinstance(value, int):
        if (
            kind in (bool, int, float)
            and abs(value) < 2**63
            and (kind is not bool or 0 <= value < 2)
        ):
            return kind(value)
    elif isinstance(value, kind):
        return value
    raise TypeError


def _for_json(value: Any) -> Any:
    """A layer's sizes are often NumPy's numbers."""
    if isinstance(value, tuple | list):
        return tuple(map(_for_json, value))
    return value.item() if isinstance(value, np.generic) else value


def _is_shape(sizes: object, least: int = 1) -> bool:
    return isinstance(sizes, Sequence) and all(type(n) is int and n >= least for n in sizes)
