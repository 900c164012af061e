"""What an attack is. Anything with this method fits; nothing needs to inherit."""

from typing import Protocol, runtime_checkable

from torch import Tensor

from advmimo.attacks.problem import Models, Objectives
from advmimo.attacks.result import Result


@runtime_checkable
class Attack(Protocol):
    """Any callable that takes a model, its inputs and an objective, and gives a `Result`.

    The classes of `advmimo.attacks` are such callables, and yours need not inherit from anything.
    An attack holds its own budget.
    """

    def __call__(self, model: Models, x: Tensor, objective: Objectives, /) -> Result[Tensor]:
        """Searches near each row of `x` for the highest `objective(model(x_adv))`.

        Args:
            model: A module, a function of a batch, or a list of them.
            x: The clean inputs `[n, ...]`.
            objective: The score to raise, `[n]` from the model's outputs; or one for each model.

        Returns:
            The inputs that were found, with their scores.
        """
