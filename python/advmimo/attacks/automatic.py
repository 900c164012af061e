"""Attacks with nothing to tune: `auto`, and `min_eps` on top of it."""

import math
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, ClassVar, Unpack, cast

import torch
from torch import Tensor

from advmimo.arrays import as_tensor
from advmimo.attacks.base import BudgetedAttack, SharedOptions, draw_shares, held_to
from advmimo.attacks.black_box import FixedSPSA
from advmimo.attacks.gradient_sign import PGD
from advmimo.attacks.output_scale import SOFTENINGS, scaled
from advmimo.attacks.problem import Models, Objectives, Problem
from advmimo.attacks.ray import share_needed
from advmimo.attacks.result import Array, Result
from advmimo.attacks.schedules import best_visited, climb, decaying, follow
from advmimo.attacks.testbed import Findings, Testbed, joined
from advmimo.attacks.whole_range import whole_range
from advmimo.backends.dispatch import Run
from advmimo.backends.search import Outcome, Schedule, better_of, fixed_shares
from advmimo.errors import check_count
from advmimo.objectives import ChoiceCost
from advmimo.results.notebook import success_figure
from advmimo.threats.region import Region
from advmimo.threats.threat import Amount
from advmimo.threats.units import TimesRms

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SHRINKING_STEPS = 20
# The climb's first step, as a share of the budget: a longer one would leave its start behind.
_CLIMB_SHARE = 0.25
# A point that is scored on many draws counts as so many samples.
_COST_UNDER_CHANCE = 16


@dataclass(frozen=True, kw_only=True, repr=False)
class Auto(BudgetedAttack):
    """The attack of `auto`, several searches that need no tuning, as a frozen value."""

    restarts: int = 7
    """The number of further searches, each from another point within the budget."""
    steps: int = 40
    """The steps of each restart, and of the climb from the best sample."""
    samples: int = 512
    """Random points that are scored, with no gradient; 0 leaves out the climb and the grid."""
    coarse_restarts: bool = True
    """Lets the restarts use 16-bit gradients where a kernel has them. Values stay in float32."""

    comparing_rounds: ClassVar[int] = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("restarts", self.restarts, least=0, most=1000)
        check_count("steps", self.steps, most=100_000)
        check_count("samples", self.samples, least=0, most=100_000)

    @property
    def stops_when_broken(self) -> bool:
        return True

    def _follow_up(self) -> BudgetedAttack:
        own = self.threat_model
        return PGD(threat=own, early_stop=True, generator=self.generator, backend=self.backend)

    def _problem(self, model: Models, x: Amount, objective: Objectives) -> Problem:
        return super()._problem(model, x, objective)._replace(can_query=True)

    def _run(self, problem: Problem) -> Run:
        run = self._with_restarts(problem)
        outcome = run.outcome
        if (pgd := PGD(threat=self.threat_model))._settles(problem):
            outcome = better_of(outcome, pgd._run(problem).outcome)
        if self.samples:
            outcome = better_of(outcome, self._climb_from_samples(problem, outcome))
            outcome = whole_range(problem, outcome)
        if all(isinstance(each, ChoiceCost) for each in problem.objectives):
            for factor in SOFTENINGS:
                outcome = better_of(outcome, self._softened(problem, factor))
        # The whole-loop kernel's networks have exact gradients, which queries could only estimate.
        run = run._replace(outcome=outcome)
        if run.kernel != "loop" and (unguided := run.unguided()).any():
            return run._replace(outcome=self._query(problem, outcome, unguided))
        return run

    def _with_restarts(self, problem: Problem) -> Run:
        x = problem.region.centre
        # In units of PGD's own step, so that its run is the same to the bit.
        scales = [x.new_ones(PGD.steps, dtype=torch.float32)]
        for index in range(self.restarts):
            scales += [
                scales[0].new_full((1,), -1 - index),
                decaying(self.steps, x) * (PGD.steps / 2),
            ]
        schedule = Schedule(torch.cat(scales), self._restart_points(x), bool(self.coarse_restarts))
        return follow(problem, schedule, 2.0 * problem.region.eps / PGD.steps)

    def _climb_from_samples(self, problem: Problem, so_far: Outcome) -> Outcome:
        x = problem.region.centre
        count = math.ceil(self.samples / (_COST_UNDER_CHANCE if problem.is_random else 1))
        if self.generator is None:
            points = fixed_shares(count, x.shape[1], x.device)
        else:
            points = draw_shares((count, x.shape[1]), self._generator(x)).to(x.device)
        # A row that starts broken stops at once.
        start = torch.where(so_far.success[..., None], so_far.points, x)
        best = best_visited(problem, points, start)
        return climb(problem, best, self.steps, _CLIMB_SHARE).outcome

    def _softened(self, problem: Problem, factor: float) -> Outcome:
        """PGD on outputs `factor` times as large, scored on the model's own."""
        models = [scaled(model, factor, problem.region) for model in problem.models]
        run = PGD(threat=self.threat_model)._run(problem._replace(models=models))
        return problem.scored(run).outcome

    def _query(self, problem: Problem, so_far: Outcome, rows: Tensor) -> Outcome:
        found, _ = FixedSPSA(threat=self.threat_model)._search(problem, so_far.points, rows)
        # The other rows were only scored again, which may round differently.
        value = torch.where(rows, found.value, so_far.value)
        success = torch.where(rows, found.success, so_far.success)
        return better_of(so_far, found._replace(value=value, success=success))

    def _restart_points(self, x: Tensor) -> Tensor:
        """The same for every row, so that a row's result does not depend on its place."""
        shape = (self.restarts, x.shape[1])
        if self.generator is not None:
            return draw_shares(shape, self._generator(x)).to(x.device)
        # A quadratic Weyl sequence: as good as random here, and the same at every call.
        index = torch.arange(1, math.prod(shape) + 1, dtype=torch.float64, device=x.device)
        return (index.square() * (math.sqrt(5) - 1) / 2).frac().float().view(shape)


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
            needed = share_needed(problem, run.outcome, self.bisections)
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


