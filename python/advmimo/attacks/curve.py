"""The share of rows that each of several budgets breaks, for little more than one attack costs."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Unpack

import torch
from torch import Tensor

from advmimo.arrays import as_tensor
from advmimo.attacks.automatic import Auto
from advmimo.attacks.base import SharedOptions
from advmimo.attacks.gradient_sign import PGD
from advmimo.attacks.problem import Models, Objectives, Problem
from advmimo.attacks.result import Array, Result
from advmimo.attacks.schedules import climb
from advmimo.backends.dispatch import Run
from advmimo.backends.search import Outcome
from advmimo.errors import InputError
from advmimo.results.notebook import data_frame, success_figure
from advmimo.results.tables import Table
from advmimo.threats.threat import Amount, check_amount

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from advmimo.results.sheet import Sheet

_PROBE_STEPS = 6


@dataclass(frozen=True, eq=False, repr=False)
class CurveResult(Result[Array]):
    """What `success_curve` found: the share of broken rows at each budget.

    `x_adv` breaks a row within its `eps`; for an unbroken row it is PGD's at the largest budget. A
    row is `stuck` if it could not be moved at the largest budget that did not break it.
    """

    eps: Array
    """`[n]` float64: the smallest of the budgets that broke the row, or infinity."""
    rates: Array
    """`[budgets]` float64, in the order given: the share of rows that each breaks."""
    budgets: Array
    """The budgets that were asked for, shaped as `rates`."""

    def to_pandas(self, by_row: bool = False) -> Any:
        """Returns a DataFrame with a line for each budget, or with `by_row` for each row of x.

        Each model of a list has lines of its own.
        """
        if by_row:
            return super().to_pandas()
        budgets, rates = self._curves()
        models = {"model": torch.arange(len(rates)).repeat_interleave(rates.shape[1])}
        columns = (models if self.rates.ndim > 1 else {}) | {"budget": budgets, "rate": rates}
        return data_frame({name: each.flatten().numpy() for name, each in columns.items()})

    def plot(self) -> "Figure":
        """Returns a figure of the share of broken rows against the budget."""
        budgets, rates = self._curves()
        return success_figure(budgets[0].tolist(), rates.tolist())

    def sheet(self) -> "Sheet":
        budgets, rates = self._curves()
        names: list[str] = (
            [f"model {at}" for at in range(len(rates))] if self.rates.ndim > 1 else ["broken"]
        )
        cells = [[f"{budget:.4g}" for budget in budgets[0].tolist()]]
        cells += [[f"{rate:.1%}" for rate in own] for own in rates.tolist()]
        table = Table(["budget", *names], [list(zip(*cells, strict=True))], 0)
        stuck = int(self._by_row()["stuck"].sum())
        return (
            super()
            .sheet()
            ._replace(
                tables=[("", table)],
                warning=f"{stuck:,} stuck, which is no evidence of robustness." * bool(stuck),
            )
        )

    def _curves(self) -> list[Tensor]:
        """The budgets and the rates, `[models, budgets]` each."""
        given = (as_tensor(each, "the curve").cpu() for each in (self.budgets, self.rates))
        return list(map(torch.atleast_2d, given))


def success_curve(
    model: Models,
    x: Array,
    objective: Objectives,
    *,
    budgets: Amount,
    unit: Amount | None = None,
    **shared: Unpack[SharedOptions],
) -> CurveResult[Array]:
    """Measures the share of rows that each of several budgets breaks, in one search.

    A row that one budget breaks counts as broken at all larger ones. Short attacks bisect the
    budgets for each row, and it counts as unbroken only once it has withstood the default `pgd` at
    that budget or at a larger one, and `auto` too where gradients are missing or may mislead.

    Under a random threat an attacker cannot tell which budget a row needs. So each budget gets an
    attack of its own, and its rate is of that attack alone, on one draw that none of them met. A
    row's `eps` is then the budget from which on all break it, and `x_adv` is the largest's.

    Args:
        model: A module, a function of a batch, or a list of them, as in `pgd`.
        x: The clean inputs `[n, ...]`, as a tensor or a NumPy array.
        objective: An `Objective` that has a threshold.
        budgets: A list of numbers, in any order. Each stands for `eps = budget · unit`.
        unit: The `eps` of a budget of 1, in the units of x: a number, or an array that broadcasts
            to x. By default it is the threat's `eps`, or else 1.
        **shared: `bounds`, `norm`, `threat`, `fixed_inputs`, `generator`, `backend`: as in `pgd`.

    Returns:
        A `Result` that also has `rates` `[budgets]`, each row's smallest budget `eps` `[n]`, and a
        `plot()`.

    Example:
        >>> import torch
        >>> from advmimo import attacks, objectives
        >>> model, x = torch.nn.ReLU(), torch.tensor([[0.1, 0.2], [0.4, 0.5]])
        >>> limit = objectives.SumAbove(1.0)
        >>> attacks.success_curve(model, x, limit, budgets=[0.01, 0.1, 0.5]).rates.tolist()
        [0.0, 0.5, 1.0]
    """
    check_amount("unit", unit)
    if unit is None and getattr(shared.get("threat"), "eps", None) is None:
        unit = 1.0
    attack = PGD(eps=unit, early_stop=True, **shared)
    problem = attack._problem(model, x, objective)._replace(can_query=True)
    problem.check_can_bisect("success_curve")
    given = as_tensor(budgets, "budgets").to(problem.region.centre.device, torch.float64)
    if given.ndim != 1 or not len(given) or not (given.isfinite() & (given >= 0)).all():
        raise InputError("budgets must be a list of one or more finite numbers, none negative")

    rungs = given.unique()
    if problem.is_random:
        return _under_chance(problem, given, replace(attack, early_stop=False))
    ladders = [_Ladder(problem, group, rungs, attack) for group in range(len(problem.models))]
    runs = [ladder.run() for ladder in ladders]
    outcome = Outcome(*map(torch.stack, zip(*(run.outcome for run in runs), strict=True)))
    smallest = torch.stack([ladder.smallest_budgets() for ladder in ladders])
    rates = (smallest[:, None] <= given[:, None]).double().mean(-1)
    slowest = next((run for run in runs if run.kernel != "loop"), runs[0])
    run = slowest._replace(outcome=outcome)
    return problem.result(
        CurveResult, run, eps=smallest, rates=rates, budgets=given.expand_as(rates)
    )


def _under_chance(problem: Problem, given: Tensor, pgd: PGD) -> CurveResult[Any]:
    rungs, places = given.unique(return_inverse=True)
    budgets = rungs[:, None].expand(-1, len(problem.region.centre))
    runs = []
    for budget in budgets:
        run = pgd._run(part := problem.scaled(budget))
        if run.unguided().any():
            run = Auto(threat=pgd.threat_model, generator=pgd.generator)._run(part)
        runs.append(run)
    drawn = problem.drawn()
    runs = [drawn.scaled(budget).scored(run) for budget, run in zip(budgets, runs, strict=True)]
    broken = torch.stack([run.outcome.success for run in runs], 1)
    unbroken_rungs = len(rungs) - broken.flip(1).cumprod(1).sum(1)
    smallest = torch.cat([rungs, rungs.new_full((1,), math.inf)])[unbroken_rungs]
    rates = broken.double().mean(-1)[:, places]
    return drawn.result(
        CurveResult, runs[-1], eps=smallest, rates=rates, budgets=given.expand_as(rates)
    )


class _Ladder:
    """One model's rows, each with the lowest rung of the sorted budgets that has broken it."""

    def __init__(self, problem: Problem, group: int, budgets: Tensor, pgd: PGD) -> None:
        self._problem, self._group, self._budgets = problem, group, budgets
        self._pgd, self._auto = pgd, Auto(threat=pgd.threat_model, generator=pgd.generator)
        self._all_rows = torch.arange(len(problem.region.centre), device=budgets.device)
        self._rungs = torch.full_like(self._all_rows, len(budgets))
        self._stuck = torch.zeros_like(self._all_rows, dtype=torch.bool)
        self._best: Run | None = None

    def run(self) -> Run:
        self._bisect()
        self._confirm()
        assert self._best is not None
        points, value = self._best.outcome.points[0], self._best.outcome.value[0]
        success = self._rungs < len(self._budgets)
        outcome = Outcome(points, value, success, success.sum(), self._stuck)
        return self._best._replace(outcome=outcome)

    def smallest_budgets(self) -> Tensor:
        return torch.cat([self._budgets, self._budgets.new_full((1,), math.inf)])[self._rungs]

    def _bisect(self) -> None:
        """Each probe starts from the row's last one, scaled to the new budget."""
        rows, floors = self._all_rows, torch.zeros_like(self._all_rows)
        direction = torch.zeros_like(self._problem.region.centre)
        while len(rows) or self._best is None:
            rungs = (floors + self._rungs[rows]) // 2
            part, sizes = self._part(rows, rungs), self._budgets[rungs, None].to(direction)
            centre = part.region.centre
            run = climb(part, (centre + direction * sizes)[None], _PROBE_STEPS)
            found = self._record(run, rows, rungs)
            floors = torch.where(found.success[0], floors, rungs + 1)
            direction = ((found.points[0] - centre) / sizes).nan_to_num(0)
            undecided = floors < self._rungs[rows]
            rows, floors, direction = rows[undecided], floors[undecided], direction[undecided]

    def _confirm(self) -> None:
        """PGD on the rung below, and `auto` where gradients are no guide, until they fail."""
        rows = self._all_rows[self._rungs > 0]
        while len(rows):
            rungs = self._rungs[rows] - 1
            part = self._part(rows, rungs)
            run = self._pgd._run(part)
            self._stuck[rows] = self._record(run, rows, rungs).stuck[0]
            if len(unguided := run.unguided()[0].nonzero()[:, 0]):
                run = self._auto._run(part.select(0, unguided))
                found = self._record(run, rows[unguided], rungs[unguided])
                self._stuck[rows[unguided]] = found.stuck[0]
            rows = rows[(self._rungs[rows] == rungs) & (rungs > 0)]

    def _part(self, rows: Tensor, rungs: Tensor) -> Problem:
        return self._problem.select(self._group, rows).scaled(self._budgets[rungs])

    def _record(self, run: Run, rows: Tensor, rungs: Tensor) -> Outcome:
        """Keeps the run's points, unless they fail on a row that is broken."""
        found, broken = run.outcome, run.outcome.success[0]
        if self._best is None:
            self._best = run
        else:
            kept = broken | (self._rungs[rows] == len(self._budgets))
            self._best.outcome.points[0, rows[kept]] = found.points[0, kept]
            self._best.outcome.value[0, rows[kept]] = found.value[0, kept]
        self._rungs[rows[broken]] = rungs[broken]
        return found
