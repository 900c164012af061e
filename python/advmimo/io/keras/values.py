"""Keras's tensors as values of a graph, each left in the layout that its last op gave it.

Keras mostly has the channels last, and the ops have them first. A value remembers how it lies, and
a transposition or a reshape only changes that note. Numbers move when an op needs them elsewhere.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from advmimo.graph.core import Graph
from advmimo.graph.ops.activations import Identity
from advmimo.graph.ops.base import Op, Shape, Unsupported
from advmimo.graph.ops.layout import Concatenate, Flip, Permute, Reshape
from advmimo.graph.ops.pooling import Reduction
from advmimo.io.limits import check_model_size

Order = tuple[int, ...]
"""For each axis of a row in the graph, the axis of Keras's row that lies there."""


class Draft:
    """A graph being built, which makes each change of layout once."""

    def __init__(self, input_shape: Shape) -> None:
        self.graph = Graph(input_shape, [])
        self.moves: dict[tuple[Op, int], int] = {}

    @property
    def input(self) -> "Value":
        return Value(self, 0, _usual(self.graph.input_shape))

    def add(self, op: Op, *inputs: int) -> int:
        check_model_size(layers=len(self.graph.nodes) + 1)
        return self.graph.add(op, *inputs)

    def moved(self, index: int, op: Permute | Reshape) -> int:
        if (op, index) not in self.moves:
            self.moves[op, index] = self.add(op, index)
        return self.moves[op, index]

    def reshaped(self, index: int, shape: Shape) -> int:
        if index and isinstance((node := self.graph.nodes[index - 1]).op, Reshape):
            (index,) = node.inputs
        return index if self.graph.shape(index) == shape else self.moved(index, Reshape(shape))

    def finished(self, output: "Value") -> Graph:
        """With `output` in Keras's layout, and only the nodes that lead to it."""
        graph = self.graph.up_to(output.in_order().index)
        if not graph.nodes:
            graph.add(Identity())
        return graph


