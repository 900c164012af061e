"""From positions to gains and optimal powers."""

import hashlib
from collections.abc import Sequence

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from advmimo.arrays import as_tensor
from advmimo.errors import InputError, check_count, choose
from advmimo.runtime.progress import Progress, silent
from advmimo.runtime.seeding import stream
from advmimo.tasks.power.gains import Gains, average_gains
from advmimo.tasks.power.geometry import wrapped_offsets
from advmimo.tasks.power.settings import MIN_DISTANCE_M, PRECODERS, Settings, System
from advmimo.tasks.power.solver import max_product_powers

_DROPS_AT_ONCE = 50
# Nearer than this, the path loss model means nothing, and it diverges at the base station.
_NEAREST_M = 1.0


def channel_gains(
    positions_m: Tensor | ArrayLike,
    precoder: str = "mr",
    realisations: int = 100,
    *,
    antennas: int = 100,
    seed: int = 0,
) -> Gains:
    """Simulates the average channel gains of users at given positions.

    The channels are correlated Rayleigh fading. Each base station estimates them from pilots that
    all cells share, and forms its precoders from those estimates. `Gains` has the equations. A
    drop's fading follows from `seed` and its own positions, whatever the other drops are.

    Args:
        positions_m: `[n, cell, ue, xy]` in metres from the corner of the whole area. Its shape
            gives the numbers of cells and users.
        precoder: mr (maximum ratio) points at the user; mmmse (multi-cell MMSE) also suppresses the
            interference to others.
        realisations: The number of draws of the fading that the gains are averaged over.
        antennas: The number of antennas of each base station, M.
        seed: Decides the fading.

    Returns:
        The `Gains` in float64, on the device of `positions_m`.

    Raises:
        InputError: A user is within 1 m of a base station, or the positions are not in metres.
    """
    precoder = choose("precoder", precoder, PRECODERS)
    positions, system = _checked_positions(positions_m, antennas)
    check_count("the number of drops", len(positions))
    drops = _names(positions)
    return seeded_gains(positions, system, [precoder], realisations, seed, drops)[precoder]


def gains_for_se(positions_m: Tensor, settings: Settings, progress: Progress) -> Gains:
    """`channel_gains` in float32, a few drops at a time."""
    parts = []
    for first in range(0, len(positions_m), _DROPS_AT_ONCE):
        progress("Simulating for SE", first, len(positions_m))
        part = positions_m[first : first + _DROPS_AT_ONCE]
        gains = channel_gains(part, settings.precoder, antennas=settings.antennas)
        parts.append([each.float() for each in gains])
    return Gains(*map(torch.cat, zip(*parts, strict=True)))


def optimal_powers(
    positions_m: Tensor | ArrayLike,
    precoder: str = "mr",
    realisations: int = 100,
    *,
    antennas: int = 100,
    seed: int = 0,
    shadowing_db: Tensor | None = None,
    progress: Progress = silent,
) -> Tensor:
    """Solves for the powers that a network should give, from the users' positions.

    It is `max_product_powers` on the gains of `channel_gains`. A drop's powers follow from `seed`
    and its own positions, whatever the other drops are.

    Args:
        positions_m: `[n, cell, ue, xy]` in metres from the corner of the whole area.
        precoder: mr or mmmse, as for `channel_gains`.
        realisations: The number of draws of the fading that the gains are averaged over.
        antennas: The number of antennas of each base station, M.
        seed: Decides the fading.
        shadowing_db: `[n, bs, cell, ue]` in dB, to add to the large-scale fading.
        progress: Called as `progress(label, done, total)` while the job runs.

    Returns:
        `[n, cell, ue]` in mW, float64. No cell's sum is above `MAX_POWER_MW`.

    Example:
        >>> from advmimo.tasks import power
        >>> positions_m = power.load_test_drops().positions_m[:1]
        >>> powers_mw = power.optimal_powers(positions_m, "mr", realisations=10, antennas=16)
        >>> powers_mw.shape, round(powers_mw.sum(-1).max().item())
        (torch.Size([1, 4, 5]), 500)
    """
    precoder = choose("precoder", precoder, PRECODERS)
    positions, system = _checked_positions(positions_m, antennas)
    powers = positions.new_empty(positions.shape[:3])
    for first in range(0, len(positions), _DROPS_AT_ONCE):
        part = slice(first, first + _DROPS_AT_ONCE)
        drops = _names(positions[part])
        progress("Solving", first, len(positions))
        added = None if shadowing_db is None else shadowing_db[part]
        gains = seeded_gains(positions[part], system, [precoder], realisations, seed, drops, added)
        powers[part] = max_product_powers(gains[precoder].interference)
    return powers


def seeded_gains(
    positions_m: Tensor,
    system: System,
    precoders: Sequence[str],
    realisations: int,
    seed: int,
    drops: Sequence[int],
    shadowing_db: Tensor | None = None,
) -> dict[str, Gains]:
    """Each of `drops` is the number of that drop's stream of fading."""
    generators = [stream(seed, "fading", drop, device=positions_m.device) for drop in drops]
    return average_gains(positions_m, system, precoders, realisations, generators, shadowing_db)


def _names(positions_m: Tensor) -> list[int]:
    """A number for each drop. Its row's would change whenever an earlier drop was removed."""
    drops = positions_m.cpu().numpy().astype("<f8")
    return [int.from_bytes(hashlib.sha256(drop.tobytes()).digest()[:8]) for drop in drops]


def _checked_positions(positions_m: Tensor | ArrayLike, antennas: int) -> tuple[Tensor, System]:
    positions = as_tensor(positions_m, "positions_m").double()
    if positions.ndim != 4 or positions.shape[-1] != 2:
        raise InputError(f"positions_m must be [n, cell, ue, 2], not {list(positions.shape)}")
    if not positions.isfinite().all():
        raise InputError("positions_m holds NaN or infinity")
    system = System(cells=positions.shape[1], users=positions.shape[2], antennas=antennas)
    for part in positions.split(_DROPS_AT_ONCE):
        if (wrapped_offsets(part, system).norm(dim=-1) < _NEAREST_M).any():
            raise InputError(f"a user is within {_NEAREST_M:g} m of a base station")
    if system.cells > 1 and len(positions) and positions.abs().max() < MIN_DISTANCE_M:
        raise InputError(
            f"every user is within {MIN_DISTANCE_M:g} m of the origin: positions_m must be "
            "absolute and in metres, not z-scored or in kilometres"
        )
    return positions, system
