"""One perturbation for all inputs."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Unpack, cast

import torch
from torch import Tensor
from torch.nn import functional as F

from advmimo.attacks.base import BudgetedAttack, SharedOptions
from advmimo.attacks.problem import Models, Objectives, Problem
from advmimo.attacks.result import Array, Result
from advmimo.attacks.testbed import Aim, Parts, Testbed
from advmimo.backends.averaging import scorer_for
from advmimo.backends.dispatch import Run, fastest, not_stuck_if_frozen
from advmimo.backends.scoring import Scorer, may_look
from advmimo.backends.search import Search, fixed_shares
from advmimo.errors import InputError, check_count
from advmimo.models.isolation import Model, check_weights, differentiable, evaluating
from advmimo.objectives import Objective
from advmimo.threats.region import Operand, Region
from advmimo.threats.threat import Amount, Threat

FitOn = tuple[Amount, Objectives] | tuple[Amount, Objectives, Threat]


@dataclass(frozen=True, eq=False, repr=False)
class UniversalResult(Result[Array]):
    """What `universal` found: one perturbation, and what it does to each row."""

    delta: Array
    """The perturbation, shaped as one row of x, or of the threat's own variable. It is added to
    each row within the bounds. Where the threat scales each row's budget, that row gets it times
    its scale."""


class _Fit(NamedTuple):
    unit: Tensor
    """`[1, d]` in units of eps, where the budget is the unit ball."""
    merit: Tensor
    stuck: Tensor
    """Both are `[]`, and stay on the device so that the host never waits for them."""

    def or_better(self, unit: Tensor, merit: Tensor) -> "_Fit":
        is_better = merit > self.merit
        return _Fit(
            unit.where(is_better, self.unit), merit.where(is_better, self.merit), self.stuck
        )


@dataclass(frozen=True, kw_only=True, repr=False)
class Universal(BudgetedAttack):
    """The attack of `universal`, one perturbation for all rows, as a frozen value."""

    steps: int = 60
    """The number of gradient steps of the fit."""
    row_by_row: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("steps", self.steps)

    def __call__(
        self, model: Models, x: Array, objective: Objectives, fit_on: FitOn | None = None
    ) -> UniversalResult[Array]:
        """Fits one perturbation, and adds it to every row of `x`.

        Args:
            model: A module, a function of a batch, or a list of them, as in `pgd`.
            x: The clean inputs `[n, ...]`, as a tensor or a NumPy array.
            objective: The score to raise, `[n]` from the model's outputs.
            fit_on: `(rows, objective)` or `(rows, objective, threat)` to fit on, as in `universal`.

        Returns:
            A `Result` that also has the perturbation, `delta`.
        """
        problem = seen = self._problem(model, x, objective)
        region = problem.region
        budget = region.operand(cast(Amount, self.threat_model.eps), "eps")
        if _is_by_row(budget):
            raise InputError(
                "a universal perturbation needs one budget for all rows; a factor for each row "
                "goes in Threat(free=...)"
            )
        if fit_on is not None:
            if len(fit_on) == 2 and _holds_rows(self.threat_model, region):
                raise InputError("the threat's data is of x; give fit_on=(rows, objective, threat)")
            fitter = self
            if len(fit_on) == 3:
                norm = self.threat_model.norm
                fitter = replace(self, threat=fit_on[2], norm=norm, fixed_inputs=None)
            seen = fitter._problem(model, *fit_on[:2])
        run, units = self._fit_and_apply(seen, problem)
        deltas = (units * (budget if _is_by_row(region.eps) else region.eps)).to(region.centre)
        return problem.result(UniversalResult, run, delta=region.variable(deltas[:, 0]))

    def _run(self, problem: Problem) -> Run:
        return self._fit_and_apply(problem, problem)[0]

    def _fit_and_apply(self, seen: Problem, problem: Problem) -> tuple[Run, Tensor]:
        """Also gives each model's perturbation, `[models, 1, d]` in units of the budget."""
        seen.check()
        region, eps = problem.region, problem.region.eps
        for model in seen.models:
            check_weights(model)
        with fastest(seen.models, seen.objectives, seen.region, seen.backend) as models:
            pairs = zip(models, seen.objectives, strict=True)
            fits = [self._fit(*pair, seen.region) for pair in pairs]
        units = torch.stack([fit.unit for fit in fits])
        run = problem.run(Search(region, start=region.centre + (units * eps).to(region.centre)))
        success = run.outcome.success
        stuck = torch.stack([fit.stuck for fit in fits])[:, None] & ~success
        run = run._replace(outcome=not_stuck_if_frozen(run.outcome._replace(stuck=stuck), eps))
        return run, units

    def _over(self, testbed: Testbed, aim: Aim, label: str) -> Parts:
        """Each half of the rows is attacked with what was fitted to the other."""
        x, middle = testbed.x, len(testbed.x) // 2
        testbed.progress(label, 0, len(x))
        if not middle:
            raise InputError("a universal attack needs two samples or more")
        halves = [
            (x[rows], aim.objective_for(rows), self.threat_model.select(x, rows))
            for rows in (slice(middle), slice(middle, None))
        ]
        bare = replace(self, threat=self.threat_model, eps=None, bounds=None, fixed_inputs=None)
        return [
            replace(bare, threat=threat)(aim.model, rows, objective, other)
            for (rows, objective, threat), other in zip(halves, halves[::-1], strict=True)
        ]

    def _fit(self, model: Model, objective: Objective, region: Region) -> _Fit:
        with evaluating(model), differentiable(model):
            scorer = scorer_for(model, objective, region, rounding_slope=1)
            fit = self._ascend(scorer)
            if not scorer.rounding.rounded:
                return fit
            true = self._ascend(scorer_for(model, objective, region, rounding_slope=0))
        return fit.or_better(true.unit, true.merit)._replace(stuck=fit.stuck & true.stuck)

    def _ascend(self, scorer: Scorer) -> _Fit:
        objective, region, x = scorer.objective, scorer.region, scorer.region.centre
        unit = x.new_zeros(1, x.shape[1], dtype=torch.float64)
        stuck = unit.new_ones((), dtype=torch.bool)
        best = _Fit(unit, unit.new_full((), -math.inf), stuck)
        spread = None

        def placed(unit: Tensor) -> Tensor:
            return (x + unit * region.eps).clamp_min(region.low).clamp_max(region.high).to(x)

        for step in range(self.steps if len(x) else 0):
            value, gradient = scorer.value_and_gradient(placed(unit))
            if objective.threshold is not None and region.chance is None:
                if spread is None:
                    spread = _spread(value.double(), objective.threshold)
                # In logarithms, so that rows far from the threshold do not all weigh 0.
                margin = ((value.double() - objective.threshold) / spread).nan_to_num(0)
                broken, unbroken = (F.logsigmoid(side * margin) for side in (1, -1))
                gradient = gradient * (broken + unbroken).softmax(0)[:, None]
                value = broken.logsumexp(0)
            best = best.or_better(unit, value.mean())
            direction = (gradient.nan_to_num(0).double() * region.eps).sum(0, keepdim=True)
            stuck = stuck & ~direction.any()
            size = (1 + math.cos(math.pi * step / self.steps)) / 8
            if region.norm == "linf":
                unit = (unit + size * direction.sign()).clamp(-1, 1)
            else:
                unit = unit + size * direction / direction.norm().clamp_min(1e-300)
            if not may_look(stuck) or stuck:
                spare = 2 * fixed_shares(1, x.shape[1], x.device, first=step).double() - 1
                unit = spare.where(stuck, unit)
            if region.norm == "l2":
                unit = unit / unit.norm().clamp_min(1)
        if region.chance is not None and len(x):
            # The best step would be the luckiest.
            with torch.no_grad():
                return _Fit(unit, scorer.value(placed(unit)).mean(), stuck)
        return best._replace(stuck=stuck)


