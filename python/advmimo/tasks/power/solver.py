"""The max-product power allocation, and the spectral efficiency of any allocation."""

import torch
from torch import Tensor

from advmimo.errors import InputError
from advmimo.tasks.power.gains import Gains
from advmimo.tasks.power.settings import COHERENCE_SAMPLES, MAX_POWER_MW

_TOLERANCE = 1e-10
_MAX_ITERATIONS = 10_000
_NEWTON_STEPS = 8


def sinr(powers_mw: Tensor, gains: Gains) -> Tensor:
    """`[n, cell, ue]`: γ_jk = ρ_jk a_jk / (1 + Σ_li ρ_li b_lijk)."""
    return powers_mw * gains.signal / _disturbance(powers_mw, gains.interference)


def spectral_efficiency(powers_mw: Tensor, gains: Gains) -> Tensor:
    """`[n, cell, ue]` in bit/s/Hz: (1 - τp / τc) log2(1 + γ), with τp = K pilots."""
    return (1 - powers_mw.shape[-1] / COHERENCE_SAMPLES) * torch.log2(1 + sinr(powers_mw, gains))


def max_product_powers(interference: Tensor) -> Tensor:
    """The `[n, cell, ue]` powers in mW that maximise Π γ, with Σ_k ρ_jk ≤ Pmax in each cell.

    `interference` is b `[n, l, i, j, k]`; a only scales the product. The problem is concave in
    log ρ, and each iteration maximises a minorant: ρ_li = 1 / (c_li + λ_l), where
    c_li = Σ_jk b_lijk / (1 + Σ ρ b) and λ_l ≥ 0 meets the cell's budget.
    """
    interference = interference.double()
    powers = interference.new_full(interference.shape[:3], MAX_POWER_MW / interference.shape[2])
    for _ in range(_MAX_ITERATIONS):
        harm = torch.einsum("nlijk,njk->nli", interference, 1 / _disturbance(powers, interference))
        previous, powers = powers, _spend_budget(harm)
        if ((powers - previous).abs() <= _TOLERANCE * powers).all():
            return powers
    raise InputError("the power solver did not converge: gains must be finite and not negative")


def _disturbance(powers_mw: Tensor, interference: Tensor) -> Tensor:
    return 1 + torch.einsum("nli,nlijk->njk", powers_mw, interference)


def _spend_budget(harm: Tensor) -> Tensor:
    """1 / (harm + λ) with the least λ ≥ 0 that keeps each cell within Pmax."""
    # 1 / Σρ is concave in λ, so Newton's steps on it rise to the root from this lower bound.
    price = (1 / MAX_POWER_MW - harm.amin(-1, keepdim=True)).clamp_min(0)
    for _ in range(_NEWTON_STEPS):
        powers = 1 / (harm + price)
        total = powers.sum(-1, keepdim=True)
        rise = total * (total / MAX_POWER_MW - 1) / powers.square().sum(-1, keepdim=True)
        price = (price + rise).clamp_min(0)
    # The margin keeps the rounded sum from passing the budget.
    return powers * (MAX_POWER_MW * (1 - 1e-14) / total).clamp_max(1)
