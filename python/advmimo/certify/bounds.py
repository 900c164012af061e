"""Bounds on an objective, for models and budgets as the attacks take them."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, cast

import torch
from torch import Tensor

from advmimo.arrays import as_parts, as_tensor
from advmimo.attacks.automatic import Auto
from advmimo.attacks.problem import Models, Objectives
from advmimo.attacks.result import Array, Result
from advmimo.backends.dispatch import BACKENDS, Backend, Run
from advmimo.backends.search import Search, better_of
from advmimo.certify.choices import choices_within
from advmimo.certify.networks import attack_backend, bounded_problem, relaxed_parts
from advmimo.certify.planes import Planes
from advmimo.certify.proofs import Proof, parts_of, proof_of
from advmimo.errors import check_non_negative, choose
from advmimo.graph.rounding import LARGEST
from advmimo.models.isolation import Model
from advmimo.models.joint import Joint
from advmimo.objectives import SumAbove
from advmimo.threats.threat import Amount, Bounds, Threat, as_threat
from advmimo.threats.units import Norm

DEFAULT_TIME_LIMIT_S = 30.0


@dataclass(frozen=True, eq=False)
class Verdict(Generic[Array]):
    """What `verify` decided: the worst case of each row lies between `value` and `bound`.

    The arrays are tensors, or NumPy arrays if x was one. For a list of models each gains a leading
    axis.
    """

    bound: Array
    """Float64 `[n]`: no point within the budget scores higher."""
    value: Array
    """`[n]`: the objective at `x_adv`, as the model itself gives it."""
    x_adv: Array
    """`[n, ...]`: what the model saw at the worst point that was found."""
    variable: Array
    """What the attacker chose there. It is `x_adv`, unless the threat has a variable of its own."""
    broken: Array
    """`[n]` bool: `value` is past the objective's threshold, or NaN."""
    safe: Array
    """`[n]` bool: `bound` is at most the threshold. With no threshold, no row is."""

    @property
    def undecided(self) -> Array:
        """`[n]` bool: neither broken nor safe."""
        undecided: Array = ~(self.broken | self.safe)
        return undecided


def upper_bound(
    model: Models,
    x: Array,
    objective: Objectives,
    *,
    eps: Amount | None = None,
    bounds: Bounds | None = None,
    norm: Norm | None = None,
    threat: Threat | None = None,
    time_limit_s: float = DEFAULT_TIME_LIMIT_S,
    backend: Backend = "auto",
) -> Array:
    """Proves a ceiling on the objective: no point within the budget of a row scores higher.

    Every row gets a linear bound. Rows that this leaves above the objective's threshold, and that
    `auto` cannot break, are split into cases until they are proven or the time is up. A search
    stops once its row is proven, so that bound is often just under the threshold. The bound allows
    for the rounding of float32.

    Args:
        model: A network of operations that have bounds, or a `Joint` of them, taken in eval mode. A
            list of models adds a leading axis to the result.
        x: The clean inputs `[n, ...]`, real, as a tensor or a NumPy array.
        objective: A `SumAbove`, `SquaredError`, `ChoiceCost` or `Margin`; or a list with one for
            each model.
        eps: The budget in the units of x: a number, or an array that broadcasts to x. It is needed
            unless the threat has one.
        bounds: `(low, high)`, the range that the attacked input stays in.
        norm: "linf" or "l2"; by default the threat's own, or else "linf".
        threat: A `Threat`, as the attacks take it. It must not be random, and the model's input
            must be an affine function of what the attacker chooses.
        time_limit_s: The seconds for the search over cases, for all rows together. The linear bound
            and the attack come on top. 0 gives the linear bound alone.
        backend: "auto" takes the CPU kernel where it can, "native" insists on it, and "torch" works
            in torch alone.

    Returns:
        Float64 `[n]`, in the objective's unit. It is infinite where float32 might overflow.

    Raises:
        InputError: The model, the objective or the threat has no bound. The message says why.

    Example:
        >>> import torch
        >>> from advmimo import certify, objectives
        >>> model, x = torch.nn.ReLU(), torch.tensor([[0.1, 0.2], [0.4, 0.5]])
        >>> certify.upper_bound(model, x, objectives.SumAbove(1.0), eps=0.1)
        tensor([0.5000, 1.1000], dtype=torch.float64)
    """
    whole = as_threat(threat, eps, norm, bounds)
    call = _Call(model, x, objective, whole, time_limit_s, backend)
    return cast(Array, call.problem.as_given(call.limits))


