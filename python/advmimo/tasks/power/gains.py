"""Average signal and interference gains under MR and M-MMSE precoding, by Monte Carlo.

Only the channel estimates are drawn. The estimation error is independent of them, and so of the
precoder w, which gives its part in closed form: E|wᴴh|² = E|wᴴĥ|² + tr(C E[wwᴴ]). That has the
mean of drawing the channels too, with less variance and less work.

Complex vectors are kept as real ones, `[..., 2 * count, M]`: the real parts, then the imaginary.
Within this module users are ordered by pilot, then by cell, so that a pilot's are one matrix.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from advmimo.errors import check_choice, check_count
from advmimo.tasks.power.channels import LOSS_A_DECADE_DB, mmse_estimator, real_correlation
from advmimo.tasks.power.geometry import wrapped_offsets
from advmimo.tasks.power.settings import PRECODERS, UPLINK_POWER_MW, System

MAX_REALISATIONS = 1_000_000
# Elements in the largest temporary: cache-sized on a CPU, and enough to fill a GPU.
_CPU_BATCH_ELEMENTS = 2**21
_GPU_BATCH_ELEMENTS = 2**27
_REALISATIONS_AT_ONCE = 100


class Gains(NamedTuple):
    """The average channel gains of some drops, over the noise power σ², in 1/mW.

    They are all that the SINR needs beside the powers. With h_ljk the channel from base station l
    to user k of cell j, and w_li the unit-norm precoder of base station l for its user i:

        a_jk   = |E[w_jkᴴ h_jjk]|² / σ²
        b_lijk = E[|w_liᴴ h_ljk|²] / σ², less a_jk where (l, i) = (j, k)

    The means are over the small-scale fading.
    """

    signal: Tensor
    """a_jk, `[n, cell, ue]`: the useful part of each user's own stream."""
    interference: Tensor
    """b_lijk, `[n, l, i, j, k]`: from stream i of base station l into user k of cell j."""

    def select(self, rows: Tensor | slice) -> "Gains":
        """Takes some of the drops.

        Args:
            rows: A slice of them, their numbers, or a bool for each.

        Returns:
            The gains of those drops.
        """
        return Gains(self.signal[rows], self.interference[rows])


