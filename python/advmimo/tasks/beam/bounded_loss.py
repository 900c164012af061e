"""What certified training minimises, of all the scores that a bound allows."""

import torch
from torch import Tensor
from torch.nn import functional as F

from advmimo.training.enclosure import OutputBounds, compressed

_SHARPNESS = 10.0
_WEIGHT = 0.003


def bounded_loss(bounds: OutputBounds, targets: Tensor) -> Tensor:
    """`[rows]`: grows as a beam can pass the best one, and the more the weaker that beam is.

    The proven rate is that of the weakest beam which could be chosen, so the scores themselves may
    be far off, and a good rival does no harm. `targets` are `[n, bs, beam]`.
    """
    best, chosen = targets.max(-1, keepdim=True)
    odds = _SHARPNESS * bounds.most_leads(chosen) + (best - targets).log()
    # The 0 keeps a base station that is not heard, whose beams are all alike, finite.
    return _WEIGHT * compressed(torch.logsumexp(F.pad(odds, (1, 0)), -1)).mean(1)
