"""What a network is trained on."""

from typing import NamedTuple

import torch
from torch import Tensor


class Records(NamedTuple):
    """Training examples: inputs and their targets, with a record along the first axis of each."""

    inputs: Tensor
    """`[n, ...]`, in the network's input units."""
    targets: Tensor
    """`[n, ...]`: what the loss compares the outputs with, such as values or class numbers."""

    def select(self, rows: Tensor | slice) -> "Records":
        """Takes some of the records.

        Args:
            rows: Their indices `[m]`, a mask `[n]`, or a slice.

        Returns:
            Those records, with each input beside its target.
        """
        return Records(self.inputs[rows], self.targets[rows])

    def to(self, device: torch.device) -> "Records":
        """Puts the records on a device.

        Args:
            device: A torch device.

        Returns:
            The same records, copied if they were elsewhere.
        """
        return Records(self.inputs.to(device), self.targets.to(device))
