"""The default networks for a user's data: dense for flat rows, convolutional for long axes.

Each is a graph, so it runs on the kernels, and it scales its own inputs and outputs.
"""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from advmimo.errors import InputError
from advmimo.graph.core import Graph
from advmimo.graph.ops.activations import ReLU
from advmimo.graph.ops.arithmetic import Add, AddConstant, Affine
from advmimo.graph.ops.base import Shape
from advmimo.graph.ops.convolution import Conv1d, Conv2d
from advmimo.graph.ops.layout import Permute, Reshape
from advmimo.graph.ops.normalisation import BatchNorm, GroupNorm, LayerNorm
from advmimo.graph.ops.pooling import Mean
from advmimo.graph.twin import twin
from advmimo.graph.weights import parameter, random_linear

_LONG_AXIS = 8
_MOST_DENSE_INPUTS = 64
"""Of a row with several axes."""
_HIDDEN, _CHANNELS = 256, 32
_POSITIONS_KEPT = 16
_COMPRESSION, _LARGEST_CODE = 4, 512
_GROUPS = 4
_HE = math.sqrt(2)
"""The gain of new weights before a rectifier."""


class Scaling(NamedTuple):
    """(x - centre) / spread is near 1 in size. Both broadcast to a row."""

    centre: Tensor
    spread: Tensor

    @classmethod
    def fixed(cls, centre: float = 0.0, spread: float = 1.0) -> Self:
        return cls(torch.tensor([centre]), torch.tensor([spread]))

    @classmethod
    def of(cls, rows: Tensor) -> Self:
        """For each column of a table; rows of several axes are one signal, with one scale."""
        columns = rows if rows.ndim == 2 else rows.reshape(-1, 1)
        spread, centre = torch.std_mean(columns.double(), 0, correction=0)
        # What is constant but for rounding must not be amplified.
        spread = spread.where(spread > 1e-6 * centre.abs(), spread.max().clamp_min(centre.abs()))
        return cls(centre.float(), spread.where(spread > 0, 1).float())

    def removed(self) -> Affine:
        return Affine(self.centre.clone(), 1 / self.spread, torch.zeros_like(self.centre))

    def restored(self) -> Affine:
        return Affine(torch.zeros_like(self.centre), self.spread.clone(), self.centre.clone())


def classifier(
    row: Shape,
    classes: int,
    kind: str,
    scaling: Scaling | None,
    private: bool,
    generator: torch.Generator,
) -> nn.Module:
    """Logits `[n, classes]`. With no `scaling`, each row is brought to unit power by itself."""
    network = _Builder(row, generator)
    network.graph.add(LayerNorm(row, eps=1e-24) if scaling is None else scaling.removed())
    network.features(kind, private, pooled=True)
    network.dense(classes, gain=0.1)
    return twin(network.graph)


def regressor(
    row: Shape,
    target: Shape,
    kind: str,
    scalings: tuple[Scaling, Scaling],
    private: bool,
    generator: torch.Generator,
) -> nn.Module:
    """From inputs to targets, with a scaling for each."""
    network = _Builder(row, generator)
    network.graph.add(scalings[0].removed())
    if target == row and is_convolutional(row, kind):
        network.refine()
    else:
        network.features(kind, private)
        network.dense(math.prod(target), gain=0.1)
        network.reshape(target)
    network.graph.add(scalings[1].restored())
    return twin(network.graph)


def autoencoder(row: Shape, kind: str, scaling: Scaling, generator: torch.Generator) -> nn.Module:
    """Through a code of a quarter of the row's numbers, as CsiNet's feedback is."""
    network, width = _Builder(row, generator), math.prod(row)
    code = min(math.ceil(width / _COMPRESSION), _LARGEST_CODE)
    is_dense = not is_convolutional(row, kind)
    network.graph.add(scaling.removed())
    network.reshape((width,))
    for size in code, width:
        if is_dense:
            network.hidden(max(_HIDDEN, 2 * code))
        network.dense(size, gain=0.5)
    network.reshape(row)
    if not is_dense:
        network.refine()
    network.graph.add(scaling.restored())
    return twin(network.graph)


def denoiser(row: Shape, kind: str, scaling: Scaling, generator: torch.Generator) -> nn.Module:
    """It adds a correction to its input, so that it starts by doing no harm."""
    network = _Builder(row, generator)
    scaled = network.graph.add(scaling.removed())
    if is_convolutional(row, kind):
        network.refine()
    else:
        network.features("dense")
        network.dense(math.prod(row), gain=0.01)
        network.graph.add(Add(), scaled, network.reshape(row))
    network.graph.add(scaling.restored())
    return twin(network.graph)


