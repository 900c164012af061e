"""The attacker of the power task, as adversarial training meets it."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from advmimo.models.joint import Joint, Separate
from advmimo.tasks.power.aims import objective_of
from advmimo.tasks.power.gains import Gains
from advmimo.tasks.power.networks import for_every_cell, with_sum
from advmimo.tasks.power.settings import Settings
from advmimo.tasks.power.symmetry import Symmetries, input_orders
from advmimo.tasks.power.threats import by_listener, false_positions, hearing
from advmimo.training import Attacker, Encounter, Records
from advmimo.training.attacker import Data


def meets_whole_drops(settings: Settings) -> bool:
    """Whether an attack on one cell's network alone would be another attack.

    It would where the cells are attacked together, and where only some users lie: each cell's
    network finds those at other places of its input.
    """
    return bool(settings.spoofed) or not false_positions(settings, settings.aim).per_network


@dataclass(frozen=True)
class WholeDrops:
    """Attacks all cells of a drop, as a test does. One network for all learns from a random one."""

    settings: Settings
    symmetries: Symmetries
    is_separate: bool
    """Each cell has a network of its own in training."""

    def attacker(self, gains: Gains | None) -> Attacker:
        """`gains` has a row for each training record."""
        threat = false_positions(self.settings, self.settings.aim)
        data = tuple(part.float().cpu() for part in gains or ())
        return Attacker(threat=threat, data=data, augment=self._augment, meet=self._meet)

    def _augment(
        self, batch: Records, gains: Data, generator: torch.Generator
    ) -> tuple[Records, Data]:
        inputs, powers, order = self.symmetries.with_order(*batch, generator)
        rows = torch.arange(len(inputs), device=inputs.device)
        cells = torch.randint(powers.shape[1], rows.shape, generator=generator, device=rows.device)
        targets = with_sum(powers if self.is_separate else powers[rows, cells])
        moved = _reordered(Gains(*gains), order) if gains else ()
        return Records(self._heard(inputs, cells), targets), (inputs, cells, *moved)

    def _meet(self, network: nn.Module, batch: Records, data: Data) -> Encounter:
        settings, (inputs, cells, *gains) = self.settings, data
        model = Joint(network) if type(network) is Separate else for_every_cell(network, settings)
        objective = objective_of(settings.aim, settings, Gains(*gains) if gains else None)
        threat = false_positions(settings, settings.aim)
        return Encounter(
            hearing(model, threat, settings.input_width),
            inputs,
            objective,
            lambda x: self._heard(by_listener(x, threat), cells),
        )

    def _heard(self, lies: Tensor, cells: Tensor) -> Tensor:
        """The inputs of the network in training, from `[n, 2 L K]` or that for each cell."""
        each = lies.expand(self.settings.cells, -1, -1).transpose(0, 1)
        if self.is_separate:
            return each.contiguous()
        own = each[torch.arange(len(each), device=each.device), cells]
        return own.gather(1, input_orders(self.settings).to(cells.device)[cells])


def _reordered(gains: Gains, order: Tensor) -> Gains:
    """With user `order[drop, place]` at each place."""
    signal, interference = gains
    rows = torch.arange(len(order), device=order.device)[:, None, None]
    pairs = interference.flatten(3).flatten(1, 2)[rows, order[:, :, None], order[:, None]]
    return Gains(signal.flatten(1).gather(1, order).view_as(signal), pairs.view_as(interference))
