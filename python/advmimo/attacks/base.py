"""What all attacks share: the threat model's keywords, and users' arguments made regular."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar, Literal, NamedTuple, TypedDict, TypeVar, cast

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from advmimo.arrays import as_tensor, can_read
from advmimo.attacks.result import Array, Result
from advmimo.backends.dispatch import BACKENDS, Backend, Run, run_search
from advmimo.backends.isolation import Model
from advmimo.backends.search import Operand, Search
from advmimo.errors import InputError, check_non_negative, choose
from advmimo.objectives import Objective, as_objective, can_select

Amount = Tensor | ArrayLike
"""A number, or an array that broadcasts to x."""
Norm = Literal["linf", "l2"]
NORMS = ("linf", "l2")
Bounds = tuple[Amount | None, Amount | None]
Models = Model | Sequence[Model]
Objectives = Callable[[Tensor], Tensor] | Sequence[Callable[[Tensor], Tensor]]
AnyResult = TypeVar("AnyResult", bound=Result[Any])


class SharedOptions(TypedDict, total=False):
    """The optional fields of `BudgetedAttack`, for the functions' signatures."""

    bounds: Bounds | None
    norm: Norm
    generator: torch.Generator | None
    backend: Backend


class Problem(NamedTuple):
    """A call's arguments as lists of models and objectives, and flat rows."""

    models: list[Model]
    objectives: list[Objective]
    x: Tensor
    """`[n, d]`, contiguous."""
    row_shape: tuple[int, ...]
    eps: Operand
    low: Operand
    high: Operand
    can_query: bool = False
    """See `Search`."""

    def search(
        self, norm: str = "linf", step_size: Operand = 0.0, steps: int = 0, early_stop: bool = False
    ) -> Search:
        """From x, by default with no step; each attack changes what else it needs."""
        return Search(
            self.x,
            None,
            self.eps,
            self.low,
            self.high,
            step_size,
            steps,
            None,
            early_stop,
            None,
            norm,
            self.can_query,
        )

    def run(self, search: Search, backend: Backend) -> Run:
        return run_search(self.models, self.objectives, search, self.row_shape, backend)

    def check_can_bisect(self, attack: str) -> None:
        """A search over budgets needs a verdict on each row, and to drop those that are settled."""
        if self.objectives[0].threshold is None or not all(map(can_select, self.objectives)):
            raise InputError(f"{attack} needs an objective with a threshold and select(rows)")

    def select(self, group: int, rows: Tensor) -> "Problem":
        """One of the models, on some of the rows; a plain callable's objective needs them all."""
        objective = self.objectives[group]
        eps, low, high = (
            each[rows] if isinstance(each, Tensor) and len(each) == len(self.x) else each
            for each in (self.eps, self.low, self.high)
        )
        chosen = objective.select(rows) if can_select(objective) else objective
        models, x = [self.models[group]], self.x[rows]
        return self._replace(models=models, objectives=[chosen], x=x, eps=eps, low=low, high=high)

    def operand(self, amount: Amount, name: str) -> Operand:
        """A number, or float64 `[n or 1, d or 1]`: never larger than it has to be."""
        return _operand(amount, name, self.x, self.row_shape)


@dataclass(frozen=True, kw_only=True)
class BudgetedAttack:
    """An attack that keeps each feature within `eps` of x, and within `bounds`."""

    eps: Amount
    """In the model's input units; 0 freezes a feature."""
    bounds: Bounds | None = None
    """The lowest and highest values allowed; None leaves a side open."""
    norm: Norm = "linf"
    """linf limits each feature; l2 limits ‖(x_adv - x) / eps‖₂ to 1, and runs on torch."""
    generator: torch.Generator | None = None
    """For whatever is random. Without one, each call is seeded by the operating system."""
    backend: Backend = "auto"
    row_by_row: ClassVar[bool] = True
    """A row's result does not depend on the other rows' values, as privacy needs."""

    def __post_init__(self) -> None:
        check_amount("eps", self.eps)
        if self.norm not in NORMS or self.backend not in BACKENDS:
            object.__setattr__(self, "norm", choose("norm", self.norm, NORMS))
            object.__setattr__(self, "backend", choose("backend", self.backend, BACKENDS))
        bounds = self.bounds
        if bounds is not None and not (isinstance(bounds, (tuple, list)) and len(bounds) == 2):
            raise InputError(f"bounds must be a pair (low, high), not {self.bounds!r}")

    def __call__(self, model: Models, x: Array, objective: Objectives) -> Result[Array]:
        """Maximises `objective(model(x_adv))` for each row of `x` `[n, ...]`.

        Each model of a list gets its own perturbation, and may have its own objective.
        """
        problem = self._problem(model, x, objective)
        return self._result(Result, model, x, problem, self._run(problem))

    def _problem(self, model: Models, x: Amount, objective: Objectives) -> Problem:
        return make_problem(model, x, objective, self.eps, self.bounds)

    def _result(
        self,
        kind: type[AnyResult],
        model: Models,
        x: Amount,
        problem: Problem,
        run: Run,
        *extras: Tensor,
    ) -> AnyResult:
        """`extras` are the further fields of `kind`. All are shaped and typed as the arguments."""
        fields: list[Any] = [*run.outcome, *extras]
        if len(problem.row_shape) > 1:
            fields[0] = fields[0].unflatten(2, problem.row_shape)
        if not is_list(model):
            fields = [field[0] for field in fields]
        if not isinstance(x, Tensor):
            fields = [field.cpu().numpy() for field in fields]
        if problem.objectives[0].threshold is None:
            fields[2:4] = None, None
        stuck = fields.pop(4)
        fields[4:4] = run.backend, run.kernel
        return kind(*fields, stuck=stuck)

    def _run(self, problem: Problem) -> Run:
        raise NotImplementedError

    def _uniform(self, problem: Problem) -> Tensor:
        """`[models, n, d]` in [0, 1), like x, drawn without the global generator."""
        x, generator = problem.x, self.generator
        if not can_read(x) and (generator is None or generator.device.type != "cuda"):
            raise InputError("in a CUDA graph, give a CUDA generator that is registered with it")
        if generator is None:
            generator = torch.Generator(x.device)
            generator.seed()
        shape = (len(problem.models), *x.shape)
        return draw_shares(shape, generator).to(x)


