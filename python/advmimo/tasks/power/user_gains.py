"""Large-scale fading from a user's files."""

import re
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from advmimo.errors import InputError
from advmimo.io.whole_arrays import Contents
from advmimo.tasks.evidence import is_clearly_above
from advmimo.tasks.power.settings import NOISE_DBM, Settings
from advmimo.tasks.samples import Samples

GAINS = ("fading_db", "gain_db")
# The median of all gains, and the range of each. Shadowing moves them by far less.
_TYPICAL_DB, _POSSIBLE_DB = (-175, -85), (-260, -10)
_DROPS_FOR_MEANS, _MOST_DROPS_FOR_ORDER = 20, 2000


def name_of_gains(contents: Contents, settings: Settings) -> str | None:
    """Of the array that holds gains: one that is named so, or the only one, if it can be such."""
    arrays = contents.arrays
    if named := [name for name in GAINS if name in arrays]:
        return named[0]
    shape = (settings.cells, settings.cells, settings.users)
    width, others = int(np.prod(shape)), settings.input_width
    # A saved workspace has its constants too.
    large = [name for name, each in arrays.items() if each.size >= min(width, others)] or [*arrays]
    if len(large) != 1:
        return None
    name, array = large[0], arrays[large[0]]
    if array.shape[1:] == (settings.cells, settings.users, 2) and array.real.max() > 0:
        return None
    if array.shape[1:] == shape or (array.size and np.median(array.real) < _TYPICAL_DB[1]):
        return name
    return name if width in array.shape and others not in array.shape else None


def read_gains(contents: Contents, name: str, settings: Settings) -> Tensor:
    """Float64 `[n, bs, cell, ue]` in dB."""
    shape, width = (settings.cells, settings.cells, settings.users), settings.network_width
    array, way = contents.arrays[name], settings.samples_in
    if array.dtype.kind == "c":
        raise InputError("the gains are complex; give the large-scale fading in dB")
    if array.ndim > 2:
        # The samples may come last, and in MATLAB every axis may be the other way round.
        layouts = [] if way == "columns" else [array]
        layouts += [] if way == "rows" else [np.moveaxis(array, -1, 0), array.T]
        if not (fitting := [each for each in layouts if each.shape[1:] == shape]):
            raise InputError(
                f"{name} has shape {list(array.shape)}, but gains are [n, bs, cell, ue], which is "
                f"[n, {', '.join(map(str, shape))}]; --cells and --users set those"
            )
        table, way = Samples(fitting[0].reshape(-1, width)), "rows"
    else:
        table = Samples(array, contents.header, contents.lines).without_numbering(width)
        if order := _order_by_header(table.header or (), width):
            table, way = table.of_columns(order), "rows"
    table = table.as_rows(name, width, way)
    table.check_no_summary()
    rows = torch.from_numpy(table.values.astype(np.float64))
    _check_unit(rows, table)
    gains = rows.reshape(-1, *shape)
    _check_order(gains)
    return gains


def _order_by_header(header: Sequence[str], width: int) -> list[int]:
    """Columns whose names differ only in their numbers, by rising numbers.

    No name tells a cell from a base station, so the number that changes least often leads.
    """
    patterns = {re.sub(r"\d+", "0", name.strip().lower()) for name in header}
    if len(patterns) != 1 or not len(set(header)) == len(header) == width > 1:
        return []
    numbers = np.array([[float(each) for each in re.findall(r"\d+", name)] for name in header])
    changes = np.count_nonzero(np.diff(numbers, axis=0), axis=0)
    keys = numbers[:, changes.argsort(kind="stable")].tolist()
    return sorted(range(width), key=keys.__getitem__)


def _check_unit(rows: Tensor, table: Samples) -> None:
    typical, (low, high) = float(rows.median()), _TYPICAL_DB
    if not low < typical < high:
        if low < -typical < high:
            cause = "they look like path loss, so change their sign"
        elif (rows >= 0).all():
            cause = "they look linear, so take 10 log10"
        else:
            cause = f"if they are over the noise, subtract {-NOISE_DBM:.2f} dB"
        raise InputError(f"the gains are about {typical:.3g}, not about -130 dB: {cause}")
    if (strays := (rows < _POSSIBLE_DB[0]) | (rows > _POSSIBLE_DB[1])).any():
        drop, column = strays.nonzero()[0].tolist()
        raise InputError(
            f"in {table.row_name(drop)}, {table.column_name(column)} is {rows[drop, column]:g}, "
            f"but a gain lies between {_POSSIBLE_DB[0]} and {_POSSIBLE_DB[1]} dB"
        )


def _check_order(gains: Tensor) -> None:
    """Refuses another order than `[bs, cell, ue]`, as far as so many drops can show it."""
    remedy = "give base station 1's gains first, cell by cell, then base station 2's"
    count, cells = gains.shape[:2]
    is_served = gains.mean(0).argmax(0) == torch.arange(cells)[:, None]
    # Shadowing can make another base station the strongest in a drop, but not on average.
    if is_served.double().mean() < (0.9 if count >= _DROPS_FOR_MEANS else 0.4):
        raise InputError(f"users' gains are not strongest at their own base station; {remedy}")
    if cells == 1 or count < _DROPS_FOR_MEANS:
        return
    # A gain depends on its own user's serving gain, and on no other user's.
    first = gains[:_MOST_DROPS_FOR_ORDER]
    scores = (first - first.mean(0)) / first.std(0).clamp_min(1e-9)
    serving, crossing = scores.diagonal(dim1=1, dim2=2).mT, ~torch.eye(cells, dtype=torch.bool)
    own, swapped = (
        (scores * each)[:, crossing].mean((1, 2))
        for each in (serving[:, None], serving[:, :, None])
    )
    if is_clearly_above(swapped * swapped.mean().sign() - own * own.mean().sign()):
        raise InputError(f"the axes of base station and cell seem to be swapped; {remedy}")
