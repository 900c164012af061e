"""Attacks with nothing to tune: `auto`, and `min_eps` on top of it."""

import math
from dataclasses import dataclass
from typing import Generic, Unpack

import torch
from torch import Tensor

from advmimo.arrays import as_tensor
from advmimo.attacks.base import Amount, BudgetedAttack, Models, Objectives, Problem, SharedOptions
from advmimo.attacks.gradient_sign import PGD
from advmimo.attacks.result import Array, Result
from advmimo.attacks.schedules import decaying, scheduled_search, warm_search
from advmimo.backends.dispatch import Run, run_search
from advmimo.backends.search import Outcome, Schedule
from advmimo.errors import check_count

_SHRINKING_STEPS = 20


@dataclass(frozen=True, kw_only=True)
class Auto(BudgetedAttack):
    """PGD as the papers run it, then restarts whose step decays from eps; the best point is kept.

    A row stops once it is broken, so it breaks every row that `PGD` does. With no threshold,
    every row's value is at least PGD's.
    """

    restarts: int = 7
    steps: int = 40
    """Of each restart."""
    coarse_restarts: bool = True
    """Lets the restarts use 16-bit gradients where a kernel has them. Values stay in float32."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("restarts", self.restarts, least=0, most=1000)
        check_count("steps", self.steps, most=100_000)

    def _run(self, problem: Problem) -> Run:
        x = problem.x
        # In units of PGD's own step, so that its run is the same to the bit.
        scales = [x.new_ones(PGD.steps, dtype=torch.float32)]
        for index in range(self.restarts):
            scales += [
                scales[0].new_full((1,), -1 - index),
                decaying(self.steps, x) * (PGD.steps / 2),
            ]
        schedule = Schedule(torch.cat(scales), self._restart_points(x), bool(self.coarse_restarts))
        search = scheduled_search(problem, schedule, 2.0 * problem.eps / PGD.steps, self.norm)
        return run_search(
            problem.models, problem.objectives, search, problem.row_shape, self.backend
        )

    def _restart_points(self, x: Tensor) -> Tensor:
        """The same for every row, so that a row's result does not depend on its place."""
        shape = (self.restarts, x.shape[1])
        if self.generator is not None:
            return torch.rand(shape, generator=self.generator, device=self.generator.device).to(
                x.device
            )
        # A quadratic Weyl sequence: as good as random here, and the same at every call.
        index = torch.arange(1, math.prod(shape) + 1, dtype=torch.float64, device=x.device)
        return (index.square() * (math.sqrt(5) - 1) / 2).frac().float().view(shape)


@dataclass(frozen=True, eq=False)
class MinEpsResult(Result[Array], Generic[Array]):
    """`x_adv` is each row's smallest perturbation that breaks it."""

    eps: Array
    """`[n]` float64: its size, or infinity if none was found. Where the budget differs by
    feature, it is that of the feature with the largest."""

    def success_rate(self, budgets: Amount) -> Tensor:
        """`[budgets]`: the share of rows that each budget breaks, after any leading axis."""
        smallest = as_tensor(self.eps, "eps")
        limits = as_tensor(budgets, "budgets").to(smallest).reshape(-1, 1)
        return (smallest[..., None, :] <= limits).double().mean(-1)


@dataclass(frozen=True, kw_only=True)
class MinEps(Auto):
    """For each row, the smallest budget up to `eps` that breaks it: `Auto`, then bisection."""

    bisections: int = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("bisections", self.bisections, least=0, most=50)

    def __call__(self, model: Models, x: Array, objective: Objectives) -> MinEpsResult[Array]:
        problem = self._problem(model, x, objective)
        problem.check_can_bisect("min_eps")
        run = self._run(problem)
        outcome = run.outcome
        for group in range(len(problem.models)):
            self._shrink(problem, group, Outcome(*(part[group] for part in outcome)))
        largest = problem.eps.amax(1) if isinstance(problem.eps, Tensor) else problem.eps
        sizes = self._share_used(problem, outcome.x_adv) * largest
        fields = self._result_fields(
            model, x, problem, run, torch.where(outcome.success, sizes, math.inf)
        )
        return MinEpsResult(*fields)

    def _shrink(self, problem: Problem, group: int, outcome: Outcome) -> None:
        """In place. Each try starts from the last success, scaled into the smaller budget."""
        rows = outcome.success.nonzero()[:, 0]
        part = problem.select(group, rows)
        best, value = outcome.x_adv[rows], outcome.value[rows]
        scales = decaying(_SHRINKING_STEPS, part.x) / 2
        high = self._share_used(part, best)
        low = torch.zeros_like(high)
        for bisection in range(self.bisections if len(rows) else 0):
            middle = (low + high) / 2
            start = part.x + (best - part.x) * (middle / high).nan_to_num(0)[:, None].to(best)
            smaller = part._replace(eps=part.eps * middle[:, None])
            search = warm_search(smaller, start, scales, self.norm)
            found = run_search(
                part.models, part.objectives, search, part.row_shape, self.backend
            ).outcome
            broken = found.success[0]
            best, value = (
                torch.where(broken[:, None], found.x_adv[0], best),
                torch.where(broken, found.value[0], value),
            )
            high = torch.where(broken, self._share_used(part, best), high)
            low = torch.minimum(torch.where(broken, low, middle), high)
            # A failure from a distant start proves little, so the floor is lowered once.
            low = low / 2 if bisection == self.bisections // 3 else low
        outcome.x_adv[rows], outcome.value[rows] = best, value

    def _share_used(self, problem: Problem, x_adv: Tensor) -> Tensor:
        shares = ((x_adv.double() - problem.x) / problem.eps).nan_to_num(0).abs()
        return shares.amax(-1) if self.norm == "linf" else shares.square().sum(-1).sqrt()


def auto(
    model: Models,
    x: Array,
    objective: Objectives,
    *,
    eps: Amount,
    restarts: int = Auto.restarts,
    steps: int = Auto.steps,
    coarse_restarts: bool = Auto.coarse_restarts,
    **shared: Unpack[SharedOptions],
) -> Result[Array]:
    """The strongest attack here; see `Auto`."""
    attack = Auto(
        eps=eps, restarts=restarts, steps=steps, coarse_restarts=coarse_restarts, **shared
    )
    return attack(model, x, objective)


def min_eps(
    model: Models,
    x: Array,
    objective: Objectives,
    *,
    eps: Amount,
    bisections: int = MinEps.bisections,
    **shared: Unpack[SharedOptions],
) -> MinEpsResult[Array]:
    """The smallest budget, up to `eps`, that breaks each row; see `MinEps`."""
    return MinEps(eps=eps, bisections=bisections, **shared)(model, x, objective)
