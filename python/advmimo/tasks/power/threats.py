"""What an attacker of the power task may do: who lies, and which cells hear which lie."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from advmimo.errors import InputError, choose
from advmimo.models.joint import Joint, wrapped
from advmimo.tasks.power.central import by_cell
from advmimo.tasks.power.fading import PathLoss
from advmimo.tasks.power.settings import CELL_WIDTH_M, FADING_UNIT_DB, INPUT_UNIT_M, Settings
from advmimo.threats.threat import Threat
from advmimo.threats.units import Metres, Unit

_AMBIGUOUS = "with --scaling or --statistics a bare number is ambiguous; give a unit, as in 5m"
_EDGE = CELL_WIDTH_M / 2 / INPUT_UNIT_M


@dataclass(frozen=True)
class _Distance(Metres):
    takes_fading: bool = False

    def to_input_units(self, amount: float, unit: str, norm: str) -> float:
        if unit.lower() == "db":
            needed = "--misreported gains" if self.takes_fading else "networks with --inputs fading"
            raise InputError(f"unknown unit {unit!r} for positions; give metres, or {needed}")
        return super().to_input_units(amount, unit, norm)


@dataclass(frozen=True)
class _GainError:
    """By how many dB a reported gain is off; no ratio of powers."""

    def to_input_units(self, amount: float, unit: str, norm: str) -> float:
        if unit.lower() in ("", "m", "cm", "mm", "km"):
            raise InputError(
                "false gains need eps in dB, as in 2dB; for --misreported positions, give every "
                "eps in metres"
            )
        choose("unit", unit, ["dB"])
        return amount / FADING_UNIT_DB

    def physical_eps(self, eps: float, norm: str) -> dict[str, float | None]:
        return {"eps_db": float(f"{eps * FADING_UNIT_DB:.14g}")}


@dataclass(frozen=True, kw_only=True)
class Offset(Threat):
    """The spoofed users all move by one (Δx, Δy), as under a GNSS spoofer."""

    spoofed: tuple[bool, ...]
    """For each user."""
    stay_in_cell: bool = False
    """The offset ends where the first of them reaches the edge of its cell."""
    variable_name: str = field(default="the change in the reported positions", repr=False)

    @property
    def stretch(self) -> float:
        """The variable over the offset. An L2 budget is the whole input's, as in other threats."""
        return math.sqrt(sum(self.spoofed)) if self.norm == "l2" else 1

    def variable(self, x: Tensor) -> Tensor:
        return x.new_zeros(len(x), 2)

    def inputs(self, x: Tensor, variable: Tensor) -> Tensor:
        coordinates = torch.unflatten(x, 1, (2, -1))
        moves = torch.tensor(self.spoofed, device=x.device)
        offset = variable / self.stretch if self.norm == "l2" else variable
        if self.stay_in_cell:
            offset = offset.clamp(*self.within_cells(x))
        return (coordinates + offset[..., None] * moves).flatten(1)

    def within_cells(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The least and the most offset `[n, 2]` that takes no user out of its cell."""
        moves = torch.tensor(self.spoofed, device=x.device)
        least, most = torch.unflatten(x, 1, (2, -1))[..., moves].aminmax(dim=2)
        return (-_EDGE - least).clamp_max(0), (_EDGE - most).clamp_min(0)


@dataclass(frozen=True, kw_only=True)
class GainOffset(Threat):
    """All gains of the spoofed users are off by one number of dB, as if they sent more or less."""

    spoofed: tuple[bool, ...]
    """For each gain."""
    variable_name: str = field(default="the change in the reported gains", repr=False)

    def variable(self, x: Tensor) -> Tensor:
        return x.new_zeros(len(x), 1)

    def inputs(self, x: Tensor, variable: Tensor) -> Tensor:
        offset = variable / math.sqrt(sum(self.spoofed)) if self.norm == "l2" else variable
        return x + offset * torch.tensor(self.spoofed, device=x.device)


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


def false_reports(settings: Settings, aim: str) -> Threat:
    """The threat under which the attacker goes after `aim`.

    SE couples the cells, so their lies are chosen together. A budget is each cell's own, and so
    is its lie, unless that is `shared`.
    """
    kind, users = settings.threat_for(aim), range(settings.cells * settings.users)
    spoofed = [user in settings.spoofed or not settings.spoofed for user in users]
    unit, apart = _unit(settings), aim == "budget" and kind != "shared"
    # The input has every user's x, and then every user's y; or their gain at each base station.
    moving = spoofed * (settings.lie_width // len(users))
    if kind == "offset" and settings.lies_about_gains:
        return GainOffset(spoofed=tuple(moving), per_network=apart, unit=unit)
    if kind == "offset":
        stay = settings.stay_in_cell
        return Offset(spoofed=tuple(spoofed), stay_in_cell=stay, per_network=apart, unit=unit)
    free = moving if settings.spoofed else None
    bounds = (-_EDGE, _EDGE) if settings.stay_in_cell else None
    if kind == "shared" or apart:
        return Threat(free=free, bounds=bounds, per_network=apart, unit=unit)
    cells = settings.cells
    return LieForEachCell(cells=cells, free=free and cells * free, bounds=bounds, unit=unit)


def _unit(settings: Settings) -> Unit:
    if settings.lies_about_gains:
        return _GainError()
    if settings.takes_fading:
        return _Distance(INPUT_UNIT_M, "give eps in metres, as in 5m", takes_fading=True)
    return _Distance(INPUT_UNIT_M, _AMBIGUOUS if settings.has_own_scaling else "")


def told(model: nn.Module, settings: Settings) -> nn.Module:
    """`model`, as it takes what the attacker makes false."""
    if not settings.lies_through_path_loss:
        return model
    device = next(model.parameters(), torch.empty(0)).device
    return wrapped(model, before=PathLoss(settings).to(device))


def listeners(model: nn.Module, settings: Settings) -> list[nn.Module]:
    """Each cell's network, as it takes what the attacker makes false."""
    return [told(network, settings) for network in by_cell(model, settings)]


def hearing(model: nn.Module, threat: Threat, settings: Settings) -> nn.Module:
    """`model`, as it takes the inputs of `threat`."""
    if isinstance(threat, LieForEachCell):
        width = settings.lie_width
        return Joint(
            wrapped(network, before=_Part(cell * width, (cell + 1) * width).eval())
            for cell, network in enumerate(listeners(model, settings))
        )
    return told(by_cell(model, settings) if threat.per_network else model, settings)


def by_listener(x_adv: Tensor, threat: Threat) -> Tensor:
    """An attack's result as `[cell, n, width]`, or as `[n, width]` if all cells hear one lie."""
    if not isinstance(threat, LieForEachCell):
        return x_adv
    return torch.unflatten(x_adv, 1, (threat.cells, -1)).transpose(0, 1).contiguous()
