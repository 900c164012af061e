"""Dense networks as the kernels take them, and the folding that gets a model there."""

from enum import IntEnum
from typing import NamedTuple

from torch import Tensor

from advmimo.graph.ops.dense import Rescaling, Unfolded

__all__ = ["Activation", "Layer", "Network", "Rescaling"]


class Activation(IntEnum):
    """The numbers are those of csrc/common/job.h."""

    NONE = 0
    ELU = 1
    RELU = 2
    LEAKY_RELU = 3
    TANH = 4
    SIGMOID = 5


class Layer(NamedTuple):
    weight: Tensor
    """`[outputs, inputs]`."""
    bias: Tensor | None
    activation: Activation = Activation.NONE
    parameter: float = 0.0
    """ELU's alpha, or LeakyReLU's negative slope."""
    unfolded: Unfolded | None = None
    """None if nothing was folded in."""

    @property
    def as_written(self) -> Unfolded:
        return self.unfolded or Unfolded((), self.weight, self.bias)


class Network(NamedTuple):
    """Float32 throughout for the kernels; the bounds take float64 too."""

    input_shift: Tensor | None
    """`[inputs]`, added first. Folded into a bias, a large shift would cancel badly."""
    layers: list[Layer]
