"""FGSM, PGD, MI-FGSM and the random-sign control: one loop, with different settings."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Self

import torch
from torch import Tensor

from advmimo.attacks.base import BudgetedAttack, as_function
from advmimo.attacks.problem import Models, Problem
from advmimo.attacks.protocol import Attack
from advmimo.attacks.schedules import settling
from advmimo.backends import native
from advmimo.backends.dispatch import Backend, Run
from advmimo.backends.lowering import has_cpu_kernels
from advmimo.backends.search import Search, row_chunks
from advmimo.errors import InputError, check_count, check_non_negative
from advmimo.objectives import Objective
from advmimo.threats.region import Operand, Region
from advmimo.threats.threat import Amount, check_amount
from advmimo.threats.units import TimesRms


@dataclass(frozen=True, kw_only=True, repr=False)
class FGSM(BudgetedAttack):
    """The fast gradient sign method, one step: x + eps · sign(∇ objective)."""

    def _run(self, problem: Problem) -> Run:
        # In a box a longer step ends at the same corner, and gets there from the spare start too.
        reach = 2.0 if problem.region.norm == "linf" else 1.0
        return problem.run(Search(problem.region, reach * problem.region.eps, steps=1))


@dataclass(frozen=True, kw_only=True, repr=False)
class RandomSign(BudgetedAttack):
    """The control: x ± eps, with each sign from a fair coin; under L2, scaled to the ball."""

    is_aimed: ClassVar[bool] = False

    def _run(self, problem: Problem) -> Run:
        start = _placed(_random_corner, problem.region, self._uniform(problem))
        return problem.run(Search(problem.region, start=start))


def _placed(place: Callable[[Region, Tensor], Tensor], region: Region, uniform: Tensor) -> Tensor:
    """Turns `uniform` `[models, n, d]` into points, in place, a run of rows at a time."""
    for rows, part in row_chunks(Search(region)):
        uniform[:, rows] = place(part.region, uniform[:, rows])
    return uniform


def _random_corner(region: Region, uniform: Tensor) -> Tensor:
    x, reach = region.centre, region.eps
    if region.norm == "l2":
        reach = reach / _movable(region).sum(1, keepdim=True).clamp_min(1).double().sqrt()
    return x + torch.where(uniform < 0.5, -1.0, 1.0).to(x) * reach


def _movable(region: Region) -> Tensor:
    """Bool `[n, d]`."""
    return torch.ones_like(region.centre, dtype=torch.bool) & (region.eps > 0)


@dataclass(frozen=True, kw_only=True, repr=False)
class _Iterative(BudgetedAttack):
    steps: int
    step_size: Amount | None = None
    early_stop: bool = False
    """Lets a row stop as soon as it is broken."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("steps", self.steps, least=0)
        check_amount("step_size", self.step_size)
        if isinstance(self.step_size, TimesRms):
            raise InputError("step_size is in input units, so give a bare number, not one from dB")

    @property
    def stops_when_broken(self) -> bool:
        return self.early_stop

    def _search(self, problem: Problem, travel: float) -> Search:
        """By default the steps add up to `travel` times eps."""
        if self.early_stop and not problem.has_threshold:
            raise InputError("early_stop needs an objective with a threshold")
        region = problem.region
        step_size: Operand = travel * region.eps / max(self.steps, 1)
        if self.step_size is not None:
            step_size = region.operand(self.step_size, "step_size")
        return Search(region, step_size, int(self.steps), bool(self.early_stop))

    def _to_the_end(self) -> Self:
        return replace(self, early_stop=False)


@dataclass(frozen=True, kw_only=True, repr=False)
class PGD(_Iterative):
    """Projected gradient descent: sign steps, by default of 2 eps / steps; gives the last.

    Under a random threat, or an L2 budget behind a channel, the default steps have momentum, start
    longer, and decay.
    """

    steps: int = 40
    random_start: bool = False
    """Starts at a uniform point of the box or the ball, not at x."""

    def _run(self, problem: Problem) -> Run:
        search = self._search(problem, travel=2.0)
        if self.random_start:
            place = partial(_random_point, backend=problem.backend)
            start = _placed(place, problem.region, self._uniform(problem))
            search = search._replace(start=start)
        return problem.run(settling(search) if self._settles(problem) else search)

    def _settles(self, problem: Problem) -> bool:
        # Behind a receiver the best waveform lies far around the sphere from the first one found.
        # But early stop is to end near the smallest budget, which takes short steps.
        threat = self.threat_model
        is_mapped = not (threat.is_plain or self.early_stop)
        is_power = threat.norm == "l2" and (threat.fixed_norm or is_mapped)
        return (problem.is_random or is_power) and self.step_size is None


def _box(region: Region, backend: Backend) -> tuple[Tensor, Tensor]:
    """In torch, its exact rounding would be a tenth of an attack of a few steps."""
    x = region.centre
    is_fused = backend != "torch" and x.dtype == torch.float32 and has_cpu_kernels(x.device)
    if is_fused and not torch.compiler.is_compiling():
        return native.limits(Search(region, math.inf))[:2]
    return region.box(x.dtype)


def _random_point(region: Region, uniform: Tensor, backend: Backend) -> Tensor:
    if region.norm == "linf":
        return torch.lerp(*_box(region, backend), uniform)
    movable = _movable(region)
    normal = torch.special.ndtri(uniform.double().clamp(2**-25, 1 - 2**-25)) * movable
    length, dimensions = normal.norm(dim=-1, keepdim=True), movable.sum(1, keepdim=True).double()
    # The length is independent of the direction, and its own distribution function is uniform.
    radius = torch.special.gammainc(dimensions / 2, length.square() / 2) ** (1 / dimensions)
    point: Tensor = region.centre + (normal * radius / length).nan_to_num(0) * region.eps
    return point


@dataclass(frozen=True, kw_only=True, repr=False)
class MIFGSM(_Iterative):
    """Sign steps, by default of eps / steps, along m ← decay · m + g / ‖g‖₁, row by row."""

    steps: int = 10
    decay: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_non_negative("decay", self.decay)

    def _run(self, problem: Problem) -> Run:
        return problem.run(self._search(problem, travel=1.0)._replace(decay=float(self.decay)))


def examples(
    attack: Attack, model: Models, x: Tensor, objective: Objective, coarse: bool = False
) -> Tensor:
    """`attack(model, x, objective).x_adv`, with less work where the attack is one of these.

    Args:
        attack: Any attack.
        model: A model, or a list of them.
        x: `[n, ...]`, in the model's input units.
        objective: What the attack maximises.
        coarse: Lets the backend `auto` compute the directions of sign steps in 16 bits.

    Returns:
        What the model sees, `[n, ...]`, or `[models, n, ...]` for a list. It is not scored.
    """
    if type(attack) not in (FGSM, PGD, MIFGSM):
        return attack(model, x, objective).x_adv
    assert isinstance(attack, BudgetedAttack)
    problem = attack._problem(model, x, objective)
    run = attack._run(
        problem._replace(points_only=True, coarse=coarse and attack.backend == "auto")
    )
    problem = problem.drawn()
    found: Tensor = problem.as_given(problem.inputs_at(problem.region.variable(run.outcome.points)))
    return found


fgsm = as_function(FGSM, "fgsm")
random_sign = as_function(RandomSign, "random_sign")
pgd = as_function(PGD, "pgd")
mi_fgsm = as_function(MIFGSM, "mi_fgsm")
