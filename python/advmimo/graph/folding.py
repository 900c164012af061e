"""From a graph as its model has it to one of `Dense` layers, as the kernels and bounds take it."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from advmimo.graph.core import Graph, Node
from advmimo.graph.ops import arithmetic
from advmimo.graph.ops.activations import Activation, Identity
from advmimo.graph.ops.base import Op, Shape, Unsupported
from advmimo.graph.ops.dense import Dense, Linear, Rescaling, Unfolded
from advmimo.graph.ops.layout import Dropout, Reshape
from advmimo.graph.ops.normalisation import BatchNorm

_PLAIN_TYPES = (Tensor, nn.Parameter)
NO_ACTIVATION = Identity()
# The inverse root of the variance, its products with the weight, the mean and x, and their sum.
_BATCH_NORM_ROUNDINGS = 12


def fold(graph: Graph, device: torch.device, dtype: torch.dtype) -> Graph:
    """The same function, with each stretch of linear ops and activations as `Dense` layers.

    Other ops stay as they are, and so does a stretch between them that cannot be folded. If that
    is the whole graph, `Unsupported` says why.
    """
    nodes = graph.nodes
    if can_fold_whole(graph):
        return Graph(graph.input_shape, _Folder(graph.input_shape, device, dtype).fold(nodes))
    folded, values = Graph(graph.input_shape, []), {0: 0}
    for start, end in _stretches(nodes):
        stretch, inputs = nodes[start:end], [values[value] for value in nodes[start].inputs]
        if _folds(stretch[0].op):
            with suppress(Unsupported):
                stretch = _Folder(folded.shape(inputs[0]), device, dtype).fold(stretch)
        for node in stretch:
            inputs = [folded.add(node.op, *inputs)]
        values[end] = inputs[0]
    return folded


def can_fold_whole(graph: Graph) -> bool:
    """By its kinds of op; `fold` may still refuse their shapes."""
    return graph.is_chain and all(map(_folds, graph.ops))


def dense_layers(folded: Graph) -> list[Dense]:
    """The layers of a folded graph that is a chain of them; any other is refused by name."""
    layers = [op for op in folded.ops if type(op) is Dense]
    if layers and len(layers) == len(folded.nodes) and folded.is_chain:
        return layers
    for op in folded.ops:
        if type(op) is not Dense and not _folds(op):
            raise Unsupported(f"its {type(op).__name__} has no kernel")
    raise Unsupported("it branches")


def are_plain(
    tensors: Iterable[Tensor], device: torch.device, dtype: torch.dtype = torch.float32
) -> bool:
    """Dense, of no subclass, and of this device and dtype."""
    for tensor in tensors:
        is_dense = type(tensor) in _PLAIN_TYPES and tensor.layout is torch.strided
        if not (is_dense and tensor.dtype is dtype and tensor.device == device):
            return False
    return True


def check_weights(graph: Graph, device: torch.device, dtype: torch.dtype) -> None:
    """Refuses a graph that computes elsewhere, or in another precision."""
    for op in graph.ops:
        for tensor in op.tensors().values():
            _check_plain(tensor, device)
            # torch takes a single number, or integers, in the precision of what they meet.
            if tensor.ndim and tensor.is_floating_point() and tensor.dtype is not dtype:
                raise Unsupported(f"it computes in {tensor.dtype}")


def _check_plain(tensor: Tensor, device: torch.device) -> None:
    plain = type(tensor) in _PLAIN_TYPES and tensor.layout is torch.strided
    if not plain or tensor.dtype.is_complex:
        raise Unsupported("it has a tensor that is sparse, complex or of a subclass")
    if tensor.device != device:
        raise Unsupported(f"it is on {tensor.device}, and x is on {device}")


def _folds(op: Op) -> bool:
    return type(op) in _FOLDS or isinstance(op, Activation)


def _stretches(nodes: Sequence[Node]) -> Iterator[tuple[int, int]]:
    """Ranges of nodes: foldable ones that hand a value on to each other alone, or a single one."""
    ends = {0, len(nodes)}
    for at, node in enumerate(nodes):
        if node.inputs != (at,):
            ends.update((at, *node.inputs))
        if not _folds(node.op):
            ends.update((at, at + 1))
    return pairwise(sorted(ends))


class _Folder:
    """Takes ops in order, and folds them into dense layers.

    A scale or a shift goes into the layer before it, or waits for the next if an activation is in
    the way. Weights that need no folding are not copied.
    """

    def __init__(self, row: Shape, device: torch.device, dtype: torch.dtype) -> None:
        self._row, self._device, self._dtype = row, device, dtype
        self._layers: list[Node] = []
        self._input_shift: Tensor | None = None
        # The layer that has no activation yet: its weight, its bias, and what they came from.
        self._open: tuple[Tensor, Tensor | None, Unfolded | None] | None = None
        # Waiting for a layer: values * scale + shift, in float64 [width], and its steps.
        self._pending: tuple[Tensor, Tensor] | None = None
        self._before: tuple[Rescaling, ...] = ()

    def fold(self, nodes: Sequence[Node]) -> list[Node]:
        """A chain of `Dense` nodes, numbered as a graph of their own."""
        for node in nodes:
            _FOLDS.get(type(node.op), _Folder.activation)(self, node.op)
            self._row = node.shape
        if self._has_no_layer or len(self._row) != 1:
            raise Unsupported("it has no dense layer, or several output axes")
        if self._open or self._pending:
            self.activation(NO_ACTIVATION)
        return self._layers

    def linear(self, op: Linear) -> None:
        weight, bias = op.weight, op.bias
        self._check_weight(weight)
        if bias is not None:
            self._check_weight(bias)
        if len(self._row) != 1:
            raise Unsupported("it multiplies rows of several axes")
        if self._open:
            self.activation(NO_ACTIVATION)
        unfolded = Unfolded(self._before, weight, bias) if self._before else None
        if self._pending is not None:
            scale, shift = self._pending
            exact = weight.detach().double()
            moved = exact @ shift if bias is None else exact @ shift + bias.detach()
            weight, bias = (exact * scale).to(self._dtype), moved.to(self._dtype)
        self._open, self._pending, self._before = (weight, bias, unfolded), None, ()

    def activation(self, op: Activation) -> None:
        if self._open is None:
            # This layer's cost is the square of the width, which only a narrow model can afford.
            width = math.prod(self._row)
            if width > 1024:
                raise Unsupported("it has over 1,024 features that pass through no dense layer")
            self.linear(Linear(torch.eye(width, dtype=self._dtype, device=self._device)))
        assert self._open is not None
        weight, bias, unfolded = self._open
        layer = Dense(weight, bias, op, self._input_shift, unfolded)
        self._layers.append(Node(layer, (len(self._layers),), (math.prod(self._row),)))
        self._open = self._input_shift = None

    def scale(self, factor: Tensor | float, power: int = 1) -> None:
        factors = self._per_feature(factor)
        self._rescale(Rescaling(factors if power == 1 else 1 / factors, torch.zeros_like(factors)))

    def shift(self, offset: Tensor | float, sign: int = 1) -> None:
        offsets = sign * self._per_feature(offset)
        ones = torch.ones_like(offsets)
        if self._is_at_input:
            self._input_shift = offsets.to(self._dtype)
            # Counted as a term so large that one rounding of it is what the constant lost.
            self._before = (Rescaling(ones, (offsets - self._input_shift) * 2**24, 1),)
        else:
            self._rescale(Rescaling(ones, offsets))

    def affine(self, op: arithmetic.Affine) -> None:
        self.shift(op.centre, -1)
        self.scale(op.scale)
        self.shift(op.shift)

    def batch_norm(self, op: BatchNorm) -> None:
        mean, variance = op.running_mean, op.running_var
        if mean is None or variance is None:
            raise Unsupported("it takes statistics from the batch")
        if mean.shape != self._row:
            raise Unsupported("it normalises rows of several axes")
        self._check_weight(mean)
        centre, scale = self._per_feature(mean), (self._per_feature(variance) + op.eps).rsqrt()
        scale = scale if op.weight is None else scale * self._per_feature(op.weight)
        if self._is_at_input:
            self.shift(mean, -1)
            # torch scales x and the mean apart, and so rounds at the mean's size.
            self._before += (Rescaling(torch.ones_like(scale), 2 * centre, 0),)
            centre = torch.zeros_like(centre)
        self._rescale(Rescaling(scale, -centre * scale, _BATCH_NORM_ROUNDINGS))
        if op.bias is not None:
            self.shift(op.bias)

    @property
    def _has_no_layer(self) -> bool:
        return self._open is None and len(self._layers) == 0

    @property
    def _is_at_input(self) -> bool:
        return self._has_no_layer and len(self._before) == 0

    def _rescale(self, step: Rescaling) -> None:
        scale, shift, _ = step
        if self._open is not None:
            weight, bias, unfolded = self._open
            before, own_weight, own_bias, after = unfolded or Unfolded((), weight, bias)
            self._open = (
                (weight.detach() * scale[:, None]).to(self._dtype),
                (shift if bias is None else bias.detach() * scale + shift).to(self._dtype),
                Unfolded(before, own_weight, own_bias, (*after, step)),
            )
            return
        if self._pending is not None:
            factor, offset = self._pending
            scale, shift = factor * scale, offset * scale + shift
        self._pending, self._before = (scale, shift), (*self._before, step)

    def _per_feature(self, values: Tensor | float) -> Tensor:
        """Float64 `[width]`, from a number or from a tensor that is the same for every row."""
        if isinstance(values, (int, float)):
            width = math.prod(self._row)
            return torch.full((width,), values, dtype=torch.float64, device=self._device)
        _check_plain(values, self._device)
        return values.detach().double().expand(1, *self._row).reshape(-1)

    def _check_weight(self, tensor: Tensor) -> None:
        if not are_plain((tensor,), self._device, self._dtype):
            _check_plain(tensor, self._device)
            raise Unsupported(f"it computes in {tensor.dtype}")


# Every activation folds too.
_FOLDS: dict[type[Op], Callable[[_Folder, Any], None]] = {
    Linear: _Folder.linear,
    BatchNorm: _Folder.batch_norm,
    arithmetic.Affine: _Folder.affine,
    arithmetic.AddConstant: lambda folder, op: folder.shift(op.other),
    arithmetic.SubtractConstant: lambda folder, op: folder.shift(op.other, -1),
    arithmetic.MultiplyByConstant: lambda folder, op: folder.scale(op.other),
    arithmetic.DivideByConstant: lambda folder, op: folder.scale(op.other, -1),
    **dict.fromkeys(
        (Identity, Dropout, *Dropout.__subclasses__(), Reshape), lambda folder, op: None
    ),
}
