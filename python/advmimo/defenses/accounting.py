"""From a privacy target to noise, by Opacus' PRV accountant."""

import functools
import math
import warnings

from advmimo.errors import InputError

_LEAST_NOISE, _MOST_NOISE = 0.3, 1e4


def epsilon_spent(noise_multiplier: float, sample_rate: float, steps: int, delta: float) -> float:
    """An upper bound on ε after `steps` of the Poisson-subsampled Gaussian mechanism."""
    from opacus.accountants import PRVAccountant  # slow to import, and only needed here

    accountant = PRVAccountant()
    accountant.history = [(noise_multiplier, sample_rate, steps)]
    with warnings.catch_warnings():
        # About the RDP bound that only sizes its grid, and about log(0) at a sample rate of 1.
        warnings.filterwarnings("ignore", "Optimal order is the|divide by zero")
        return max(float(accountant.get_epsilon(delta)), 0.0)


@functools.cache
def calibrate(epsilon: float, delta: float, sample_rate: float, steps: int) -> tuple[float, float]:
    """The noise multiplier that spends `epsilon` or up to 1% less, and what it spends."""

    def spent(noise: float) -> float:
        return epsilon_spent(noise, sample_rate, steps, delta)

    # From above, because the accountant's time and memory grow fast as the noise falls.
    high, high_spent = _MOST_NOISE, spent(_MOST_NOISE)
    if high_spent > epsilon:
        raise InputError(
            f"a privacy ε of {epsilon:g} is too small to reach; the least is {high_spent:.2g}"
        )
    low = low_spent = None
    while high_spent < 0.99 * epsilon and high > 1.002 * (low or _LEAST_NOISE):
        if low is None or low_spent is None:
            noise = max(high / (8 if high > 40 else 1.5), _LEAST_NOISE)
        else:
            # log ε is nearly straight in log noise. The limits keep the bracket shrinking.
            share = math.log(low_spent / (0.995 * epsilon)) / math.log(
                low_spent / max(high_spent, 1e-9)
            )
            noise = low * (high / low) ** min(max(share, 0.05), 0.95)
        if (noise_spent := spent(noise)) <= epsilon:
            high, high_spent = noise, noise_spent
        else:
            low, low_spent = noise, noise_spent
    return high, high_spent
