"""What a program is made of. csrc/cpu/graph/ runs each kind of instruction."""

from dataclasses import dataclass
from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Offsets = NDArray[np.int32]
Constants = NDArray[np.float64]


class Kind(IntEnum):
    """The numbers are those of csrc/cpu/graph/program.h."""

    PRODUCT = 0
    MAP = auto()
    GATHER = auto()
    SCATTER = auto()
    ACTIVATE = auto()
    CLAMP = auto()
    HARD_CLAMP = auto()
    """Its slope at a limit is 0."""
    MAX = auto()
    MAX_BACKWARD = auto()
    NORMALISE = auto()
    NORMALISE_BACKWARD = auto()
    SOFTMAX = auto()
    SOFTMAX_BACKWARD = auto()
    LOG_SOFTMAX = auto()
    LOG_SOFTMAX_BACKWARD = auto()


class Ending(IntEnum):
    """What a product, a map or a gather does last, while the number is still in a register."""

    PLAIN = 0
    RECTIFY = auto()
    """A leaky ReLU, which writes a bit for each number to `saved`."""
    RECTIFY_BACKWARD = auto()
    TIMES = auto()
    """By `saved`."""


@dataclass(eq=False, slots=True)
class Buffer:
    """Numbers of a row that one instruction writes, once."""

    size: int
    offset: int = -1
    on_tape: bool = False


def bits(count: int) -> Buffer:
    """Room for a bit of each row for that many numbers, however few lanes a vector has."""
    return Buffer(-(-count // 16))


class Axis(NamedTuple):
    """Output o reads input o · stride - padding + tap · dilation, if there is one."""

    inputs: int = 1
    outputs: int = 1
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    padding: int = 0


class Product(NamedTuple):
    """A convolution of values that lie as `[height, width, channels]`, or its adjoint."""

    weight: Tensor
    """`[outputs, inputs / groups, *taps]`."""
    axes: tuple[Axis, Axis]
    groups: int = 1
    transposed: bool = False
    """It goes from the outputs' side to the inputs'."""
    source_gain: Constants | None = None
    result_gain: Constants | None = None
    """Factors on the weights, for each channel."""

    @property
    def channels(self) -> tuple[int, int]:
        """Of the convolution's inputs and outputs."""
        return self.weight.shape[1] * self.groups, self.weight.shape[0]

    @property
    def result_channels(self) -> int:
        return self.channels[not self.transposed]

    def adjoint(self) -> "Product":
        gains = self.result_gain, self.source_gain
        return Product(self.weight, self.axes, self.groups, not self.transposed, *gains)


@dataclass(eq=False, slots=True)
class Instruction:
    """result = ending(what its kind makes of source + addend)."""

    kind: Kind
    source: Buffer
    result: Buffer
    addend: Buffer | None = None
    ending: Ending = Ending.PLAIN
    saved: Buffer | None = None
    """What the forward instruction keeps for its adjoint, which reads it."""
    other: Buffer | None = None
    """For an adjoint, the forward result."""
    table: Offsets | None = None
    """`[entries, window]`; -1 stands for nothing."""
    centre: Constants | None = None
    scale: Constants | None = None
    shift: Constants | None = None
    """For each number of the result. A product's shift is its bias, for each channel."""
    product: Product | None = None
    activation: str = "identity"
    parameter: float = 0.0
    second_parameter: float = 0.0
    is_divisor: bool = False
    """It is the reciprocal in a quotient."""

    @property
    def buffers(self) -> list[Buffer]:
        """All that it reads or writes."""
        named = self.source, self.result, self.addend, self.saved, self.other
        return [buffer for buffer in named if buffer is not None]


class Stretch(NamedTuple):
    """Instructions in order, from one buffer to another."""

    source: Buffer
    instructions: list[Instruction]
    result: Buffer
