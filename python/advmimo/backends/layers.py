"""Dense networks as the kernels take them, and the folding that gets a model there."""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor, nn

from advmimo.errors import InputError

_PLAIN_TYPES = (Tensor, nn.Parameter)


class Activation(IntEnum):
    """The numbers are those of csrc/common/job.h."""

    NONE = 0
    ELU = 1
    RELU = 2
    LEAKY_RELU = 3
    TANH = 4
    SIGMOID = 5


class ObjectiveKind(IntEnum):
    """The numbers are those of csrc/common/job.h."""

    SUM = 0
    SQUARED_ERROR = 1
    CHOICE_COST = 2


class Layer(NamedTuple):
    weight: Tensor
    """`[outputs, inputs]`."""
    bias: Tensor | None
    activation: Activation = Activation.NONE
    parameter: float = 0.0
    """ELU's alpha, or LeakyReLU's negative slope."""
    folded_size: Tensor | None = None
    """Σ|term| of what was folded into the bias. The model itself rounds before they cancel."""

    @property
    def bias_size(self) -> Tensor:
        """Float64 `[outputs]`."""
        if self.folded_size is not None:
            return self.folded_size
        zeros = self.weight.new_zeros(len(self.weight))
        return (zeros if self.bias is None else self.bias.detach()).double().abs()


class Network(NamedTuple):
    """Float32 throughout."""

    input_shift: Tensor | None
    """`[inputs]`, added first. Folded into a bias, a large shift would cancel badly."""
    layers: list[Layer]


class NotDense(Exception):
    """The model does something that the whole-loop kernel cannot."""


class Folder:
    """Takes a model's operations in order, and folds them into dense layers.

    A scale or a shift goes into the layer before it, or waits for the next if an activation is in
    the way. Weights that need no folding are not copied.
    """

    def __init__(self, row_shape: Sequence[int], device: torch.device) -> None:
        self.row_shape = tuple(row_shape)
        self._device = device
        self._layers: list[Layer] = []
        self._input_shift: Tensor | None = None
        # Waiting for a layer: values * scale + shift, and Σ|term| of the shift; float64 [width].
        self._pending: tuple[Tensor, Tensor, Tensor] | None = None

    @property
    def width(self) -> int:
        return math.prod(self.row_shape)

    def linear(self, weight: Tensor, bias: Tensor | None) -> None:
        if not self._is_float32(weight) or not (bias is None or self._is_float32(bias)):
            raise NotDense
        shape = weight.shape
        if len(self.row_shape) != 1 or len(shape) != 2 or 0 in shape:
            raise NotDense
        (outputs, inputs), (width,) = shape, self.row_shape
        if inputs != width and not self._layers:
            raise InputError(f"the model takes {inputs} inputs a row, but x has {width}")
        if inputs != width or (bias is not None and bias.shape != (outputs,)):
            raise NotDense
        layer = Layer(weight, bias)
        if self._pending is not None:
            (scale, shift, size), self._pending = self._pending, None
            exact = weight.detach().double()
            moved = exact @ shift if bias is None else exact @ shift + bias.detach()
            size = exact.abs() @ size + layer.bias_size
            layer = Layer((exact * scale).float(), moved.float(), folded_size=size)
        self._layers.append(layer)
        self.row_shape = (outputs,)

    def activation(self, kind: Activation, parameter: float = 0.0) -> None:
        layers = self._layers
        if not layers or layers[-1].activation:
            self._identity_layer()
        weight, bias, _, _, size = layers[-1]
        layers[-1] = Layer(weight, bias, kind, float(parameter), size)

    def scale(self, factor: Tensor | float) -> None:
        factors = self._per_feature(factor)
        self._affine(factors, torch.zeros_like(factors))

    def divide(self, divisor: Tensor | float) -> None:
        self.scale(1 / self._per_feature(divisor).view(self.row_shape))

    def shift(self, offset: Tensor | float, sign: int = 1) -> None:
        offsets = sign * self._per_feature(offset)
        if not self._layers and self._pending is None and self._input_shift is None:
            self._input_shift = offsets.float()
        else:
            self._affine(torch.ones_like(offsets), offsets)

    def batch_norm(
        self,
        mean: Tensor | None,
        variance: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
    ) -> None:
        if mean is None or variance is None or mean.shape != self.row_shape:
            raise NotDense
        scale = (self._per_feature(variance) + eps).rsqrt()
        scale = scale if weight is None else scale * self._per_feature(weight)
        if not self._layers:
            self.shift(mean, -1)
            # torch scales x and the mean apart, and so rounds at the mean's size.
            self._affine(torch.ones_like(scale), self._per_feature(mean))
            self._affine(torch.ones_like(scale), -self._per_feature(mean))
            shift = torch.zeros_like(scale)
        else:
            shift = -self._per_feature(mean) * scale
        self._affine(scale, shift)
        if bias is not None:
            self._affine(torch.ones_like(scale), self._per_feature(bias))

    def finish(self) -> Network:
        if not self._layers or len(self.row_shape) != 1:
            raise NotDense
        if self._pending is not None:
            self._identity_layer()
        return Network(self._input_shift, self._layers)

    @property
    def _last_is_open(self) -> bool:
        return bool(self._layers) and self._layers[-1].activation == Activation.NONE

    def _affine(self, scale: Tensor, shift: Tensor) -> None:
        if self._last_is_open:
            last = self._layers[-1]
            moved = shift if last.bias is None else last.bias.detach() * scale + shift
            weight = (last.weight.detach() * scale[:, None]).float()
            size = last.bias_size * scale.abs() + shift.abs()
            self._layers[-1] = Layer(weight, moved.float(), folded_size=size)
        elif self._pending is None:
            self._pending = scale, shift, shift.abs()
        else:
            factor, offset, size = self._pending
            self._pending = factor * scale, offset * scale + shift, size * scale.abs() + shift.abs()

    def _identity_layer(self) -> None:
        # Its cost is the square of the width, which only a narrow model can afford.
        if self.width > 1024:
            raise NotDense
        self.linear(torch.eye(self.width, dtype=torch.float32, device=self._device), None)

    def _per_feature(self, values: Tensor | float) -> Tensor:
        """Float64 `[width]`, from a number or from a tensor that is the same for every row."""
        if isinstance(values, (int, float)):
            return torch.full((self.width,), values, dtype=torch.float64, device=self._device)
        self._check_plain(values)
        shape = (1, *self.row_shape)
        sizes = zip(values.shape[::-1], shape[::-1], strict=False)
        if values.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in sizes):
            raise NotDense
        return values.detach().double().expand(shape).reshape(-1)

    def _is_float32(self, tensor: Tensor) -> bool:
        return (
            type(tensor) in _PLAIN_TYPES
            and tensor.dtype is torch.float32
            and tensor.layout is torch.strided
            and tensor.device == self._device
        )

    def _check_plain(self, tensor: Tensor) -> None:
        plain = type(tensor) in _PLAIN_TYPES and tensor.layout is torch.strided
        if not plain or tensor.device != self._device or tensor.is_complex():
            raise NotDense
