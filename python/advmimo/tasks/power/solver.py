"""The max-product power allocation, and the spectral efficiency of any allocation."""

import torch
from torch import Tensor

from advmimo.arrays import check_finite
from advmimo.errors import InputError
from advmimo.tasks.power.gains import Gains
from advmimo.tasks.power.settings import COHERENCE_SAMPLES, MAX_POWER_MW

_TOLERANCE = 1e-10
_MAX_ITERATIONS = 500
_NEWTON_STEPS = 8
# Users 35 m or more from their base station seldom need more.
_PLAIN_ITERATIONS = 300
_LONGEST_LOG_STEP = 2.0
_HALVINGS = 10
_ROUNDING = 1e-14


def sinr(powers_mw: Tensor, gains: Gains) -> Tensor:
    """Gives each user's ratio of signal to interference and noise (SINR).

    For user k of cell j, with powers ρ and the gains a and b of `Gains`:

        γ_jk = ρ_jk a_jk / (1 + Σ_li ρ_li b_lijk)

    Args:
        powers_mw: ρ, `[n, cell, ue]` in mW.
        gains: Those of the same drops.

    Returns:
        γ, `[n, cell, ue]`, as a plain ratio and not in dB, in the wider of the two dtypes.

    Example:
        >>> import torch
        >>> from advmimo.tasks import power
        >>> one_user = power.Gains(torch.full((1, 1, 1), 3.0), torch.full((1, 1, 1, 1, 1), 0.5))
        >>> power.sinr(torch.full((1, 1, 1), 2.0), one_user).item()  # 2 · 3 / (1 + 2 · 0.5)
        3.0
    """
    dtype = torch.promote_types(powers_mw.dtype, gains.interference.dtype)
    return (
        powers_mw * gains.signal / _disturbance(powers_mw.to(dtype), gains.interference.to(dtype))
    )


def spectral_efficiency(powers_mw: Tensor, gains: Gains) -> Tensor:
    """Gives each user's spectral efficiency (SE): its data rate for each hertz of bandwidth.

    Of the τc = 200 samples in which the channel stays the same, τp = K carry pilots. With γ from
    `sinr`:

        SE_jk = (1 - τp / τc) log2(1 + γ_jk)

    Args:
        powers_mw: `[n, cell, ue]` in mW. They are taken as they are, even above the budget. Leave
            out the sum that ends a network's outputs.
        gains: Those of the same drops.

    Returns:
        `[n, cell, ue]` in bit/s/Hz. It has a gradient with respect to the powers.

    Example:
        >>> import torch
        >>> from advmimo.tasks import power
        >>> drops = power.load_test_drops()
        >>> optimal, gains = drops.powers_mw("mr"), drops.gains("mr")
        >>> for powers_mw in (torch.full_like(optimal, 100), optimal):  # equal, then optimal
        ...     print(f"{power.spectral_efficiency(powers_mw, gains).sum((1, 2)).mean():.2f}")
        49.65
        51.00
    """
    return (1 - powers_mw.shape[-1] / COHERENCE_SAMPLES) * torch.log2(1 + sinr(powers_mw, gains))


def max_product_powers(interference: Tensor) -> Tensor:
    """Finds the powers that maximise the product of all users' SINRs.

        maximise Π_jk γ_jk  subject to  Σ_k ρ_jk ≤ Pmax in each cell j

    The product favours fairness, since one starved user takes it to 0. The signal gains a only
    scale it, so they are not needed.

    The problem is concave in log ρ, and each iteration maximises a minorant: ρ_li = 1 / (c_li +
    λ_l), where c_li = Σ_jk b_lijk / (1 + Σ ρ b) and λ_l ≥ 0 meets the cell's budget. That crawls
    where a user's own stream is nearly all of its disturbance, as beside a base station, so
    Newton's steps join in. Each drop stops by itself.

    Args:
        interference: The gains b of `Gains`, `[n, l, i, j, k]` in 1/mW.

    Returns:
        ρ, `[n, cell, ue]` in mW, float64.

    Raises:
        InputError: A gain is not finite, or the solver does not converge, as on negative gains.
    """
    interference = interference.double()
    check_finite(interference, "the interference")
    powers = interference.new_full(interference.shape[:3], MAX_POWER_MW / interference.shape[2])
    solved, drops = powers.clone(), torch.arange(len(powers), device=powers.device)
    for iteration in range(_MAX_ITERATIONS):
        if iteration >= _PLAIN_ITERATIONS:
            powers = _newton_step(powers, interference)
        harm = torch.einsum("nlijk,njk->nli", interference, 1 / _disturbance(powers, interference))
        previous, powers = powers, _spend_budget(harm)
        settled = ((powers - previous).abs() <= _TOLERANCE * powers).flatten(1).all(1)
        if settled.any():
            solved[drops[settled]] = powers[settled]
            drops, powers, interference = drops[~settled], powers[~settled], interference[~settled]
        if not len(drops):
            return solved
    raise InputError("the power solver did not converge: gains must not be negative")


def _disturbance(powers_mw: Tensor, interference: Tensor) -> Tensor:
    return 1 + torch.einsum("nli,nlijk->njk", powers_mw, interference)


def _newton_step(powers_mw: Tensor, interference: Tensor) -> Tensor:
    """In log ρ, along the budgets that are spent. It is shortened so that Π γ never falls."""
    _, cells, users = powers_mw.shape
    disturbance = _disturbance(powers_mw, interference)
    shares = powers_mw[..., None, None] * interference / disturbance[:, None, None]
    shares = shares.flatten(3).flatten(1, 2)
    # Σ_jk share + λρ, the Hessian's first term, is 1 at the optimum.
    hessian = torch.diag_embed(shares.sum(-1).clamp_min(1)) - shares @ shares.mT
    spent = powers_mw.sum(-1) > MAX_POWER_MW * (1 - _TOLERANCE)
    of_cell = torch.eye(cells).to(powers_mw).repeat_interleave(users, 1)
    budgets = of_cell * (powers_mw * spent[..., None]).flatten(1)[:, None] / MAX_POWER_MW
    free = torch.diag_embed((~spent).to(powers_mw))
    system = torch.cat([torch.cat([hessian, budgets.mT], 2), torch.cat([budgets, free], 2)], 1)
    gradient = torch.nn.functional.pad(1 - shares.sum(-1), (0, cells))
    step = torch.linalg.solve_ex(system, gradient).result[:, : cells * users]
    step = step * (_LONGEST_LOG_STEP / step.abs().amax(1, keepdim=True)).clamp_max(1)

    def log_product(powers: Tensor) -> Tensor:
        return (powers / _disturbance(powers, interference)).log().sum((1, 2))

    best, least = powers_mw, log_product(powers_mw) - _ROUNDING * cells * users
    for halvings in range(_HALVINGS, -1, -1):
        tried = powers_mw * (step / 2**halvings).exp().view_as(powers_mw)
        tried = tried * (MAX_POWER_MW / tried.sum(-1, keepdim=True)).clamp_max(1)
        best = torch.where((log_product(tried) >= least)[:, None, None], tried, best)
    return best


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
