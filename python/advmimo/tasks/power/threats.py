"""What an attacker of the power task may do: who lies, and which cells hear which lie."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from advmimo.models.joint import Joint, members, wrapped
from advmimo.tasks.power.settings import CELL_WIDTH_M, INPUT_UNIT_M, Settings
from advmimo.threats.threat import Threat
from advmimo.threats.units import Metres

_AMBIGUOUS = "with --scaling or --statistics a bare number is ambiguous; give a unit, as in 5m"
_EDGE = CELL_WIDTH_M / 2 / INPUT_UNIT_M


@dataclass(frozen=True, kw_only=True)
class Offset(Threat):
    """The spoofed users all move by one (Δx, Δy), as under a GNSS spoofer."""

    spoofed: tuple[bool, ...]
    """For each user."""
    stay_in_cell: bool = False
    """The offset ends where the first of them reaches the edge of its cell."""
    variable_name: str = field(default="the change in the reported positions", repr=False)

    def variable(self, x: Tensor) -> Tensor:
        return x.new_zeros(len(x), 2)

    def inputs(self, x: Tensor, variable: Tensor) -> Tensor:
        coordinates = torch.unflatten(x, 1, (2, -1))
        moves = torch.tensor(self.spoofed, device=x.device)
        # An L2 budget is that of the whole input, as under the other threats.
        offset = variable / math.sqrt(sum(self.spoofed)) if self.norm == "l2" else variable
        if self.stay_in_cell:
            least, most = coordinates[..., moves].aminmax(dim=2)
            offset = offset.clamp((-_EDGE - least).clamp_max(0), (_EDGE - most).clamp_min(0))
        return (coordinates + offset[..., None] * moves).flatten(1)


@dataclass(frozen=True, kw_only=True)
class LieForEachCell(Threat):
    """Lies that are chosen together. A row holds them end to end, for `hearing` to take apart."""

    cells: int
    variable_name: str = field(default="the lie to each cell", repr=False)

    def variable(self, x: Tensor) -> Tensor:
        return x.repeat(1, self.cells)

    def inputs(self, x: Tensor, variable: Tensor) -> Tensor:
        if self.norm == "linf" or not (eps := self.largest_eps):
            return variable
        # Each lie has a ball of its own. The search's one ball is widened to hold them all.
        moves = (variable.unflatten(1, (self.cells, -1)) - x[:, None]) * math.sqrt(self.cells)
        lies: Tensor = x[:, None] + moves * (eps / moves.norm(dim=2, keepdim=True).clamp_min(eps))
        return (lies if self.bounds is None else lies.clamp(-_EDGE, _EDGE)).flatten(1)


class _Part(nn.Module):
    def __init__(self, start: int, stop: int) -> None:
        super().__init__()
        self.start, self.stop = start, stop

    def forward(self, lies: Tensor) -> Tensor:
        return lies[:, self.start : self.stop]


def false_positions(settings: Settings, aim: str) -> Threat:
    """The threat under which the attacker goes after `aim`.

    SE couples the cells, so their lies are chosen together. A budget is each cell's own, and so
    is its lie, unless that is `shared`.
    """
    kind, users = settings.threat_for(aim), range(settings.cells * settings.users)
    spoofed = [user in settings.spoofed or not settings.spoofed for user in users]
    unit = Metres(INPUT_UNIT_M, _AMBIGUOUS if settings.has_own_scaling else "")
    apart = aim == "budget" and kind != "shared"
    if kind == "offset":
        stay = settings.stay_in_cell
        return Offset(spoofed=tuple(spoofed), stay_in_cell=stay, per_network=apart, unit=unit)
    # The input has every user's x, and then every user's y.
    free = 2 * spoofed if settings.spoofed else None
    bounds = (-_EDGE, _EDGE) if settings.stay_in_cell else None
    if kind == "shared" or apart:
        return Threat(free=free, bounds=bounds, per_network=apart, unit=unit)
    cells = settings.cells
    return LieForEachCell(cells=cells, free=free and cells * free, bounds=bounds, unit=unit)


def hearing(model: nn.Module, threat: Threat, width: int) -> nn.Module:
    """`model`, whose networks take `width` inputs, as it takes the inputs of `threat`."""
    if not isinstance(threat, LieForEachCell):
        return model
    return Joint(
        wrapped(network, before=_Part(cell * width, (cell + 1) * width).eval())
        for cell, network in enumerate(members(model))
    )


def by_listener(x_adv: Tensor, threat: Threat) -> Tensor:
    """An attack's result as `[cell, n, 2 L K]`, or as `[n, 2 L K]` if all cells hear one lie."""
    if not isinstance(threat, LieForEachCell):
        return x_adv
    return torch.unflatten(x_adv, 1, (threat.cells, -1)).transpose(0, 1).contiguous()
