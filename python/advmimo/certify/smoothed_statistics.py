"""From draws of a harm under Gaussian noise to a ceiling on its mean when the input is moved.

Let the reserve U ≥ 0 be the harm's upper limit less the harm, and r the move's L2 norm over σ.

1. By the Neyman-Pearson lemma, an event of probability p keeps at least g(p) = Φ(Φ⁻¹(p) - r)
   after the move. So the moved mean of U is at least ∫ g(P(U > t)) dt, over t > 0.
2. g is convex, so for any q(t) it lies above its tangent at q(t). That makes the integral at least
   a constant plus the mean of W(U), the integral of g'(q(t)) from 0 to U. Pilot draws choose q.
3. On the other draws, let ξ = W(U) - c ≥ -c, with c and λ < 1 / c from the pilot too. They are
   independent, so Π(1 + λξ) has the mean Π(1 + λ E ξ) ≤ exp(λ Σ E ξ). By Markov's inequality,
   Σ E ξ ≥ (Σ log(1 + λξ) + log risk) / λ, except with probability `risk`.

A poor pilot loosens the ceiling, and cannot make it wrong. Step 3 is one statement for all levels
t, and for as many rows as are pooled, so neither needs a union bound.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.special import ndtr, ndtri

# λ c is at most this, so that a draw with no reserve costs a finite amount.
_MOST_STAKE = 0.9


class _Tangents(NamedTuple):
    """W and the constant of step 2. Between the pilot's values, q is constant and W linear."""

    knots: Tensor
    """`[rows, pilot + 1]`: 0, and then the pilot's reserves in order."""
    heights: Tensor
    slopes: Tensor
    """W at each knot, and from there to the next. Past the last, q and the slope are 0."""
    constant: Tensor
    """`[rows]`."""

    @classmethod
    def at(cls, pilot: Tensor, shares: Tensor, shifts: Tensor) -> "_Tangents":
        """`shares` `[pilot]` is q below each of a row's sorted `pilot` reserves."""
        knots = torch.cat([pilot.new_zeros(len(pilot), 1), pilot.sort(1).values], 1)
        quantiles, shifts, widths = ndtri(shares), shifts[:, None], knots.diff(dim=1)
        slopes = (shifts * (quantiles - shifts / 2)).exp()
        constant = (widths * (ndtr(quantiles - shifts) - slopes * shares)).sum(1)
        heights = torch.cat([knots[:, :1], (widths * slopes).cumsum(1)], 1)
        return cls(knots, heights, torch.cat([slopes, knots[:, :1]], 1), constant)

    def __call__(self, reserves: Tensor) -> Tensor:
        piece = torch.searchsorted(self.knots, reserves.contiguous(), right=True) - 1
        knots, heights, slopes = (each.gather(1, piece) for each in self[:3])
        return heights + slopes * (reserves - knots)


def least_reserve(
    reserves: Tensor, shifts: Tensor, risk: float, pilot_share: float, pooled: bool
) -> Tensor:
    """What no move can take the mean reserve below: `[rows]`, or if `pooled` `[1]` for their mean.

    Args:
        reserves: Float64 `[rows, draws]`, none negative, from independent draws of the noise.
        shifts: Float64 `[rows]`: r, the largest move's L2 norm over the noise's σ.
        risk: The probability with which each number that is returned may be wrong.
        pilot_share: Of the draws, those that choose the tangents.
        pooled: Whether the one statement is about the mean over the rows.
    """
    count = max(round(pilot_share * reserves.shape[1]), 1)
    pilot, others = reserves[:, :count], reserves[:, count:]
    groups, surprise = 1 if pooled else len(reserves), -math.log(risk)
    draws = others.numel() // groups
    tangents = _Tangents.at(pilot, _shares(count, draws, surprise).to(reserves), shifts)

    tried = tangents(pilot)
    centres = tried.mean(1, keepdim=True)
    variance = (tried - centres).square().view(groups, -1).mean(1)
    # Bernstein's stake where the draws vary much, and nearly all that is allowed where they do not.
    scale = (draws * variance / (2 * surprise)).sqrt()
    scale = (scale + centres.view(groups, -1).amax(1) / _MOST_STAKE).clamp_min(1e-300)[:, None]
    gains = ((tangents(others) - centres).view(groups, -1) / scale).log1p().sum(1)
    excess = (gains - surprise) * scale[:, 0] / draws
    least = (tangents.constant + centres[:, 0]).view(groups, -1).mean(1) + excess
    return least.clamp_min(0)


def _shares(pilot: int, draws: int, surprise: float) -> Tensor:
    """q for each rank: the pilot's share, lowered to about what `draws` more can establish."""
    shares = (torch.arange(pilot, 0, -1, dtype=torch.float64) + 0.25) / (pilot + 0.5)
    # The lower end of Wilson's interval, in a form that does not cancel.
    half = surprise / (2 * draws)
    return shares.square() / (shares + half + (half**2 + 2 * half * shares * (1 - shares)).sqrt())
