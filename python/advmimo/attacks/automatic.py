"""`auto`: several searches with nothing to tune, of which each row keeps its best point."""

import math
from dataclasses import dataclass
from typing import ClassVar, Unpack

import torch
from torch import Tensor

from advmimo.attacks.base import BudgetedAttack, SharedOptions, draw_shares
from advmimo.attacks.black_box import FixedSPSA
from advmimo.attacks.gradient_sign import PGD
from advmimo.attacks.output_scale import SOFTENINGS, scaled
from advmimo.attacks.problem import Models, Objectives, Problem
from advmimo.attacks.result import Array, Result
from advmimo.attacks.schedules import best_visited, climb, decaying, follow
from advmimo.attacks.whole_range import whole_range
from advmimo.backends.dispatch import Run
from advmimo.backends.search import Outcome, Schedule, better_of, fixed_shares
from advmimo.errors import check_count
from advmimo.objectives import ChoiceCost
from advmimo.threats.threat import Amount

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
