"""Refusing a file by what it declares, before any of it is unpacked."""

import json
import math
from pathlib import Path

from advmimo.errors import InputError
from advmimo.graph.core import Graph
from advmimo.io.files import PathLike, parsing

MAX_PARAMETERS = 2**28
MAX_LAYERS = 10_000
# For one row. ResNet-152 computes 2²⁶ numbers from an image of 224 × 224.
MAX_ACTIVATIONS = 2**28
# Masks, positions and first states. Each use of one counts again.
MAX_FOLDED = 2**26
FOLDED_PER_STORED = 32
MAX_BYTES = 2**32
MAX_EXPANSION = 100
MAX_NAME_LENGTH = 256
# Labels that are sorted shrink nearly as far as gzip can shrink anything, which is 1,032 times.
MAX_EXPANSION_IN_PART = 1100
# Up to this size any file unpacks in a moment, however well it was compressed.
_ALWAYS_FINE_BYTES = 2**27
_MOST_HEADER_BYTES = 10**8


def check_model_size(layers: int = 0, parameters: int = 0) -> None:
    if layers > MAX_LAYERS:
        raise InputError(f"has {layers:,} layers; the limit is {MAX_LAYERS:,}")
    if parameters > MAX_PARAMETERS:
        raise InputError(f"has {parameters:,} parameters; the limit is {MAX_PARAMETERS:,}")


def check_stored_size(path: PathLike) -> None:
    """Of a model in a safetensors file, by its header: the library would map the whole file."""
    with parsing(path, "safetensors file"), Path(path).open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > min(_MOST_HEADER_BYTES, Path(path).stat().st_size):
            raise ValueError("its header is too long")
        entries = json.loads(file.read(length))
        entries.pop("__metadata__", None)
        check_model_size(parameters=sum(math.prod(each["shape"]) for each in entries.values()))


def check_activations(count: int) -> None:
    if count > MAX_ACTIVATIONS:
        raise InputError(
            f"it computes at least {count:,} activations for each row; "
            f"the limit is {MAX_ACTIVATIONS:,}"
        )


def within_limits(graph: Graph) -> Graph:
    """A graph from a file, before anything runs it or sets memory aside for its values."""
    check_model_size(layers=len(graph.nodes))
    check_activations(graph.activations)
    return graph


class Allowance:
    """How many numbers a reader may still read and make in working out a file's constants.

    It grows with what the file holds, so that a small file is always done with in a moment.
    """

    def __init__(self) -> None:
        self._spent, self._limit = 0, MAX_FOLDED

    def grant(self, stored: int) -> None:
        """For this many numbers that were read from the file."""
        self._limit += FOLDED_PER_STORED * stored

    def spend(self, count: int) -> None:
        """Before any memory is set aside for them."""
        self._spent += abs(count)
        if self._spent > self._limit:
            raise InputError(
                f"its constants fold to at least {self._spent:,} numbers; "
                f"the limit is {self._limit:,}"
            )


def check_unpacked_size(declared: int, path: PathLike) -> None:
    if declared > MAX_BYTES:
        raise InputError(f"it unpacks to {declared:,} bytes; the limit is {MAX_BYTES:,}")
    if declared > max(_ALWAYS_FINE_BYTES, MAX_EXPANSION * Path(path).stat().st_size):
        raise InputError(
            f"it unpacks to {declared:,} bytes; the limit is {MAX_EXPANSION} times its own size"
        )


def check_declared_size(declared: int, path: PathLike) -> None:
    """Of an array that is read in part, and so may be of any size that its file can hold."""
    if declared > max(_ALWAYS_FINE_BYTES, MAX_EXPANSION_IN_PART * Path(path).stat().st_size):
        raise InputError(
            f"it unpacks to {declared:,} bytes; "
            f"the limit is {MAX_EXPANSION_IN_PART:,} times its own size"
        )


def check_name_length(longest: int) -> None:
    """In an array every name takes the room of the longest."""
    if longest > MAX_NAME_LENGTH:
        raise InputError(f"a name has {longest:,} characters; the limit is {MAX_NAME_LENGTH}")
