"""Samples that lie about a level other than 0, as CsiNet's lie about 0.5."""

import math
import warnings

import torch
from torch import Tensor

from advmimo.errors import InputWarning

# Magnitudes and images stay below it, and their zero is 0.
_SHARE_OF_POWER = 0.9


def warn_of_level(rows: Tensor, name: str, option: str) -> None:
    """If their mean holds nearly all of the power of `rows`, which dB are set against."""
    if rows.is_complex():
        return
    variance, mean = map(float, torch.var_mean(rows.double(), correction=0))
    if not variance or mean**2 < _SHARE_OF_POWER * (mean**2 + variance):
        return
    level = round(mean, -math.floor(math.log10(variance) / 2))
    warnings.warn(
        f"the {name} lie about {level:g}, which adds {10 * math.log10(1 + mean**2 / variance):.0f}"
        f" dB to the power that figures in dB are set against. If that level means no signal, "
        f"give {option} {level:g}; if not, {option} 0.",
        InputWarning,
        stacklevel=1,
    )
