"""Objectives: the score that an attack raises, and the threshold past which a row is broken.

An objective maps a model's outputs `[n, ...]` to one score for each row, `[n]`. Any such function
will do for an attack. Those here also run in the compiled kernels, and all but `CrossEntropy` have
bounds in `advmimo.certify`.
"""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Protocol, Self, runtime_checkable

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional as F

from advmimo.arrays import as_parts, as_tensor, can_read, check_finite, check_outputs
from advmimo.errors import InputError

__all__ = ["ChoiceCost", "CrossEntropy", "Margin", "Objective", "SquaredError", "SumAbove"]

Rows = Tensor | slice
CHOICE_SHARPNESS = 10.0
# The least weight of a cross-entropy's gradient. Its twin is in csrc/common/class_objectives.h.
_LEAST_DOUBT = 1e-12


@runtime_checkable
class Objective(Protocol):
    """What an attack maximises: a score for each row, with a threshold.

    Any object with these three members is one. A plain function of the outputs serves most attacks
    too, but is always given the whole batch, so finished rows cannot be dropped.
    """

    @property
    def threshold(self) -> float | None:
        """A row is broken when its score is above this, or NaN. None if no score counts so."""

    def __call__(self, outputs: Tensor, /) -> Tensor:
        """Returns the scores `[n]` of a model's `outputs` `[n, ...]`. Higher is more harmful."""

    def select(self, rows: Tensor | slice, /) -> "Objective":
        """Returns the objective for a batch of only these `rows`: indices, or a slice."""


@dataclass(frozen=True)
class SumAbove:
    """The sum of some outputs, which must stay within a limit, as a cell's transmit powers must.

    Example:
        >>> import torch
        >>> from advmimo.objectives import SumAbove
        >>> over_budget = SumAbove(500.0, outputs=slice(0, 2))
        >>> over_budget(torch.tensor([[200.0, 250.0, 9.0], [300.0, 250.0, 9.0]]))
        tensor([450., 550.])
    """

    threshold: float
    """A row is broken when the sum is above this, in the outputs' unit."""
    outputs: slice | int | Sequence[int] | None = None
    """Which outputs are added, along the last axis; by default all. Any further axes, such as that
    of a `Joint`'s networks, are added too."""

    def __post_init__(self) -> None:
        _check_threshold(self.threshold)

    def __call__(self, outputs: Tensor) -> Tensor:
        """Returns the sums `[n]` of `outputs` `[n, ...]`."""
        outputs = _with_feature_axis(outputs)
        parts = [outputs[..., piece] for piece in self._pieces(outputs.shape[-1])]
        return (parts[0] if len(parts) == 1 else torch.cat(parts, -1)).flatten(1).sum(1)

    def select(self, rows: Rows) -> Self:
        """Returns itself, since it is the same for any `rows`."""
        return self

    def weights(self, shape: Sequence[int], like: Tensor) -> Tensor:
        """Returns how often each output of `shape` is counted, typed and placed as `like` is."""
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

    _may_be_complex = False

    def __init__(self, data: Tensor | ArrayLike, name: str, threshold: float | None) -> None:
        if threshold is not None:
            _check_threshold(threshold)
        self.threshold = threshold
        self._name = name
        # A copy, since a tensor made in inference mode cannot take part in a gradient.
        with torch.inference_mode(False):
            self._data = as_tensor(data, name, self._may_be_complex).clone()
        check_finite(self._data, name)

    def select(self, rows: Rows) -> Self:
        """Returns the objective for a batch of only these `rows`: indices, or a slice."""
        if self._data.ndim < 2 or len(self._data) == 1:
            return self
        subset = copy.copy(self)
        subset._data = self._data[rows if isinstance(rows, slice) else rows.to(self._data.device)]
        return subset

    def data_for(self, shape: Sequence[int], like: Tensor) -> Tensor:
        """Returns the data, broadcast to outputs of `shape`, in the dtype and device of `like`."""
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
        if self._data.is_complex() and not like.is_complex():
            raise InputError(f"{self._name} is complex, but the model's outputs are real")
        self._data = _moved(self._data, like.device)
        return self._data.to(like.dtype).expand(shape)