@dataclass(frozen=True, eq=False)
class Value:
    """Shapes and axes are Keras's, and those of one row."""

    draft: Draft
    index: int
    order: Order
    view: Shape | None = None
    """The shape that a reshape has since given it."""

    @property
    def stored_shape(self) -> Shape:
        return self.draft.graph.shape(self.index)

    @property
    def unviewed_shape(self) -> Shape:
        return tuple(size for _, size in sorted(zip(self.order, self.stored_shape, strict=True)))

    @property
    def shape(self) -> Shape:
        return self.unviewed_shape if self.view is None else self.view

    @property
    def rank(self) -> int:
        return len(self.shape)

    def axis(self, given: object, extra: int = 0) -> int:
        """From Keras's number for it, which counts the batch; of a row with `extra` more axes."""
        count = self.rank + extra + 1
        if type(given) is not int or not -count <= given < count:
            raise Unsupported(f"rows of shape {list(self.shape)} have no axis {given!r}")
        if given % count == 0:
            raise Unsupported("it works along the batch's axis, and so mixes rows")
        return given % count - 1

    def axes(self, given: object) -> list[int]:
        """From one number or a list of them. None stands for all, the batch's too."""
        listed = given if isinstance(given, list) else [given or 0]
        return sorted({self.axis(each) for each in listed})

    def reshaped(self, shape: Sequence[int]) -> "Value":
        """One size may be -1, for what is left."""
        op = Reshape(tuple(shape)).settled(self.shape)
        view = op.output_shape(self.shape)
        return replace(self, view=None if view == self.unviewed_shape else view)

    def expanded(self, axis: int) -> "Value":
        return self.reshaped((*self.shape[:axis], 1, *self.shape[axis:]))

    def without(self, axes: Iterable[int]) -> "Value":
        """Each has the size 1."""
        gone = set(axes)
        return self.reshaped([size for axis, size in enumerate(self.shape) if axis not in gone])

    def transposed(self, axes: Sequence[int]) -> "Value":
        """`axes` has its axis for each of the result's."""
        Permute(tuple(axes)).output_shape(self.shape)
        x = self.settled()
        return replace(x, order=tuple(map(axes.index, x.order)))

    def settled(self) -> "Value":
        """With no reshape outstanding, so that `order` is that of its axes."""
        if self.view is None:
            return self
        before, view = self.unviewed_shape, self.view
        old, new = _long(_usual(before), before), _long(_usual(view), view)
        if [before[axis] for axis in old] == [view[axis] for axis in new]:
            # Only axes of size 1 came or went.
            ones = (axis for axis, size in enumerate(view) if size == 1)
            index, order = self.index, (*ones, *(new[old.index(a)] for a in self.order if a in old))
        else:
            index, order = replace(self, view=None).in_order().index, _usual(view)
        return Value(self.draft, self.draft.reshaped(index, tuple(view[a] for a in order)), order)

    def in_order(self, order: Sequence[int] | None = None) -> "Value":
        """Lying in that order; by default, in Keras's own."""
        x = self.settled()
        order = _usual(x.shape) if order is None else tuple(order)
        if x._lies(order):
            index = x.draft.reshaped(x.index, tuple(x.shape[axis] for axis in order))
        else:
            index = x.draft.moved(x.index, x._move(order))
        return Value(x.draft, x.index if order == x.order else index, order)

    def with_first(self, *axes: int) -> "Value":
        """With these axes before the others, which have Keras's order."""
        return self.in_order([*axes, *(axis for axis in range(self.rank) if axis not in axes)])

    def with_last(self, *axes: int) -> "Value":
        """With these axes after the others, which stay as they lie."""
        return self.in_order([*(axis for axis in self.settled().order if axis not in axes), *axes])

    def apply(self, *ops: Op) -> "Value":
        """Of ops that leave each axis where it lies. Only elementwise ones may meet a `view`."""
        x = self
        for op in ops:
            x = replace(x, index=x.draft.add(op, x.index))
        return x

    def along(self, axis: int, make: Callable[[int], Op]) -> "Value":
        """`make` gives the op, from the place where that axis lies."""
        x = self.settled()
        return x.apply(make(x.order.index(axis)))

    def flipped(self, axis: int) -> "Value":
        x = self.settled()
        op = Flip(x.order.index(axis))
        if x.index and (node := x.draft.graph.nodes[x.index - 1]).op == op:
            return replace(x, index=node.inputs[0])
        return x.apply(op)

    def reduced(self, kind: type[Reduction], axes: Sequence[int], keep: bool) -> "Value":
        x = self.settled()
        index = x.draft.add(kind(tuple(map(x.order.index, axes)), keep), x.index)
        left = [axis for axis in x.order if keep or axis not in axes]
        return Value(x.draft, index, tuple(map(sorted(left).index, left)))

    def placed(self, constant: Tensor) -> Tensor:
        """From what broadcasts to Keras's rows, a view that does so to a settled value's."""
        sizes = (1,) * (self.rank - constant.ndim) + tuple(constant.shape)
        return constant.reshape(sizes).permute(self.order)

    def _lies(self, order: Order) -> bool:
        return _long(order, self.shape) == _long(self.order, self.shape)

    def _move(self, order: Order) -> Permute:
        return Permute(tuple(map(self.order.index, order)))

    def cost(self, order: Order) -> int:
        """The numbers that must yet be moved for a settled value to lie in that order."""
        is_free = self._lies(order) or (self._move(order), self.index) in self.draft.moves
        return 0 if is_free else math.prod(self.shape)


def joined(op: Op, *values: Value) -> Value:
    """The result of an op that takes its inputs, and gives its result, in Keras's own order."""
    draft = values[0].draft
    index = draft.add(op, *(x.in_order().index for x in values))
    return Value(draft, index, _usual(draft.graph.shape(index)))


def combined(make: Callable[[Order], Op], values: Sequence[Value]) -> Value:
    """Of an op that takes its inputs in any one order, which is the one that moves the least."""
    if len({x.rank for x in values}) > 1:
        shapes = " and ".join(str(list(x.shape)) for x in values)
        raise Unsupported(f"it combines rows of shapes {shapes}")
    values = [x.settled() for x in values]
    largest_first = sorted(values, key=lambda x: -math.prod(x.shape))
    orders = dict.fromkeys(x.order for x in largest_first)
    order = min(orders, key=lambda order: sum(x.cost(order) for x in values))
    draft = values[0].draft
    return Value(draft, draft.add(make(order), *(x.in_order(order).index for x in values)), order)


def concatenated(values: Sequence[Value], axis: int) -> Value:
    return combined(lambda order: Concatenate(order.index(axis)), values)


def _usual(shape: Shape) -> Order:
    return tuple(range(len(shape)))


def _long(order: Order, shape: Shape) -> list[int]:
    """Where an axis of size 1 lies makes no difference."""
    return [axis for axis in order if shape[axis] > 1]
