"""Samples that lie about a level other than 0, as CsiNet's do about 0.5, or raw coordinates."""

import math
import warnings

import numpy as np
import torch
from torch import Tensor

from advmimo.errors import InputWarning
from advmimo.tasks.supervised.dataset import Dataset

# Magnitudes and images stay below it, and their zero is 0.
_SHARE_OF_POWER = 0.9
# Of a column's level. In degrees that is a site of some tens of kilometres.
_LEAST_SPREAD = 1e-3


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


@np.errstate(all="ignore")  # A row that is not finite is refused where it is used.
def warn_of_coordinates(data: Dataset) -> None:
    """If a table's column hardly varies beside a level of its own, which no `offset` removes."""
    stored = data.stored[0]
    if data.settings.offset is not None or len(stored.shape) > 2 or stored.dtype.kind not in "fiu":
        return
    rows = stored.take(data.probe.numpy()).reshape(len(data.probe), -1).astype(np.float32)
    levels, spreads = rows.mean(0, np.float64), rows.std(0, np.float64)
    steps = np.spacing(np.abs(rows).max(0))
    # Within ±1 a column has been scaled already; within a few steps, it is a constant.
    is_raw = (abs(levels) > 1) & (np.ptp(rows, axis=0) > 4 * steps)
    for at in np.flatnonzero(is_raw & (spreads < _LEAST_SPREAD * abs(levels)))[:1]:
        title = repr(stored.header[at]) if stored.header and stored.header[at] else at + 1
        warnings.warn(
            f"input {title} varies by only {spreads[at]:.2g} about {levels[at]:.4g}, as raw GPS or "
            "UTM coordinates do. A budget in dB is set against that level, and float32 rounds the "
            f"input and any attack on it to steps of {steps[at]:.2g}. Give it from a nearby "
            "origin, as metres; or --offset 0 to keep it.",
            InputWarning,
            stacklevel=1,
        )
