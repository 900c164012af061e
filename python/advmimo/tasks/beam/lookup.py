"""What a position network is set beside: the best beams of the nearest training user."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from advmimo.tasks.beam.scores import gain_of
from advmimo.tasks.beam.users import SplitUsers

_POINTS_AN_AXIS = 9


@dataclass(frozen=True)
class Lookup:
    nearest: Callable[[Tensor], Tensor]
    """From positions `[n, axis]` to their places among the training users."""
    best_beams: Tensor
    """Those users', `[user, bs]`."""

    @classmethod
    def of(cls, users: SplitUsers) -> Self:
        from scipy.spatial import KDTree  # slow to import

        tree = KDTree(users.inputs[users.train].numpy())
        return cls(
            lambda x: torch.from_numpy(tree.query(x.numpy(force=True))[1]),
            users.train_targets.argmax(-1),
        )

    def beams(self, x: Tensor) -> Tensor:
        """`[n, bs]`, for positions `[n, axis]` in metres."""
        return self.best_beams[self.nearest(x)].to(x.device)

    def worst_beams(self, x: Tensor, gains: Tensor, eps: float, norm: str) -> Tensor:
        """Those with the least of `gains` `[n, bs, beam]`, on a grid of errors within `eps`."""
        steps = torch.linspace(-1, 1, _POINTS_AN_AXIS, device=x.device)
        errors = torch.cartesian_prod(*[steps] * x.shape[1])
        if norm == "l2":
            errors /= errors.norm(dim=1, keepdim=True).clamp_min(1)
        tried = torch.stack([self.beams(x + eps * error) for error in errors])
        weakest = torch.stack([gain_of(gains, beams) for beams in tried]).argmin(0)
        return tried[weakest, torch.arange(len(x), device=x.device)]
