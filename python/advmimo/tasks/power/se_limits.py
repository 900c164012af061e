"""What no lie within a budget can do to the spectral efficiency."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from advmimo.backends.dispatch import Backend
from advmimo.certify.bounds import DEFAULT_TIME_LIMIT_S
from advmimo.certify.scores import Outputs, Scores, score_floors
from advmimo.errors import InputError, check_non_negative
from advmimo.graph.rounding import LARGEST
from advmimo.runtime.progress import Progress, silent
from advmimo.tasks.power.aims import objective_of
from advmimo.tasks.power.central import (
    as_central,
    by_cell,
    output_shape,
    serves_all_cells,
    without_projection,
)
from advmimo.tasks.power.enclosure import enclosure
from advmimo.tasks.power.gains import Gains
from advmimo.tasks.power.se_lines import SeLines
from advmimo.tasks.power.se_planes import ROUNDING, Line, Range
from advmimo.tasks.power.settings import MAX_POWER_MW, Settings
from advmimo.tasks.power.threats import false_reports, told
from advmimo.threats.units import Norm

# A floor this near to the attack's figure is not raised further: in bit/s/Hz, and as a share.
_NEAR, _NEAR_SHARE = 0.001, 0.0002
_MOST_CASES_AT_ONCE = 128
_WEIGHTS_AT_ONCE = 2**17


class SeBounds(NamedTuple):
    """What `se_bounds` proves of each drop's spectral efficiency (SE), as float64 in bit/s/Hz.

    The SE is that of the users' true positions, with any cell that passes its power budget scaled
    back to it.
    """

    sum_floor: Tensor
    """`[n]`: no lie takes the sum of all users' SE below this."""
    user_floors: Tensor
    """`[n, cell, ue]`: the same for each user, under the lie that is worst for that user."""
    own_ceiling: Tensor | None
    """`[n]`: no lie lifts the liars' mean SE above this; None unless the settings name liars."""