def is_convolutional(row: Shape, kind: str) -> bool:
    """`kind` is auto, dense or convolutional."""
    if kind == "auto":
        return len(row) > 1 and math.prod(row) > _MOST_DENSE_INPUTS and max(row) >= _LONG_AXIS
    if kind == "convolutional" and max(row) < _LONG_AXIS:
        raise InputError(
            f"a convolutional network needs an axis of {_LONG_AXIS} or more, but a sample has "
            f"shape {list(row)}; give --network dense"
        )
    return kind == "convolutional"


class _Builder:
    def __init__(self, row: Shape, generator: torch.Generator) -> None:
        self.graph, self._generator = Graph(row, []), generator

    def features(self, kind: str, private: bool = False, pooled: bool = False) -> None:
        """Ends in a flat row of rectified features."""
        if not is_convolutional(self.graph.shape(), kind):
            self.reshape((math.prod(self.graph.shape()),))
            for _ in range(2):
                self.hidden(_HIDDEN // 2 if private else _HIDDEN)
            return
        self._channels_first()
        self._block(_CHANNELS, private)
        while math.prod(self.graph.shape()[1:]) > _POSITIONS_KEPT:
            self._block(_CHANNELS, private, stride=2)
        if pooled:
            # The mean needs far fewer records than a dense layer, and this keeps it aware of place.
            self.graph.add(AddConstant(parameter(torch.zeros(self.graph.shape()))))
            self._block(2 * _CHANNELS, private, taps=1)
            self.graph.add(Mean(tuple(range(1, len(self.graph.shape())))))
        else:
            self.reshape((math.prod(self.graph.shape()),))
        self.hidden(2 * _CHANNELS if pooled else _HIDDEN)

    def refine(self) -> None:
        """Adds a correction, from convolutions, to the last value."""
        row, start = self.graph.shape(), len(self.graph.nodes)
        order = self._channels_first()
        channels = self.graph.shape()[0]
        for dilation in 1, 2, 4:
            self._convolve(_CHANNELS // 2, dilation=dilation)
            self.graph.add(ReLU())
        self._convolve(channels, gain=0.01)
        self.reshape(tuple(row[axis] for axis in order))
        self.graph.add(Add(), start, self._permute([order.index(axis) for axis in range(len(row))]))

    def hidden(self, width: int) -> None:
        self.dense(width, gain=_HE)
        self.graph.add(ReLU())

    def dense(self, width: int, gain: float) -> None:
        (inputs,) = self.graph.shape()
        self.graph.add(random_linear(inputs, width, gain / math.sqrt(inputs), self._generator))

    def reshape(self, shape: Shape) -> int:
        if shape != self.graph.shape():
            self.graph.add(Reshape(shape))
        return len(self.graph.nodes)

    def _permute(self, order: list[int]) -> int:
        if order != sorted(order):
            self.graph.add(Permute(tuple(order)))
        return len(self.graph.nodes)

    def _channels_first(self) -> list[int]:
        """The two longest axes at most are slid along, and all others become the channels."""
        row = self.graph.shape()
        longest = sorted(range(len(row)), key=lambda axis: (row[axis], axis))[-2:]
        along = sorted(axis for axis in longest if row[axis] >= _LONG_AXIS)
        order = [axis for axis in range(len(row)) if axis not in along] + along
        self._permute(order)
        sizes = tuple(row[axis] for axis in along)
        self.reshape((math.prod(row) // math.prod(sizes), *sizes))
        return order

    def _block(self, channels: int, private: bool, stride: int = 1, taps: int = 0) -> None:
        self._convolve(channels, stride=stride, taps=taps)
        if private:  # Batch normalisation would mix the records.
            self.graph.add(GroupNorm.from_module(nn.GroupNorm(_GROUPS, channels)))
        else:
            self.graph.add(BatchNorm.from_module(nn.BatchNorm1d(channels)))
        self.graph.add(ReLU())

    def _convolve(
        self, channels: int, stride: int = 1, dilation: int = 1, taps: int = 0, gain: float = _HE
    ) -> None:
        before, *sizes = self.graph.shape()
        axes, taps = len(sizes), taps or (5 if len(sizes) == 1 else 3)
        weight = torch.randn(channels, before, *[taps] * axes, generator=self._generator)
        self.graph.add(
            (Conv1d if axes == 1 else Conv2d)(
                parameter(weight * gain / math.sqrt(weight[0].numel())),
                parameter(torch.zeros(channels)),
                stride=(stride,) * axes,
                padding=(dilation * (taps // 2),) * axes,
                dilation=(dilation,) * axes,
            )
        )
