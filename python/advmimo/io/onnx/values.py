"""What a name in an ONNX file stands for, and the ways in which a node is refused."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from advmimo.graph.ops.base import Shape, Unsupported


class BatchAxis(NamedTuple):
    """Where the rows lie in a tensor. A reshape can merge their axis with others."""

    axis: int
    inner: int = 1
    """How many steps along that axis lead from one row to the next."""


@dataclass(frozen=True)
class Rows:
    """A tensor that the graph computes."""

    value: int
    """In the graph, where it has the same numbers in the same order, but maybe another shape."""
    shape: Shape
    """In the file, for a batch of one row."""
    batch: BatchAxis | None
    """None if the file takes one row at a time, or if the tensor is the same for all."""


Value = Rows | Tensor
"""A tensor is a constant, with the shape that it has in the file."""


@dataclass(frozen=True)
class Condition:
    """A comparison of computed numbers, which only some uses of `Where` can take."""

    kind: str
    operands: tuple[Value, ...]


class Refusal(Unsupported):
    """Its text goes between the node's name and "is not supported"."""


class MixesRows(Refusal):
    def __init__(self, text: str = "along the batch's axis") -> None:
        super().__init__(text)


class Misfit(Refusal):
    """The node cannot run at all, at least on batches of this size."""


class SplitsRows(MixesRows, Misfit):
    """A reshape that may be meant for batches of another size."""