def average_gains(
    positions_m: Tensor,
    system: System,
    precoders: Sequence[str],
    realisations: int,
    generators: Sequence[torch.Generator],
    shadowing_db: Tensor | None = None,
) -> dict[str, Gains]:
    """Float64 gains of each precoder for `positions_m` `[n, cell, ue, xy]`, n ≥ 1.

    Drop `i` draws from `generators[i]`, which is on the device of `positions_m`. Where no two
    drops share a generator, a drop's gains do not depend on the others. `shadowing_db`
    `[n, bs, cell, ue]` is added to the large-scale fading.
    """
    check_count("realisations", realisations, most=MAX_REALISATIONS)
    for precoder in precoders:
        check_choice("precoder", precoder, PRECODERS)
    cells, users = system.cells, system.users
    offsets_m = wrapped_offsets(positions_m.double(), system)
    if shadowing_db is not None:
        # A link's length decides its gain and nothing else.
        offsets_m = offsets_m * 10 ** (-shadowing_db.double()[..., None] / LOSS_A_DECADE_DB)
    offsets_m = offsets_m.flatten(0, 1).transpose(1, 2)
    budget = _CPU_BATCH_ELEMENTS if positions_m.is_cpu else _GPU_BATCH_ELEMENTS
    widest = max(system.antennas, 2 * _REALISATIONS_AT_ONCE)
    batch = max(1, budget // (cells * users * system.antennas * widest))
    # The unit of work is one base station of one drop. Whole drops stay together, or else each
    # base station goes alone, so that the order of a drop's draws does not depend on its place.
    batch = batch // cells * cells or 1
    signal = offsets_m.new_empty(len(precoders), len(offsets_m), users)
    interference = offsets_m.new_empty(len(precoders), len(offsets_m), users, cells * users)
    for first in range(0, len(offsets_m), batch):
        part = slice(first, min(first + batch, len(offsets_m)))
        stations = range(part.start, part.stop)
        signal[:, part], interference[:, part] = _station_gains(
            real_correlation(offsets_m[part], system.antennas),
            torch.tensor([station % cells for station in stations], device=offsets_m.device),
            precoders,
            realisations,
            [generators[station // cells] for station in stations],
        )
    return {
        precoder: Gains(
            a.view(-1, cells, users), b.view(-1, cells, users, users, cells).mT.contiguous()
        )
        for precoder, a, b in zip(precoders, signal, interference, strict=True)
    }


def _station_gains(
    correlation: Tensor,
    own_cell: Tensor,
    precoders: Sequence[str],
    realisations: int,
    generators: Sequence[torch.Generator],
) -> tuple[Tensor, Tensor]:
    """a `[precoder, bs, K]` and b `[precoder, bs, K, L K]`, from R `[bs, K, L, M, M]`."""
    stations, users, cells, antennas, _ = correlation.shape
    device = correlation.device
    # C is a small difference of large matrices, so it needs float64; the draws do not.
    factor, error = mmse_estimator(correlation)
    noise = error.sum((1, 2)) + torch.eye(antennas, device=device) / UPLINK_POWER_MW
    noise_inverse = torch.linalg.inv_ex(noise).inverse.float()
    factor, error = factor.float(), error.float()
    own_users = own_cell[:, None] + cells * torch.arange(users, device=device)
    is_own = torch.nn.functional.one_hot(own_users, cells * users)

    mean = correlation.new_zeros(len(precoders), stations, users, dtype=torch.complex128)
    power = correlation.new_zeros(len(precoders), stations, users, cells * users)
    for done in range(0, realisations, _REALISATIONS_AT_ONCE):
        estimates = _draw(factor, min(_REALISATIONS_AT_ONCE, realisations - done), generators)
        for index, precoder in enumerate(precoders):
            if precoder == "mr":
                directions, products = _maximum_ratio(estimates, own_cell, cells)
            else:
                directions, products = _multicell_mmse(estimates, is_own, noise_inverse)
            own_sum, power_sum = _summed_moments(directions, products, error, is_own)
            mean[index] += own_sum
            power[index] += power_sum
    signal = (mean / realisations).abs() ** 2
    # A user's own b is a variance, which rounding can take below 0 with very few realisations.
    return signal, (power / realisations - is_own * signal[..., None]).clamp_min(0)


def _draw(factor: Tensor, count: int, generators: Sequence[torch.Generator]) -> Tensor:
    """Estimates `[bs, count, 2 L K, M]`."""
    stations, users, cells, antennas, _ = factor.shape
    white = factor.new_empty(stations, users, 2 * count, antennas)
    for station, generator in zip(white, generators, strict=True):
        station.normal_(std=0.5**0.5, generator=generator)
    estimates = white @ factor.flatten(2, 3).mT
    return estimates.transpose(1, 2).reshape(stations, count, 2 * cells * users, antennas)


def _inner_products(left: Tensor, right: Tensor) -> Tensor:
    """Complex `[..., a, b]`: left_aᴴ right_b."""
    parts = (left @ right.mT).unflatten(-1, (2, -1)).unflatten(-3, (2, -1))
    return torch.complex(
        parts[..., 0, :, 0, :] + parts[..., 1, :, 1, :],
        parts[..., 0, :, 1, :] - parts[..., 1, :, 0, :],
    )


def _maximum_ratio(estimates: Tensor, own_cell: Tensor, cells: int) -> tuple[Tensor, Tensor]:
    """v = ĥ as `[bs, count, 2 K, M]`, and vᴴĥ `[bs, count, K, L K]`."""
    by_cell = estimates.unflatten(2, (2, -1, cells))
    stations = torch.arange(len(own_cell), device=own_cell.device)
    directions = by_cell[stations, :, :, :, own_cell].flatten(2, 3)
    return directions, _inner_products(directions, estimates)


def _multicell_mmse(
    estimates: Tensor, is_own: Tensor, noise_inverse: Tensor
) -> tuple[Tensor, Tensor]:
    """v = (ĤĤᴴ + Z)⁻¹ĥ as `[bs, count, 2 K, M]`, and vᴴĥ `[bs, count, K, L K]`.

    By Woodbury's identity V = Z⁻¹Ĥ S and VᴴĤ = I - S, with the small S = (I + ĤᴴZ⁻¹Ĥ)⁻¹.
    """
    filtered = (estimates.flatten(1, 2) @ noise_inverse).view_as(estimates)
    gram = _inner_products(estimates, filtered)
    gram.diagonal(dim1=-2, dim2=-1).add_(1)
    own = is_own[:, None].to(gram).expand(-1, gram.shape[1], -1, -1)
    weights = torch.linalg.solve_ex(gram, own.mT).result.mT
    real, imaginary = weights.real, weights.imag
    mixing = torch.cat([torch.cat([real, -imaginary], -1), torch.cat([imaginary, real], -1)], -2)
    return mixing @ filtered, own - weights.conj()


def _summed_moments(
    directions: Tensor, products: Tensor, error: Tensor, is_own: Tensor
) -> tuple[Tensor, Tensor]:
    """For w = v / ‖v‖, summed over realisations: wᴴĥ `[bs, K]` and E|wᴴh|² `[bs, K, L K]`."""
    parts = directions.unflatten(2, (2, -1))
    norms = torch.linalg.vector_norm(parts, dim=-1).square().sum(2).sqrt()
    products = products / norms[..., None]
    unit = (parts / norms[:, :, None, :, None]).flatten(1, 2).transpose(1, 2)
    # C is real and symmetric, so only the real part of E[wwᴴ] meets it.
    leak = (unit.mT @ unit).flatten(2) @ error.flatten(1, 2).flatten(2).mT
    known = (products.real.square() + products.imag.square()).sum(1)
    return (products.sum(1) * is_own).sum(-1), known + leak
