"""FGSM, PGD, MI-FGSM and the random-sign control: one loop, with different settings."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self, Unpack

import torch
from torch import Tensor

from advmimo.attacks.base import BudgetedAttack, SharedOptions
from advmimo.attacks.problem import Models, Objectives, Problem
from advmimo.attacks.protocol import Attack
from advmimo.attacks.result import Array, Result
from advmimo.attacks.schedules import settling
from advmimo.backends import native
from advmimo.backends.dispatch import Backend, Run
from advmimo.backends.extensions import has_cpu_kernels
from advmimo.backends.search import Search, row_chunks
from advmimo.errors import InputError, check_count, check_non_negative
from advmimo.objectives import Objective
from advmimo.threats.region import Operand, Region
from advmimo.threats.threat import Amount, Bounds, Threat, check_amount
from advmimo.threats.units import Norm, TimesRms


@dataclass(frozen=True, kw_only=True, repr=False)
class FGSM(BudgetedAttack):
    """The attack of `fgsm`, one step along the gradient's sign, as a frozen value."""

    def _run(self, problem: Problem) -> Run:
        # In a box a longer step ends at the same corner, and gets there from the spare start too.
        reach = 2.0 if problem.region.norm == "linf" else 1.0
        return problem.run(Search(problem.region, reach * problem.region.eps, steps=1))


