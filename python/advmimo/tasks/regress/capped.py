"""A squared error that has a worst value, as a bound on its mean over noise needs."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from advmimo.objectives import Objective


@dataclass(frozen=True)
class Capped:
    """`objective`, but at most `cap`, which a NaN counts as too."""

    objective: Objective
    cap: float
    threshold: None = None

    def __call__(self, outputs: Tensor) -> Tensor:
        return self.objective(outputs).double().nan_to_num(self.cap).clamp_max(self.cap)

    def select(self, rows: Tensor | slice) -> Self:
        return replace(self, objective=self.objective.select(rows))
