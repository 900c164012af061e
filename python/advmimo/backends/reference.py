"""The step of the gradient-sign attacks in plain torch: the kernels' twin, and the fallback."""

from dataclasses import dataclass

import torch
from torch import Tensor

from advmimo.backends.search import Operand
from advmimo.objectives import is_broken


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

    def select(self, rows: Tensor) -> "Iterate":
        fields = {
            name: value[rows] if isinstance(value, Tensor) and len(value) == len(self.x) else value
            for name, value in vars(self).items()
        }
        return Iterate(**fields)  # type: ignore[arg-type]


def sign_step(iterate: Iterate, value: Tensor, gradient: Tensor | None) -> Tensor:
    """Steps in place, and counts the rows that `value` `[rows]` shows broken before the step."""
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
    direction = direction.sign().nan_to_num_(0).masked_fill_(frozen, 0)
    iterate.x.add_(direction * iterate.step_size).clamp_(iterate.low, iterate.high)
    return broken.sum()
