"""What the power task's attacker maximises, of the outputs `[n, cell, ue or more]`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from torch import Tensor, nn
from torch.nn import functional as F

from advmimo.attacks.testbed import Aim
from advmimo.objectives import Objective
from advmimo.tasks.power import metrics
from advmimo.tasks.power.gains import Gains
from advmimo.tasks.power.settings import MAX_POWER_MW, Settings
from advmimo.tasks.power.solver import spectral_efficiency
from advmimo.tasks.power.threats import false_reports, hearing

_STEP_WIDTH_MW = 1.0


@dataclass(frozen=True)
class CellsOverBudget:
    """How many cells are infeasible, plus a smooth count, below 1, that has the gradient."""

    users: int
    threshold: None = None

    def __call__(self, outputs: Tensor) -> Tensor:
        powers = outputs[..., : self.users]
        margins = (powers.sum(-1) - MAX_POWER_MW).nan_to_num(0, 0, 0) / _STEP_WIDTH_MW
        return metrics.infeasible(powers).sum(1) + (1 + F.softsign(margins)).mean(1) / 2

    def select(self, rows: Tensor | slice) -> Self:
        return self


@dataclass(frozen=True)
class OfSpectralEfficiency:
    """A `score` of the users' SE `[n, L K]` in bit/s/Hz, with infeasible cells scaled back.

    `gains` are of the users' true positions, which the attack does not change.
    """

    gains: Gains
    score: Callable[[Tensor], Tensor]
    threshold: None = None

    def __call__(self, outputs: Tensor) -> Tensor:
        powers = outputs[..., : self.gains.signal.shape[-1]].to(self.gains.signal)
        se = spectral_efficiency(metrics.transmitted(powers), self.gains)
        return self.score(se.flatten(1)).to(outputs)

    def select(self, rows: Tensor | slice) -> Self:
        return replace(self, gains=self.gains.select(rows))


def _lost_sum(se: Tensor) -> Tensor:
    return -se.sum(1)


def _lost_least(se: Tensor) -> Tensor:
    return -se.amin(1)


def _own(liars: list[int], se: Tensor) -> Tensor:
    return se[:, liars].mean(1)


def objective_of(aim: str, settings: Settings, gains: Gains | None) -> Objective:
    """For one of `AIMS`. Any but the budget needs the `gains` of the drops."""
    if aim == "budget":
        is_alone = false_reports(settings, aim).per_network
        return metrics.over_budget(settings.users) if is_alone else CellsOverBudget(settings.users)
    assert gains is not None
    own = partial(_own, settings.spoofed)
    scores = {"sum_se": _lost_sum, "weakest_user": _lost_least}
    return OfSpectralEfficiency(gains, scores.get(aim, own))


def aim_at(aim: str, settings: Settings, model: nn.Module, gains: Gains | None) -> Aim:
    threat = false_reports(settings, aim)
    heard = hearing(model, threat, settings)
    return Aim(heard, objective_of(aim, settings, gains), threat)
