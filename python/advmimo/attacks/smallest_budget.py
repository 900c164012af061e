"""The smallest budget that breaks each row: `auto`, and then bisection."""

import math
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, ClassVar, Unpack, cast

import torch
from torch import Tensor

from advmimo.arrays import as_tensor
from advmimo.attacks.automatic import Auto
from advmimo.attacks.base import SharedOptions, held_to
from advmimo.attacks.problem import Models, Objectives, Problem
from advmimo.attacks.result import Array, Result
from advmimo.attacks.schedules import climb
from advmimo.attacks.testbed import Findings, Testbed, joined
from advmimo.backends.search import Outcome, Search
from advmimo.errors import check_count
from advmimo.results.notebook import success_figure
from advmimo.threats.region import Region
from advmimo.threats.threat import Amount
from advmimo.threats.units import TimesRms

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SHRINKING_STEPS = 20
_RUNGS = 16


@dataclass(frozen=True, eq=False, repr=False)
class MinEpsResult(Result[Array]):
    """What `min_eps` found. `x_adv` has each row's smallest perturbation that breaks it."""

    eps: Array
    """`[n]` float64: the size of that perturbation, or infinity if none was found. Where the budget
    differs by feature, it is that of the feature with the largest. A threat's `free` is no part of
    it."""

    def success_rate(self, budgets: Amount) -> Tensor:
        """Reads the success curve from the smallest budgets, with no further attack.

        Args:
            budgets: A number or a list of them, in the units of `eps`.

        Returns:
            The share of rows that each budget breaks: `[budgets]`, or `[models, budgets]`.
        """
        smallest = as_tensor(self.eps, "eps")
        limits = as_tensor(budgets, "budgets").to(smallest).reshape(-1, 1)
        return (smallest[..., None, :] <= limits).double().mean(-1)

    def plot(self) -> "Figure":
        """Returns a figure of the share of broken rows against the budget."""
        smallest = self._by_row()["eps"]
        budgets = torch.cat([smallest.new_zeros(1), smallest[smallest.isfinite()]]).unique()
        places = torch.searchsorted(
            smallest.sort().values, budgets.repeat(len(smallest), 1), right=True
        )
        rates = places / max(smallest.shape[1], 1)
        return success_figure(budgets.tolist(), rates.tolist(), in_steps=True)


@dataclass(frozen=True, kw_only=True, repr=False)
class MinEps(Auto):
    """The search of `min_eps`, `Auto` and then bisection, as a frozen value."""

    bisections: int = 10
    """How often the range that holds a row's smallest budget is halved."""
    needs_threshold: ClassVar[bool] = True
    serves_smaller_budgets: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("bisections", self.bisections, least=0, most=50)

    def __call__(self, model: Models, x: Array, objective: Objectives) -> MinEpsResult[Array]:
        problem = self._problem(model, x, objective)
        problem.check_can_bisect("min_eps")
        run = self._run(problem)
        needed: Tensor | float
        if problem.is_random:
            problem = problem.drawn()
            run = problem.scored(run)
            needed = _share_needed(problem, run.outcome, self.bisections)
        else:
            needed = 1.0
            for group in range(len(problem.models)):
                self._shrink(problem, group, Outcome(*(part[group] for part in run.outcome)))
        outcome = run.outcome
        # In the units of eps, whatever factor the threat's `free` puts on it.
        eps = problem.region.operand(cast(Amount, self.threat_model.eps), "eps")
        eps = eps * (problem.region.eps > 0)
        largest = eps.amax(1) if isinstance(eps, Tensor) else eps
        sizes = _share_used(problem.region, outcome.points) * largest * needed
        return problem.result(MinEpsResult, run, eps=torch.where(outcome.success, sizes, math.inf))

    def evaluate(self, testbed: Testbed, eps: float, label: str) -> Findings:
        """Returns the findings on `testbed` at `eps`, and shows progress under `label`.

        One search serves several budgets, and `eps` picks from what it found.
        """
        # To press on would lose each row's smallest perturbation.
        aim, x = testbed.aims[0]._replace(further=()), testbed.x
        threat = held_to(self, aim.threat or testbed.threat)
        smaller = replace(threat, eps=_scaled_to(cast(Amount, threat.eps), eps))
        if threat.is_random or testbed.rehearsal or aim.is_smoothed:
            # This attacker cannot tell which budget a row needs, so it spends all that it has.
            options = {each.name: getattr(self, each.name) for each in fields(Auto) if each.init}
            auto = Auto(**options).under(replace(self.threat_model, eps=smaller.eps))
            return auto.evaluate(testbed, eps, label)
        if id(self) not in testbed.searches:
            testbed.searches[id(self)] = self.under(threat)._over(testbed, aim, label)
        smallest: list[MinEpsResult[Tensor]] = testbed.searches[id(self)]
        # The bisection trusts its failed tries, so it may have missed what PGD finds at this eps.
        pgd = Auto(threat=smaller, backend=self.backend, restarts=0, samples=0)
        checked = pgd._over(testbed, aim, label)
        variable = threat.variable(x)
        found = {"x_adv": threat.inputs(x, variable), "variable": variable}
        for parts, breaks in (
            (checked, [cast(Tensor, part.success) for part in checked]),
            (smallest, [part.eps <= eps for part in smallest]),
        ):
            broken = torch.cat(breaks, -1)
            for name, kept in found.items():
                new = joined(parts, name)
                found[name] = new.where(broken[(..., *[None] * (new.ndim - broken.ndim))], kept)
        whole = replace(held_to(self, testbed.threat), eps=eps)
        execution, own = Result.execution([smallest]), replace(threat, eps=eps)
        return Findings([found["x_adv"]], execution, whole, [found["variable"]], [own])

    def _shrink(self, problem: Problem, group: int, outcome: Outcome) -> None:
        """In place. Each try starts from the last success, scaled into the smaller budget."""
        rows = outcome.success.nonzero()[:, 0]
        part = problem.select(group, rows)
        best, value = outcome.points[rows], outcome.value[rows]
        centre = part.region.centre
        high = _share_used(part.region, best)
        low = torch.zeros_like(high)
        for bisection in range(self.bisections if len(rows) else 0):
            middle = (low + high) / 2
            start = centre + (best - centre) * (middle / high).nan_to_num(0)[:, None].to(best)
            smaller = part.scaled(middle)
            run = climb(smaller, start[None], _SHRINKING_STEPS, first_share=0.5)
            found = run.outcome
            if len(unguided := run.unguided()[0].nonzero()[:, 0]):
                again = self._run(smaller.select(0, unguided)).outcome
                found.points[:, unguided], found.value[:, unguided] = again.points, again.value
                found.success[:, unguided] = again.success
            broken = found.success[0]
            best = torch.where(broken[:, None], found.points[0], best)
            value = torch.where(broken, found.value[0], value)
            high = torch.where(broken, _share_used(part.region, best), high)
            low = torch.minimum(torch.where(broken, low, middle), high)
            # A failure from a distant start proves little, so the floor is lowered once.
            low = low / 2 if bisection == self.bisections // 3 else low
        outcome.points[rows], outcome.value[rows] = best, value


