"""Layers of advmimo's own."""

import torch
from torch import Tensor, nn

from advmimo.errors import check_count, check_positive


class SumLimit(nn.Module):
    """Makes the first `count` outputs not negative, and scales them down to sum to `total`.

    A further output is taken to be their sum, and is worked out again. NaN becomes 0.
    """

    def __init__(self, count: int, total: float) -> None:
        super().__init__()
        check_count("count", count)
        check_positive("total", total)
        self.count, self.total = count, total

    def forward(self, outputs: Tensor) -> Tensor:
        values = outputs[..., : self.count].nan_to_num(0).clamp_min(0).double()
        # The margin keeps the rounded sum within the total, in whatever order it is added up.
        limit = self.total * (1 - (self.count + 1) * torch.finfo(outputs.dtype).eps)
        factor = limit / values.sum(-1, keepdim=True).clamp_min(limit)
        values = (values * factor).to(outputs.dtype)
        if outputs.shape[-1] == self.count:
            return values
        return torch.cat([values, values.sum(-1, keepdim=True)], -1)

    def extra_repr(self) -> str:
        return f"count={self.count}, total={self.total}"


class Affine(nn.Module):
    """(x - centre) · scale + shift, feature by feature: a fixed normalisation of any kind."""

    centre: Tensor
    scale: Tensor
    shift: Tensor

    def __init__(self, width: int | tuple[int, ...]) -> None:
        """A `width` of 1 serves any number of features, and a shape is broadcast to a row's."""
        super().__init__()
        self.width = width
        for name, value in (("centre", 0.0), ("scale", 1.0), ("shift", 0.0)):
            self.register_buffer(name, torch.empty(width).fill_(value))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.centre) * self.scale + self.shift
