"""The members that a `TestSet` may have or lack, with their types. Its docstring says what for."""

from collections.abc import Callable
from typing import NamedTuple, Self

from torch import Tensor, nn

from advmimo.attacks.testbed import Aim, Rehearsal
from advmimo.backends.dispatch import Backend
from advmimo.results.metrics import Measurements
from advmimo.results.rows import Row
from advmimo.runtime.progress import Progress
from advmimo.tasks.expectation import Expectation
from advmimo.tasks.protocol import TestSet
from advmimo.threats.threat import Threat


class OptionalMembers(NamedTuple):
    """Each default stands for a test set that lacks the member."""

    rehearsal: Callable[[nn.Module], Rehearsal | None] | None = None
    survey: Callable[[nn.Module, float], Row] | None = None
    expectation: Callable[[nn.Module], Expectation] | None = None
    harm: Callable[[Tensor], Tensor] | None = None
    has_front: bool = False
    limits: Callable[[nn.Module, Threat, float, Backend, Progress], Measurements] | None = None
    enclosure: Callable[[nn.Module, Tensor, Threat], tuple[nn.Module, Tensor, Threat]] | None = None
    joint_aim: Callable[[nn.Module], Aim | None] | None = None
    makes_a_choice: bool = True

    @classmethod
    def of(cls, test_set: TestSet) -> Self:
        present = (name for name in cls._fields if hasattr(test_set, name))
        return cls(**{name: getattr(test_set, name) for name in present})
