"""An attack that needs only the model's outputs."""

import math
from dataclasses import dataclass
from typing import Generic, Unpack

import torch
from torch import Tensor

from advmimo.attacks.base import Amount, BudgetedAttack, Models, Objectives, Problem, SharedOptions
from advmimo.attacks.result import Array, Result
from advmimo.backends.autograd_loop import Scorer
from advmimo.backends.dispatch import Run
from advmimo.backends.isolation import check_weights, evaluating
from advmimo.backends.reference import Region
from advmimo.backends.search import Outcome, check_values
from advmimo.errors import BackendError, check_count
from advmimo.objectives import can_select, is_broken

_DECAY = 0.7
# How far a probe goes from the iterate, as a share of the budget.
_PROBE_SHARE = 0.25


@dataclass(frozen=True, eq=False)
class SPSAResult(Result[Array], Generic[Array]):
    queries: Array
    """`[n]`: how many inputs the model was given for each row."""


@dataclass(frozen=True, kw_only=True)
class SPSA(BudgetedAttack):
    """Momentum steps along a gradient that is estimated from pairs of random probes.

    Every probe is within the budget. The best iterate is kept, and a broken row asks no more.
    """

    steps: int = 30
    pairs: int = 10
    """Of probes, for each step."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("steps", self.steps, least=0)
        check_count("pairs", self.pairs)
        if self.backend == "native":
            raise BackendError("spsa treats the model as a black box, so it has no kernel")

    def __call__(self, model: Models, x: Array, objective: Objectives) -> SPSAResult[Array]:
        problem = self._problem(model, x, objective)
        check_values(problem.search())
        found = [self._attack(problem, group) for group in range(len(problem.models))]
        x_adv, value, success, queries = map(torch.stack, zip(*found, strict=True))
        run = Run(Outcome(x_adv, value, success, success.sum(1)), "torch", None)
        return SPSAResult(*self._result_fields(model, x, problem, run, queries))

    @torch.no_grad()
    def _attack(self, problem: Problem, group: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        model, objective = problem.models[group], problem.objectives[group]
        check_weights(model)
        threshold = math.inf if objective.threshold is None else objective.threshold
        x, scorer = problem.x, Scorer(model, problem.row_shape)
        current, best, momentum = x.clone(), x.clone(), torch.zeros_like(x)
        queries = torch.ones(len(x), dtype=torch.int64, device=x.device)
        with evaluating(model):
            value = scorer.value(x, objective) if len(x) else x.new_empty(0)
            for step in range(self.steps):
                unbroken = ~is_broken(value, threshold)
                if not unbroken.any():
                    break
                rows = (unbroken | (not can_select(objective))).nonzero()[:, 0]
                part = problem.select(group, rows)
                region, point = Region(part.search(self.norm)), current[rows]
                momentum[rows] = _DECAY * momentum[rows] + self._estimate(
                    part, scorer, region, point
                )
                size = part.eps * (1 + math.cos(math.pi * step / self.steps)) / 6
                current[rows] = point = region.project(
                    point + region.direction(momentum[rows]) * size
                )
                reached = scorer.value(point, part.objectives[0])
                better = is_broken(reached, value[rows]) & unbroken[rows]
                best[rows[better]], value[rows[better]] = point[better], reached[better]
                queries[rows] += 2 * self.pairs + 1
        return best, value, is_broken(value, threshold), queries

    def _estimate(self, part: Problem, scorer: Scorer, region: Region, point: Tensor) -> Tensor:
        """The gradient's direction, with an L1 norm of 1."""
        estimate = torch.zeros_like(point)
        for _ in range(self.pairs):
            signs = torch.where(self._uniform(part)[0] < 0.5, -1.0, 1.0).to(point)
            reach = region.direction(signs) * part.eps * _PROBE_SHARE
            ahead, behind = (
                scorer.value(region.project(point + s * reach), part.objectives[0]) for s in (1, -1)
            )
            estimate += (ahead - behind).nan_to_num(0, 0, 0)[:, None].to(point) * signs
        return (estimate / estimate.abs().sum(1, keepdim=True)).nan_to_num(0)


def spsa(
    model: Models,
    x: Array,
    objective: Objectives,
    *,
    eps: Amount,
    steps: int = SPSA.steps,
    pairs: int = SPSA.pairs,
    **shared: Unpack[SharedOptions],
) -> SPSAResult[Array]:
    """Simultaneous perturbation stochastic approximation; see `SPSA`."""
    return SPSA(eps=eps, steps=steps, pairs=pairs, **shared)(model, x, objective)
