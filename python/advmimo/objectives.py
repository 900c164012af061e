"""What an attacker maximises, and what counts as broken."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Protocol, Self, runtime_checkable

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from advmimo.arrays import as_tensor, check_finite, check_outputs
from advmimo.errors import InputError

Rows = Tensor | slice
CHOICE_SHARPNESS = 10.0


@runtime_checkable
class Objective(Protocol):
    """What an attack maximises."""

    @property
    def threshold(self) -> float | None:
        """A row is broken when its score is above this, or NaN."""

    def __call__(self, outputs: Tensor, /) -> Tensor:
        """`[n, ...]` to one score a row, `[n]`."""

    def select(self, rows: Tensor | slice, /) -> "Objective":
        """The objective for a batch of only these rows."""


@dataclass(frozen=True)
class SumAbove:
    """The sum of the chosen `outputs` (along the last axis), broken past `threshold`."""

    threshold: float
    outputs: slice | int | Sequence[int] | None = None

    def __post_init__(self) -> None:
        _check_threshold(self.threshold)

    def __call__(self, outputs: Tensor) -> Tensor:
        outputs = _with_feature_axis(outputs)
        parts = [outputs[..., piece] for piece in self._pieces(outputs.shape[-1])]
        return (parts[0] if len(parts) == 1 else torch.cat(parts, -1)).flatten(1).sum(1)

    def select(self, rows: Rows) -> Self:
        return self

    def weights(self, shape: Sequence[int], like: Tensor) -> Tensor:
        """How many times each of the outputs of `shape` is counted."""
        weights = like.new_zeros(shape)
        for piece in self._pieces(shape[-1]):
            weights[..., piece].add_(1)
        return weights

    def _pieces(self, width: int) -> list[slice]:
        """Slices, because a list of indices would be copied to the GPU at every use."""
        chosen = slice(None) if self.outputs is None else self.outputs
        if isinstance(chosen, slice):
            fits = all(end is None or abs(end) <= width for end in (chosen.start, chosen.stop))
            indices = range(width)[chosen]
            if fits and indices and indices.step > 0:
                return [chosen]
        else:
            listed = list(chosen) if isinstance(chosen, Iterable) else [chosen]
            if listed and all(_is_index(index, width) for index in listed):
                return [slice(index % width, index % width + 1) for index in listed]
        raise InputError(f"outputs={self.outputs} does not fit a model with {width} outputs")


class RowObjective:
    """An objective with a number for each row and output.

    The data has the outputs' axes, each of their size or of size 1; one axis alone is the
    outputs' last, the same for every row.
    """

    def __init__(self, data: Tensor | ArrayLike, name: str, threshold: float | None) -> None:
        if threshold is not None:
            _check_threshold(threshold)
        self.threshold = threshold
        self._name = name
        # A copy, since a tensor made in inference mode cannot take part in a gradient.
        with torch.inference_mode(False):
            self._data = as_tensor(data, name).clone()
        check_finite(self._data, name)

    def select(self, rows: Rows) -> Self:
        if self._data.ndim < 2 or len(self._data) == 1:
            return self
        subset = copy.copy(self)
        subset._data = self._data[rows if isinstance(rows, slice) else rows.to(self._data.device)]
        return subset

    def data_for(self, shape: Sequence[int], like: Tensor) -> Tensor:
        """The data, broadcast to outputs of `shape`, with the dtype and device of `like`."""
        own = self._data.shape
        fits = len(own) in (0, 1, len(shape)) and all(
            size in (1, wanted) for size, wanted in zip(own[::-1], shape[::-1], strict=False)
        )
        if not fits:
            raise InputError(
                f"{self._name} has shape {list(own)}, but the outputs have {list(shape)}; "
                "give it the outputs' axes ([n, 1] for one output), and for a list of models "
                "give one objective for all or a list with one for each"
            )
        if self._data.device != like.device:
            # Moved for good, because a copy to the GPU makes the host wait.
            with torch.inference_mode(False):
                self._data = self._data.to(like.device)
        return self._data.to(like.dtype).expand(shape)


class SquaredError(RowObjective):
    """The mean of (output - target)² over a row's outputs."""

    def __init__(self, target: Tensor | ArrayLike, threshold: float | None = None) -> None:
        super().__init__(target, "target", threshold)

    def __call__(self, outputs: Tensor) -> Tensor:
        outputs = _with_feature_axis(outputs)
        return (outputs - self.data_for(outputs.shape, outputs)).square().flatten(1).mean(1)


class ChoiceCost(RowObjective):
    """Σ softmax(10 · output) · cost: a smooth stand-in for the cost of the argmax.

    The softmax is along the last axis, so the choices of a `Joint`'s networks add their costs.
    """

    def __init__(self, cost: Tensor | ArrayLike, threshold: float | None = None) -> None:
        super().__init__(cost, "cost", threshold)

    def __call__(self, outputs: Tensor) -> Tensor:
        outputs = _with_feature_axis(outputs)
        shares = torch.softmax(CHOICE_SHARPNESS * outputs, -1)
        return (shares * self.data_for(outputs.shape, outputs)).flatten(1).sum(1)


@dataclass(frozen=True)
class _WholeBatch:
    """A plain callable. It may close over data for each row, so it is never given a subset."""

    function: Callable[[Tensor], Tensor]
    threshold: float | None

    def __call__(self, outputs: Tensor) -> Tensor:
        return self.function(outputs)

    def select(self, rows: Rows) -> Self:
        raise InputError("an objective needs a select(rows) method to be used on some rows only")


def as_objective(objective: "Objective | Callable[[Tensor], Tensor]") -> "Objective":
    if not callable(objective):
        raise InputError(f"an objective must be callable, not {type(objective).__name__}")
    threshold = getattr(objective, "threshold", None)
    if threshold is not None:
        _check_threshold(threshold)
    if hasattr(objective, "select") and hasattr(objective, "threshold"):
        return objective
    return _WholeBatch(objective, threshold)


def can_select(objective: "Objective") -> bool:
    return not isinstance(objective, _WholeBatch)


def is_broken(values: Tensor, threshold: Tensor | float) -> Tensor:
    """Past the threshold, or NaN."""
    return ~(values <= threshold)


def _check_threshold(threshold: float) -> None:
    if math.isnan(threshold):
        raise InputError("the threshold is NaN")


def _is_index(index: object, width: int) -> bool:
    return (
        isinstance(index, Integral) and not isinstance(index, bool) and -width <= int(index) < width
    )


def _with_feature_axis(outputs: Tensor) -> Tensor:
    return outputs.reshape(-1, 1) if check_outputs(outputs).ndim < 2 else outputs
