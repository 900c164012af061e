"""What in a user's inputs would spoil a result, named by its row and column."""

import re

import numpy as np
from torch import Tensor

from advmimo.errors import InputError
from advmimo.io.columns import WIDE, is_whole, words_of
from advmimo.tasks.beam.settings import LAT_LON, LON_LAT
from advmimo.tasks.samples import Samples

# Of float32, within a column's standard deviation.
_LEAST_STEPS = 1000
_MOST_OFFSET = 100
_MISSING_MARKS = [10**digits - 1 for digits in range(2, 9)]
_ANGLES = (
    re.compile(r"(?<![a-z])(gps)?lat(itude)?(?![a-z])"),
    re.compile(r"(?<![a-z])(gps)?(lng|lon(g|gitude)?)(?![a-z])"),
)
# In times the distance from the median position that nine rows in ten stay within.
_FARTHEST = 30


def check_learnable(inputs: Tensor) -> None:
    """A new network learns nothing from a small variation on a large offset, so nothing breaks."""
    spread, offset = float(inputs.var(0).sum().sqrt()), float(inputs.mean(0).norm())
    if offset > _MOST_OFFSET * spread:
        raise InputError(
            f"the inputs vary by only {spread:.2g} about a mean of size {offset:.3g}, so a network "
            "would learn nothing; subtract a fixed origin, or give --inputs positions for metres"
        )


def check_column_order(columns: dict[str, list[str]], trained: dict[str, list[str]]) -> None:
    """Both are as `Arrays.columns`; `trained` is a model's."""
    for side, names in trained.items():
        given = columns.get(side, names)
        if given != names and sorted(given) == sorted(names):
            raise InputError(
                f"the {side}' columns are in another order than the model was trained on; name "
                f"them in that order, as in FILE:{','.join(names[:4])}{',…' * (len(names) > 4)}"
            )


def as_positions(table: Samples, kind: str) -> Samples:
    """Checked, and with the columns in the order of `kind`, which is the task's `inputs`."""
    values = table.values
    if values.dtype.kind == "c" or values.shape[1] not in (2, 3):
        raise InputError(
            f"a position has two real coordinates, or a height as its third, not {values.shape[1]} "
            "numbers; choose the columns, as in FILE:lat,lon"
        )
    table = _in_order(table, kind)
    values = table.values
    if values.shape[1] == 3:
        _check_height(table)
    if kind in (LAT_LON, LON_LAT):
        _check_degrees(table, kind)
    offsets = np.abs(values - np.median(values, axis=0))[:, :2].max(1)
    usual = np.quantile(offsets, 0.9)
    if usual > 0 and offsets.max() > _FARTHEST * usual:
        row = int(offsets.argmax())
        place = ", ".join(f"{each:.8g}" for each in values[row])
        raise InputError(
            f"{table.row_name(row)} is at {place}, far from all others; if it had no fix, remove "
            "that row from the inputs and the targets"
        )
    return table


def _in_order(table: Samples, kind: str) -> Samples:
    """A header tells which column is which, so that only `kind` sets their order."""
    titles = list(map(words_of, table.header or ()))
    named = [[at for at, title in enumerate(titles) if each.search(title)] for each in _ANGLES]
    latitude, longitude = (places[0] if len(places) == 1 else None for places in named)
    if latitude == longitude:
        return table
    wanted = [latitude, longitude] if kind == LAT_LON else [longitude, latitude]
    rest = [at for at in range(len(titles)) if at not in wanted]
    if kind in (LAT_LON, LON_LAT):
        return table.of_columns([rest.pop(0) if at is None else at for at in wanted] + rest)
    if latitude is None or longitude is None:
        return table
    raise InputError(
        f"{table.column_name(latitude)} and {table.column_name(longitude)} are degrees; give "
        f"--inputs {LAT_LON if latitude < longitude else LON_LAT}"
    )


def _check_height(table: Samples) -> None:
    """A drive's or a row's number among the coordinates would be moved as metres are."""
    for column, values in enumerate(table.values.T):
        if is_whole(values) and np.ptp(values) > 0 and not is_whole(table.values):
            raise InputError(
                f"{table.column_name(column)} holds whole numbers, unlike the other coordinates; "
                "choose the columns, as in FILE:lat,lon"
            )


def _check_degrees(table: Samples, kind: str) -> None:
    latitude, other = (0, LON_LAT) if kind == LAT_LON else (1, LAT_LON)
    sizes = np.abs(table.values[:, [latitude, 1 - latitude]])
    for column, beyond in zip((latitude, 1 - latitude), (sizes > (90, 360)).T, strict=True):
        if beyond.any():
            row = int(beyond.argmax())
            is_turned = (sizes <= (360, 90)).all()
            verdict = f"no latitude; give --inputs {other}" if is_turned else "no angle in degrees"
            remedy = "; for metres, give --inputs positions" * bool(beyond.all())
            raise InputError(
                f"{table.row_name(row)}, {table.column_name(column)} is "
                f"{table.values[row, column]:g}, which is {verdict}{remedy}"
            )
    # As degrees, all of these lie in the open Atlantic.
    if (sizes <= (np.pi / 2, np.pi)).all():
        raise InputError(
            "the coordinates look like radians, or scaled; give degrees, or leave out --inputs"
        )
    if table.values.dtype.itemsize < 8:
        raise InputError(
            "the degrees were saved as float32, which rounds a position by up to a metre; save "
            "them as float64"
        )


def check_features(inputs: Samples) -> None:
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
            "merge its values; give --inputs lat_lon for degrees, or positions for metres"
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