@dataclass(frozen=True, kw_only=True, repr=False)
class RandomSign(BudgetedAttack):
    """The noise of `random_sign`, a control for the real attacks, as a frozen value."""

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
    """The number of gradient steps."""
    step_size: Amount | None = None
    """The length of a step, in the units of `eps`. None scales it to the budget and the steps."""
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
    """The attack of `pgd`, projected gradient descent, as a frozen value.

    Example:
        >>> import torch
        >>> from advmimo import attacks, objectives
        >>> attack = attacks.PGD(eps=0.1, steps=10)
        >>> attack(torch.nn.ReLU(), torch.tensor([[0.4, 0.5]]), objectives.SumAbove(1.0)).success
        tensor([True])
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
    """The attack of `mi_fgsm`, sign steps with momentum, as a frozen value."""

    steps: int = 10
    decay: float = 0.1
    """The share of the momentum that each step keeps."""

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


def pgd(
    model: Models,
    x: Array,
    objective: Objectives,
    *,
    eps: Amount | None = None,
    bounds: Bounds | None = None,
    norm: Norm | None = None,
    threat: Threat | None = None,
    fixed_inputs: Any = None,
    generator: torch.Generator | None = None,
    backend: Backend = "auto",
    steps: int = PGD.steps,
    step_size: Amount | None = None,
    early_stop: bool = False,
    random_start: bool = False,
) -> Result[Array]:
    """Projected gradient descent (PGD): many short steps that raise the objective.

    Each step follows the sign of the gradient, or under L2 its direction, and is then brought back
    within the budget. The result is the last point. Under a random threat, or an L2 budget behind a
    channel, the default steps have momentum, start longer and decay, and the best point is kept.

    Args:
        model: A module, or a function of a batch. It runs in eval mode, and is left as it was. Each
            model of a list gets a perturbation of its own, and the result gains a leading axis. For
            one perturbation that meets them all, give a `Joint`.
        x: The clean inputs `[n, ...]`, one sample a row: a tensor or a NumPy array, real or
            complex.
        objective: The score to raise: one of `advmimo.objectives`, or any function from the model's
            outputs to `[n]`. A list of models may have a list of objectives.
        eps: The budget: how far the input may move, in the units of x. It is a number, or an array
            that broadcasts to x, such as `[n, 1]` for a budget for each row; 0 freezes a feature.
            It is needed unless the threat has one.
        bounds: `(low, high)`, the range that the attacked input must stay in. Each is a number, an
            array or None. x must lie within it.
        norm: "linf" lets each feature move by up to `eps`. "l2" limits the length of a row's whole
            move, to ‖(x_adv − x) / eps‖₂ ≤ 1. By default it is the threat's own, or else "linf".
        threat: A `Threat`, for an attacker who has further limits or who acts through a channel.
            `eps`, `bounds` and `norm` give what it leaves open, and apply to what that attacker
            chooses. A limit that is given in both places is an error.
        fixed_inputs: The model's arguments after x, which are not attacked: one array, a tuple of
            them, a dict of keywords, or a `FixedInputs`.
        generator: The source of whatever is random. Without one, the operating system seeds each
            call; torch's global generator is never used.
        backend: "auto" takes a compiled kernel where one fits, "native" insists on one, and "torch"
            uses autograd alone. They agree to rounding.
        steps: The number of gradient steps.
        step_size: The length of a step, in the units of `eps`; by default 2 · eps / steps.
        early_stop: Lets a row stop as soon as it is broken. The objective needs a threshold.
        random_start: Starts at a uniformly random point within the budget, and not at x.

    Returns:
        The attacked inputs `x_adv`, their scores `value` `[n]`, and in `success` `[n]` the rows
        that are broken. They are NumPy arrays if x was one.

    Raises:
        InputError: An argument is not valid, x holds NaN, or the model has no gradient.
        BackendError: The backend is "native", and there is no kernel for the job.

    Example:
        A model's two outputs must not sum to more than 1. A move of 0.1 breaks the second row.

        >>> import torch
        >>> from advmimo import attacks, objectives
        >>> model, x = torch.nn.ReLU(), torch.tensor([[0.1, 0.2], [0.4, 0.5]])
        >>> result = attacks.pgd(model, x, objectives.SumAbove(1.0), eps=0.1)
        >>> result.x_adv
        tensor([[0.2000, 0.3000],
                [0.5000, 0.6000]])
        >>> result.value, result.success
        (tensor([0.5000, 1.1000]), tensor([False,  True]))
    """
    return PGD(
        eps=eps,
        bounds=bounds,
        norm=norm,
        threat=threat,
        fixed_inputs=fixed_inputs,
        generator=generator,
        backend=backend,
        steps=steps,
        step_size=step_size,
        early_stop=early_stop,
        random_start=random_start,
    )(model, x, objective)


def fgsm(
    model: Models,
    x: Array,
    objective: Objectives,
    *,
    eps: Amount | None = None,
    **shared: Unpack[SharedOptions],
) -> Result[Array]:
    """The fast gradient sign method (FGSM): one step, to x + eps · sign(∇ objective).

    It is the quickest attack, and usually weaker than `pgd`. Under L2 the step follows the
    gradient's direction.

    Args:
        model: A module, a function of a batch, or a list of them, as in `pgd`.
        x: The clean inputs `[n, ...]`, as a tensor or a NumPy array.
        objective: The score to raise, `[n]` from the model's outputs.
        eps: The budget in the units of x, unless the threat has one.
        **shared: `bounds`, `norm`, `threat`, `fixed_inputs`, `generator`, `backend`: as in `pgd`.

    Returns:
        The attacked inputs, their scores `[n]`, and which rows are broken.

    Example:
        >>> import torch
        >>> from advmimo import attacks, objectives
        >>> model, x = torch.nn.ReLU(), torch.tensor([[0.1, 0.2], [0.4, 0.5]])
        >>> attacks.fgsm(model, x, objectives.SumAbove(1.0), eps=0.1, bounds=(0, 0.55)).x_adv
        tensor([[0.2000, 0.3000],
                [0.5000, 0.5500]])
    """
    return FGSM(eps=eps, **shared)(model, x, objective)


def mi_fgsm(
    model: Models,
    x: Array,
    objective: Objectives,
    *,
    eps: Amount | None = None,
    steps: int = MIFGSM.steps,
    step_size: Amount | None = None,
    early_stop: bool = False,
    decay: float = MIFGSM.decay,
    **shared: Unpack[SharedOptions],
) -> Result[Array]:
    """Momentum iterative FGSM: sign steps along a running sum of the gradients.

    For each row, the momentum follows m ← decay · m + g / ‖g‖₁, where g is the gradient.

    Args:
        model: A module, a function of a batch, or a list of them, as in `pgd`.
        x: The clean inputs `[n, ...]`, as a tensor or a NumPy array.
        objective: The score to raise, `[n]` from the model's outputs.
        eps: The budget in the units of x, unless the threat has one.
        steps: The number of gradient steps.
        step_size: The length of a step, in the units of `eps`; by default eps / steps.
        early_stop: Lets a row stop as soon as it is broken. The objective needs a threshold.
        decay: The share of the momentum that each step keeps.
        **shared: `bounds`, `norm`, `threat`, `fixed_inputs`, `generator`, `backend`: as in `pgd`.

    Returns:
        The attacked inputs, their scores `[n]`, and which rows are broken.
    """
    attack = MIFGSM(
        eps=eps, steps=steps, step_size=step_size, early_stop=early_stop, decay=decay, **shared
    )
    return attack(model, x, objective)


def random_sign(
    model: Models,
    x: Array,
    objective: Objectives,
    *,
    eps: Amount | None = None,
    **shared: Unpack[SharedOptions],
) -> Result[Array]:
    """Noise of the attack's size: x ± eps, with each sign from a fair coin.

    It is the control, which shows how much of an attack's harm any error of that size would do.
    Under L2 the move is scaled to the length `eps`.

    Args:
        model: A module, a function of a batch, or a list of them, as in `pgd`.
        x: The clean inputs `[n, ...]`, as a tensor or a NumPy array.
        objective: The score to report, `[n]` from the model's outputs. It does not guide the noise.
        eps: The budget in the units of x, unless the threat has one.
        **shared: `bounds`, `norm`, `threat`, `fixed_inputs`, `generator`, `backend`: as in `pgd`.

    Returns:
        The noisy inputs, their scores `[n]`, and which rows are broken.
    """
    return RandomSign(eps=eps, **shared)(model, x, objective)
