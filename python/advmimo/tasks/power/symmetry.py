"""Changes to a drop that leave its optimal powers exactly as they were, but for their order.

These are shifts by whole cells on the torus, mirrors in x and in y, and one permutation of the
pilots in all cells: 1,920 of them for L = 4, K = 5. Swapping x with y is not one, because the
arrays all lie along y.
"""

import torch
from torch import Tensor

from advmimo.tasks.power.settings import System


def cell_order(system: System, cell: int, mirror: tuple[int, int] = (1, 1)) -> Tensor:
    """`[L]`: the cell found at each place once `cell` is moved to place 0; -1 mirrors an axis."""
    along_x, along_y = system.grid
    columns = (cell // along_y + mirror[0] * torch.arange(along_x)) % along_x
    rows = (cell % along_y + mirror[1] * torch.arange(along_y)) % along_y
    return (columns[:, None] * along_y + rows).flatten()


def input_orders(system: System) -> Tensor:
    """`[cell, 2 L K]`: cell 0's network serves another cell if it is given `inputs[:, order]`."""
    places = torch.arange(system.input_width).view(2, system.cells, system.users)
    return torch.stack([places[:, cell_order(system, at)].flatten() for at in range(system.cells)])


class Symmetries:
    """Applies a random symmetry to each drop of a batch."""

    def __init__(self, system: System) -> None:
        mirrors = [(x, y) for x in (1, -1) for y in (1, -1)]
        moves = [(cell, mirror) for cell in range(system.cells) for mirror in mirrors]
        self._orders = torch.stack([cell_order(system, *move) for move in moves])
        self._signs = torch.tensor([mirror for _, mirror in moves], dtype=torch.float32)

    def __call__(
        self, inputs: Tensor, powers_mw: Tensor, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """Inputs `[n, 2 L K]` and powers `[n, L, K]` to the same for the changed drops."""
        return self.with_order(inputs, powers_mw, generator)[:2]

    def with_order(
        self, inputs: Tensor, powers_mw: Tensor, generator: torch.Generator
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The same, and the user `[n, L K]` that has come to each place."""
        count, _, users = powers_mw.shape
        device = inputs.device
        self._orders, self._signs = self._orders.to(device), self._signs.to(device)
        moves = torch.randint(len(self._orders), (count,), generator=generator, device=device)
        draws = torch.rand(count, 1, users, generator=generator, device=device, dtype=torch.float32)
        pilots = draws.argsort(-1)
        order = (self._orders.index_select(0, moves)[..., None] * users + pilots).flatten(1)
        coordinates = inputs.unflatten(1, (2, -1)).gather(2, order[:, None].expand(-1, 2, -1))
        coordinates *= self._signs.index_select(0, moves)[..., None]
        powers = powers_mw.flatten(1).gather(1, order).view_as(powers_mw)
        return coordinates.flatten(1), powers, order
