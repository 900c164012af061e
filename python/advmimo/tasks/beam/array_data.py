"""Inputs and targets that come as arrays, with no rays behind them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from advmimo.errors import InputError
from advmimo.io.files import parsing
from advmimo.io.tables import Numbers, read_arrays
from advmimo.tasks.beam.settings import Settings
from advmimo.tasks.samples import WIDE, Samples, is_whole

_INPUTS, _TARGETS = ("inputs", "DL_input"), ("targets", "DL_output")
_CENTRE = "subtract a fixed origin in float64, and scale the inputs to about 0.1"
# Of float32, within a column's standard deviation.
_LEAST_STEPS = 1000
_MOST_OFFSET = 100
_MISSING_MARKS = [10**digits - 1 for digits in range(2, 9)]


def read_pairs(paths: Sequence[str], settings: Settings) -> tuple[Tensor, Tensor]:
    """Inputs `[n, d]` and targets `[n, bs, beam]`, from one file with both or from one for each.

    Complex inputs become all real parts, then all imaginary parts.
    """
    (inputs_file, inputs), (targets_file, targets) = _pair(paths)
    inputs, targets = _oriented(inputs.without_numbering(), targets.without_numbering(), settings)
    with parsing(targets_file, "file of targets"):
        _check_targets(targets)
        _check_same_rows(inputs, targets)
    values = inputs.values
    with parsing(inputs_file, "file of inputs"):
        if values.dtype.kind == "c":
            values = np.concatenate([values.real, values.imag], 1)
            inputs = Samples(values, lines=inputs.lines)
        _check_inputs(replace(inputs, values=values.astype(np.float64, copy=False)))
    x, y = (
        torch.from_numpy(np.ascontiguousarray(array, np.float32))
        for array in (values, targets.values)
    )
    return x, y.unflatten(1, (-1, settings.beams))


def check_learnable(inputs: Tensor) -> None:
    """A new network learns nothing from a small variation on a large offset, so nothing breaks."""
    spread, offset = float(inputs.var(0).sum().sqrt()), float(inputs.mean(0).norm())
    if offset > _MOST_OFFSET * spread:
        raise InputError(
            f"the inputs vary by only {spread:.2g} about a mean of size {offset:.3g}, so a network "
            f"would learn nothing; {_CENTRE}"
        )


def _pair(paths: Sequence[str]) -> list[tuple[str, Samples]]:
    found = []
    for path in paths:
        arrays, header, lines = read_arrays(path, (*_INPUTS, *_TARGETS))
        tables = {name: Samples(_as_table(each), header, lines) for name, each in arrays.items()}
        found.append({name: (path, table) for name, table in tables.items()})
    named = {name: table for each in found for name, table in each.items()}
    inputs, targets = (named.get(ours) or named.get(other) for ours, other in (_INPUTS, _TARGETS))
    if inputs and targets:
        return [inputs, targets]
    if list(map(len, found)) == [1, 1]:
        return [table for each in found for table in each.values()]
    raise InputError(
        "give --data twice, inputs then targets, or one file with `inputs` and `targets`; "
        'in a study, a pair is [["x.npy", "y.npy"]]'
    )


def _as_table(array: Numbers) -> Numbers:
    return array.reshape(len(array), -1) if array.ndim == 3 else np.atleast_2d(array)


def _oriented(inputs: Samples, targets: Samples, settings: Settings) -> tuple[Samples, Samples]:
    tables = inputs.values, targets.values
    fitting = {
        way: (x.shape[1], y.shape[1])
        for way, (x, y) in (("rows", tables), ("columns", [table.T for table in tables]))
        if len(x) == len(y)
        and y.shape[1] % settings.beams == 0
        and settings.samples_in in ("auto", way)
    }
    if len(fitting) != 1:
        if fitting:
            remedy = "say --samples-in rows or columns"
        elif np.not_equal(tables[0].shape[:2], tables[1].shape[:2]).all():
            remedy = "they must hold the same samples, with no totals or other extra rows"
        else:
            remedy = f"each sample needs {settings.beams} targets a base station"
        raise InputError(
            f"the inputs are {list(tables[0].shape)} and the targets {list(tables[1].shape)}; "
            f"{remedy}"
        )
    ((way, (features, beams)),) = fitting.items()
    return inputs.as_rows("the input", features, way), targets.as_rows("the target", beams, way)


def _check_targets(targets: Samples) -> None:
    rule = "the targets must be each beam's gain or rate over the best's, from 0 to 1"
    values = targets.values
    if values.dtype.kind == "c" or values.max() <= 0.5:
        raise InputError(rule)
    wrong = np.argwhere((values < 0) | (values > 1.001))
    if len(wrong):
        row, column = wrong[0]
        raise InputError(
            f"{rule}, but {targets.row_name(row)}, {targets.column_name(column)} is "
            f"{values[row, column]:g}"
        )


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


def _check_inputs(inputs: Samples) -> None:
    values = inputs.values
    inputs.check_no_summary()
    _check_no_marker(inputs)
    _check_no_ids(inputs)
    steps = np.spacing(np.abs(values).max(0).astype(np.float32))
    spreads = values.std(0)
    # A column that varies by a step or so is a constant, with rounding errors.
    merged = (spreads < _LEAST_STEPS * steps) & (np.ptp(values, axis=0) > 4 * steps)
    if merged.any():
        column = int(merged.argmax())
        raise InputError(
            f"{inputs.column_name(column)} varies by only {spreads[column]:.2g} about "
            f"{values[:, column].mean():.8g}, as raw GPS or UTM coordinates do, and float32 would "
            f"merge its values; {_CENTRE}"
        )
    rms = float(np.sqrt(np.square(values).mean()))
    if not 1e-4 < rms < 100:
        raise InputError(f"the inputs' RMS is {rms:.2g}; divide them by one scale, to about 0.1")


def _check_no_marker(inputs: Samples) -> None:
    """One such value would set the inputs' mean power, and with it every budget in dB."""
    peaks = np.abs(inputs.values).max(1)
    marked = np.isin(peaks, _MISSING_MARKS)
    usual = np.quantile(peaks[~marked], 0.9) if not marked.all() else np.inf
    far = peaks > np.where(marked, 2, 1000) * usual
    if usual > 0 and far.any():
        row = int(far.argmax())
        column = int(np.abs(inputs.values[row]).argmax())
        raise InputError(
            f"{inputs.row_name(row)}, {inputs.column_name(column)} is "
            f"{inputs.values[row, column]:g}, where most rows stay within {usual:.2g}; if it marks "
            "a missing value, remove that row from the inputs and the targets"
        )


def _check_no_ids(inputs: Samples) -> None:
    """A column that dwarfs the rest, and that counts or rises as no measurement does."""
    sizes = np.sqrt(np.square(inputs.values).mean(0))
    for column in np.argsort(-sizes)[: min(3, len(sizes) - 1)]:
        values, others = inputs.values[:, column], np.delete(sizes, column)
        if len(sizes) >= WIDE:
            rises = bool((np.diff(values) >= 0).all())
            is_id = (rises or is_whole(values)) and np.ptp(values) > 0
            is_id = is_id and sizes[column] > 10 * np.quantile(others, 0.75)
        else:
            is_id = is_whole(values) and 2 * len(np.unique(values)) > len(values)
            spreads = np.delete(inputs.values, column, 1).std(0)
            is_id = is_id and not is_whole(inputs.values) and values.std() > 5 * spreads.max()
        is_flag = np.isin(values, (-1, 0, 1)).all()
        if is_id and not is_flag:
            raise InputError(
                f"{inputs.column_name(column)} runs from {values.min():g} to {values.max():g}, "
                "like an id or a time and unlike the other inputs; remove it or, if it is an "
                "input, scale it like them"
            )