def verify(
    model: Models,
    x: Array,
    objective: Objectives,
    *,
    eps: Amount | None = None,
    bounds: Bounds | None = None,
    norm: Norm | None = None,
    threat: Threat | None = None,
    time_limit_s: float = DEFAULT_TIME_LIMIT_S,
    backend: Backend = "auto",
    attack: bool = True,
) -> Verdict[Array]:
    """Decides for each row whether it is broken, proven safe, or undecided in the time given.

    It gives the bound of `upper_bound`, with the worst point that `auto` or the search over cases
    found. Work on a row ends once it is broken.

    Args:
        model: A network, a `Joint` or a list of them, as in `upper_bound`.
        x: The clean inputs `[n, ...]`, real, as a tensor or a NumPy array.
        objective: A `SumAbove`, `SquaredError`, `ChoiceCost` or `Margin`. If it has no threshold,
            no row is safe.
        eps: The budget in the units of x, unless the threat has one.
        bounds: `(low, high)`, the range that the attacked input stays in.
        norm: "linf" or "l2"; by default the threat's own, or else "linf".
        threat: An affine `Threat` that is not random, as in `upper_bound`.
        time_limit_s: The seconds for the search over cases. With 0 no attack is tried either, and
            the point is x itself.
        backend: "auto", "native" or "torch", as in `upper_bound`.
        attack: False leaves out `auto`, for rows that have met an attack already.

    Returns:
        The masks `safe`, `broken` and `undecided`, `[n]` each, with the bound and the worst point.

    Raises:
        InputError: The model, the objective or the threat has no bound. The message says why.

    Example:
        >>> import torch
        >>> from advmimo import certify, objectives
        >>> model, x = torch.nn.ReLU(), torch.tensor([[0.1, 0.2], [0.4, 0.5]])
        >>> verdict = certify.verify(model, x, objectives.SumAbove(1.0), eps=0.1)
        >>> verdict.safe, verdict.broken
        (tensor([ True, False]), tensor([False,  True]))
    """
    whole = as_threat(threat, eps, norm, bounds)
    call = _Call(model, x, objective, whole, time_limit_s, backend, attack)
    problem, run = call.problem, call.worst()
    found = problem.result(Result, run)
    thresholds = [each.threshold for each in problem.objectives]
    levels = call.limits.new_tensor([math.nan if each is None else each for each in thresholds])
    broken = run.outcome.success
    safe = (call.limits <= levels[:, None]) & ~broken
    bound, broken, safe = map(problem.as_given, (call.limits, broken, safe))
    return Verdict(bound, found.value, found.x_adv, found.variable, broken, safe)


def possible_choices(
    model: Model,
    x: Tensor,
    *,
    eps: Amount | None = None,
    bounds: Bounds | None = None,
    norm: Norm | None = None,
    threat: Threat | None = None,
    time_limit_s: float = 0.0,
    backend: Backend = "auto",
) -> Tensor:
    """Finds the outputs that could be the largest within the budget: the beams or classes at risk.

    An output that is False is proven never to lead. One that is True could not be ruled out. Of a
    model that ends in a softmax, the logits are compared.

    Args:
        model: A network or a `Joint`, as in `upper_bound`. The choice is along its outputs' last
            axis.
        x: The clean inputs `[n, ...]`, real.
        eps: The budget in the units of x, unless the threat has one.
        bounds: `(low, high)`, the range that the attacked input stays in.
        norm: "linf" or "l2"; by default the threat's own, or else "linf".
        threat: An affine `Threat` that is not random, as in `upper_bound`.
        time_limit_s: Where at most eight numbers move, their range is halved for up to so many
            seconds, until all the outputs that are left do lead somewhere.
        backend: "auto", "native" or "torch", as in `upper_bound`.

    Returns:
        Bool, shaped as the outputs. A row with one True makes that choice under any attack.

    Example:
        >>> import torch
        >>> from advmimo import certify
        >>> certify.possible_choices(torch.nn.ReLU(), torch.tensor([[0.9, 0.8, 0.2]]), eps=0.1)
        tensor([[ True,  True, False]])
    """
    check_non_negative("time_limit_s", time_limit_s)
    whole = as_threat(threat, eps, norm, bounds)
    region = bounded_problem(model, x, SumAbove(0.0), whole).region
    with torch.inference_mode(False), torch.no_grad():
        parts = relaxed_parts(model, region, on_logits=True)
        networks = [each for part in parts for each in part.networks]
        end, found = time.monotonic() + time_limit_s, []
        for done, each in enumerate(networks):
            seconds = (end - time.monotonic()) / (len(networks) - done)
            found.append(choices_within(Planes(*each, backend), seconds))
        count = len(parts[0].networks)
        possible = torch.stack([torch.cat(found[index::count]) for index in range(count)], 1)
        possible = possible.view(*possible.shape[:2], *networks[0][0].shape())
    return possible if isinstance(model, Joint) else possible[:, 0]


