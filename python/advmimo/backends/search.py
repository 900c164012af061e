"""A gradient-sign search as the backends see it: a region of flat rows, and steps within it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from advmimo.arrays import all_finite, can_read, check_finite
from advmimo.errors import InputError
from advmimo.objectives import is_broken
from advmimo.threats.region import Operand, Region, of_rows

_CHUNK_ELEMENTS = 2**18
_FEWEST_CHUNK_ROWS = 1024


class Schedule(NamedTuple):
    """Steps of changing size, with restarts. A search that has one returns its best point."""

    scales: Tensor
    """Float32 `[steps]`: a factor on the step size, or -1 - r to move to restart r instead."""
    restarts: Tensor
    """`[restarts, d]`, as shares of the way from the box's low to its high."""
    coarse_restarts: bool = False
    """From the first restart on, a backend may compute gradients, but no value, in 16 bits."""


class Search(NamedTuple):
    region: Region
    step_size: Operand = 0.0
    steps: int = 0
    early_stop: bool = False
    start: Tensor | None = None
    """`[groups, n, d]`, projected into the region before use; None starts at its centre. The
    search may write over it."""
    decay: float | None = None
    """Of the momentum; None steps along the gradient itself."""
    schedule: Schedule | None = None
    can_query: bool = False
    """The caller goes on to queries, so a discrete model with no gradient at all is no error."""
    points_only: bool = False
    """The caller reads only the outcome's points, so a backend need not score the last of them."""
    coarse: bool = False
    """With `points_only`, a backend may compute the steps' directions in 16 bits."""


class Outcome(NamedTuple):
    """Each has a leading axis of groups. With no threshold, only NaN counts as broken."""

    points: Tensor
    """Of the region: the attacker's variable, flat."""
    value: Tensor
    success: Tensor
    broken: Tensor
    stuck: Tensor
    """Unbroken rows that had no direction to step in, at their start or at the spare one."""


def better_of(first: Outcome, second: Outcome) -> Outcome:
    """Each row's higher value, by default the first's. It is stuck if it is in both."""
    better = is_broken(second.value, first.value) & ~first.value.isnan()
    success = first.success | second.success
    return Outcome(
        torch.where(better[..., None], second.points, first.points),
        torch.where(better, second.value, first.value),
        success,
        success.sum(-1),
        first.stuck & second.stuck,
    )


def fixed_shares(count: int, width: int, device: torch.device, first: int = 0) -> Tensor:
    """Float32 `[count, width]` in [0, 1): rows of an endless table that is as good as random.

    Its row 0 is the spare start, as `spare_share` in the kernels has it.
    """
    shares = torch.empty(count * width, dtype=torch.float32, device=device)
    for begin in range(0, len(shares), _CHUNK_ELEMENTS):
        end = min(begin + _CHUNK_ELEMENTS, len(shares))
        bits = torch.arange(begin, end, device=device) + (first * width + 1)
        for _ in range(2):
            bits = ((bits ^ (bits >> 16)) * 0x45D9F3B) & 0xFFFFFFFF
        shares[begin:end] = (bits >> 8).float() * 2.0**-24
    return shares.view(count, width)


def usable_step(size: Operand, low: Tensor, high: Tensor) -> Tensor:
    """A step of few floats is rounded up to a whole number of them, or rounding would eat into it.

    `low` and `high` are the box's; the result has their shape and dtype.
    """
    largest = torch.maximum(-low, high)
    precise = torch.promote_types(low.dtype, torch.float32)
    spacing = (largest.nextafter(largest.new_full((), math.inf)) - largest).to(precise)
    size = size.to(precise) if isinstance(size, Tensor) else spacing.new_full((), size)
    is_short = (size < 4096 * spacing) & spacing.isfinite()
    return torch.where(is_short, (size / spacing).ceil() * spacing, size).to(low.dtype)


def row_chunks(search: Search) -> list[tuple[slice, Search]]:
    """Runs of rows, each with its own search, so that temporaries on the CPU stay small."""
    count, width = search.region.centre.shape
    size = max(_CHUNK_ELEMENTS // width, _FEWEST_CHUNK_ROWS)
    if torch.compiler.is_compiling() or not search.region.centre.is_cpu or count <= size:
        return [(slice(None), search)]
    chunks = [slice(first, first + size) for first in range(0, count, size)]
    return [(rows, _of_rows(search, rows)) for rows in chunks]


def _of_rows(search: Search, rows: slice) -> Search:
    start = None if search.start is None else search.start[:, rows]
    step_size = of_rows(search.step_size, rows)
    return search._replace(region=search.region.select(rows), start=start, step_size=step_size)


def check_values(search: Search, weights: Sequence[Tensor] = ()) -> bool:
    """Refuses what would otherwise come out as "nothing broke"; tells if `weights` are finite.

    On a GPU all of this is one wait on the host, and none while a graph is being captured.
    """
    x, step = search.region.centre, search.step_size
    if not can_read(x):
        return True
    conditions = list(search.region.conditions())
    if isinstance(step, Tensor):
        fault = "step_size must be finite and not negative"
        conditions.append((fault, step.isfinite() & (step >= 0)))
    # Any NaN or infinity spoils the total. So may overflow, which the full check tells apart.
    total = x.sum()
    if weights:
        norms = nn.utils.get_total_norm([weight.detach() for weight in weights], 1)
        total = total + norms.to(x.device)
    for _, holds in conditions:
        total = total / holds.all()
    if math.isfinite(total.item()):
        return True
    check_finite(x, "x")
    for fault, holds in conditions:
        if not holds.all():
            raise InputError(f"{fault}, first at {holds.logical_not().nonzero()[0].tolist()}")
    return all(all_finite(weight.detach()) for weight in weights)


def has_conditions(search: Search) -> bool:
    """Whether `check_values` has more to check than that x is finite."""
    eps, low, high = search.region.eps, search.region.low, search.region.high
    plain = type(eps) is type(search.step_size) is type(low) is type(high) is float
    return not (plain and low == -math.inf and high == math.inf)
