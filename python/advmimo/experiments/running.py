"""Running one attack over a trial's rows, within the trial's threat model."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from advmimo import attacks
from advmimo.arrays import as_tensor
from advmimo.attacks.base import BudgetedAttack
from advmimo.errors import InputError
from advmimo.progress import Progress
from advmimo.protocols import Attack, Objective, Row, Trial

Aim = Objective | Sequence[Objective]
# Rows for one call of an attack: enough to keep a device busy, few enough to show progress.
_CPU_ROWS_AT_ONCE = 2400
_GPU_ROWS_AT_ONCE = 2**16


class Runner:
    def __init__(self, trial: Trial, model: nn.Module, progress: Progress) -> None:
        self._trial, self._target, self._progress = trial, trial.target(model), progress
        self._smallest: dict[int, list[attacks.MinEpsResult[Tensor]]] = {}

    def candidates(self, attack: Attack, eps: float, label: str) -> tuple[list[Tensor], Row]:
        """An `x_adv` for each of the trial's objectives, and facts about the run.

        A `MinEps` that serves several budgets is run once, and `eps` picks from what it found.
        """
        trial, x = self._trial, self._trial.x
        # Noise knows no objective; the worse of two draws would flatter it.
        aims = trial.objectives[: 1 if isinstance(attack, attacks.RandomSign) else None]
        if isinstance(attack, attacks.MinEps):
            if id(attack) not in self._smallest:
                self._smallest[id(attack)] = self._in_parts(attack, aims[0], label)  # type: ignore[assignment]
            parts = self._smallest[id(attack)]
            sizes = torch.cat([part.eps for part in parts], -1)
            within = (sizes <= eps).view(*sizes.shape, *[1] * (x.ndim - 1))
            return [torch.where(within, self._joined(parts), x)], _facts([parts])
        runs = [self._in_parts(attack, aim, label) for aim in aims]
        return [self._joined(parts) for parts in runs], _facts(runs)

    def _joined(self, parts: Sequence[attacks.Result[Tensor]]) -> Tensor:
        return torch.cat([part.x_adv for part in parts], -self._trial.x.ndim)

    def _in_parts(self, attack: Attack, aim: Aim, label: str) -> list[attacks.Result[Tensor]]:
        x, attack = self._trial.x, within_threat(attack, self._trial)
        self._progress(label, 0, len(x))
        if isinstance(attack, attacks.Universal):
            if len(x) < 2:
                raise InputError("a universal attack needs two samples or more")
            # Each half is attacked with what was fitted to the other.
            halves = [
                (x[rows], select(aim, rows))
                for rows in (slice(len(x) // 2), slice(len(x) // 2, None))
            ]
            return [
                attack(self._target, *own, other)
                for own, other in zip(halves, halves[::-1], strict=True)
            ]
        parts, size = [], _CPU_ROWS_AT_ONCE if x.is_cpu else _GPU_ROWS_AT_ONCE
        for first in range(0, len(x), size):
            rows = slice(first, first + size)
            parts.append(attack(self._target, x[rows], select(aim, rows)))
            self._progress(label, min(first + size, len(x)), len(x))
        return parts


def within_threat(attack: Attack, trial: Trial) -> Attack:
    if trial.movable is None and trial.bounds is None:
        return attack
    if not isinstance(attack, BudgetedAttack) or attack.bounds is not None:
        raise InputError("the task's limits on the threat need a built-in attack with no bounds")
    eps = attack.eps
    if trial.movable is not None:
        eps = trial.movable * as_tensor(eps, "eps").to(trial.movable)
    return replace(attack, eps=eps, bounds=trial.bounds)


def select(aim: Aim, rows: Tensor | slice) -> Aim:
    return [each.select(rows) for each in aim] if isinstance(aim, Sequence) else aim.select(rows)


def _facts(runs: Sequence[Sequence[attacks.Result[Tensor]]]) -> Row:
    first = runs[0][0]
    facts: Row = {"backend": first.backend, "kernel": first.kernel}
    counts = [
        [part.queries for part in parts if isinstance(part, attacks.SPSAResult)] for parts in runs
    ]
    if counts[0]:
        facts["queries"] = sum(float(torch.cat(each, -1).double().mean()) for each in counts)
    return facts
