"""An attacker who does not know the rows that it meets, and prepares one move on others."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from advmimo.attacks.problem import Problem
from advmimo.backends.dispatch import Run
from advmimo.backends.search import Search
from advmimo.errors import InputError
from advmimo.objectives import can_select
from advmimo.threats.region import Chance, Operand, Region

_ROWS_PER_STEP = 1024
_JUDGING_ROUNDS = 8


class Move(NamedTuple):
    """What was fitted, and how that went."""

    offsets: Tensor
    """`[models, 1, d]`, to add to each row of the variable."""
    run: Run


def as_one_row(problem: Problem, generator: torch.Generator, rounds: int) -> Problem:
    """The search for one offset from all of the rows, by their mean over minibatches."""
    rows = problem.region
    if not len(rows.centre):
        raise InputError("a rehearsal needs one row or more")
    if isinstance(rows.eps, Tensor) and len(rows.eps) > 1:
        raise InputError("one perturbation for all rows needs one budget for all rows")
    if not all(map(can_select, problem.objectives)):
        raise InputError("a rehearsal needs objectives with a threshold and select(rows)")
    problem.check()
    centre = torch.zeros_like(rows.centre[:1])
    count = len(rows.centre) * (1 if rows.chance is None else rows.chance.draws)
    chance = Chance.of(generator, min(count, _ROWS_PER_STEP), centre, rounds)
    low, high = _furthest(rows.low, rows, torch.amin), _furthest(rows.high, rows, torch.amax)
    region = Region(centre, rows.eps, low, high, rows.norm, rows.row_shape)
    return problem._replace(region=region._replace(chance=chance._replace(stand_ins=rows)))


def best_of(moves: Sequence[Move], judge: Problem) -> Move:
    """For each model, the offset with the highest value in the one-row problem `judge`."""
    if len(moves) == 1:
        return moves[0]
    assert judge.region.chance is not None
    region = judge.region._replace(chance=judge.region.chance._replace(rounds=_JUDGING_ROUNDS))
    values = [judge.run(Search(region, start=move.offsets.clone())).outcome.value for move in moves]
    best = torch.stack(values)[..., 0].argmax(0).tolist()
    offsets = torch.stack([moves[index].offsets[group] for group, index in enumerate(best)])
    return Move(offsets, moves[best[0]].run)


def applied(move: Move, problem: Problem) -> Run:
    """The move on each of the problem's rows, within their bounds."""
    region = problem.region
    if move.offsets.shape[::2] != (len(problem.models), region.centre.shape[1]):
        raise InputError("the rehearsal's models and variable must have the shapes of the test's")
    start = region.centre + move.offsets.to(region.centre)
    found = problem.run(Search(region, start=start)).outcome
    return move.run._replace(outcome=found._replace(stuck=move.run.outcome.stuck & ~found.success))


def _furthest(bound: Operand, rows: Region, extreme: Callable[..., Tensor]) -> Operand:
    """The offset beyond which every row is at its bound."""
    if not isinstance(bound, Tensor) and abs(bound) == torch.inf:
        return bound
    return extreme(bound - rows.centre.double(), 0, keepdim=True)
