"""What a certificate of a smoothed model bounds: the mean of a score that has a worst value."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from torch import Tensor

from advmimo.attacks.testbed import Aim
from advmimo.certify.reach import l2_reach
from advmimo.errors import InputError
from advmimo.models.isolation import Model
from advmimo.objectives import Objective, is_broken, takes_logits
from advmimo.results.metrics import BROKEN, Metric
from advmimo.threats.threat import Threat


class Expectation(NamedTuple):
    """A test set's `expectation(model)`, for the network behind a smoothed model's noise."""

    metric: Metric
    """The mean of the scores, over the rows and the parts."""
    parts: Sequence[tuple[Model, Objective]]
    """Each meets a perturbation of its own, and its objective gives each row's score."""
    worst: float
    """No score is worse, on any input."""
    is_floor: bool
    """Whether the attacker lowers the score, so that `worst` is its least."""
    x: Tensor
    """What the noise is added to."""
    reach: Callable[[Threat, Tensor], Tensor] = l2_reach
    """`[n]`, from the test set's threat with a budget, and its `x`."""


@dataclass(frozen=True)
class IsBroken:
    """1 where `objective` passes its threshold, and 0 elsewhere."""

    objective: Objective
    threshold: None = None

    @property
    def on_logits(self) -> bool:
        return takes_logits(self.objective)

    def __call__(self, outputs: Tensor) -> Tensor:
        assert self.objective.threshold is not None
        return is_broken(self.objective(outputs), self.objective.threshold).float()

    def select(self, rows: Tensor | slice) -> Self:
        return replace(self, objective=self.objective.select(rows))


def parts_of(aim: Aim, threat: Threat) -> list[tuple[Model, Objective]]:
    """Each network that gets a perturbation of its own, with its objective."""
    target, objective = aim.under(threat).model, aim.objective
    networks = target if isinstance(target, Sequence) else [target]
    objectives = objective if isinstance(objective, Sequence) else [objective] * len(networks)
    return list(zip(networks, objectives, strict=True))


def share_broken(aims: Sequence[Aim], threat: Threat, x: Tensor) -> Expectation:
    """For a test set with one aim, whose objective has a threshold."""
    parts = parts_of(aims[0], threat)
    if len(aims) > 1 or aims[0].threat is not None or parts[0][1].threshold is None:
        raise InputError(
            "smoothing bounds a score that has a worst value: give the task one objective with a "
            "threshold, or a SimpleTask its worst_value, or the test set an expectation(model)"
        )
    return Expectation(BROKEN, [(net, IsBroken(each)) for net, each in parts], 1.0, False, x)
