"""How both tasks train."""

from collections.abc import Callable

from advmimo.errors import InputError
from advmimo.objectives import Margin, SquaredError
from advmimo.tasks.protocol import Training
from advmimo.tasks.supervised.dataset import Dataset
from advmimo.tasks.supervised.settings import DataSettings


def training_for(settings: DataSettings, data: Callable[[], Dataset], classifies: bool) -> Training:
    """`data` opens the files."""

    def refuse(*_: object) -> None:
        raise InputError("this task has no network of its own; give --model")

    return Training(
        records=refuse,  # type: ignore[arg-type]
        recipe=refuse,  # type: ignore[arg-type]
        new_network=refuse,  # type: ignore[arg-type]
        objective=Margin if classifies else SquaredError,
        attack_steps=5,
    )
