"""A network's graph as a file holds it: JSON that names the tensors."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import fields
from itertools import starmap
from typing import Any, cast, get_origin

from torch import Tensor, nn

from advmimo.errors import InputError, check_choice
from advmimo.graph.core import Graph, Node, Wiring, wired
from advmimo.graph.ops.base import OPS, OPS_BY_LAYER, Op, OpModule, Unsupported
from advmimo.graph.twin import GraphModule


def graph_of_layers(network: nn.Module) -> Graph:
    """Of standard layers, however nested. Unlike a trace, its twin also trains as they do."""
    wiring: Wiring = []

    def add(module: nn.Module, *inputs: int) -> int:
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
            raise Unsupported(f"a checkpoint cannot hold a layer of type {type(module).__name__}")
        return len(wiring)

    add(network, 0)
    return wired(wiring)


def describe(graph: Graph, names: dict[Tensor, str], prefix: str) -> dict[str, Any]:
    """`names` has the name that each tensor is stored under; one that it lacks is entered."""

    def entry(index: int, node: Node) -> dict[str, Any]:
        own = node.op.tensors()
        parameters = {name: each for name, each in own.items() if isinstance(each, nn.Parameter)}
        return {
            "op": node.op.name,
            "inputs": node.inputs,
            "arguments": node.op.arguments(),
            "tensors": {k: names.setdefault(v, f"{prefix}.{index}.{k}") for k, v in own.items()},
            "trainable": {name: each.requires_grad for name, each in parameters.items()},
        }

    return {"input_shape": graph.input_shape, "nodes": [*starmap(entry, enumerate(graph.nodes))]}


def restore(description: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Graph:
    """From what `describe` gave, or from anything else in a file. Each op owns its tensors."""
    wiring: Wiring = []
    for index, node in enumerate(description["nodes"]):
        if not node["inputs"] or not _is_shape(node["inputs"], least=0):
            raise InputError(f"node {index} reads {node['inputs']!r}, which is no list of values")
        op, count = _restore_op(node, tensors), len(node["inputs"])
        try:
            inspect.signature(op.forward).bind(*node["inputs"])
        except TypeError:
            raise InputError(f"node {index} gives {count} inputs to {op.name}") from None
        wiring.append((op, tuple(node["inputs"])))
    shape = description["input_shape"]
    if shape is not None and not _is_shape(shape):
        raise InputError(f"{shape!r} is no shape of an input")
    return wired(wiring, shape and tuple(shape))


def _restore_op(node: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Op:
    check_choice("op", node["op"], OPS)
    values = {name: tensors[stored].clone() for name, stored in node["tensors"].items()}
    values |= {name: nn.Parameter(values[name], flag) for name, flag in node["trainable"].items()}
    arguments = {k: tuple(v) if isinstance(v, list) else v for k, v in node["arguments"].items()}
    op = OPS[node["op"]](**values, **arguments)
    for field in fields(cast(Any, op)):
        if not _fits(value := getattr(op, field.name), field.type):
            shown = "a tensor" if isinstance(value, Tensor) else repr(value)
            raise InputError(f"the {field.name} of a {op.name} layer cannot be {shown}")
    return op


def _fits(value: object, kind: Any) -> bool:
    if get_origin(kind) is tuple:
        return _is_shape(value)
    return isinstance(value, kind) or (isinstance(value, int) and isinstance(0.0, kind))


def _is_shape(sizes: object, least: int = 1) -> bool:
    return isinstance(sizes, Sequence) and all(type(n) is int and n >= least for n in sizes)
