"""Running one attack over a trial's rows, within the trial's threat model."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import cast

import torch
from torch import Tensor, nn

from advmimo import attacks
from advmimo.arrays import as_tensor
from advmimo.attacks.base import BudgetedAttack
from advmimo.attacks.protocol import Attack
from advmimo.errors import InputError
from advmimo.objectives import Objective
from advmimo.results.rows import Row
from advmimo.runtime.progress import Progress
from advmimo.tasks.protocol import AimedModel, ChoosesAims, Trial

Aim = Objective | Sequence[Objective]
# Rows for one call of an attack: enough to keep a device busy, few enough to show progress.
_CPU_ROWS_AT_ONCE = 2400
_GPU_ROWS_AT_ONCE = 2**16


class Runner:
    def __init__(self, trial: Trial, model: nn.Module, progress: Progress) -> None:
        self._trial, self._progress = trial, progress
        if isinstance(trial, ChoosesAims):
            self._aims = trial.aims(model)
        else:
            self._aims = [AimedModel(trial.target(model), each) for each in trial.objectives]
        self._smallest: dict[int, list[attacks.MinEpsResult[Tensor]]] = {}

    def candidates(self, attack: Attack, eps: float, label: str) -> tuple[list[Tensor], Row]:
        """An `x_adv` for each of the trial's aims, and facts about the run."""
        if isinstance(attack, attacks.MinEps):
            return self._within(attack, eps, label)
        # Noise knows no objective; the worse of two draws would flatter it.
        aims = self._aims[: 1 if isinstance(attack, attacks.RandomSign) else None]
        runs = [self._in_parts(attack, aim, label) for aim in aims]
        return [self._joined(parts) for parts in runs], _facts(runs)

    def _within(self, attack: attacks.MinEps, eps: float, label: str) -> tuple[list[Tensor], Row]:
        """One search serves several budgets, and `eps` picks from what it found."""
        x, aim = self._trial.x, self._aims[0]
        if id(attack) not in self._smallest:
            self._smallest[id(attack)] = self._in_parts(attack, aim, label)  # type: ignore[assignment]
        parts = self._smallest[id(attack)]
        # The bisection trusts its failed tries, so it may have missed what PGD finds at this eps.
        budget = as_tensor(attack.eps, "eps").double()
        pgd = attacks.Auto(
            eps=budget / budget.max() * eps if budget.any() else budget,
            bounds=attack.bounds,
            norm=attack.norm,
            backend=attack.backend,
            restarts=0,
            samples=0,
        )
        checked = self._in_parts(pgd, aim, label)
        x_adv = x
        for found, breaks in (
            (checked, [cast(Tensor, part.success) for part in checked]),
            (parts, [part.eps <= eps for part in parts]),
        ):
            broken = torch.cat(breaks, -1)[(..., *[None] * (x.ndim - 1))]
            x_adv = torch.where(broken, self._joined(found), x_adv)
        return [x_adv], _facts([parts])

    def _joined(self, parts: Sequence[attacks.Result[Tensor]]) -> Tensor:
        return torch.cat([part.x_adv for part in parts], -self._trial.x.ndim)

    def _in_parts(
        self, attack: Attack, aim: AimedModel, label: str
    ) -> list[attacks.Result[Tensor]]:
        x, attack = self._trial.x, within_threat(attack, self._trial)
        self._progress(label, 0, len(x))
        if isinstance(attack, attacks.Universal):
            if len(x) < 2:
                raise InputError("a universal attack needs two samples or more")
            # Each half is attacked with what was fitted to the other.
            halves = [
                (x[rows], select(aim.objective, rows))
                for rows in (slice(len(x) // 2), slice(len(x) // 2, None))
            ]
            return [
                attack(aim.target, *own, other)
                for own, other in zip(halves, halves[::-1], strict=True)
            ]
        parts, size = [], _CPU_ROWS_AT_ONCE if x.is_cpu else _GPU_ROWS_AT_ONCE
        for first in range(0, len(x), size):
            rows = slice(first, first + size)
            parts.append(attack(aim.target, x[rows], select(aim.objective, rows)))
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


def select(objective: Aim, rows: Tensor | slice) -> Aim:
    if isinstance(objective, Sequence):
        return [each.select(rows) for each in objective]
    return objective.select(rows)


def _facts(runs: Sequence[Sequence[attacks.Result[Tensor]]]) -> Row:
    first = runs[0][0]
    facts: Row = {"backend": first.backend, "kernel": first.kernel}
    counts = [
        [part.queries for part in parts if isinstance(part, attacks.SPSAResult)] for parts in runs
    ]
    if counts[0]:
        facts["queries"] = sum(float(torch.cat(each, -1).double().mean()) for each in counts)
    if getattr(first, "stuck", None) is not None:
        stuck = [torch.cat([cast(Tensor, part.stuck) for part in parts], -1) for parts in runs]
        facts["stuck_rate"] = float(reduce(torch.logical_and, stuck).double().mean())
    return facts
