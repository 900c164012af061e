"""A task of your own: finding a transmitter from its signal strength at a ring of receivers.

From this folder: advmimo attack --task localisation:Localisation --eps 1dB --receivers 8
"""

import math
from dataclasses import dataclass

import torch
from torch import nn

from advmimo.objectives import SquaredError
from advmimo.settings import setting
from advmimo.tasks import SimpleTask
from advmimo.training import Records

DB_A_UNIT = 10.0


@dataclass(frozen=True, kw_only=True)
class Localisation(SimpleTask):
    name = "localisation"
    receivers: int = setting(6, "Receivers on a circle round the square.")

    def draw(self, count, generator):
        """Positions in a square of side 2, and path losses with 0.5 dB of shadowing."""
        positions = 2 * torch.rand(count, 2, generator=generator) - 1
        angles = torch.arange(self.receivers) * math.tau / self.receivers
        distances = torch.cdist(positions, 1.6 * torch.stack([angles.cos(), angles.sin()], 1))
        loss_db = 30 * distances.log10() + 0.5 * torch.randn(distances.shape, generator=generator)
        return Records(loss_db / DB_A_UNIT, positions)

    def new_network(self, generator, private):
        return nn.Sequential(nn.Linear(self.receivers, 64), nn.Tanh(), nn.Linear(64, 2))

    def training_objective(self, targets):
        """Broken once the estimate is a tenth of the square's side off."""
        return SquaredError(targets, threshold=0.2**2 / 2)

    def to_input_units(self, amount, unit, norm):
        return amount / DB_A_UNIT if unit == "dB" else super().to_input_units(amount, unit, norm)

    def physical_eps(self, eps, norm):
        return {"eps_db": eps * DB_A_UNIT}
