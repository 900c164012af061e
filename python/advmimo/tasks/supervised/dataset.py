"""A user's inputs and targets, read a few rows at a time."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from advmimo.errors import InputError
from advmimo.io.datasets import Stored, beside, open_array, open_arrays
from advmimo.models.fixed_inputs import FixedInputs
from advmimo.tasks.supervised.layout import reshaped, with_iq
from advmimo.tasks.supervised.settings import DataSettings

_PROBE_ROWS, _PROBE_NUMBERS = 512, 2**20


class OpenAxisError(InputError):
    """The samples may lie along either end of the arrays' axes, which only a model can settle."""


class Dataset:
    """`rows` are int64 `[n]`, places in the files from 0. What they give is on the CPU."""

    class_names: Sequence[str] | None = None
    """A classifier's, in the order of its outputs."""

    def __init__(self, settings: DataSettings, stored: Sequence[Stored]) -> None:
        self.settings, self.stored = settings, stored

    def __len__(self) -> int:
        return len(self.stored[0])

    def with_settings(self, **changes: Any) -> Self:
        """On the same open files."""
        return type(self)(replace(self.settings, **changes), self.stored)

    def inputs(self, rows: Tensor) -> Tensor:
        """As the model takes them: float32, or complex64 under `--iq complex`."""
        x = with_iq(numbers(self.stored[0], rows), self.settings.iq)
        return reshaped(x, self.settings.row_shape)

    def targets(self, rows: Tensor) -> Tensor:
        """Int64 `[n]` class numbers, or a regression's `[n, ...]`."""
        raise NotImplementedError

    def misses(self, model: nn.Module, x: Tensor, rows: Tensor) -> Tensor:
        """`[n]` float64: how wrong `model` is on each of `rows`, given `x` for their inputs."""
        raise NotImplementedError

    def fixed_inputs(self, rows: Tensor) -> FixedInputs | None:
        """The model's further inputs, each in its stored shape. Whole numbers stay int64."""
        if not self._fixed:
            return None
        arrays = [_as_stored(each, rows) for each in self._fixed]
        keywords = self.settings.fixed_keyword or []
        count = len(arrays) - len(keywords)
        return FixedInputs(*arrays[:count], **dict(zip(keywords, arrays[count:], strict=True)))

    @cached_property
    def _fixed(self) -> list[Stored]:
        sources = (
            beside(each, self.settings.data or ()) for each in self.settings.fixed_input or ()
        )
        found = [_with_samples(open_array(each, "a fixed input"), len(self)) for each in sources]
        for each in found:
            if len(each) != len(self):
                raise InputError(
                    f"{each.name} must have a row for each of the {len(self):,} samples, but has "
                    f"shape {list(each.shape)}; what all samples share belongs in the model"
                )
        return found

    def column(self, source: str) -> Stored:
        """A value for each row: from a source, or by its name in one of the data's files."""
        found = _with_samples(open_array(beside(source, self.settings.data or ())), len(self))
        if len(found) != len(self) or math.prod(found.shape[1:]) != 1:
            raise InputError(
                f"{found.name} must have one value for each of the {len(self):,} samples, "
                f"but has shape {list(found.shape)}"
            )
        return found

    @cached_property
    def probe(self) -> Tensor:
        """Rows from all over the files, on which to see how a model fits them."""
        count = min(max(_PROBE_NUMBERS // math.prod(self.stored[0].shape[1:]), 16), _PROBE_ROWS)
        # Not evenly spaced, since the classes may take turns.
        chosen = np.random.default_rng(0).choice(len(self), min(count, len(self)), replace=False)
        return torch.from_numpy(np.sort(chosen))


def numbers(stored: Stored, rows: Tensor) -> Tensor:
    """Finite, in single precision, and with at least one axis after that of the rows."""
    if stored.is_text:
        raise InputError(f"{stored.name} holds text, where numbers are needed")
    values = stored.take(rows.numpy())
    with np.errstate(over="ignore"):
        values = values.astype(np.complex64 if np.iscomplexobj(values) else np.float32, order="C")
    values = values[:, None] if values.ndim == 1 else values
    if len(spoilt := np.flatnonzero(~np.isfinite(values).all(tuple(range(1, values.ndim))))):
        raise InputError(
            f"{stored.name}: {stored.row_name(int(rows[spoilt[0]]))} holds NaN, infinity or a "
            "number too large for float32"
        )
    return torch.from_numpy(values)


def _as_stored(stored: Stored, rows: Tensor) -> Tensor:
    if stored.dtype.kind in "iu":
        return torch.from_numpy(stored.take(rows.numpy()).astype(np.int64))
    return numbers(stored, rows).reshape(len(rows), *stored.shape[1:])


def open_sources(settings: DataSettings) -> list[Stored]:
    """The inputs, and the targets if there are any, with the same samples on their first axes."""
    data = settings.data or []
    # Opened together, so that a whole table's inputs are without these columns.
    columns = [beside(each, data) for each in settings.further_columns]
    stored = open_arrays([*data, *columns], ("the first array", "the second array"))[: len(data)]
    if settings.samples_in == "columns":
        stored[0] = stored[0].samples_last()
    elif settings.samples_in == "auto" and len(stored) == 2:
        stored[0] = _by_targets(*stored)
    inputs = stored[0]
    if len(stored) == 1:
        return stored
    prefers_last = settings.samples_in == "columns" and stored[1].shape[-1] == len(inputs)
    targets = stored[1].samples_last() if prefers_last else _with_samples(stored[1], len(inputs))
    if len(targets) != len(inputs):
        raise InputError(
            f"{inputs.name} has {len(inputs):,} samples, in shape {list(inputs.shape)}, but "
            f"{targets.name} has shape {list(targets.shape)}; they need as many, on the first "
            "axis, or with --samples-in columns on the last"
        )
    return [inputs, targets]


def _by_targets(inputs: Stored, targets: Stored) -> Stored:
    """With the samples last, if only that axis can be the targets' axis of samples."""
    counts = {targets.shape[0], targets.shape[-1]} - {1}
    first, last = inputs.shape[0], inputs.shape[-1]
    if inputs.header is not None or len(inputs.shape) < 2 or last not in counts:
        return inputs
    if first not in counts:
        return inputs.samples_last()
    if last > first:
        raise OpenAxisError(
            f"{inputs.name} has shape {list(inputs.shape)}, so it may hold {first:,} samples or "
            f"{last:,}; give --samples-in rows or --samples-in columns"
        )
    return inputs


def _with_samples(stored: Stored, count: int) -> Stored:
    return stored.samples_last() if len(stored) != count == stored.shape[-1] else stored
