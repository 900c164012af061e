"""An attack that needs only the model's outputs."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Unpack

import torch
from torch import Tensor

from advmimo.arrays import can_read
from advmimo.attacks.base import BudgetedAttack, SharedOptions
from advmimo.attacks.problem import Models, Objectives, Problem
from advmimo.attacks.result import Array, Result
from advmimo.backends.averaging import scorer_for
from advmimo.backends.dispatch import Run, not_stuck_if_frozen
from advmimo.backends.reference import Projector
from advmimo.backends.scoring import Scorer
from advmimo.backends.search import Outcome, fixed_shares, usable_step
from advmimo.errors import BackendError, InputError, check_count
from advmimo.models.isolation import check_weights, evaluating
from advmimo.objectives import CrossEntropy, Objective, as_objective, can_select, is_broken
from advmimo.results.runs import Execution
from advmimo.threats.threat import Amount

_DECAY = 0.7
# How far a probe goes from the iterate, as a share of the budget.
_PROBE_SHARE = 0.25


@dataclass(frozen=True, eq=False, repr=False)
class SPSAResult(Result[Array]):
    """What `spsa` found, and how often it had to ask the model."""

    queries: Array
    """`[n]`: how many inputs the model was given for each row. A CUDA graph cannot drop a broken
    row, but stops counting for it."""

    @staticmethod
    def execution(runs: Sequence[Sequence[Any]]) -> Execution:
        counts = (torch.cat([part.queries for part in parts], -1) for parts in runs)
        queries = sum(float(each.double().mean()) for each in counts)
        return Result.execution(runs)._replace(queries=queries)


@dataclass(frozen=True, kw_only=True, repr=False)
class SPSA(BudgetedAttack):
    """The attack of `spsa`, which needs only the model's outputs, as a frozen value."""

    steps: int = 30
    """The number of steps."""
    pairs: int = 10
    """The pairs of probes from which each step estimates the gradient."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("steps", self.steps, least=0)
        check_count("pairs", self.pairs)
        if self.backend == "native":
            raise BackendError("spsa treats the model as a black box, so it has no kernel")

    def __call__(self, model: Models, x: Array, objective: Objectives) -> SPSAResult[Array]:
        problem = self._problem(model, x, objective)
        run, queries = self._counted_run(problem)
        return problem.result(SPSAResult, run, queries=queries)

    @property
    def stops_when_broken(self) -> bool:
        return True

    def _run(self, problem: Problem) -> Run:
        return self._counted_run(problem)[0]

    def _counted_run(self, problem: Problem) -> tuple[Run, Tensor]:
        if problem.is_random and not can_read(problem.region.centre):
            raise InputError(
                "a CUDA graph cannot capture spsa under a random threat, since a step's probes "
                "could not share their draws; call it outside the graph"
            )
        problem.check()
        start = problem.region.centre.expand(len(problem.models), -1, -1)
        everywhere = start.new_ones(start.shape[:2], dtype=torch.bool)
        outcome, queries = self._search(problem, start, everywhere)
        reason = None if self.backend == "torch" else "spsa treats the model as a black box"
        run = Run(not_stuck_if_frozen(outcome, problem.region.eps), "torch", None, reason=reason)
        return run, queries

    def _search(self, problem: Problem, start: Tensor, wanted: Tensor) -> tuple[Outcome, Tensor]:
        """From `start` `[models, n, d]`, on the `wanted` rows. Also gives each row's queries."""
        found = [
            self._attack(problem, group, start[group], wanted[group]) for group in range(len(start))
        ]
        points, value, success, stuck, queries = map(torch.stack, zip(*found, strict=True))
        return Outcome(points, value, success, success.sum(1), stuck), queries

    @torch.no_grad()
    def _attack(
        self, problem: Problem, group: int, start: Tensor, wanted: Tensor
    ) -> tuple[Tensor, ...]:
        model, objective = problem.models[group], problem.objectives[group]
        check_weights(model)
        threshold = math.inf if objective.threshold is None else objective.threshold
        whole, best = scorer_for(model, objective, problem.region), start.clone()
        chance = problem.region.chance
        current = start.to(torch.float64, copy=True)
        momentum = torch.zeros_like(current)
        queries = torch.ones_like(wanted, dtype=torch.int64)
        stuck = wanted & (self.steps > 0)
        with evaluating(model):
            value = whole.value(best) if len(best) else best.new_empty(0)
            for step in range(self.steps if len(best) else 0):
                active = wanted if chance else wanted & ~is_broken(value, threshold)
                asked = active if can_select(objective) else active.any().expand_as(active)
                # A graph's shapes are fixed, so there every row takes every step.
                rows = asked.nonzero()[:, 0] if can_read(asked) else slice(None)
                if isinstance(rows, Tensor) and not len(rows):
                    break
                part = problem.select(group, rows)
                # All of a step's probes share their draws, or chance would drown the difference.
                region = part.region._replace(chance=chance and chance.renewed())
                projector, point = Projector(region), current[rows]
                aimed = part.objectives[0]
                prober = scorer_for(model, aimed if chance else _for_probes(aimed), region)
                estimate, shares = _estimate(prober, projector, point, self._draws(part, step))
                momentum[rows] = direction = _DECAY * momentum[rows] + estimate
                is_flat = ~direction.any(1, keepdim=True)
                stuck[rows] &= is_flat[:, 0]
                size = part.region.eps * (1 + math.cos(math.pi * step / self.steps)) / 6
                elsewhere = projector.low + shares * (projector.high - projector.low)
                onward = point + projector.direction(direction) * size
                current[rows] = point = projector.confine(torch.where(is_flat, elsewhere, onward))
                point = projector.project(point)
                queries.add_(asked, alpha=2 * self.pairs + (chance is None))
                is_kept = active[rows]
                if not chance:
                    reached = Scorer(model, aimed, region).value(point)
                    is_kept = is_kept & is_broken(reached, value[rows])
                    value[rows] = torch.where(is_kept, reached, value[rows])
                best[rows] = torch.where(is_kept[:, None], point, best[rows])
            if chance and len(best):
                value, queries = whole.value(best), (queries + 1) * chance.draws * chance.rounds
        success = is_broken(value, threshold)
        return best, value, success, stuck & ~success, queries

    def _draws(self, part: Problem, step: int) -> Iterable[Tensor]:
        """For each pair of probes, uniform numbers that broadcast to the rows."""
        return (self._uniform(part)[0] for _ in range(self.pairs))


