"""One perturbation for all inputs."""

import math
from dataclasses import dataclass
from typing import ClassVar, Generic, Unpack

import torch
from torch import Tensor
from torch.nn import functional as F

from advmimo.attacks.base import Amount, BudgetedAttack, Models, Objectives, Problem, SharedOptions
from advmimo.attacks.result import Array, Result
from advmimo.backends.autograd_loop import Scorer
from advmimo.backends.dispatch import run_search
from advmimo.backends.isolation import check_weights, differentiable, evaluating
from advmimo.backends.search import check_values
from advmimo.errors import InputError, check_count


@dataclass(frozen=True, eq=False)
class UniversalResult(Result[Array], Generic[Array]):
    delta: Array
    """Shaped as one row. `x_adv` is x plus this, kept within the bounds."""


@dataclass(frozen=True, kw_only=True)
class Universal(BudgetedAttack):
    """Fits one perturbation to some rows, by sign steps on their mean, and adds it to every row.

    With a threshold it maximises a smooth count of broken rows, else the objective's mean.
    """

    steps: int = 60
    row_by_row: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("steps", self.steps)

    def __call__(
        self,
        model: Models,
        x: Array,
        objective: Objectives,
        fit_on: tuple[Amount, Objectives] | None = None,
    ) -> UniversalResult[Array]:
        """`fit_on` is other rows and their objective, so that `x` is unseen; by default `x`."""
        problem = self._problem(model, x, objective)
        if isinstance(problem.eps, Tensor) and len(problem.eps) > 1:
            raise InputError("a universal perturbation needs one budget for all rows")
        seen = problem if fit_on is None else self._problem(model, *fit_on)
        check_values(seen.search())
        deltas = torch.stack([self._fit(seen, group) for group in range(len(seen.models))]).to(
            problem.x
        )
        search = problem.search(self.norm)._replace(start=problem.x + deltas)
        run = run_search(
            problem.models, problem.objectives, search, problem.row_shape, self.backend
        )
        delta = deltas.view(len(deltas), *problem.row_shape)
        return UniversalResult(*self._result_fields(model, x, problem, run, delta))

    def _fit(self, problem: Problem, group: int) -> Tensor:
        """`[1, d]`. The search is in units of eps, where the budget is the unit ball."""
        model, objective, x = problem.models[group], problem.objectives[group], problem.x
        check_weights(model)
        scorer, unit = Scorer(model, problem.row_shape), x.new_zeros(1, x.shape[1])
        best, best_merit, spread = unit, -math.inf, None
        with evaluating(model), differentiable(model):
            for step in range(self.steps if len(x) else 0):
                moved = (
                    (x + unit * problem.eps).clamp_min(problem.low).clamp_max(problem.high).to(x)
                )
                value, gradient = scorer.value_and_gradient(moved, objective)
                if objective.threshold is not None:
                    spread = (
                        spread or float(value.std(correction=0).nan_to_num(1).clamp_min(1e-12)) / 4
                    )
                    # In logarithms, so that rows far from the threshold do not all weigh 0.
                    margin = ((value.double() - objective.threshold) / spread).nan_to_num(0)
                    broken, unbroken = (F.logsigmoid(side * margin) for side in (1, -1))
                    gradient = gradient * (broken + unbroken).softmax(0)[:, None]
                    value = broken.logsumexp(0)
                if (merit := float(value.mean())) > best_merit:
                    best, best_merit = unit, merit
                direction = (gradient.nan_to_num(0).sum(0, keepdim=True) * problem.eps).double()
                size = (1 + math.cos(math.pi * step / self.steps)) / 8
                if self.norm == "linf":
                    unit = (unit + size * direction.sign()).clamp(-1, 1)
                else:
                    unit = unit + size * direction / direction.norm().clamp_min(1e-300)
                    unit = unit / unit.norm().clamp_min(1)
        return (best * problem.eps).to(x)


def universal(
    model: Models,
    x: Array,
    objective: Objectives,
    *,
    eps: Amount,
    fit_on: tuple[Amount, Objectives] | None = None,
    steps: int = Universal.steps,
    **shared: Unpack[SharedOptions],
) -> UniversalResult[Array]:
    """One perturbation for all rows; see `Universal`."""
    return Universal(eps=eps, steps=steps, **shared)(model, x, objective, fit_on)
