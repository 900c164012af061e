"""What to attack where no output can be infeasible."""

from dataclasses import dataclass

from torch import Tensor

from advmimo.tasks.power.gains import Gains
from advmimo.tasks.power.metrics import transmitted
from advmimo.tasks.power.solver import spectral_efficiency


@dataclass(frozen=True)
class LostSpectralEfficiency:
    """Minus the sum SE in bit/s/Hz of a `Joint`'s outputs `[n, cell, ue and more]`.

    `gains` are of the users' true positions, which the attack does not change.
    """

    gains: Gains
    threshold: None = None

    def __call__(self, outputs: Tensor) -> Tensor:
        gains = Gains(*(part.to(outputs) for part in self.gains))
        powers = transmitted(outputs[..., : gains.signal.shape[-1]]).to(outputs)
        return -spectral_efficiency(powers, gains).sum((1, 2))

    def select(self, rows: Tensor | slice) -> "LostSpectralEfficiency":
        return LostSpectralEfficiency(Gains(*(part[rows] for part in self.gains)))
