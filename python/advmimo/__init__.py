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
        threats,
        training,
    )
    from advmimo.attacks.protocol import Attack
    from advmimo.defenses.protocol import Defense
    from advmimo.models.fixed_inputs import FixedInputs, Shared
    from advmimo.models.joint import Joint
    from advmimo.models.noise import Smoothed
    from advmimo.objectives import Objective
    from advmimo.tasks.protocol import Task
    from advmimo.version import __version__ as __version__
else:
    __getattr__ = lazy_attributes(__name__)

__all__ = [
    "AdvmimoError",
    "Attack",
    "BackendError",
    "Defense",
    "FixedInputs",
    "InputError",
    "Joint",
    "Objective",
    "Shared",
    "Smoothed",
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
    "threats",
    "training",
]
