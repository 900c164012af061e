"""Dense networks as the kernels take them, and the folding that gets a model there."""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor, nn

from advmimo.errors import InputError

_PLAIN_TYPES = (Tensor, nn.Parameter)
# The inverse root of the variance, its products with the weight, the mean and x, and their sum.
_BATCH_NORM_ROUNDINGS = 12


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


class Rescaling(NamedTuple):
    """values · scale + shift, which the model computes apart from any layer; float64 `[width]`."""

    scale: Tensor
    shift: Tensor
    roundings: int = 4
    """The constant's, the operation's, a reciprocal's, and that of the folded weights."""


class Unfolded(NamedTuple):
    """A layer as the model itself computes it, and so rounds it, before anything cancels."""

    before: tuple[Rescaling, ...]
    weight: Tensor
    bias: Tensor | None
    after: tuple[Rescaling, ...] = ()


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


class NotDense(Exception):
    """The model does something that the whole-loop kernel cannot. The message says what."""


class Folder:
    """Takes a model's operations in order, and folds them into dense layers.

    A scale or a shift goes into the layer before it, or waits for the next if an activation is in
    the way. Weights that need no folding are not copied.
    """

    def __init__(self, row_shape: Sequence[int], device: torch.device, dtype: torch.dtype) -> None:
        self.row_shape, self.device, self.dtype = tuple(row_shape), device, dtype
        self.changes_input = False
        self._layers: list[Layer] = []
        self._input_shift: Tensor | None = None
        # Waiting for a layer: values * scale + shift, in float64 [width], and its steps.
        self._pending: tuple[Tensor, Tensor] | None = None
        self._before: tuple[Rescaling, ...] = ()

    @property
    def width(self) -> int:
        return math.prod(self.row_shape)

    def note_in_place(self) -> None:
        """The next operation writes over its operand, which may still be the caller's x."""
        self.changes_input = self.changes_input or self._is_at_input

    def linear(self, weight: Tensor, bias: Tensor | None) -> None:
        self._check_weight(weight)
        if bias is not None:
            self._check_weight(bias)
        shape = weight.shape
        if len(self.row_shape) != 1 or len(shape) != 2 or 0 in shape:
            raise NotDense("it multiplies rows of several axes")
        (outputs, inputs), (width,) = shape, self.row_shape
        if inputs != width and not self._layers:
            raise InputError(f"the model takes {inputs} inputs a row, but x has {width}")
        if inputs != width or (bias is not None and bias.shape != (outputs,)):
            raise NotDense
        unfolded = Unfolded(self._before, weight, bias) if self._before else None
        if self._pending is not None:
            scale, shift = self._pending
            exact = weight.detach().double()
            moved = exact @ shift if bias is None else exact @ shift + bias.detach()
            weight, bias = (exact * scale).to(self.dtype), moved.to(self.dtype)
        self._layers.append(Layer(weight, bias, Activation.NONE, 0.0, unfolded))
        self._pending, self._before = None, ()
        self.row_shape = (outputs,)

    def activation(self, kind: Activation, parameter: float = 0.0) -> None:
        layers = self._layers
        if not layers or layers[-1].activation:
            self._identity_layer()
        weight, bias, _, _, unfolded = layers[-1]
        layers[-1] = Layer(weight, bias, kind, float(parameter), unfolded)

    def scale(self, factor: Tensor | float) -> None:
        factors = self._per_feature(factor)
        self._rescale(Rescaling(factors, torch.zeros_like(factors)))

    def divide(self, divisor: Tensor | float) -> None:
        self.scale(1 / self._per_feature(divisor).view(self.row_shape))

    def shift(self, offset: Tensor | float, sign: int = 1) -> None:
        offsets = sign * self._per_feature(offset)
        ones = torch.ones_like(offsets)
        if self._is_at_input:
            self._input_shift = offsets.to(self.dtype)
            # Counted as a term so large that one rounding of it is what the constant lost.
            self._before = (Rescaling(ones, (offsets - self._input_shift) * 2**24, 1),)
        else:
            self._rescale(Rescaling(ones, offsets))

    def batch_norm(
        self,
        mean: Tensor | None,
        variance: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
    ) -> None:
        if mean is None or variance is None:
            raise NotDense("it takes statistics from the batch")
        if mean.shape != self.row_shape:
            raise NotDense("it normalises rows of several axes")
        self._check_weight(mean)
        centre, scale = self._per_feature(mean), (self._per_feature(variance) + eps).rsqrt()
        scale = scale if weight is None else scale * self._per_feature(weight)
        if self._is_at_input:
            self.shift(mean, -1)
            # torch scales x and the mean apart, and so rounds at the mean's size.
            self._before += (Rescaling(torch.ones_like(scale), 2 * centre, 0),)
            centre = torch.zeros_like(centre)
        self._rescale(Rescaling(scale, -centre * scale, _BATCH_NORM_ROUNDINGS))
        if bias is not None:
            self.shift(bias)

    def finish(self) -> Network:
        if not self._layers or len(self.row_shape) != 1:
            raise NotDense("it has no dense layer, or several output axes")
        if self._pending is not None:
            self._identity_layer()
        return Network(self._input_shift, self._layers)

    @property
    def _is_at_input(self) -> bool:
        return not self._layers and not self._before

    def _rescale(self, step: Rescaling) -> None:
        scale, shift, _ = step
        if self._layers and self._layers[-1].activation == Activation.NONE:
            last = self._layers[-1]
            moved = shift if last.bias is None else last.bias.detach() * scale + shift
            weight = (last.weight.detach() * scale[:, None]).to(self.dtype)
            before, own_weight, own_bias, after = last.as_written
            unfolded = Unfolded(before, own_weight, own_bias, (*after, step))
            self._layers[-1] = Layer(weight, moved.to(self.dtype), unfolded=unfolded)
            return
        if self._pending is not None:
            factor, offset = self._pending
            scale, shift = factor * scale, offset * scale + shift
        self._pending, self._before = (scale, shift), (*self._before, step)

    def _identity_layer(self) -> None:
        # Its cost is the square of the width, which only a narrow model can afford.
        if self.width > 1024:
            raise NotDense("it has over 1,024 features that pass through no dense layer")
        self.linear(torch.eye(self.width, dtype=self.dtype, device=self.device), None)

    def _per_feature(self, values: Tensor | float) -> Tensor:
        """Float64 `[width]`, from a number or from a tensor that is the same for every row."""
        if isinstance(values, (int, float)):
            return torch.full((self.width,), values, dtype=torch.float64, device=self.device)
        self._check_plain(values)
        shape = (1, *self.row_shape)
        sizes = zip(values.shape[::-1], shape[::-1], strict=False)
        if values.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in sizes):
            raise NotDense(
                f"its constant of shape {list(values.shape)} is not one for each feature"
            )
        return values.detach().double().expand(shape).reshape(-1)

    def _check_weight(self, tensor: Tensor) -> None:
        if not (
            type(tensor) in _PLAIN_TYPES
            and tensor.dtype is self.dtype
            and tensor.layout is torch.strided
            and tensor.device == self.device
        ):
            self._check_plain(tensor)
            raise NotDense(f"it computes in {tensor.dtype}")

    def _check_plain(self, tensor: Tensor) -> None:
        plain = type(tensor) in _PLAIN_TYPES and tensor.layout is torch.strided
        if not plain or tensor.dtype.is_complex:
            raise NotDense("it has a tensor that is sparse, complex or of a subclass")
        if tensor.device != self.device:
            raise NotDense(f"it is on {tensor.device}, and x is on {self.device}")
