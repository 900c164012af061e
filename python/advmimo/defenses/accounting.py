"""From a privacy target to noise, by Opacus' PRV accountant."""

import functools
import math
import warnings
from typing import NamedTuple

import numpy as np

from advmimo.errors import InputError

_LEAST_NOISE, _MOST_NOISE = 0.3, 1e4
# What the accountant adds to ε, for its own error.
_ACCOUNTANTS_MARGIN = 0.01


class _Trial(NamedTuple):
    noise: float
    spent: float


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
    """The noise multiplier that spends `epsilon` or up to 1% less, and what it spends.

    An estimate says where to look, since the accountant is slow. Only the accountant decides.
    """
    aim = 0.995 * epsilon
    noise = _estimated_noise(aim - _ACCOUNTANTS_MARGIN, delta, sample_rate, steps)
    enough: _Trial | None = None
    too_little: _Trial | None = None
    boldness = 1
    while True:
        trial = _Trial(noise, epsilon_spent(noise, sample_rate, steps, delta))
        if trial.spent <= epsilon:
            enough = trial
            if trial.spent >= 0.99 * epsilon or noise == _LEAST_NOISE:
                return trial
        elif noise == _MOST_NOISE:
            raise InputError(
                f"a privacy ε of {epsilon:g} is too small to reach; the least is {trial.spent:.2g}"
            )
        else:
            too_little = trial
        if enough is None or too_little is None:
            noise, boldness = _beyond(trial, aim, boldness), min(2 * boldness, 32)
        elif enough.noise <= 1.002 * too_little.noise:
            return enough
        else:
            noise = _between(too_little, enough, aim)


def _beyond(trial: _Trial, aim: float, boldness: int) -> float:
    """Downwards by short steps, because the accountant's time and memory grow fast there."""
    factor = min(trial.spent / aim, 8) ** boldness
    factor = min(max(factor, 1 / (8 if trial.noise > 40 else 1.5)), 8)
    return min(max(trial.noise * factor, _LEAST_NOISE), _MOST_NOISE)


def _between(too_little: _Trial, enough: _Trial, aim: float) -> float:
    """log ε is nearly straight in log noise. The limits keep the bracket shrinking."""
    share = math.log(too_little.spent / aim) / math.log(too_little.spent / max(enough.spent, 1e-9))
    ratio = enough.noise / too_little.noise
    return too_little.noise * math.pow(ratio, min(max(share, 0.05), 0.95))


def _estimated_noise(epsilon: float, delta: float, sample_rate: float, steps: int) -> float:
    from scipy.optimize import brentq

    def excess(log_noise: float) -> float:
        found = _estimated_log_delta(epsilon, math.exp(log_noise), sample_rate, steps)
        return found - math.log(delta)

    least, most = math.log(_LEAST_NOISE), math.log(_MOST_NOISE)
    if epsilon <= 0 or excess(most) >= 0:
        return _MOST_NOISE
    return _LEAST_NOISE if excess(least) <= 0 else math.exp(brentq(excess, least, most, xtol=1e-4))


def _estimated_log_delta(epsilon: float, noise: float, sample_rate: float, steps: int) -> float:
    """By the saddle point of the summed privacy loss's Laplace transform. It is no bound."""
    from scipy.optimize import minimize_scalar

    # A step's output, in deviations of its noise, with a weight for how likely it is.
    outputs = np.linspace(-8, 8 + 1 / noise, 400)
    losses = np.log(1 - sample_rate + sample_rate * np.exp((outputs - 0.5 / noise) / noise))
    log_weights = losses - outputs**2 / 2
    log_weights -= np.logaddexp.reduce(log_weights)

    def log_integrand(log_tilt: float) -> float:
        tilt = math.exp(log_tilt)
        cumulant = np.logaddexp.reduce(log_weights + tilt * losses)
        return float(steps * cumulant - epsilon * tilt - log_tilt - math.log1p(tilt))

    saddle = minimize_scalar(log_integrand, bounds=(-10, 12), method="bounded")
    tilt = math.exp(saddle.x)
    tilted = log_weights + tilt * losses
    variance = np.cov(losses, aweights=np.exp(tilted - tilted.max()), ddof=0)
    curvature = steps * variance + tilt**-2 + (1 + tilt) ** -2
    return float(saddle.fun - math.log(2 * math.pi * curvature) / 2)
