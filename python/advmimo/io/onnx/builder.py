"""Adding ops on rows to a graph, for nodes that work on whole batches."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from advmimo.graph.core import Graph
from advmimo.graph.ops.arithmetic import Constant
from advmimo.graph.ops.base import Op, Shape
from advmimo.graph.ops.layout import Repeat, Reshape
from advmimo.io.limits import Allowance, check_activations, check_model_size
from advmimo.io.onnx.values import BatchAxis, Misfit, MixesRows, Rows, Value


class Builder:
    """A graph in the making, from a file that is read for batches of `batch_size` rows.

    A reshape adds no op until a later one needs the shape, so most vanish.
    """

    def __init__(self, row: Shape, batch_size: int) -> None:
        self.graph, self.batch_size = Graph(row, []), batch_size
        self.allowance = Allowance()
        self.saw_batch_size = False
        """Whether a node may have done something that depends on it."""
        self._activations = math.prod(row)
        self._reshaped: dict[tuple[int, Shape], int] = {}
        check_activations(self._activations)

    def shape(self, x: Value) -> Shape:
        """In the file, for the whole batch."""
        if isinstance(x, Tensor) or x.batch is None:
            return tuple(x.shape)
        return resized(x.shape, x.batch.axis, x.shape[x.batch.axis] * self.batch_size)

    def add(self, op: Op, *inputs: int) -> int:
        value = self.graph.add(op, *inputs)
        node = self.graph.nodes[-1]
        workspace = node.op.workspace(*map(self.graph.shape, inputs))
        self._activations += math.prod(node.shape) + workspace
        check_model_size(layers=value)
        check_activations(self._activations)
        return value

    def as_row(self, x: Rows, row: Shape) -> int:
        """The graph's value for `x`, in the shape `row`."""
        if self.graph.shape(x.value) == row:
            return x.value
        if (x.value, row) not in self._reshaped:
            self._reshaped[x.value, row] = self.add(Reshape(row), x.value)
        return self._reshaped[x.value, row]

    def computed(self, x: Value) -> Rows:
        """A constant becomes a value of the graph."""
        if isinstance(x, Rows):
            return x
        return Rows(self.add(Constant(x.float().reshape(-1)), 0), tuple(x.shape), None)

    def elementwise(self, op: Op, x: Value) -> Value:
        if isinstance(x, Tensor):
            return op.forward(x)
        return replace(x, value=self.add(op, x.value))

    def apply(self, make: Callable[..., Op], inputs: Sequence[Rows], axes: Sequence[int]) -> Rows:
        """An op that works along `axes`, and keeps the number of axes and the batch's place.

        `make` gets those axes as a row has them.
        """
        batch = next((x.batch for x in inputs if x.batch), None)
        if batch and batch.axis in axes:
            raise MixesRows
        lead = int(0 not in axes and all(len(x.shape) > 1 == x.shape[0] for x in inputs))
        op = make(*(axis - lead for axis in axes))
        value = self.add(op, *(self.as_row(x, x.shape[lead:] or (1,)) for x in inputs))
        shape = (1,) * lead + self.graph.shape(value) if inputs[0].shape else ()
        return Rows(value, shape, batch)

    def with_constants(self, make: Callable[..., Op], x: Rows, *constants: Tensor) -> Rows:
        """An op on each number; `make` gets the constants, shaped to broadcast against a row."""
        self.broadcast_shape(x, *constants)
        aligned, *parts = self.aligned(x, *constants)
        x = self.computed(aligned)
        x = self.repeated(x, np.broadcast_shapes(x.shape, *(part.shape for part in parts)))
        row = self.graph.shape(x.value)
        if long_sizes(row) != long_sizes(x.shape):
            row = x.shape[x.shape[0] == 1 :]
        fitted = []
        for part in parts:
            assert isinstance(part, Tensor)
            sizes = (own for own, its in zip(part.shape, x.shape, strict=True) if its > 1)
            fitted.append(part.float().reshape([next(sizes) if its > 1 else 1 for its in row]))
        return replace(x, value=self.add(make(*fitted), self.as_row(x, row)))

    def repeated(self, x: Rows, shape: Shape) -> Rows:
        """Tiled up to `shape`, which is for one row."""
        axes = [axis for axis, size in enumerate(shape) if size != x.shape[axis]]
        if not axes:
            return x
        counts = tuple(size // own for size, own in zip(shape, x.shape, strict=True))
        return self.apply(lambda first, *_: Repeat(counts[axes[0] - first :]), [x], axes)

    def broadcast_shape(self, *values: Value) -> Shape:
        shapes = [self.shape(x) for x in values]
        try:
            return np.broadcast_shapes(*shapes)
        except ValueError:
            described = (
                f"{'a constant' if isinstance(x, Tensor) else 'values'} of shape {list(shape)}"
                for x, shape in zip(values[::-1], shapes[::-1], strict=True)
            )
            raise Misfit(f"with {' and '.join(described)}") from None

    def aligned(self, *values: Value) -> list[Value]:
        """With equally many axes, and the batch in one place. Constants are cut to one row."""
        rank = max(len(x.shape) for x in values)
        padded = [_with_rank(x, rank) for x in values]
        batches = {x.batch for x in padded if isinstance(x, Rows) and x.batch}
        if len(batches) > 1:
            raise MixesRows
        return [self._for_one_row(x, *batches) for x in padded] if batches else padded

    def _for_one_row(self, x: Value, batch: BatchAxis) -> Value:
        if x.shape[batch.axis] == 1 or (isinstance(x, Rows) and x.batch):
            return x
        if isinstance(x, Rows) or x.shape[batch.axis] % (self.batch_size * batch.inner):
            raise MixesRows
        by_row: Tensor = x.unflatten(batch.axis, (-1, self.batch_size, batch.inner))
        first = by_row.narrow(batch.axis + 1, 0, 1)
        if not torch.equal(by_row, first.expand_as(by_row)):
            raise MixesRows("with a constant that differs from row to row")
        return first.flatten(batch.axis, batch.axis + 2)


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def extent(shape: Sequence[int]) -> int:
    """The count of numbers; an empty tensor has that of its other axes, which a sum would keep."""
    return math.prod(filter(None, shape))


def long_sizes(shape: Sequence[int]) -> Shape:
    """Without the axes of length 1."""
    return tuple(size for size in shape if size != 1)


def _with_rank(x: Value, rank: int) -> Value:
    added = rank - len(x.shape)
    shape = (1,) * added + tuple(x.shape)
    if isinstance(x, Tensor):
        return x.reshape(shape)
    return Rows(x.value, shape, x.batch and x.batch._replace(axis=x.batch.axis + added))
