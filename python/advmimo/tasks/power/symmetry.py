"""Changes to a drop that leave its optimal powers exactly as they were, but for their order.

These are shifts by whole cells on the torus, mirrors in x and in y, and one permutation of the
pilots in all cells: 1,920 of them for L = 4, K = 5. Swapping x with y is not one, because the
arrays all lie along y.
"""

import torch
from torch import Tensor

from advmimo.tasks.power.settings import Settings, System


def cell_order(system: System, cell: int, mirror: tuple[int, int] = (1, 1)) -> Tensor:
    """`[L]`: the cell found at each place once `cell` is moved to place 0; -1 mirrors an axis."""
    along_x, along_y = system.grid
    columns = (cell // along_y + mirror[0] * torch.arange(along_x)) % along_x
    rows = (cell % along_y + mirror[1] * torch.arange(along_y)) % along_y
    return (columns[:, None] * along_y + rows).flatten()


def input_orders(settings: Settings) -> Tensor:
    """`[cell, width]`: cell 0's network serves another cell if it is given `inputs[:, order]`."""
    places = torch.arange(settings.network_width).view(-1, settings.cells, settings.users)
    orders = [cell_order(settings, cell) for cell in range(settings.cells)]
    if settings.takes_fading:
        return torch.stack([places[order][:, order].flatten() for order in orders])
    return torch.stack([places[:, order].flatten() for order in orders])


class Symmetries:
    """Applies a random symmetry to each drop: to its positions, or its gains if `of_fading`."""

    def __init__(self, system: System, of_fading: bool = False) -> None:
        self._of_fading = of_fading
        mirrors = [(x, y) for x in (1, -1) for y in (1, -1)]
        moves = [(cell, mirror) for cell in range(system.cells) for mirror in mirrors]
        self._orders = torch.stack([cell_order(system, *move) for move in moves])
        self._signs = torch.tensor([mirror for _, mirror in moves], dtype=torch.float32)

    def __call__(
        self, inputs: Tensor, powers_mw: Tensor, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """Inputs `[n, width]` and powers `[n, L, K]` to the same for the changed drops."""
        return self.with_order(inputs, powers_mw, generator)[:2]

    def with_order(
        self, inputs: Tensor, powers_mw: Tensor, generator: torch.Generator
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The same, and the user `[n, L K]` that has come to each place."""
        count, cells, users = powers_mw.shape
        device = inputs.device
        self._orders, self._signs = self._orders.to(device), self._signs.to(device)
        moves = torch.randint(len(self._orders), (count,), generator=generator, device=device)
        draws = torch.rand(count, 1, users, generator=generator, device=device, dtype=torch.float32)
        pilots = draws.argsort(-1)
        stations = self._orders.index_select(0, moves)[..., None]
        order = (stations * users + pilots).flatten(1)
        by_user = inputs.unflatten(1, (-1, cells * users))
        moved = by_user.gather(2, order[:, None].expand_as(by_user))
        if self._of_fading:
            moved = moved.gather(1, stations.expand_as(moved))
        else:
            moved *= self._signs.index_select(0, moves)[..., None]
        powers = powers_mw.flatten(1).gather(1, order).view_as(powers_mw)
        return moved.flatten(1), powers, order
