"""One perturbation for all inputs."""

import math
from dataclasses import dataclass
from typing import ClassVar, Generic, NamedTuple, Unpack

import torch
from torch import Tensor
from torch.nn import functional as F

from advmimo.attacks.base import Amount, BudgetedAttack, Models, Objectives, Problem, SharedOptions
from advmimo.attacks.result import Array, Result
from advmimo.backends.dispatch import not_stuck_if_frozen
from advmimo.backends.isolation import check_weights, differentiable, evaluating
from advmimo.backends.scoring import Scorer
from advmimo.backends.search import check_values, fixed_shares
from advmimo.errors import InputError, check_count


@dataclass(frozen=True, eq=False)
class UniversalResult(Result[Array], Generic[Array]):
    delta: Array
    """Shaped as one row. `x_adv` is x plus this, kept within the bounds."""


class _Fit(NamedTuple):
    unit: Tensor
    """`[1, d]` in units of eps, where the budget is the unit ball."""
    merit: float
    stuck: bool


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
        fits = [self._fit(seen, group) for group in range(len(seen.models))]
        deltas = torch.stack([fit.unit * seen.eps for fit in fits]).to(problem.x)
        search = problem.search(self.norm)._replace(start=problem.x + deltas)
        run = problem.run(search, self.backend)
        success = run.outcome.success
        stuck = success.new_tensor([[fit.stuck] for fit in fits]) & ~success
        run = run._replace(outcome=not_stuck_if_frozen(run.outcome._replace(stuck=stuck), seen.eps))
        delta = deltas.view(len(deltas), *problem.row_shape)
        return self._result(UniversalResult, model, x, problem, run, delta)

    def _fit(self, problem: Problem, group: int) -> _Fit:
        model = problem.models[group]
        check_weights(model)
        with evaluating(model), differentiable(model):
            scorer = Scorer(model, problem.row_shape, rounding_slope=1)
            fit = self._ascend(problem, group, scorer)
            if not scorer.rounding.rounded:
                return fit
            true = self._ascend(problem, group, Scorer(model, problem.row_shape, rounding_slope=0))
        return (true if true.merit > fit.merit else fit)._replace(stuck=fit.stuck and true.stuck)

    def _ascend(self, problem: Problem, group: int, scorer: Scorer) -> _Fit:
        objective, x = problem.objectives[group], problem.x
        unit = x.new_zeros(1, x.shape[1], dtype=torch.float64)
        best, best_merit, stuck = unit, -math.inf, True
        spread = None
        for step in range(self.steps if len(x) else 0):
            moved = (x + unit * problem.eps).clamp_min(problem.low).clamp_max(problem.high).to(x)
            value, gradient = scorer.value_and_gradient(moved, objective)
            if objective.threshold is not None:
                spread = spread or _spread(value.double(), objective.threshold)
                # In logarithms, so that rows far from the threshold do not all weigh 0.
                margin = ((value.double() - objective.threshold) / spread).nan_to_num(0)
                broken, unbroken = (F.logsigmoid(side * margin) for side in (1, -1))
                gradient = gradient * (broken + unbroken).softmax(0)[:, None]
                value = broken.logsumexp(0)
            if (merit := float(value.mean())) > best_merit:
                best, best_merit = unit, merit
            direction = gradient.nan_to_num(0).double().sum(0, keepdim=True) * problem.eps
            stuck = stuck and not direction.any()
            size = (1 + math.cos(math.pi * step / self.steps)) / 8
            if stuck:
                unit = 2 * fixed_shares(1, x.shape[1], x.device, first=step).double() - 1
            elif self.norm == "linf":
                unit = (unit + size * direction.sign()).clamp(-1, 1)
            else:
                unit = unit + size * direction / direction.norm().clamp_min(1e-300)
            if self.norm == "l2":
                unit = unit / unit.norm().clamp_min(1)
        return _Fit(best, best_merit, stuck)


def _spread(values: Tensor, threshold: float) -> float:
    """The width of the smooth count, in the values' own scale even where all are the same."""
    deviation = float(values.std(correction=0).nan_to_num(1))
    distance = float((values - threshold).abs().nan_to_num(0, 0).median())
    return (max(deviation, distance / 1000) or 1.0) / 4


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