def _holds_rows(threat: Threat, region: Region) -> bool:
    """Whether it has something of each of the region's rows, which no other rows can use."""
    is_scaled = threat.free is not None and _is_by_row(region.operand(threat.free, "free"))
    return threat.has_data or is_scaled or bool(threat.fixed_inputs and threat.fixed_inputs.by_row)


def _is_by_row(budget: Operand) -> bool:
    return isinstance(budget, Tensor) and len(budget) > 1


def _spread(values: Tensor, threshold: float) -> Tensor:
    """The width of the smooth count, in the values' own scale even where all are the same."""
    deviation = values.std(correction=0).nan_to_num(1)
    distance = (values - threshold).abs().nan_to_num(0, 0).median()
    spread = torch.maximum(deviation, distance / 1000)
    return spread.where(spread > 0, 1.0) / 4


def universal(
    model: Models,
    x: Array,
    objective: Objectives,
    *,
    eps: Amount | None = None,
    fit_on: FitOn | None = None,
    steps: int = Universal.steps,
    **shared: Unpack[SharedOptions],
) -> UniversalResult[Array]:
    """Fits one perturbation and adds it to every row, for an attacker who cannot see the input.

    The fit takes sign steps on a mean over the rows. With a threshold it maximises a smooth count
    of the broken rows. With none, or under a random threat, it maximises the objective's mean.

    Args:
        model: A module, a function of a batch, or a list of them, as in `pgd`.
        x: The clean inputs `[n, ...]`, as a tensor or a NumPy array.
        objective: The score to raise, `[n]` from the model's outputs.
        eps: The budget in the units of x, the same for all rows, unless the threat has one.
        fit_on: `(rows, objective)`: other inputs to fit on, so that x stays unseen; by default x
            itself. A threat with data for each row, or `fixed_inputs` that have rows, needs a third
            entry: the threat for those rows.
        steps: The number of gradient steps of the fit.
        **shared: `bounds`, `norm`, `threat`, `fixed_inputs`, `generator`, `backend`: as in `pgd`.

    Returns:
        A `Result` on x that also has the perturbation `delta`, shaped as one row.

    Example:
        >>> import torch
        >>> from advmimo import attacks, objectives
        >>> model, x = torch.nn.ReLU(), torch.tensor([[0.1, 0.2], [0.4, 0.5]])
        >>> attacks.universal(model, x, objectives.SumAbove(1.0), eps=0.1).delta
        tensor([0.1000, 0.1000])
    """
    return Universal(eps=eps, steps=steps, **shared)(model, x, objective, fit_on)
