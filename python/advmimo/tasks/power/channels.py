"""Second-order statistics of the channels and of their MMSE estimates.

Gains are divided by the noise power, so that the noise has variance 1 and powers are in mW.
Matrices are given in the basis U = (I + jJ) / sqrt(2), with J the exchange matrix, in which every
Hermitian Toeplitz matrix is real. Inner products, and so all gains, are the same in any basis.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from advmimo.tasks.power.settings import ANGULAR_SPREAD_RAD, NOISE_DBM, UPLINK_POWER_MW

GAIN_AT_1M_DB, LOSS_A_DECADE_DB = -35.3, 37.6


class Estimator(NamedTuple):
    """The law of the estimates at a base station; both are real `[..., ue, cell, M, M]`."""

    factor: Tensor
    """A, such that the estimate is Az, where z ~ CN(0, I) is shared by the users of a pilot."""
    error_covariance: Tensor


def path_gain_db(offsets_m: Tensor) -> Tensor:
    """`[..., xy]` to `[...]`: β = -35.3 - 37.6 log10(d / m), not divided by the noise."""
    return GAIN_AT_1M_DB - LOSS_A_DECADE_DB * torch.log10(offsets_m.norm(dim=-1))


def correlation_at_lags(offsets_m: Tensor, lags: Tensor) -> Tensor:
    """Complex `[..., lag]`: R[m, m + lag] / β = exp(jπ lag sin θ - (σ π lag cos θ)² / 2)."""
    angle = torch.atan2(offsets_m[..., 1:], offsets_m[..., :1])
    exponent = -0.5 * (ANGULAR_SPREAD_RAD * math.pi * lags * angle.cos()) ** 2
    # The floor is far below rounding, and keeps slow denormal numbers out of the products.
    return torch.polar(exponent.clamp_min(-40).exp(), math.pi * lags * angle.sin())


def real_correlation(offsets_m: Tensor, antennas: int) -> Tensor:
    """`[..., xy]` to `[..., M, M]`: UᴴRU = Re R - (Im R) J, a Toeplitz plus a Hankel matrix."""
    lags = torch.arange(1 - antennas, antennas).to(offsets_m)
    gain = 10 ** ((path_gain_db(offsets_m) - NOISE_DBM) / 10)
    entries = gain[..., None] * correlation_at_lags(offsets_m, lags)
    real, imaginary = (
        part.contiguous().unfold(-1, antennas, 1) for part in (entries.real, entries.imag)
    )
    return real.contiguous().flip(-2).add_(imaginary)


def mmse_estimator(correlation: Tensor) -> Estimator:
    """From R `[..., ue, cell, M, M]`, which it overwrites. User k of every cell sends pilot k.

    With Q_k = Σ_l R_lk + I / (p τp) = L Lᵀ: A_lk = R_lk L⁻ᵀ and C_lk = R_lk - A Aᵀ.
    """
    users, _, antennas, _ = correlation.shape[-4:]
    identity = torch.eye(antennas).to(correlation)
    received = correlation.sum(-3).add_(identity / (UPLINK_POWER_MW * users))
    lower = torch.linalg.cholesky_ex(received).L
    whitening = torch.linalg.solve_triangular(lower, identity, upper=False)
    factor = (correlation.flatten(-3, -2) @ whitening.mT).view(-1, antennas, antennas)
    correlation.view_as(factor).baddbmm_(factor, factor.mT, alpha=-1)
    return Estimator(factor.view_as(correlation), correlation)
