"""Refusing a file by what it declares, before any of it is unpacked."""

import math
from pathlib import Path

import safetensors

from advmimo.errors import InputError
from advmimo.graph.core import Graph, Node
from advmimo.io.files import PathLike, parsing

MAX_PARAMETERS = 2**28
MAX_LAYERS = 10_000
# For one row. ResNet-152 computes 2²⁶ numbers from an image of 224 × 224.
MAX_ACTIVATIONS = 2**28
MAX_BYTES = 2**32
MAX_EXPANSION = 100
# Up to this size any file unpacks in a moment, however well it was compressed.
_ALWAYS_FINE_BYTES = 2**27


def check_model_size(layers: int = 0, parameters: int = 0) -> None:
    if layers > MAX_LAYERS:
        raise InputError(f"has {layers:,} layers; the limit is {MAX_LAYERS:,}")
    if parameters > MAX_PARAMETERS:
        raise InputError(f"has {parameters:,} parameters; the limit is {MAX_PARAMETERS:,}")


def check_stored_size(path: PathLike) -> None:
    """Of a model in a safetensors file, by its header."""
    with parsing(path, "safetensors file"), safetensors.safe_open(path, "np") as file:
        names = file.keys()
        shapes = [file.get_slice(name).get_shape() for name in names]
        check_model_size(parameters=sum(map(math.prod, shapes)))


def check_activations(count: int) -> None:
    if count > MAX_ACTIVATIONS:
        raise InputError(
            f"it computes at least {count:,} activations for each row; "
            f"the limit is {MAX_ACTIVATIONS:,}"
        )


def activations_of(graph: Graph, node: Node) -> int:
    """How many numbers a node computes for one row."""
    return math.prod(node.shape)


def within_limits(graph: Graph) -> Graph:
    """A graph from a file, before anything runs it or sets memory aside for its values."""
    check_model_size(layers=len(graph.nodes))
    computed = sum(activations_of(graph, node) for node in graph.nodes)
    check_activations(math.prod(graph.input_shape) + computed)
    return graph


def check_unpacked_size(declared: int, path: PathLike) -> None:
    if declared > MAX_BYTES:
        raise InputError(f"it unpacks to {declared:,} bytes; the limit is {MAX_BYTES:,}")
    if declared > max(_ALWAYS_FINE_BYTES, MAX_EXPANSION * Path(path).stat().st_size):
        raise InputError(
            f"it unpacks to {declared:,} bytes; the limit is {MAX_EXPANSION} times its own size"
        )
