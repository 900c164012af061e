"""A network in training mode as the layers of the CPU training kernel."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

from advmimo.backends.pointers import addresses
from advmimo.graph.core import Graph
from advmimo.graph.folding import NO_ACTIVATION
from advmimo.graph.ops import arithmetic
from advmimo.graph.ops.activations import Activation, Identity
from advmimo.graph.ops.base import Op, Shape, Unsupported
from advmimo.graph.ops.dense import Linear
from advmimo.graph.ops.layout import Dropout, Reshape
from advmimo.graph.ops.normalisation import BatchNorm

# Past this a layer's weights do not stay in the cache, and torch's products are as fast.
_MOST_LAYER_WEIGHTS = 2**20


class Kind(IntEnum):
    """The numbers are those of csrc/cpu/training/job.h."""

    INPUT = 0
    DENSE = 1
    AFFINE = 2
    BATCH_NORM = 3
    COPY = 4
    OUTPUT = 5
    DIVIDE = 6


# The kind of layer for each, and the field that holds its constant.
_CONSTANTS: dict[type[Op], tuple[Kind, str]] = {
    arithmetic.AddConstant: (Kind.AFFINE, "bias"),
    arithmetic.SubtractConstant: (Kind.AFFINE, "mean"),
    arithmetic.MultiplyByConstant: (Kind.AFFINE, "weight"),
    arithmetic.DivideByConstant: (Kind.DIVIDE, "weight"),
}


@dataclass
class Layer:
    """What its kind does, then an activation, then dropout. The tensors are the network's own."""

    kind: Kind
    width: int
    weight: Tensor | None = None
    bias: Tensor | None = None
    mean: Tensor | None = None
    """An affine layer's centre, or a batch norm's running mean."""
    variance: Tensor | None = None
    batches: Tensor | None = None
    """A batch norm's count of them."""
    momentum: float = 0.0
    epsilon: float = 0.0
    activation: Activation = NO_ACTIVATION
    dropout: float = 0.0
    is_literal: bool = False
    """Its one tensor was a Python number."""

    def tensors(self) -> Iterator[Tensor]:
        """Those that the kernel reads."""
        return (t for t in (self.weight, self.bias, self.mean, self.variance) if t is not None)

    def trained(self) -> list[Tensor]:
        """Those that the kernel has a gradient for, in its order."""
        own = (self.weight, self.bias) if self.kind in (Kind.DENSE, Kind.BATCH_NORM) else ()
        return [tensor for tensor in own if tensor is not None and tensor.requires_grad]

    def fields(self) -> tuple[object, ...]:
        """As csrc/cpu/training/bindings.h reads them."""
        weight, bias, mean, variance = addresses(self.weight, self.bias, self.mean, self.variance)
        trains = (t is not None and t.requires_grad for t in (self.weight, self.bias))
        stride = int(any(tensor.numel() > 1 for tensor in self.tensors()))
        statistics = mean, variance, stride, self.momentum, self.epsilon
        after = self.activation.name, self.activation.parameter, self.dropout
        return int(self.kind), self.width, weight, bias, *trains, *statistics, *after


def layers_of(graph: Graph, activations: Collection[str]) -> list[Layer]:
    """The kernel's layers for one network.

    Args:
        graph: Of the network in training mode.
        activations: The names of those that the kernel has.

    Returns:
        From an input layer to an output layer.

    Raises:
        Unsupported: If the graph is no chain of what the kernel has.
    """
    if not graph.is_chain or not all(math.prod(graph.shape(at)) for at in (0, -1)):
        raise Unsupported("it is no chain of layers")
    layers = [Layer(Kind.INPUT, math.prod(graph.input_shape))]
    for value, op in enumerate(graph.ops):
        last = layers[-1]
        if type(op) in (Reshape, Identity):
            continue
        if isinstance(op, Activation) and op.name in activations:
            if last.dropout or last.activation is not NO_ACTIVATION:
                layers.append(Layer(Kind.COPY, last.width))
            layers[-1].activation = op
        elif type(op) is Dropout and not op.tensors() and op.p < 1:
            if last.dropout:
                layers.append(Layer(Kind.COPY, last.width))
            layers[-1].dropout = float(op.p)
        else:
            layers.append(_weighted(op, graph.shape(value)))
    return [*layers, Layer(Kind.OUTPUT, layers[-1].width)]


def _weighted(op: Op, row: Shape) -> Layer:
    width = math.prod(row)
    if type(op) is Linear and width == row[-1] and op.weight.numel() <= _MOST_LAYER_WEIGHTS:
        return Layer(Kind.DENSE, len(op.weight), op.weight, op.bias)
    if type(op) is arithmetic.Affine:
        sizes = {part.numel() for part in (op.centre, op.scale, op.shift)}
        if sizes in ({1}, {width}):
            return Layer(Kind.AFFINE, width, op.scale, op.shift, op.centre)
    if isinstance(op, arithmetic.WithConstant) and type(op) in _CONSTANTS:
        (kind, name), is_literal = _CONSTANTS[type(op)], not isinstance(op.other, Tensor)
        other = (
            torch.tensor(op.other, dtype=torch.float32, device="cpu") if is_literal else op.other
        )
        if isinstance(other, Tensor) and other.numel() in (1, width):
            layer = Layer(kind, width, is_literal=is_literal)
            setattr(layer, name, other)
            return layer
    if type(op) is BatchNorm and len(row) == 1 and op.momentum is not None:
        # With statistics but no count it was called as a function, and uses them.
        batches = op.num_batches_tracked
        if op.running_mean is None or (batches is not None and batches.dtype is torch.int64):
            tensors = op.weight, op.bias, op.running_mean, op.running_var, batches
            return Layer(Kind.BATCH_NORM, width, *tensors, op.momentum, op.eps)
    raise Unsupported(f"the training kernel does not take its {op.name} layer")