@dataclass(frozen=True, kw_only=True, repr=False)
class FixedSPSA(SPSA):
    """With the same probes for every row and call, so that no row depends on another."""

    def _draws(self, part: Problem, step: int) -> Iterable[Tensor]:
        x = part.region.centre
        return fixed_shares(self.pairs, x.shape[1], x.device, first=step * self.pairs)


def _for_probes(objective: Objective) -> Objective:
    """A confident row's cross-entropy underflows, and would be the same at every probe."""
    if type(objective) is not CrossEntropy:
        return objective
    logarithm = partial(CrossEntropy.logarithm, objective)
    logarithm.on_logits = True  # type: ignore[attr-defined]
    return as_objective(logarithm)


def _estimate(
    scorer: Scorer, projector: Projector, point: Tensor, draws: Iterable[Tensor]
) -> tuple[Tensor, Tensor]:
    """The gradient's direction with an L1 norm of 1, or 0 if no probe told; and the last draw."""
    estimate, reach = torch.zeros_like(point), scorer.region.eps * _PROBE_SHARE
    if scorer.region.norm == "linf":
        reach = usable_step(reach, projector.low, projector.high)
    for shares in draws:
        signs = torch.where(shares < 0.5, -1, 1).to(point).expand_as(point)
        offset = projector.direction(signs) * reach
        ahead, behind = (scorer.value(projector.project(point + s * offset)) for s in (1, -1))
        estimate += (ahead.double() - behind).nan_to_num(0, 0, 0)[:, None] * signs
    return (estimate / estimate.abs().sum(1, keepdim=True)).nan_to_num(0), shares


def spsa(
    model: Models,
    x: Array,
    objective: Objectives,
    *,
    eps: Amount | None = None,
    steps: int = SPSA.steps,
    pairs: int = SPSA.pairs,
    **shared: Unpack[SharedOptions],
) -> SPSAResult[Array]:
    """Simultaneous perturbation stochastic approximation (SPSA): an attack with no gradients.

    It needs only the model's outputs. It takes momentum steps along a gradient that it estimates
    from pairs of random probes, all within the budget. Until some probes differ, each step tries a
    new random point. The best point is kept, and a broken row asks no more. Under a random threat
    each probe is a mean over draws, and the last point is kept.

    Args:
        model: A module, a function of a batch, or a list of them, as in `pgd`.
        x: The clean inputs `[n, ...]`, as a tensor or a NumPy array.
        objective: The score to raise, `[n]` from the model's outputs.
        eps: The budget in the units of x, unless the threat has one.
        steps: The number of steps.
        pairs: The pairs of probes for each step. A step costs a row 2 · pairs + 1 queries.
        **shared: `bounds`, `norm`, `threat`, `fixed_inputs`, `generator`, `backend`: as in `pgd`.

    Returns:
        A `Result` that also has `queries` `[n]`: how many inputs the model was given for each row.

    Raises:
        BackendError: The backend is "native"; this attack has no kernel.

    Example:
        >>> import torch
        >>> from advmimo import attacks, objectives
        >>> model, x = torch.nn.ReLU(), torch.tensor([[0.1, 0.2], [0.4, 0.5]])
        >>> seeded = torch.Generator().manual_seed(0)
        >>> result = attacks.spsa(model, x, objectives.SumAbove(1.0), eps=0.1, generator=seeded)
        >>> result.success, int(result.queries[0])
        (tensor([False,  True]), 631)
    """
    return SPSA(eps=eps, steps=steps, pairs=pairs, **shared)(model, x, objective)
