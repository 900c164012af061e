"""A graph as it grows, and what is known of each tensor that a model has made from its input."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from advmimo.errors import InputError
from advmimo.graph.core import Graph
from advmimo.graph.ops.activations import Activation, Clamp, Identity
from advmimo.graph.ops.arithmetic import Constant
from advmimo.graph.ops.base import ALONG_THE_BATCH, Op, Shape, Unsupported
from advmimo.graph.ops.dense import Linear
from advmimo.graph.ops.layout import Dropout, Reshape, View
from advmimo.graph.ops.normalisation import LayerNorm
from advmimo.graph.ops.pooling import AdaptivePool, Pool

JOINS_THE_BATCH = "it joins the batch's axis with another"


@dataclass(slots=True)
class Memory:
    """What a tensor shares with its views."""

    writes: int = 0


class Recording:
    """The graph of a model so far, for a batch of some shape."""

    def __init__(
        self,
        shape: Sequence[int],
        device: torch.device,
        dtype: torch.dtype,
        in_training: bool = False,
    ) -> None:
        self.in_training = in_training
        """The model stays in its mode, and its weights will change."""
        self.graph = Graph(tuple(shape[1:]), [])
        self.rows, self.device, self.dtype = shape[0], device, dtype
        self._input_memory = Memory()

    @cached_property
    def blank(self) -> Tensor:
        """The one number of every stand-in."""
        # NaN, so that a value that leaks round the trace spoils the weights, which is then seen.
        return torch.full((), math.nan, dtype=self.dtype, device=self.device)

    def input(self) -> "Traced":
        return Traced(self, 0, 0, self._input_memory)

    def add(self, op: Op, *inputs: int) -> int:
        try:
            return self.graph.add(op, *inputs)
        except Unsupported:
            self._check_width(op, self.graph.shape(inputs[0]))
            raise

    def constant(self, row: Tensor, batch: int) -> "Traced":
        """A tensor that has `row` for each of the batch's."""
        return Traced(self, self.add(Constant(row), 0), batch, Memory())

    def graph_to(self, output: "Traced") -> Graph:
        """The nodes that the model's output needs."""
        if output.batch or output.is_joined:
            raise Unsupported("its result does not have the batch's axis first")
        return self.graph.up_to(output.value)

    def _check_width(self, op: Op, row: Shape) -> None:
        """If the first dense layer does not fit x, the fault is the caller's, on any path."""
        graph = self.graph
        if not isinstance(op, Linear) or len(row) != 1 or op.input_shape() == row:
            return
        sizes = {math.prod(graph.shape(value)) for value in range(len(graph.nodes) + 1)}
        if len(sizes) == 1 and not any(isinstance(each, Linear) for each in graph.ops):
            raise InputError(
                f"the model takes {op.input_shape()[0]} inputs a row, but x has {row[0]}"
            )


@dataclass(slots=True, eq=False)
class Traced:
    """One of the model's tensors: a value of the graph, with the batch's axis put at `batch`.

    That axis is known by its place and never by its size, which may be 1 or another axis's.
    """

    recording: Recording
    value: int
    batch: int
    memory: Memory
    writes: int = 0
    """Those to its memory that `value` takes into account."""
    is_joined: bool = False
    """The batch's axis is one with the row's axis `batch`, as after `x.view(-1, width)`."""
    refusal: str = ""
    """Why it may not be read: no op makes it, and it has only the shape of `value`."""

    @property
    def row(self) -> Shape:
        return self.recording.graph.shape(self.value)

    @property
    def shape(self) -> Shape:
        row, at, rows = self.row, self.batch, self.recording.rows
        if self.is_joined:
            return (*row[:at], rows * row[at], *row[at + 1 :])
        return (*row[:at], rows, *row[at:])

    @property
    def ndim(self) -> int:
        return len(self.row) + (not self.is_joined)

    def stand_in(self) -> Tensor:
        """A tensor of its shape, which takes no memory."""
        return self.recording.blank.expand(self.shape)

    def axis(self, dim: int) -> int:
        """The row's axis for torch's `dim`."""
        dim = dim_of(dim, self.ndim)
        if dim == self.batch:
            raise Unsupported(ALONG_THE_BATCH)
        return dim - (dim > self.batch)

    def then(self, op: Op, *others: "Traced", batch: int | None = None) -> "Traced":
        """The result of an op on its rows, with the batch's axis where it was or at `batch`."""
        value = self.recording.add(op, self.value, *(other.value for other in others))
        batch = self.batch if batch is None else batch
        if isinstance(op, (View, Identity)):
            return self.view(value, batch, self.is_joined)
        return Traced(self.recording, value, batch, Memory(), 0, self.is_joined)

    def through(self, op: Op, *others: "Traced") -> "Traced":
        """As `then`, for the op of a layer or function, which takes the first axis as the batch."""
        if self.batch or self.is_joined or any(each.batch or each.is_joined for each in others):
            self._check_keeps_rows_apart(op)
        if isinstance(op, (Pool, AdaptivePool)) and len(self.row) == op.rank:
            # torch takes the batch for the channels of one row, and pools each of them alone.
            pooled = self.then(Reshape((1, *self.row))).then(op)
            return pooled.then(Reshape(pooled.row[1:]))
        return self.then(op, *others)

    def view(self, value: int, batch: int, is_joined: bool = False) -> "Traced":
        """A value that may share its memory."""
        return Traced(self.recording, value, batch, self.memory, self.writes, is_joined)

    def copy(self) -> "Traced":
        return Traced(self.recording, self.value, self.batch, Memory(), 0, self.is_joined)

    def unreadable(self, refusal: str) -> Self:
        self.refusal = refusal
        return self

    def overwritten(self, result: "Traced") -> "Traced":
        """What it is once `result` is written to it. Its views are then out of date."""
        if (result.shape, result.batch) != (self.shape, self.batch):
            raise Unsupported("it changes a shape in place")
        self.memory.writes += result.memory is not self.memory
        return Traced(
            self.recording,
            result.value,
            self.batch,
            self.memory,
            self.memory.writes,
            self.is_joined,
        )

    def _check_keeps_rows_apart(self, op: Op) -> None:
        if isinstance(op, (Activation, Clamp, Dropout)):
            return
        if isinstance(op, (Linear, LayerNorm)):
            # `squeeze()` joins a batch of one row to its features, where it does no harm.
            is_lone = self.is_joined and self.recording.rows == 1
            if is_lone or self.batch < self.ndim - len(op.input_shape()):
                return
        raise Unsupported(JOINS_THE_BATCH if self.is_joined else ALONG_THE_BATCH)


Flow = Traced | Sequence["Flow"] | None
"""What one module hands to the next: `nn.LSTM` gives nested tuples."""


def readable(flow: Flow) -> Traced:
    """Raises `Unsupported` unless it is one tensor, whose numbers are those of its value."""
    if not isinstance(flow, Traced):
        raise Unsupported("it gives several results or none, where one tensor is needed")
    if flow.refusal:
        raise Unsupported(flow.refusal)
    if flow.writes != flow.memory.writes:
        raise Unsupported("it reads a value that it has changed in place")
    return flow


def dim_of(dim: int, ndim: int) -> int:
    """Counted from the front."""
    return range(ndim)[dim]
