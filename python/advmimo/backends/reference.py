"""The step of the gradient-sign attacks in plain torch: the kernels' twin, and the fallback."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from advmimo.backends.search import Search, usable_step
from advmimo.objectives import is_broken
from advmimo.threats.region import Operand, Region


class Limits(NamedTuple):
    """A search's box `[n, d]`, and the size of a step within it."""

    low: Tensor
    high: Tensor
    step_size: Operand


def limits(search: Search) -> Limits:
    region, size = search.region, search.step_size
    low, high = region.box(region.centre.dtype)
    return Limits(low, high, size if region.norm == "l2" else usable_step(size, low, high))


class Projector:
    """Steps and projections that keep to a region, under either norm."""

    def __init__(self, region: Region, box: Limits | None = None) -> None:
        self._x, self._eps, self._is_ball = region.centre, region.eps, region.norm == "l2"
        self.low, self.high = box[:2] if box else region.box(region.centre.dtype)
        # Clamping to the ball's box first, as the whole-loop kernel does, bends a step that is
        # near an axis. A threat's own variable has few axes, and never meets that kernel.
        self._bounds = None if region.is_plain else (region.low, region.high)

    def direction(self, gradient: Tensor) -> Tensor:
        """Float64: of steepest ascent, with norm 1; 0 where the gradient is 0 or NaN."""
        if not self._is_ball:
            return gradient.sign().nan_to_num(0).double()
        scaled: Tensor = gradient.double() * self._eps
        # First to a size whose squares neither vanish nor overflow.
        scaled = scaled / scaled.abs().amax(-1, keepdim=True)
        norm: Tensor = scaled.norm(dim=-1, keepdim=True)
        return (scaled / norm).nan_to_num(0)

    def confine(self, points: Tensor) -> Tensor:
        """Within the region, in float64, where steps too short for the dtype of x can add up."""
        if not self._is_ball:
            return points.double().clamp(self.low, self.high)
        return self._x + self._offset_in_ball(points)

    def project(self, points: Tensor) -> Tensor:
        """Within the region, in the dtype of x."""
        if not self._is_ball:
            return points.to(self._x).clamp(self.low, self.high)
        moved = self._offset_in_ball(points)
        # Rounded toward x, so that the norm holds when it is computed in float64.
        rounded = (self._x + moved).to(self._x)
        too_far = (rounded.double() - self._x).abs() > moved.abs()
        # A bound far smaller than x is lost in the offset from it.
        return torch.where(too_far, rounded.nextafter(self._x), rounded).clamp(self.low, self.high)

    def _offset_in_ball(self, points: Tensor) -> Tensor:
        if self._bounds is None:
            moved = points.double().clamp(self.low, self.high) - self._x
        else:
            within = points.double().clamp_min(self._bounds[0]).clamp_max(self._bounds[1])
            moved = (within - self._x).where(self.low < self.high, 0)
        size = (moved / self._eps).nan_to_num(0).norm(dim=-1, keepdim=True)
        return torch.where(size > 1, moved / size * (1 - 1e-12), moved)


@dataclass
class Iterate:
    """The rows being attacked. Tensors are `[rows, d]`, contiguous and of one dtype."""

    x: Tensor
    low: Tensor
    high: Tensor
    step_size: Operand
    momentum: Tensor | None
    decay: float
    threshold: float
    early_stop: bool
    unrounded: Tensor | None = None
    """Under L2, x in float64."""

    def select(self, rows: Tensor) -> "Iterate":
        fields = {
            name: value[rows] if isinstance(value, Tensor) and len(value) == len(self.x) else value
            for name, value in vars(self).items()
        }
        return Iterate(**fields)  # type: ignore[arg-type]


def sign_step(
    iterate: Iterate, value: Tensor, gradient: Tensor | None, ball: Projector | None = None
) -> Tensor:
    """Steps in place, and counts the rows that `value` `[rows]` shows broken before the step.

    With `ball`, the step is that of the L2 norm.
    """
    broken = is_broken(value, iterate.threshold)
    if gradient is None:
        return broken.sum()
    direction = gradient
    frozen = (broken & iterate.early_stop)[:, None]
    if iterate.momentum is not None:
        norm = gradient.abs().sum(1, keepdim=True)
        unit = torch.where((norm > 0) & norm.isfinite(), gradient / norm, 0)
        direction = iterate.decay * iterate.momentum + unit
        torch.where(frozen, iterate.momentum, direction, out=iterate.momentum)
    if ball is not None:
        assert iterate.unrounded is not None
        moved = ball.confine(iterate.unrounded + ball.direction(direction) * iterate.step_size)
        iterate.unrounded.copy_(torch.where(frozen, iterate.unrounded, moved))
        iterate.x.copy_(torch.where(frozen, iterate.x, ball.project(moved)))
        return broken.sum()
    direction = direction.sign().nan_to_num_(0).masked_fill_(frozen, 0)
    iterate.x.add_(direction * iterate.step_size).clamp_(iterate.low, iterate.high)
    return broken.sum()