def _scaled_to(budget: Amount, largest: float) -> Amount:
    if isinstance(budget, TimesRms):  # As a tensor it would be in input units.
        return TimesRms(largest)
    values = as_tensor(budget, "eps").double()
    return values / values.max() * largest if values.any() else values


def _share_used(region: Region, points: Tensor) -> Tensor:
    shares = ((points.double() - region.centre) / region.eps).nan_to_num(0).abs()
    return shares.amax(-1) if region.norm == "linf" else shares.square().sum(-1).sqrt()


def _share_needed(problem: Problem, found: Outcome, bisections: int) -> Tensor:
    """Float64 `[models, n]`: from this share of its perturbation up, a broken row stays broken.

    It comes down from the top, so that a lucky success at some small share does not count.
    """
    centre = problem.region.centre

    def breaks(shares: Tensor) -> Tensor:
        start = centre + (found.points - centre) * shares[..., None].to(centre)
        return problem.run(Search(problem.region, start=start)).outcome.success

    high, going = torch.ones_like(found.value, dtype=torch.float64), found.success
    for _ in range(_RUNGS):
        going = going & breaks(high - going / _RUNGS)
        high = high - going / _RUNGS
        if not going.any():
            break
    low = (high - 1 / _RUNGS).clamp_min(0)
    for _ in range(bisections):
        middle = (low + high) / 2
        broken = breaks(middle)
        low, high = low.where(broken, middle), middle.where(broken, high)
    return high


def min_eps(
    model: Models,
    x: Array,
    objective: Objectives,
    *,
    eps: Amount | None = None,
    bisections: int = MinEps.bisections,
    **shared: Unpack[SharedOptions],
) -> MinEpsResult[Array]:
    """Finds how small a perturbation breaks each row: `auto` at `eps`, and then bisection.

    The answer is the smallest that the search found, so a smaller one may exist. Under a random
    threat the attacker cannot know that budget. The result is then `auto`'s, and its `eps` tells
    how far the perturbation could have been turned down, on the draw that it was scored on.

    Args:
        model: A module, a function of a batch, or a list of them, as in `pgd`.
        x: The clean inputs `[n, ...]`, as a tensor or a NumPy array.
        objective: An `Objective` that has a threshold.
        eps: The largest budget to try, in the units of x, unless the threat has one.
        bisections: How often the range that holds a row's smallest budget is halved.
        **shared: `bounds`, `norm`, `threat`, `fixed_inputs`, `generator`, `backend`: as in `pgd`.

    Returns:
        A `Result` that also has each row's `eps` `[n]`, which is infinite for an unbroken row.

    Example:
        >>> import torch
        >>> from advmimo import attacks, objectives
        >>> model, x = torch.nn.ReLU(), torch.tensor([[0.1, 0.2], [0.4, 0.5]])
        >>> found = attacks.min_eps(model, x, objectives.SumAbove(1.0), eps=0.2)
        >>> [round(eps, 2) for eps in found.eps.tolist()]
        [inf, 0.05]
    """
    return MinEps(eps=eps, bisections=bisections, **shared)(model, x, objective)