class _Call:
    """Bounds every row, and then searches those that are undecided."""

    def __init__(
        self,
        model: Models,
        x: Array,
        objective: Objectives,
        threat: Threat,
        time_limit_s: float,
        backend: Backend,
        attacks: bool = True,
    ) -> None:
        check_non_negative("time_limit_s", time_limit_s)
        self._backend = cast(Backend, choose("backend", backend, BACKENDS))
        attacks_on = attack_backend(self._backend)
        problem = bounded_problem(model, x, objective, threat)._replace(backend=attacks_on)
        self._attacks = attacks and time_limit_s > 0
        self.problem, self._seconds = problem, time_limit_s
        attack = Auto(threat=threat, backend=attacks_on)
        self._attack: Callable[[], Result[Any]] = lambda: attack(model, x, objective)
        with torch.inference_mode(False), torch.no_grad():
            self._parts = [
                parts_of(own, aim, problem.region)
                for own, aim in zip(problem.models, problem.objectives, strict=True)
            ]
            self.limits = torch.stack(list(map(self._linear, range(len(self._parts)))))
            self._points = problem.region.centre.repeat(len(self._parts), 1, 1)
        if time_limit_s and problem.has_threshold:
            self._search()

    def worst(self) -> Run:
        run = self._scored(self._points)
        if not self._attacks:
            return run
        return run._replace(outcome=better_of(self._attacked.outcome, run.outcome))

    @cached_property
    def _attacked(self) -> Run:
        variable = as_parts(as_tensor(self._attack().variable, "x", allow_complex=True))
        return self._scored(variable.reshape(self._points.shape).to(self._points))

    def _scored(self, points: Tensor) -> Run:
        return self.problem.run(Search(self.problem.region, start=points.clone()))

    def _proof(self, index: int, part: int) -> Proof:
        """It is made anew for the search, since there may be a packed network for each row."""
        problem, own = self.problem, self._parts[index][part]
        rows, is_joint = len(problem.region.centre), isinstance(problem.models[index], Joint)
        return proof_of(own, problem.objectives[index], rows, is_joint, self._backend)

    def _linear(self, index: int) -> Tensor:
        parts = range(len(self._parts[index]))
        return _in_range(torch.cat([self._proof(index, part).limit() for part in parts]))

    def _search(self) -> None:
        thresholds = [cast(float, each.threshold) for each in self.problem.objectives]
        undecided = self.limits > self.limits.new_tensor(thresholds)[:, None]
        if not undecided.any():
            return
        # No bound can clear a row that an attack breaks, so no time is spent on one.
        if self._attacks:
            undecided &= ~self._attacked.outcome.success
        end, left = time.monotonic() + self._seconds, int(undecided.sum())
        for index, parts in enumerate(self._parts):
            for number, part in enumerate(parts):
                rows = undecided[index, part.rows].nonzero()[:, 0]
                if not len(rows) or (now := time.monotonic()) >= end:
                    continue
                # Each gets its rows' share of the time that the others have left.
                deadline, left = now + (end - now) * len(rows) / left, left - len(rows)
                with torch.inference_mode(False), torch.no_grad():
                    limits, points = self.limits[index, part.rows], self._points[index, part.rows]
                    rows = rows[limits[rows].argsort()]
                    proof = self._proof(index, number)
                    found = proof.search(rows, thresholds[index], limits[rows], deadline)
                    limits[rows] = torch.minimum(limits[rows], _in_range(found.limit))
                    variable = part.variable(0, found.point).to(points)
                    points[rows] = variable.where(variable.isfinite(), points[rows])


def _in_range(limit: Tensor) -> Tensor:
    """Past float32's range the model may give NaN, which counts as broken."""
    return torch.where(limit.abs() < LARGEST, limit, math.inf)
