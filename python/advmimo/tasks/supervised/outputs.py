"""A user's model on a user's samples."""

import torch
from torch import Tensor, nn

from advmimo.arrays import with_batch_axis
from advmimo.models.fixed_inputs import FixedInputs
from advmimo.models.widths import outputs_on

_NUMBERS_AT_ONCE = 2**17


def outputs_of(model: nn.Module, x: Tensor, fixed: FixedInputs | None = None) -> Tensor:
    """On the CPU. A few rows at a time, since a convolution's values far outweigh its input.

    `fixed` is of the rows of x, and may go on to further rows.
    """
    parts = torch.arange(len(x)).split(max(_NUMBERS_AT_ONCE // x[0].numel(), 2))
    found = ((outputs_on(model, x[at], fixed and fixed.select(at)), at) for at in parts)
    return torch.cat([with_batch_axis(outputs, at) for outputs, at in found])