class SquaredError(RowObjective):
    """The mean of |output − target|² over a row's outputs, which may be complex.

    Args:
        target: What the outputs should be, `[n, ...]` as they are. An axis of size 1 is broadcast,
            and one axis alone is the outputs' last, the same for every row.
        threshold: A row is broken when its error is above this, in the outputs' unit squared.

    Example:
        >>> import torch
        >>> from advmimo.objectives import SquaredError
        >>> SquaredError([[1.0, 1.0]])(torch.tensor([[1.0, 3.0]]))
        tensor([2.])
    """

    _may_be_complex = True

    def __init__(self, target: Tensor | ArrayLike, threshold: float | None = None) -> None:
        super().__init__(target, "target", threshold)

    def __call__(self, outputs: Tensor) -> Tensor:
        """Returns the mean squared errors `[n]` of `outputs` `[n, ...]`."""
        outputs = _with_feature_axis(outputs)
        error = outputs - self.data_for(outputs.shape, outputs)
        power = as_parts(error).square().sum(-1) if error.is_complex() else error.square()
        return power.flatten(1).mean(1)


class ChoiceCost(RowObjective):
    """The cost of choosing the largest output, as when a network picks a beam.

    That choice has no gradient, so the score is a smooth stand-in: Σ softmax(10 · output) · cost.
    The softmax is along the last axis, so the choices of a `Joint`'s networks add their costs.

    Args:
        cost: What each choice would cost, in any unit: `[n, ...]` as the outputs are, or
            `[choices]` for all rows. An axis of size 1 is broadcast.
        threshold: A row is broken when the smooth cost is above this.

    Example:
        >>> import torch
        >>> from advmimo.objectives import ChoiceCost
        >>> ChoiceCost([0.0, 4.0])(torch.tensor([[0.0, 2.0], [1.0, 1.0]]))  # a clear lead; a tie
        tensor([4., 2.])
    """

    def __init__(self, cost: Tensor | ArrayLike, threshold: float | None = None) -> None:
        super().__init__(cost, "cost", threshold)

    def __call__(self, outputs: Tensor) -> Tensor:
        """Returns the smooth costs `[n]` of `outputs` `[n, ..., choices]`."""
        outputs = _with_feature_axis(_real(outputs, self))
        shares = torch.softmax(CHOICE_SHARPNESS * outputs, -1)
        return (shares * self.data_for(outputs.shape, outputs)).flatten(1).sum(1)


