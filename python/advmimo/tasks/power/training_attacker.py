"""The attacker of the power task, as adversarial training meets it."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from advmimo.models.joint import Joint, Separate
from advmimo.tasks.power.aims import objective_of
from advmimo.tasks.power.fading import PathLoss, fading_within
from advmimo.tasks.power.gains import Gains
from advmimo.tasks.power.networks import for_every_cell, with_sum
from advmimo.tasks.power.settings import Settings
from advmimo.tasks.power.symmetry import Symmetries, input_orders
from advmimo.tasks.power.threats import by_listener, false_reports, hearing
from advmimo.training import Attacker, Encounter, Records
from advmimo.training.attacker import Data


def meets_whole_drops(settings: Settings) -> bool:
    """Whether an attack on the input of one cell's network alone would be another attack.

    It would where the cells are attacked together, and where only some users lie: each cell's
    network finds those at other places of its input.
    """
    is_alone = false_reports(settings, settings.aim).per_network and not settings.central
    return bool(settings.spoofed) or settings.lies_through_path_loss or not is_alone


@dataclass(frozen=True)
class WholeDrops:
    """Attacks all cells of a drop, as a test does. One network for all learns from a random one."""

    settings: Settings
    is_separate: bool
    """Each cell has a network of its own in training."""

    def attacker(self, gains: Gains | None, positions: Tensor | None = None) -> Attacker:
        """Each has a row for each record; `positions` are needed where they are no input."""
        threat = false_reports(self.settings, self.settings.aim)
        data = tuple(part.float().cpu() for part in gains or ())
        data += () if positions is None else (positions,)
        enclose = self._enclose if self.settings.lies_through_path_loss else None
        return Attacker(
            threat=threat, data=data, augment=self._augment, meet=self._meet, enclose=enclose
        )

    @cached_property
    def _symmetries(self) -> Symmetries:
        return Symmetries(self.settings, of_fading=self.settings.lies_about_gains)

    def _augment(
        self, batch: Records, data: Data, generator: torch.Generator
    ) -> tuple[Records, Data]:
        settings = self.settings
        *gains, truth = data if settings.lies_through_path_loss else (*data, batch.inputs)
        truth, powers, order = self._symmetries.with_order(truth, batch.targets, generator)
        rows = torch.arange(len(truth), device=truth.device)
        cells = torch.randint(powers.shape[1], rows.shape, generator=generator, device=rows.device)
        targets = with_sum(powers if self.is_separate or settings.central else powers[rows, cells])
        moved = _reordered(Gains(*gains), order) if gains else ()
        return Records(self._heard(truth, cells), targets), (truth, cells, *moved)

    def _meet(self, network: nn.Module, batch: Records, data: Data) -> Encounter:
        settings, (truth, cells, *gains) = self.settings, data
        if type(network) is Separate:
            model: nn.Module = Joint(network)
        else:
            model = network if settings.central else for_every_cell(network, settings)
        objective = objective_of(settings.aim, settings, Gains(*gains) if gains else None)
        threat = false_reports(settings, settings.aim)
        return Encounter(
            hearing(model, threat, settings),
            truth,
            objective,
            lambda x: self._heard(by_listener(x, threat), cells),
        )

    def _enclose(self, data: Data, eps: float) -> tuple[Tensor, Tensor]:
        """A box round the gains of every false position, as the certificate has it."""
        settings, (truth, cells, *_) = self.settings, data
        users = range(settings.cells * settings.users)
        free = torch.tensor(2 * [user in (settings.spoofed or users) for user in users])
        least, most = fading_within(truth, eps * free, settings)
        return self._for_network(least, cells), self._for_network(most, cells)

    def _heard(self, lies: Tensor, cells: Tensor) -> Tensor:
        """The inputs of the network in training, from `[n, width]` or that for each cell."""
        settings = self.settings
        if settings.lies_through_path_loss:
            gains = PathLoss(settings).to(lies.device)(lies.flatten(0, -2))
            lies = gains.unflatten(0, lies.shape[:-1])
        return self._for_network(lies, cells)

    def _for_network(self, inputs: Tensor, cells: Tensor) -> Tensor:
        settings = self.settings
        each = inputs.expand(settings.cells, -1, -1).transpose(0, 1)
        if self.is_separate:
            return each.contiguous()
        own = each[torch.arange(len(each), device=each.device), cells]
        if settings.central:
            return own
        return own.gather(1, input_orders(settings).to(cells.device)[cells])


def _reordered(gains: Gains, order: Tensor) -> Gains:
    """With user `order[drop, place]` at each place."""
    signal, interference = gains
    rows = torch.arange(len(order), device=order.device)[:, None, None]
    pairs = interference.flatten(3).flatten(1, 2)[rows, order[:, :, None], order[:, None]]
    return Gains(signal.flatten(1).gather(1, order).view_as(signal), pairs.view_as(interference))