# Up to torch 2.11, `torch.compile` hashes an attack before its fields are set. `eps`, which stays
# required, is the only one with no default to fall back on.
BudgetedAttack.eps = math.nan


def draw_shares(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    """Uniform in [0, 1), on the generator's device."""
    return torch.rand(shape, generator=generator, device=generator.device, dtype=torch.float32)


def make_problem(
    model: Models, x: Amount, objective: Objectives, eps: Amount, bounds: Bounds | None
) -> Problem:
    check_amount("eps", eps)
    models = list(cast("Sequence[Model]", model)) if is_list(model) else [cast(Model, model)]
    if not models or not all(map(callable, models)):
        raise InputError("model must be a module or a callable, or a list of one or more")
    if isinstance(objective, (list, tuple)):
        objectives = [as_objective(each) for each in objective]
    else:
        objectives = [as_objective(cast(Objective, objective))] * len(models)
    if len(objectives) != len(models):
        raise InputError(f"there are {len(objectives)} objectives for {len(models)} models")
    if len(models) > 1 and len({each.threshold is None for each in objectives}) > 1:
        raise InputError("either all of the objectives have a threshold, or none")

    rows = as_tensor(x, "x")
    if not isinstance(x, Tensor) and isinstance(models[0], nn.Module):
        rows = rows.to(next(models[0].parameters(), rows).device)
    if not rows.is_floating_point():
        raise InputError(f"x must hold floating-point numbers, not {rows.dtype}")
    row_shape = tuple(rows.shape)[1:]
    if not row_shape or 0 in row_shape:
        raise InputError(f"x must be [n, features, ...], not {list(rows.shape)}")
    flat = (rows.flatten(1) if len(row_shape) > 1 else rows).contiguous()
    low, high = bounds or (None, None)
    return Problem(
        models,
        objectives,
        flat,
        row_shape,
        _operand(eps, "eps", flat, row_shape),
        -math.inf if low is None else _operand(low, "the lower bound", flat, row_shape),
        math.inf if high is None else _operand(high, "the upper bound", flat, row_shape),
    )


def _operand(amount: Amount, name: str, x: Tensor, row_shape: tuple[int, ...]) -> Operand:
    if isinstance(amount, (float, int, Real)):
        return float(amount)
    values = as_tensor(amount, name)
    if values.device != x.device and not can_read(x):
        raise InputError(f"in a CUDA graph, {name} must be a number or a tensor on x's device")
    values = values.to(x.device, torch.float64)
    shape = (len(x), *row_shape)
    padded = (1,) * (len(shape) - values.ndim) + tuple(values.shape)
    if len(padded) > len(shape) or any(a not in (1, b) for a, b in zip(padded, shape, strict=True)):
        raise InputError(
            f"{name} has shape {list(values.shape)}, which does not broadcast to x's, "
            f"{list(shape)}; a value for each row has shape {[shape[0], *[1] * len(shape[1:])]}"
        )
    if math.prod(padded[1:]) > 1:
        values = values.expand(padded[0], *row_shape)
        return values.reshape(padded[0], x.shape[1])
    return values.reshape(padded[0], 1)


def check_amount(name: str, amount: Amount | None) -> None:
    """Checks a plain number at once; an array is checked with x."""
    if amount is not None and isinstance(amount, (float, int, Real, str)):
        check_non_negative(name, cast(float, amount))


def is_list(model: Models) -> bool:
    if isinstance(model, nn.ModuleList):
        return type(model).forward is nn.Module.forward
    return isinstance(model, (list, tuple))
