"""The logits behind a classifier's last softmax, where its saturation hides nothing.

One rule serves graphs and, in `backends/logits.py`, models that are no graph.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, Protocol, TypeVar

import torch
from torch import Tensor

from advmimo.graph.core import Graph, chain
from advmimo.graph.ops.activations import Exp, Identity, Log
from advmimo.graph.ops.base import Op, Shape
from advmimo.graph.ops.layout import Concatenate, Dropout, Permute, Reshape, Slice, Take
from advmimo.graph.ops.normalisation import LogSoftmax, Softmax
from advmimo.objectives import class_axis

Value = TypeVar("Value")
Kind = Literal["softmax", "log_softmax", "log", "exp", "copy", "move", "join"]

_KINDS: dict[type[Op], Kind] = {
    Softmax: "softmax",
    LogSoftmax: "log_softmax",
    Log: "log",
    Exp: "exp",
    Concatenate: "join",
    **dict.fromkeys((Identity, Dropout), "copy"),
    **dict.fromkeys((Reshape, Permute, Slice, Take), "move"),
}
# What each must be given, for its result to be probabilities or their logarithms again.
_NEEDS = {"log": "softmax", "exp": "log_softmax"}


@dataclass
class Step(Generic[Value]):
    """How a value was made."""

    kind: Kind
    sources: Sequence[Value]
    shape: Shape
    """Of the result, with the batch's axis."""
    dim: int
    """Of a softmax or a join, in `shape`; not negative."""
    function: Callable[..., Tensor]
    """A move or a join, of other tensors."""


class History(Protocol[Value]):
    def step_to(self, value: Value, /) -> Step[Value] | None:
        """None if it is of no `Kind`."""

    def repeat(self, value: Value, sources: Sequence[Value], /) -> Value:
        """The step that made `value`, on other sources."""


def logits_behind(output: Value, history: History[Value]) -> Value:
    """`output` as it would be with no softmax at its end; itself if it has none.

    A softmax is left out only if it is taken over the outputs' classes, so that each choice of a
    class stays the same.
    """
    last = history.step_to(output)
    if last is not None and last.kind == "join" and last.dim != class_axis(last.shape):
        parts = [logits_behind(source, history) for source in last.sources]
        unchanged = all(new is old for new, old in zip(parts, last.sources, strict=True))
        return output if unchanged else history.repeat(output, parts)
    moves: list[tuple[Value, Step[Value]]] = []
    logits, moves_after, value, needed = output, moves, output, None
    while (step := history.step_to(value)) is not None and step.kind != "join":
        if step.kind == "move":
            moves = [(value, step), *moves]
        elif step.kind in _NEEDS:
            if needed == _NEEDS[step.kind]:
                break
            needed = _NEEDS[step.kind]
        elif step.kind != "copy":
            if needed not in (None, step.kind) or not _is_over_classes(step, moves):
                break
            logits, moves_after, needed = step.sources[0], moves, None
        value = step.sources[0]
    for moved, _ in moves_after:
        logits = history.repeat(moved, [logits])
    return logits


def _is_over_classes(softmax: Step[Value], moves: Sequence[tuple[Value, Step[Value]]]) -> bool:
    """Whether, after the moves, the classes of each choice all come from one softmax."""
    if not moves or softmax.dim == 0:
        return softmax.dim == class_axis(softmax.shape)
    sizes = [1 if dim == softmax.dim else size for dim, size in enumerate(softmax.shape)]
    numbers = torch.arange(math.prod(sizes), device="cpu").view(sizes).expand(softmax.shape)
    for _, move in moves:
        numbers = move.function(numbers)
    axis = class_axis(numbers.shape)
    return axis is not None and bool((numbers == numbers.narrow(axis, 0, 1)).all())


def without_softmax(graph: Graph) -> Graph:
    """The graph of the logits, in the outputs' shape. One that ends in no softmax is returned."""
    longer = _Extension(Graph(graph.input_shape, list(graph.nodes)))
    logits = logits_behind(len(graph.nodes), longer)
    if logits == len(graph.nodes):
        return graph
    return longer.graph.up_to(logits) if logits else chain([Identity()], graph.input_shape)


@dataclass
class _Extension:
    """A graph's history. What is repeated is appended to it."""

    graph: Graph

    def step_to(self, value: int) -> Step[int] | None:
        node = self.graph.nodes[value - 1] if value else None
        if node is None or type(node.op) not in _KINDS:
            return None
        dim = getattr(node.op, "axis", 0) + 1
        return Step(_KINDS[type(node.op)], node.inputs, (1, *node.shape), dim, node.op.forward)

    def repeat(self, value: int, sources: Sequence[int]) -> int:
        return self.graph.add(self.graph.nodes[value - 1].op, *sources)
