"""Several networks that see one input."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from advmimo.errors import InputError


class Joint(nn.ModuleList):
    """Networks side by side: `[n, ...]` in, `[n, models, out]` out.

    An attack on it finds one perturbation for all of them. To give each network its own, attack
    `list(joint)`.
    """

    def __init__(self, models: Iterable[nn.Module]) -> None:
        super().__init__(list(models))
        if not len(self):
            raise InputError("Joint needs at least one model")
        self.training = any(model.training for model in self)

    def forward(self, x: Tensor) -> Tensor:
        outputs = [model(x) for model in self]
        if any(output.shape != outputs[0].shape for output in outputs):
            shapes = [list(output.shape) for output in outputs]
            raise InputError(f"the models of a Joint must give outputs of one shape, not {shapes}")
        return torch.stack(outputs, 1)
