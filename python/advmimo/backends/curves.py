"""Activations as the bounds' kernels take them: a closed form, or a table (csrc/cpu/bound/curve.h).

A table is made from what the op states for its bound, so a new activation needs nothing here.
"""

import functools
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from advmimo.graph.ops.activations import ELU, Abs, Identity, LeakyReLU, ReLU
from advmimo.graph.ops.base import Unsupported
from advmimo.graph.relaxation import Relaxation
from advmimo.graph.rounding import LARGEST, ROUNDOFF, SMALLEST

_MOST_HALVINGS = 32
_MOST_CELLS = 2**16
# A change of slope below this is taken for float64's noise, and allowed for as `slope_defect`.
_SLOPE_NOISE = 1e-8


class _Kind(IntEnum):
    IDENTITY = 0
    KINKED = 1
    ELU = 2
    TABLE = 3


class Curve(NamedTuple):
    fields: tuple[float, ...]
    """For `read_curve`."""
    arrays: tuple[Tensor, ...] = ()
    """What the fields point to, which must outlive their use."""


@functools.lru_cache(maxsize=32)
def curve_of(activation: Relaxation) -> Curve:
    """Or `Unsupported`, for one that is not finite around 0."""
    if type(activation) is Identity:
        return Curve((_Kind.IDENTITY, 0.0, 0.0, 0.0))
    if type(activation) is ReLU:
        return _closed_form(activation, _Kind.KINKED, 0.0)
    if type(activation) is Abs:
        return _closed_form(activation, _Kind.KINKED, -1.0)
    if type(activation) is LeakyReLU and SMALLEST <= abs(activation.negative_slope) <= LARGEST:
        return _closed_form(activation, _Kind.KINKED, activation.negative_slope)
    if type(activation) is ELU and 2.0**-20 <= activation.alpha <= 2.0**20:
        return _closed_form(activation, _Kind.ELU, activation.alpha)
    return _table(activation)


def _closed_form(activation: Relaxation, kind: _Kind, parameter: float) -> Curve:
    """The rounding error of each of these is a line in the interval's low end."""
    lows = torch.tensor([0.0, -1.0], dtype=torch.float64)
    at_zero, at_one = activation.rounding_error(lows, torch.zeros_like(lows)).tolist()
    return Curve((kind, parameter, at_zero, at_one - at_zero))


def _table(activation: Relaxation) -> Curve:
    points = _first_points(activation)
    values, slopes, deviation = _polyline(activation, points)
    for _ in range(_MOST_HALVINGS):
        # About float32's own spacing near 0, and coarser far out.
        allowed = ROUNDOFF * (1 + values[1:].abs()) * (points[1:] / 16).square().clamp_min(1)
        middles = ((points[:-1] + points[1:]) / 2)[deviation > allowed]
        if not 0 < len(middles) <= _MOST_CELLS - len(slopes):
            break
        points = torch.cat([points, middles]).unique()
        values, slopes, deviation = _polyline(activation, points)
    rounding = activation.rounding_error(points[:-1], points[1:])
    zero = int((points < 0).sum())
    starts, signs, rising, defect = _pieces(slopes)
    errors = (_rising_from(zero, deviation), _rising_from(zero, rounding))
    arrays = (points, values, *errors, starts, signs, rising)
    pointers = (array.data_ptr() for array in arrays)
    return Curve((_Kind.TABLE, 0.0, 0.0, 0.0, *pointers, len(slopes), len(signs), defect), arrays)


def _first_points(activation: Relaxation) -> Tensor:
    """0 and the powers of 2 on each side, as far as the activation stays in range."""
    powers = 2.0 ** torch.arange(-4, 101, dtype=torch.float64)
    sides = [powers.new_zeros(1)]
    for side in (-powers, powers):
        in_range = (activation.forward(side).abs() <= LARGEST).cummin(0).values
        sides.append(side[in_range])
    if not all(map(len, sides)) or not activation.forward(sides[0]).isfinite():
        raise Unsupported(f"the kernel has no table for {type(activation).__name__}")
    return torch.cat(sides).sort().values


def _polyline(activation: Relaxation, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Its values; and for each cell its slope, and how far the activation can be from it."""
    values = activation.forward(points)
    slopes = values.diff() / points.diff()
    least, most = activation.intercepts(points[:-1], points[1:], slopes)
    own = values[:-1] - slopes * points[:-1]
    sizes = values[:-1].abs() + values[1:].abs() + slopes.abs() * (points[1:].abs() + points.diff())
    return values, slopes, torch.maximum(most - own, own - least) + 2.0**-48 * sizes


def _rising_from(start: int, errors: Tensor) -> Tensor:
    """At least `errors`, and never falling on the way out from the cell `start`."""
    errors = errors.nan_to_num(torch.inf, torch.inf)
    below = errors[: start + 1].flip(0).cummax(0).values.flip(0)
    return torch.cat([below[:-1], errors[start:].cummax(0).values])


def _pieces(slopes: Tensor) -> tuple[Tensor, Tensor, Tensor, float]:
    """The runs of cells in which the slope only rises or falls, as `CurveTable` has them."""
    changes = slopes.diff()
    bends = (changes.abs() > _SLOPE_NOISE).nonzero()[:, 0]
    signs, counts = changes[bends].sign().unique_consecutive(return_counts=True)
    signs = signs if len(signs) else slopes.new_ones(1)
    starts = [0, *bends[counts.cumsum(0)[:-1]].tolist(), len(slopes)]
    runs = [sign * slopes[a:b] for sign, (a, b) in zip(signs, pairwise(starts), strict=True)]
    rising = torch.cat([run.cummax(0).values for run in runs])
    return torch.tensor(starts), signs, rising, float((rising - torch.cat(runs)).max())
