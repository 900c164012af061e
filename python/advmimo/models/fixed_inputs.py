"""A model's further inputs, which no attack moves."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from advmimo.arrays import as_tensor, can_read, check_finite
from advmimo.errors import InputError
from advmimo.models.isolation import input_dtype


@dataclass(frozen=True)
class Shared:
    """Marks an array among `FixedInputs` that is the same for all rows, such as a codebook."""

    array: Any
    """The tensor or NumPy array, of any shape. The model always gets it whole."""


class _Array(NamedTuple):
    values: Tensor
    name: str
    is_by_row: bool
    takes_precision: bool
    """NumPy's float64 is its default, so it gets the model's precision; a tensor's is a choice."""


@dataclass(frozen=True)
class _Place:
    """Where an array stands among the arguments."""

    index: int


class FixedInputs:
    """The arguments that follow x in `model(x, *args, **kwargs)`, which no attack moves.

    An array, also within a tuple, list or dict, has a row for each row of x unless it is `Shared`,
    and follows when rows are dropped or repeated. Anything else is passed as it is.

    Args:
        *args: The model's positional arguments after x.
        **kwargs: Its keywords.

    Example:
        >>> import torch
        >>> from advmimo import FixedInputs, Shared, attacks, objectives
        >>> def receiver(y, gain, *, pilots):
        ...     return gain[:, None] * y * pilots
        >>> fixed = FixedInputs(torch.tensor([1.0, 2.0]), pilots=Shared(torch.ones(3)))
        >>> y, limit = torch.zeros(2, 3), objectives.SumAbove(1.0)
        >>> attacks.pgd(receiver, y, limit, eps=0.1, fixed_inputs=fixed).value
        tensor([0.3000, 0.6000])
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._arrays: list[_Array] = []
        self._args = [self._noted(each, f"fixed input {at}") for at, each in enumerate(args, 1)]
        self._kwargs = {key: self._noted(kwargs[key], f"fixed input {key!r}") for key in kwargs}

    @classmethod
    def of(cls, given: Any) -> "FixedInputs":
        """Returns the fixed inputs that are `given` as one argument, a tuple or a dict."""
        if isinstance(given, FixedInputs):
            return given
        if isinstance(given, dict):
            return cls(**given)
        return cls(*given) if type(given) in (tuple, list) else cls(given)

    @property
    def by_row(self) -> list[Tensor]:
        """The arrays that have a row for each row of x."""
        return [each.values for each in self._arrays if each.is_by_row]

    def beside(self, x: Tensor, precision: torch.dtype | None = None) -> Self:
        """Returns a copy that is checked against `x`, on its device, for weights of `precision`."""

        def placed(array: _Array) -> Tensor:
            values = array.values
            if array.is_by_row and len(values) != len(x):
                raise InputError(
                    f"{array.name} must have a row for each of x's {len(x)}, but has shape "
                    f"{list(values.shape)}; give what all rows share as advmimo.Shared(array)"
                )
            if values.device != x.device and not can_read(x):
                raise InputError(f"in a CUDA graph, {array.name} must be a tensor on x's device")
            is_cast = array.takes_precision and precision is not None
            return values.to(x.device, input_dtype(precision, values) if is_cast else None)

        return self._changed(placed)

    def select(self, rows: Tensor | slice) -> Self:
        """Returns the fixed inputs that go with these `rows` of x."""
        return self._changed(lambda each: each.values[rows] if each.is_by_row else each.values)

    def call(self, model: Callable[..., Any], x: Tensor) -> Any:
        """Returns the outputs of `model` at `x`. It gets copies, in case it writes to one."""
        return self._call(model, x, [each.values.clone() for each in self._arrays])

    def packed(self, x: Tensor) -> Tensor:
        """Returns `[n, width]`: each row of `x`, flat, and then its own row of each array."""
        parts = (part[:, None] if part.ndim < 2 else part.flatten(1) for part in (x, *self.by_row))
        return torch.cat(list(parts), 1)

    def _call(self, model: Callable[..., Any], x: Tensor, arrays: Sequence[Tensor]) -> Any:
        return model(x, *_filled(self._args, arrays), **_filled(self._kwargs, arrays))

    def _changed(self, change: Callable[[_Array], Tensor]) -> Self:
        other = copy.copy(self)
        other._arrays = [each._replace(values=change(each)) for each in self._arrays]
        return other

    def _noted(self, value: Any, name: str) -> Any:
        """`value`, with a `_Place` for each of its arrays."""
        if type(value) in (tuple, list):
            return type(value)(self._noted(each, name) for each in value)
        if type(value) is dict:
            return {key: self._noted(each, name) for key, each in value.items()}
        given = value.array if isinstance(value, Shared) else value
        if not hasattr(given, "__array__") or isinstance(given, np.generic):
            return given
        values = as_tensor(given, name, allow_complex=True)
        is_inexact = values.is_floating_point() or values.is_complex()
        if is_inexact:
            # Infinity may be meant, as in an attention mask.
            check_finite(values.masked_fill(values.isinf(), 0), name)
        is_by_row = given is value and values.ndim > 0
        takes_precision = is_inexact and not isinstance(given, Tensor)
        self._arrays.append(_Array(values, name, is_by_row, takes_precision))
        return _Place(len(self._arrays) - 1)


def _filled(value: Any, arrays: Sequence[Tensor]) -> Any:
    if isinstance(value, _Place):
        return arrays[value.index]
    if isinstance(value, dict) and type(value) is dict:
        return {key: _filled(each, arrays) for key, each in value.items()}
    if type(value) is list:
        return [_filled(each, arrays) for each in value]
    return tuple([_filled(each, arrays) for each in value]) if type(value) is tuple else value


class Followed(nn.Module):
    """`network` and then `after`. A `Sequential` would not pass on the further inputs."""

    def __init__(self, network: nn.Module, after: nn.Module) -> None:
        super().__init__()
        self.network, self.after, self.training = network, after, network.training

    def forward(self, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        return self.after(self.network(x, *args, **kwargs))


class Unpacking(nn.Module):
    """`network` on what `FixedInputs.packed` gives: a module of one input, as a graph has."""

    def __init__(self, network: nn.Module, fixed: FixedInputs, row_shape: Sequence[int]) -> None:
        super().__init__()
        self.network, self._fixed = network, fixed
        self.training = network.training
        # A graph may hold only a module's own tensors.
        for at, each in enumerate(fixed._arrays):
            self.register_buffer(f"shared_{at}", None if each.is_by_row else each.values)
        self._shapes = [torch.Size(row_shape), *(each.shape[1:] for each in fixed.by_row)]
        self._widths = [shape.numel() for shape in self._shapes]

    def forward(self, packed: Tensor) -> Any:
        parts = zip(packed.split(self._widths, 1), self._shapes, strict=True)
        x, *own = [part.reshape(packed.shape[0], *shape) for part, shape in parts]
        arrays = [own.pop(0) if each.is_by_row else each.values for each in self._fixed._arrays]
        return self._fixed._call(self.network, x, arrays)
