"""What an attack is. Anything with this method fits; nothing needs to inherit."""

from typing import Protocol, runtime_checkable

from torch import Tensor

from advmimo.attacks.problem import Models, Objectives
from advmimo.attacks.result import Result


@runtime_checkable
class Attack(Protocol):
    def __call__(self, model: Models, x: Tensor, objective: Objectives, /) -> Result[Tensor]:
        """Searches near each row of `x` for the highest `objective(model(x_adv))`."""
