"""What a network is trained on."""

from typing import NamedTuple

import torch
from torch import Tensor


class Records(NamedTuple):
    """Inputs and targets, with a record along the first axis of each."""

    inputs: Tensor
    targets: Tensor

    def select(self, rows: Tensor | slice) -> "Records":
        return Records(self.inputs[rows], self.targets[rows])

    def to(self, device: torch.device) -> "Records":
        return Records(self.inputs.to(device), self.targets.to(device))