class LabelObjective:
    """An objective of a classifier, whose classes lie along the outputs' last axis longer than 1.

    Attacks give it the logits of a model that ends in a softmax or a log-softmax. Called
    directly, it takes what it is given for logits.
    """

    on_logits = True
    """Tells attacks to leave out a model's last softmax or log-softmax."""

    def __init__(self, labels: Tensor | ArrayLike, threshold: float | None) -> None:
        if threshold is not None:
            _check_threshold(threshold)
        self.threshold = threshold
        given = as_tensor(labels, "labels")
        if given.dtype == torch.bool:
            raise InputError("labels must be class numbers, not bool")
        # A copy, since a tensor made in inference mode cannot take part in a gradient.
        with torch.inference_mode(False):
            self._labels = given.to(torch.int64, copy=True)
        self._largest = 0
        if given.numel() and can_read(given):
            if given.is_floating_point():
                check_finite(given, "labels")
                if (fractions := given[given != given.round()]).numel():
                    raise InputError(f"labels must be class numbers, not {fractions[0].item():g}")
            smallest, self._largest = map(int, self._labels.aminmax())
            if smallest < 0:
                raise InputError(f"labels must be class numbers from 0 up, not {smallest}")

    def select(self, rows: Rows) -> Self:
        """Returns the objective for a batch of only these `rows`: indices, or a slice."""
        labels = self._labels
        if labels.shape[:1] in ((), (1,)):
            return self
        subset = copy.copy(self)
        subset._labels = labels[rows if isinstance(rows, slice) else rows.to(labels.device)]
        return subset

    def check_rows(self, count: int) -> None:
        """Raises an `InputError` unless the labels fit a batch of `count` rows."""
        if self._labels.shape[:1] not in ((), (1,), (count,)):
            raise InputError(f"there are {len(self._labels)} labels for {count} rows")

    def labels_for(self, shape: Sequence[int], device: torch.device) -> Tensor:
        """Returns the labels on `device`, as int64 `[n, choices]` for outputs of `shape`."""
        name, axis = type(self).__name__, class_axis(shape)
        if axis is None:
            raise InputError(
                f"{name} needs an output for each of two classes or more, but the outputs have "
                f"shape {list(shape)}; for a single score use SumAbove"
            )
        self.check_rows(shape[0])
        own, choices = self._labels.shape, tuple(shape[1:axis])
        if math.prod(choices) == 1:
            fits, choices = math.prod(own[1:]) == 1, (1,) * len(own[1:])
        else:
            self._check_several_choices(shape)
            pairs = zip(own[1:], choices, strict=False)
            fits = len(own) in (0, axis) and all(size in (1, wanted) for size, wanted in pairs)
        if not fits:
            raise InputError(
                f"labels have shape {list(own)}, but outputs of shape {list(shape)} need "
                f"{[shape[0], *(shape[1:axis] if math.prod(choices) > 1 else ())]}: a class "
                f"number, not a one-hot row, for each choice among the {shape[axis]} classes"
            )
        if self._largest >= shape[axis]:
            raise InputError(
                f"a label is {self._largest}, but the model has {shape[axis]} classes, "
                f"numbered 0 to {shape[axis] - 1}"
            )
        self._labels = _moved(self._labels, device)
        return self._labels.expand(shape[0], *choices).reshape(shape[0], math.prod(choices))

    def _check_several_choices(self, shape: Sequence[int]) -> None:
        """For an objective that has no meaning for them."""

    def _split(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """The label's output `[n, choices]`, and all `[n, choices, classes]` with -inf for it."""
        shape = _real(outputs, self).shape
        labels = self.labels_for(shape, outputs.device)[..., None]
        outputs = outputs.reshape(*labels.shape[:2], math.prod(shape[1:]) // labels.shape[1])
        outputs = outputs if outputs.is_floating_point() else outputs.double()
        is_label = labels == torch.arange(outputs.shape[2], device=outputs.device)
        return outputs.where(is_label, 0).sum(2), outputs.masked_fill(is_label, -math.inf)


class Margin(LabelObjective):
    """How far a classifier is from the right answer: the best other logit less the label's.

    Logits are a classifier's scores before its softmax. The threshold is 0, so a row is broken when
    it is misclassified. Attacks and bounds leave out a model's last softmax or log-softmax.

    Args:
        labels: `[n]` class numbers from 0, or one for all rows.
        targeted: Takes the labels for the classes that the attacker wants. The sign is reversed, so
            a row is broken once its label's logit is the largest.

    Example:
        >>> import torch
        >>> from advmimo.objectives import Margin
        >>> logits = torch.tensor([[3.0, 1.0, 0.0], [3.0, 1.0, 0.0]])
        >>> Margin([0, 1])(logits)  # right by 2, and wrong by 2
        tensor([-2.,  2.])
    """

    def __init__(self, labels: Tensor | ArrayLike, targeted: bool = False) -> None:
        super().__init__(labels, 0.0)
        self.targeted = bool(targeted)

    def __call__(self, outputs: Tensor) -> Tensor:
        """Returns the margins `[n]` of `outputs` `[n, classes]`, which it takes for logits."""
        own, others = self._split(outputs)
        # Not `amax`, which shares the gradient among ties: their directions could cancel.
        best = others.gather(2, _constant(others).argmax(2, keepdim=True))[..., 0]
        return (own - best if self.targeted else best - own)[:, 0]

    def _check_several_choices(self, shape: Sequence[int]) -> None:
        raise InputError(
            f"Margin takes one choice of a class for each row, but the outputs have shape "
            f"{list(shape)}; attack a Joint's networks as list(joint), or use CrossEntropy"
        )


class CrossEntropy(LabelObjective):
    """A classifier's usual training loss: −log softmax(logits)[label], in nats.

    Its gradient keeps its direction at any confidence. Attacks leave out a model's last softmax or
    log-softmax. It has no bound in `advmimo.certify`; `Margin` has.

    Args:
        labels: `[n]` class numbers from 0, or one for all rows. For outputs `[n, k, classes]`, as a
            `Joint` gives, they are `[n, k]` or `[n, 1]`, and the k cross-entropies are added.
        threshold: A row is broken when its loss is above this, in nats.

    Example:
        >>> import torch
        >>> from advmimo.objectives import CrossEntropy
        >>> CrossEntropy([0])(torch.zeros(1, 2))  # log 2, for an even guess
        tensor([0.6931])
    """

    def __init__(self, labels: Tensor | ArrayLike, threshold: float | None = None) -> None:
        super().__init__(labels, threshold)

    def __call__(self, outputs: Tensor) -> Tensor:
        """Returns the losses `[n]` of `outputs` `[n, classes]`, which it takes for logits."""
        # From the odds against the label, the slope 1 - p is the sum of the other classes' shares.
        odds = self._log_odds(outputs)
        least = max(_LEAST_DOUBT, torch.finfo(odds.dtype).tiny ** (1 / 3))
        lacking = (least - _constant(odds).sigmoid()).clamp_min(0)
        return (F.softplus(odds) + lacking * (odds - _constant(odds)).nan_to_num(0)).sum(1)

    def logarithm(self, outputs: Tensor) -> Tensor:
        """Returns the log of the loss of `outputs`, `[n]`, which still differs where that is 0."""
        odds = self._log_odds(outputs)
        return torch.where(odds < -20, odds, F.softplus(odds.double()).log()).logsumexp(1)

    def _log_odds(self, outputs: Tensor) -> Tensor:
        own, others = self._split(outputs)
        # The shift comes first, or large logits would round the sum's logarithm away.
        peak = _constant(others).amax(2).nan_to_num(0, 0, 0)
        return (others - peak[..., None]).logsumexp(2) + (peak - own)


def class_axis(shape: Sequence[int]) -> int | None:
    """Of outputs `[n, ...]`: the last after the batch's that is longer than 1."""
    return next((axis for axis in range(len(shape) - 1, 0, -1) if shape[axis] > 1), None)


def takes_logits(objective: object) -> bool:
    """Whether attacks leave out a model's last softmax for it."""
    return bool(getattr(objective, "on_logits", False))


@dataclass(frozen=True)
class _WholeBatch:
    """A plain callable. It may close over data for each row, so it is never given a subset."""

    function: Callable[[Tensor], Tensor]
    threshold: float | None
    on_logits: bool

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
    return _WholeBatch(objective, threshold, takes_logits(objective))


def can_select(objective: "Objective") -> bool:
    return not isinstance(objective, _WholeBatch)


def is_broken(values: Tensor, threshold: Tensor | float) -> Tensor:
    """Past the threshold, or NaN."""
    return ~(values <= threshold)


def _check_threshold(threshold: float) -> None:
    if math.isnan(threshold):
        raise InputError("the threshold is NaN")


def _constant(values: Tensor) -> Tensor:
    """Not by `detach`, which attacks take for a sign that the gradient is incomplete."""
    with torch.no_grad():
        return values.clone()


def _moved(data: Tensor, device: torch.device) -> Tensor:
    """For the caller to keep, because a copy to the GPU makes the host wait."""
    if data.device == device:
        return data
    with torch.inference_mode(False):
        return data.to(device)


def _is_index(index: object, width: int) -> bool:
    return (
        isinstance(index, Integral) and not isinstance(index, bool) and -width <= int(index) < width
    )


def _real(outputs: Tensor, objective: object) -> Tensor:
    if check_outputs(outputs).is_complex():
        raise InputError(f"{type(objective).__name__} needs real outputs, not complex ones")
    return outputs


def _with_feature_axis(outputs: Tensor) -> Tensor:
    return outputs.reshape(-1, 1) if check_outputs(outputs).ndim < 2 else outputs
