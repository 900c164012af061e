"""A test set as an attack meets it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from advmimo.attacks.problem import Models
from advmimo.attacks.result import Result
from advmimo.objectives import Objective
from advmimo.results.runs import Execution
from advmimo.runtime.progress import Progress, silent
from advmimo.threats.threat import Threat

# Rows for one call of an attack: enough to keep a device busy, few enough to show progress.
_CPU_ROWS_AT_ONCE = 2400
_GPU_ROWS_AT_ONCE = 2**16

Parts = Sequence[Result[Tensor]]
"""The results on consecutive runs of a test set's rows."""


class Aim(NamedTuple):
    """What one run of an attack meets, and what it maximises."""

    model: Models
    objective: Objective | Sequence[Objective]

    def objective_for(self, rows: Tensor | slice) -> Objective | Sequence[Objective]:
        if isinstance(self.objective, Sequence):
            return [each.select(rows) for each in self.objective]
        return self.objective.select(rows)


class Findings(NamedTuple):
    candidates: list[Tensor]
    """An `x_adv` for each aim that was attacked."""
    execution: Execution
    threat: Threat
    """The attack's, held to the task's, with one number as its budget."""


class Testbed:
    """Test inputs `x` `[n, ...]`, the task's threat to them, and the aims to attack in turn."""

    def __init__(
        self, x: Tensor, threat: Threat, aims: Iterable[Aim], progress: Progress = silent
    ) -> None:
        self.x, self.threat, self.progress = x, threat, progress
        self.aims = [Aim(threat.targets(model), objective) for model, objective in aims]
        self.searches: dict[int, Any] = {}
        """What an attack keeps from one budget to the next, by its `id`."""

    def in_parts(self, attack: Callable[[slice], Result[Tensor]], label: str) -> Parts:
        count, parts = len(self.x), []
        size = _CPU_ROWS_AT_ONCE if self.x.is_cpu else _GPU_ROWS_AT_ONCE
        self.progress(label, 0, count)
        for first in range(0, count, size):
            parts.append(attack(slice(first, first + size)))
            self.progress(label, min(first + size, count), count)
        return parts

    def x_adv(self, parts: Parts) -> Tensor:
        return torch.cat([part.x_adv for part in parts], -self.x.ndim)

    def findings(self, runs: Sequence[Parts], threat: Threat) -> Findings:
        """From a run for each aim. A user's attack may give any object with a result's fields."""
        execution = getattr(runs[0][0], "execution", Result.execution)(runs)
        return Findings([self.x_adv(parts) for parts in runs], execution, threat)