def se_bounds(
    model: nn.Module,
    x: Tensor,
    gains: Gains,
    settings: Settings | None = None,
    *,
    eps: float,
    norm: Norm = "linf",
    time_limit_s: float = DEFAULT_TIME_LIMIT_S,
    backend: Backend = "auto",
    progress: Progress = silent,
) -> SeBounds:
    """Proves limits on the spectral efficiency (SE) under every lie within a budget.

    Args:
        model: A `Joint` of each cell's network, or a central one. It may end in a projection.
        x: `[n, width]`, the true positions or gains, in the networks' input units.
        gains: The channel gains of the drops' true positions.
        settings: Such as a `PowerTask`: who lies and how, and the aim whose bound gets the time. By
            default all users lie, all cells hear one lie, and the aim is the sum SE.
        eps: The budget, in the units of `x`. For a distance, divide it by `INPUT_UNIT_M`.
        norm: linf limits each number of a lie, and l2 all that one cell hears.
        time_limit_s: Seconds for tightening the limits by halving the region. That is done only
            where the attacker chooses at most eight numbers.
        backend: auto, native or torch, as for `certify.upper_bound`.
        progress: Called as `progress(label, done, total)` while the job runs.

    Returns:
        The floors under the sum SE and under each user's, and the ceiling on the liars'.

    Example:
        >>> from advmimo.tasks import power
        >>> drops = power.load_test_drops().select(slice(2))
        >>> x, gains = power.to_inputs(drops.positions_m, drops.system), drops.gains("mr")
        >>> model = power.load_networks("model1")
        >>> found = power.se_bounds(model, x, gains, eps=1 / power.INPUT_UNIT_M)
        >>> best = power.spectral_efficiency(drops.powers_mw("mr"), gains).sum((1, 2))
        >>> (found.sum_floor > 0.9 * best).tolist()  # whatever lie of up to 1 m is told
        [True, True]
    """
    check_non_negative("time_limit_s", time_limit_s)
    shape = gains.signal.shape
    settings = settings or Settings(cells=shape[-2], users=shape[-1])
    model = _checked(model, x, gains, settings)
    aim = "sum_se" if settings.aim == "budget" else settings.aim
    apart = settings.threat_for(aim) == "per_cell"
    # Each cell's lie has the limits of a shared one.
    threat = false_reports(replace(settings, threat="shared") if apart else settings, aim)
    networks = without_projection(by_cell(model, settings) if apart else model, settings)
    networks, centres, threat = enclosure(
        told(networks, settings), x, replace(threat, eps=eps, norm=norm), settings
    )
    shares = _shares(settings).to(x.device)

    def floors(outputs: Outputs, rows: Tensor) -> Tensor:
        return _floors(outputs, gains.select(rows), shares, apart)

    def lead(found: Tensor) -> Tensor:
        least = found[:, 1 : 1 + shares.shape[1]].amin(1)
        return {"sum_se": found[:, 0], "weakest_user": least, "own_se": found[:, -1]}[aim]

    at_once = min(max(_WEIGHTS_AT_ONCE // shares.numel(), 1), _MOST_CASES_AT_ONCE)
    objective = None if apart else objective_of(aim, settings, gains)
    scores = Scores(
        floors, at_once, lead, objective, lambda se: se - _NEAR - _NEAR_SHARE * se.abs()
    )
    found = score_floors(networks, centres, scores, threat, time_limit_s, backend, progress)
    users = found[:, 1 : 1 + shares.shape[1]]
    return SeBounds(found[:, 0], users.reshape(shape), -found[:, -1] if settings.spoofed else None)


def _checked(model: nn.Module, x: Tensor, gains: Gains, settings: Settings) -> nn.Module:
    """The model, with an axis for the cell in its outputs."""
    cells, users = settings.cells, settings.users
    shapes = [(len(x), settings.lie_width), (len(x), cells, users), (len(x), *(cells, users) * 2)]
    if not len(x) or [each.shape for each in (x, *gains)] != shapes:
        given = [list(each.shape) for each in (x, *gains)]
        raise InputError(
            f"x and the gains must have at least one drop, and for these settings the shapes "
            f"{list(map(list, shapes))}, not {given}"
        )
    if not isinstance(model, nn.Module):
        raise InputError("give the cells' networks as one model: advmimo.Joint(networks)")
    if not serves_all_cells(outputs := output_shape(model, settings), settings):
        raise InputError(
            f"the model must give the powers of {cells} cells of {users} users, but its outputs "
            f"have shape {list(outputs)}"
        )
    return as_central(model, settings)


def _shares(settings: Settings) -> Tensor:
    """`[k, L K]`, of the users' SE: their sum, each one's, and less the mean of any liars'."""
    each = torch.eye(settings.cells * settings.users, dtype=torch.float64)
    liars = [-each[settings.spoofed].mean(0, keepdim=True)] if settings.spoofed else []
    return torch.cat([each.sum(0, keepdim=True), each, *liars])


def _floors(outputs: Outputs, gains: Gains, shares: Tensor, apart: bool) -> Tensor:
    """`[cases, k]`: the best of the linear bound and of plain intervals."""
    _, cells, users = gains.signal.shape
    powers, sums, is_bounded = _ranges(outputs, cells, users)
    lines = SeLines(powers, sums, gains)

    def least(line: Line) -> Tensor:
        weights = pad(line.weights, (0, outputs.networks * outputs.width // cells - users))
        by_network = weights.flatten(2).unflatten(2, (-1, outputs.width))
        return line.constant + outputs.least(by_network, apart)

    linear, (bulges, ways) = least(lines.below(shares)), lines.bulges()
    linear[:, 0] += least(bulges).unflatten(1, (-1, ways)).amin(2).clamp_min(0).sum(1)
    plain = lines.by_intervals(shares)
    found = linear.maximum(plain).where(is_bounded[:, None] & linear.isfinite(), plain)
    # No SE is negative.
    found = found.where((shares < 0).any(1), found.clamp_min(0))
    found[:, 0] = found[:, 0].maximum(found[:, 1 : 1 + cells * users].sum(1) * (1 - ROUNDING))
    return found


def _ranges(outputs: Outputs, cells: int, users: int) -> tuple[Range, Range, Tensor]:
    """Of each power `[cases, cell, ue]` and of their sums; and the cases in which all are finite.

    In the others a power may be NaN, which is sent as 0, or anything else. What can be sent is
    then what outputs from 0 to Pmax give.
    """
    each = torch.eye(users, dtype=torch.float64)
    served = cells // outputs.networks
    of_cell = pad(
        torch.cat([each, each.sum(0, keepdim=True)]), (0, outputs.width // served - users)
    )
    weights = torch.block_diag(*[of_cell] * served)
    low, negated = (
        side.mT.reshape(-1, cells, users + 1)
        for side in outputs.least_of_each(torch.cat([weights, -weights])).chunk(2, 1)
    )
    is_bounded = (low.abs() + negated.abs() < LARGEST).flatten(1).all(1)
    low = low.where(is_bounded[:, None, None], 0)
    high = (-negated).where(is_bounded[:, None, None], MAX_POWER_MW)
    return Range(low[..., :-1], high[..., :-1]), Range(low[..., -1], high[..., -1]), is_bounded
