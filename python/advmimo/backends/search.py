"""A gradient-sign search as the backends see it: flat rows, and a box around each."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from advmimo.arrays import all_finite, can_read, check_finite
from advmimo.errors import InputError
from advmimo.objectives import is_broken

Operand = float | Tensor
"""A value for each row and feature: one number, or a tensor `[n or 1, d or 1]`."""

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
    x: Tensor
    """`[n, d]`, contiguous."""
    start: Tensor | None
    """`[groups, n, d]`, projected into the box before use; None starts at x. The search may
    write over it."""
    eps: Operand
    """Float64, so that the budget is exactly the caller's."""
    low: Operand
    high: Operand
    """Float64 too; infinite where there is no bound."""
    step_size: Operand
    steps: int
    decay: float | None
    """Of the momentum; None steps along the gradient itself."""
    early_stop: bool
    schedule: Schedule | None = None
    norm: str = "linf"
    """With "l2" the box is cut down to the ball ‖(x_adv - x) / eps‖₂ ≤ 1."""
    can_query: bool = False
    """The caller goes on to queries, so a discrete model with no gradient at all is no error."""


class Outcome(NamedTuple):
    """Each has a leading axis of groups. With no threshold, only NaN counts as broken."""

    x_adv: Tensor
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
        torch.where(better[..., None], second.x_adv, first.x_adv),
        torch.where(better, second.value, first.value),
        success,
        success.sum(-1),
        first.stuck & second.stuck,
    )


def fixed_shares(count: int, width: int, device: torch.device, first: int = 0) -> Tensor:
    """Float32 `[count, width]` in [0, 1): rows of an endless table that is as good as random.

    Its row 0 is the spare start, as `spare_start` in the kernels has it.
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
    count, width = search.x.shape
    size = max(_CHUNK_ELEMENTS // width, _FEWEST_CHUNK_ROWS)
    if torch.compiler.is_compiling() or not search.x.is_cpu or count <= size:
        return [(slice(None), search)]
    chunks = [slice(first, first + size) for first in range(0, count, size)]
    return [(rows, _of_rows(search, rows)) for rows in chunks]


def _of_rows(search: Search, rows: slice) -> Search:
    eps, low, high, step_size = (
        each[rows] if isinstance(each, Tensor) and len(each) > 1 else each
        for each in (search.eps, search.low, search.high, search.step_size)
    )
    start = None if search.start is None else search.start[:, rows]
    return search._replace(
        x=search.x[rows], start=start, eps=eps, low=low, high=high, step_size=step_size
    )


def check_values(search: Search, weights: Sequence[Tensor] = ()) -> bool:
    """Refuses what would otherwise come out as "nothing broke"; tells if `weights` are finite.

    On a GPU all of this is one wait on the host, and none while a graph is being captured.
    """
    x = search.x
    if not can_read(x):
        return True
    conditions = list(_conditions(search))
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
    plain = (
        type(search.eps) is type(search.step_size) is type(search.low) is type(search.high) is float
    )
    return not (plain and search.low == -math.inf and search.high == math.inf)


def _conditions(search: Search) -> Iterator[tuple[str, Tensor]]:
    x = search.x
    for name, operand in (("eps", search.eps), ("step_size", search.step_size)):
        if isinstance(operand, Tensor):
            yield f"{name} must be finite and not negative", operand.isfinite() & (operand >= 0)
    for side, bound in ((-1, search.low), (1, search.high)):
        if isinstance(bound, Tensor) or bound != side * math.inf:
            # Rounded like x, so that float32 0.1 counts as within a bound of 0.1.
            limit = _as_matrix(bound, x).to(x.dtype)
            yield "bounds hold NaN", ~limit.isnan()
            yield "x lies outside the bounds", x <= limit if side > 0 else x >= limit


def _as_matrix(operand: Operand, x: Tensor) -> Tensor:
    if isinstance(operand, Tensor):
        return operand
    return x.new_full((1, 1), operand, dtype=torch.float64)


def box(search: Search, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The lowest and highest value of each feature, `[n, d]` in `dtype`.

    Both are rounded inward, so that |x_adv - x| ≤ eps holds when it is computed in float64.
    The box always includes x, as `dtype` has it.
    """
    x = search.x.to(dtype)
    low = -_upper_edge(-search.x, search.eps, -search.low, dtype)
    high = _upper_edge(search.x, search.eps, search.high, dtype)
    return torch.minimum(low, x), torch.maximum(high, x)


def round_down(values: Tensor, dtype: torch.dtype) -> Tensor:
    nearest = values.to(dtype)
    return _previous_where(nearest > values, nearest)


def _upper_edge(x: Tensor, eps: Operand, bound: Operand, dtype: torch.dtype) -> Tensor:
    exact = x.double()
    edge = (exact + eps).to(dtype)
    edge = _previous_where(edge - exact > eps, edge)
    if isinstance(bound, Tensor) or bound < math.inf:
        return torch.minimum(edge, round_down(_as_matrix(bound, x), dtype))
    return edge


def _previous_where(condition: Tensor, values: Tensor) -> Tensor:
    return torch.where(condition, values.nextafter(values.new_full((), -math.inf)), values)
