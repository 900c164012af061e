"""How much input error breaks a neural network in a radio system, and what a defence costs."""

from typing import TYPE_CHECKING

from advmimo._lazy import lazy_attributes
from advmimo.errors import AdvmimoError, BackendError, InputError

if TYPE_CHECKING:
    from advmimo import (
        attacks,
        backends,
        certify,
        defenses,
        experiments,
        io,
        objectives,
        report,
        tasks,
        training,
    )
    from advmimo.joint import Joint
    from advmimo.protocols import Attack, Defense, Objective, Task

    __version__: str
else:
    __getattr__ = lazy_attributes(
        __name__,
        {
            "joint": ["Joint"],
            "protocols": ["Attack", "Defense", "Objective", "Task"],
            "version": ["__version__"],
        },
    )

__all__ = [
    "AdvmimoError",
    "Attack",
    "BackendError",
    "Defense",
    "InputError",
    "Joint",
    "Objective",
    "Task",
    "attacks",
    "backends",
    "certify",
    "defenses",
    "experiments",
    "io",
    "objectives",
    "report",
    "tasks",
    "training",
]
