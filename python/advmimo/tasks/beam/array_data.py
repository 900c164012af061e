"""Inputs and targets that come as arrays, with no rays behind them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from advmimo.errors import InputError
from advmimo.io.datasets import Stored, array_names, beside, files_of, open_array, open_arrays
from advmimo.io.files import parsing
from advmimo.io.sources import parse_source
from advmimo.tasks.beam.array_targets import Targets
from advmimo.tasks.beam.input_checks import as_positions, check_features
from advmimo.tasks.beam.settings import Settings
from advmimo.tasks.samples import Samples
from advmimo.tasks.splits import group_keys

_INPUTS, _TARGETS = ("inputs", "DL_input"), ("targets", "DL_output")


class Arrays(NamedTuple):
    inputs: Tensor
    """`[n, d]`: features in float32, or positions in float64."""
    row_shape: tuple[int, ...]
    """Of the d numbers. Complex inputs gain a first axis: all real parts, then all imaginary."""
    targets: Targets
    groups: Tensor | None
    """A key for each row, from `split_by`."""
    columns: dict[str, list[str]]
    """The names of the inputs' and the targets' columns, where they have some."""


def read_pairs(sources: Sequence[str], settings: Settings) -> Arrays:
    """From one file with both inputs and targets, or from a source for each."""
    pair = _pair(sources)
    by = [beside(settings.split_by, pair)] if settings.splits_by_group else []
    stored = open_arrays([*pair, *by], ("the inputs", "the targets", "the groups"))
    inputs, targets = map(_table, stored[:2])
    way = _orientation(inputs, targets, settings)
    inputs, row_shape = _as_rows(inputs, "the input", way)
    targets, target_shape = _as_rows(targets, "the target", way)
    with parsing(stored[1].name, "file of targets"):
        last_axis = target_shape[-1] if len(target_shape) > 1 else None
        read = Targets.of(targets, settings.targets_are, last_axis)
        _check_same_rows(inputs, targets)
    values = inputs.values
    with parsing(stored[0].name, "file of inputs"):
        if settings.takes_positions:
            inputs = as_positions(inputs, settings.inputs)
            values = inputs.values
        else:
            if values.dtype.kind == "c":
                values, row_shape = np.concatenate([values.real, values.imag], 1), (2, *row_shape)
                inputs = Samples(values, lines=inputs.lines)
            check_features(replace(inputs, values=values.astype(np.float64, copy=False)))
    precision = np.float64 if settings.takes_positions else np.float32
    x = torch.from_numpy(np.array(values, precision, order="C"))
    headers = {"inputs": inputs.header, "targets": targets.header}
    columns = {side: list(header) for side, header in headers.items() if header}
    return Arrays(x, row_shape, read, _groups(stored[2], len(x)) if by else None, columns)


def read_coordinates(source: str, settings: Settings) -> Tensor:
    """Float64 `[n, axis]`: positions that lie as the inputs do."""
    way = "columns" if settings.samples_in == "columns" else "rows"
    table, _ = _as_rows(_table(open_array(source)), "the position", way)
    with parsing(source, "file of positions"):
        table = as_positions(table, settings.inputs)
    return torch.from_numpy(np.array(table.values, np.float64))


def _pair(sources: Sequence[str]) -> list[str]:
    """The source of the inputs, and that of the targets. Arrays' names come before their order."""
    named = {
        name: f"{source}:{name}"
        for source in sources
        if files_of(source) and not parse_source(source).part
        for name in array_names(source)
    }
    inputs, targets = (named.get(ours) or named.get(other) for ours, other in (_INPUTS, _TARGETS))
    if inputs and targets:
        return [inputs, targets]
    if len(sources) == 2:
        return [each or source for each, source in zip((inputs, targets), sources, strict=True)]
    raise InputError(
        "give --data twice, inputs then targets, each as FILE or FILE:NAME; or one file with "
        '`inputs` and `targets`. In a study, a pair is [["x.npy", "y.npy"]]'
    )


def _table(stored: Stored) -> Samples:
    if stored.is_text:
        raise InputError(f"{stored.name} holds text, but inputs and beams must be numbers")
    return Samples(stored.take(slice(None)), stored.header, stored.lines).without_numbering()


def _is_vector(table: Samples) -> bool:
    return table.values.size == max(table.values.shape, default=1)


def _orientation(inputs: Samples, targets: Samples, settings: Settings) -> str:
    """Whether the samples are in rows, along the first axis, or in columns, along the last."""
    x, y = (np.atleast_1d(each.values).shape for each in (inputs, targets))
    ends = (max(y), max(y)) if _is_vector(targets) else (y[0], y[-1])
    counts = {"rows": (x[0], ends[0]), "columns": (x[-1], ends[1])}
    same = {way: one for way, (one, other) in counts.items() if one == other}
    fitting = [way for way in same if settings.samples_in in ("auto", way)]
    if len(fitting) > 1 and len(x) > 1:
        size = targets.values.size
        fitting = [way for way in fitting if size // same[way] % settings.codebook_size == 0]
        if len(fitting) != 1:
            raise InputError(
                f"the inputs are {list(x)} and the targets {list(y)}; say --samples-in rows or "
                "columns"
            )
    if not fitting:
        where = "" if settings.samples_in == "auto" else f" in {settings.samples_in}"
        raise InputError(
            f"the inputs are {list(x)} and the targets {list(y)}; they must hold the same "
            f"samples{where}, with no totals or other extra rows"
        )
    return fitting[0]


def _as_rows(table: Samples, name: str, way: str) -> tuple[Samples, tuple[int, ...]]:
    """Flat and finite rows, with the shape that one had."""
    values = table.values
    if _is_vector(table) and values.shape[1:] != (1,):
        lines = table.lines if values.ndim == 1 else None
        table = Samples(values.reshape(-1, 1), table.header if lines else None, lines)
    elif way == "columns" and not _is_vector(table):
        table = Samples(np.moveaxis(values, -1, 0))
    count, *shape = table.values.shape
    flat = replace(table, values=table.values.reshape(count, -1))
    return flat.as_rows(name, flat.values.shape[1], "rows"), tuple(shape)


def _check_same_rows(inputs: Samples, targets: Samples) -> None:
    if inputs.ids is None or targets.ids is None:
        return
    # One file may count from 0 and the other from 1.
    differ = inputs.ids - inputs.ids.min() != targets.ids - targets.ids.min()
    if differ.any():
        row = int(differ.argmax())
        raise InputError(
            f"{targets.row_name(row)} has the id {targets.ids[row]:g}, but the inputs have "
            f"{inputs.ids[row]:g} there; sort both files the same way"
        )


def _groups(stored: Stored, count: int) -> Tensor:
    if sorted(stored.shape) not in ([count], [1, count]):
        raise InputError(
            f"--split-by {stored.name} has shape {list(stored.shape)}, not one value for each of "
            f"the {count:,} samples; choose its column, as in FILE:drive"
        )
    groups = stored.take(slice(None)).reshape(count)
    if not stored.is_text and not np.isfinite(groups).all():
        row = stored.row_name(int(np.isfinite(groups).argmin()))
        raise InputError(f"--split-by {stored.name} has no value in {row}")
    return group_keys(groups)