def auto(
    model: Models,
    x: Array,
    objective: Objectives,
    *,
    eps: Amount | None = None,
    restarts: int = Auto.restarts,
    steps: int = Auto.steps,
    samples: int = Auto.samples,
    coarse_restarts: bool = Auto.coarse_restarts,
    **shared: Unpack[SharedOptions],
) -> Result[Array]:
    """The strongest attack: several searches with nothing to tune, of which the best point is kept.

    It runs the default `pgd`, restarts whose step decays from eps, and a climb from the best of
    many sampled points. Where gradients are missing or may mislead, it goes on to queries, as in
    `spsa`. For a `ChoiceCost` it also runs PGD on smaller outputs, in case they saturate its
    softmax. A row with at most three numbers to choose is also searched on a grid over all of their
    range.

    Unless the threat is random, it breaks every row that `pgd` does. A row stops once it is broken,
    so its score may be below PGD's; every other row's is at least PGD's. With no `generator`, the
    restarts and the samples are the same at every call.

    Args:
        model: A module, a function of a batch, or a list of them, as in `pgd`.
        x: The clean inputs `[n, ...]`, as a tensor or a NumPy array.
        objective: The score to raise, `[n]` from the model's outputs.
        eps: The budget in the units of x, unless the threat has one.
        restarts: The number of further searches, each from another point within the budget.
        steps: The steps of each restart, and of the climb.
        samples: The number of points that are scored with no gradient; 0 leaves out the climb and
            the grid.
        coarse_restarts: Lets the restarts use 16-bit gradients where a kernel has them. Scores stay
            in float32.
        **shared: `bounds`, `norm`, `threat`, `fixed_inputs`, `generator`, `backend`: as in `pgd`.

    Returns:
        The best attacked inputs that were found, their scores `[n]`, and which rows are broken.

    Example:
        >>> import torch
        >>> from advmimo import attacks, objectives
        >>> model, x = torch.nn.ReLU(), torch.tensor([[0.1, 0.2], [0.4, 0.5]])
        >>> attacks.auto(model, x, objectives.SumAbove(1.0), eps=0.1).success
        tensor([False,  True])
    """
    attack = Auto(
        eps=eps,
        restarts=restarts,
        steps=steps,
        samples=samples,
        coarse_restarts=coarse_restarts,
        **shared,
    )
    return attack(model, x, objective)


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
