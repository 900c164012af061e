"""Attacks on a task's model, scored by the task."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from advmimo.arrays import as_tensor
from advmimo.attacks import MinEps
from advmimo.attacks.base import BudgetedAttack
from advmimo.attacks.protocol import Attack
from advmimo.backends.isolation import evaluating
from advmimo.errors import InputError, check_count, check_non_negative
from advmimo.experiments.maps import maps_of
from advmimo.experiments.results import INPUTS_FORMAT, as_results
from advmimo.experiments.running import Runner
from advmimo.experiments.withholding import without_paths
from advmimo.io.files import PathLike
from advmimo.models.origin import origin_of
from advmimo.results.metrics import UNDEFENDED, plain
from advmimo.results.rows import Row
from advmimo.results.runs import Execution, Run
from advmimo.runtime.devices import resolve_device
from advmimo.runtime.interrupts import interruptible, stopping
from advmimo.runtime.progress import Progress, silent
from advmimo.tasks._old import OldTrial
from advmimo.tasks.protocol import Sampling, Task, TestSet
from advmimo.tasks.registry import check_task

MAX_SAMPLES = 1_000_000
Labelled = tuple[str, Attack] | tuple[str, float, Attack]
# Of a budget, for one that has been through float32.
_ROUNDING = 1e-6


@dataclass(frozen=True)
class Evaluation:
    task: Task
    settings: Row
    runs: list[Run]
    """One for each attack and budget."""
    inputs: dict[str, Tensor] | None
    """`x`, and `x_adv` with a leading axis that follows `rows`, if they were kept."""
    withholds: bool = False
    """A model is private, so `as_json` has no map of users and no path of the data."""

    @cached_property
    def rows(self) -> list[Row]:
        """A flat record for each run, as in JSON."""
        return [run if isinstance(run, dict) else run.as_row() for run in self.runs]  # OLD

    def as_json(self) -> Row:
        """Where the inputs were kept, `maps` has what a report draws of the last row."""
        if self.withholds:
            return as_results(without_paths(self.task, self.settings), self.rows)
        return as_results(self.settings, self.rows, **maps_of(self.inputs, len(self.rows) - 1))

    def save_inputs(self, path: PathLike) -> None:
        if self.inputs is None:
            raise InputError("the inputs were not kept; evaluate with keep_inputs=True")
        INPUTS_FORMAT.write(path, {"results": self.as_json()}, self.inputs)


def evaluate(
    task: Task,
    model: nn.Module,
    attacks: Sequence[Labelled],
    *,
    surrogate: nn.Module | None = None,
    feasible_for: nn.Module | None = None,
    undefended: nn.Module | None = None,
    samples: int | None = None,
    seed: int = 0,
    device: torch.device | str = "cpu",
    keep_inputs: bool = False,
    disclose: bool = False,
    is_fitted: bool = False,
    progress: Progress = silent,
) -> Evaluation:
    """Runs each `(name, attack)` on the same test inputs. The models move to `device`.

    A row's `eps` is its attack's: the largest, if it differs by feature. `(name, eps, attack)` is
    for an attack that has no `eps`, which is then held to it, and for a smaller budget of `MinEps`.
    With a `surrogate`, the attacks see only that, and `model` is scored on what they find.
    A task that tests only inputs which `model` gets right asks the same of the surrogate, or else
    of `feasible_for`. The clean utility of an `undefended` model is added to each row.
    The JSON of a private model has no map and no path of the data, unless you `disclose` them.
    The task's settings are checked against the model, unless it `is_fitted` by `open_subject`.
    """
    check_task(type(task))
    if samples is not None:
        check_count("samples", samples, most=MAX_SAMPLES)
    check_count("the number of attacks", len(attacks))
    planned, progress = list(map(_with_budget, attacks)), stopping(progress)
    device = resolve_device(device)
    known = model if surrogate is None else surrogate
    if surrogate is not None and feasible_for is not None:
        raise InputError("the inputs are feasible for the surrogate already; drop feasible_for")
    other = known if feasible_for is None else feasible_for
    runs, kept = [], []
    with interruptible(), evaluating(model.to(device)), evaluating(other.to(device)):
        if not is_fitted:
            task = task.fitted_to(model, asdict(task.settings))
        second = None if other is model else other
        sampling = Sampling(samples, seed, device, second, progress)
        test_set = task.test_set(model, sampling)
        runner = Runner(OldTrial(test_set, model), known, progress)
        beside = {} if undefended is None else test_set.utility(undefended.to(device).eval())
        for name, eps, attack in planned:
            label = f"{name} at {eps:.3g}"
            candidates, how = runner.candidates(attack, eps, label)
            if not isinstance(attack, BudgetedAttack):
                _check_within(name, eps, getattr(attack, "norm", "linf"), test_set.x, candidates)
            measured, x_adv = test_set.measure(candidates)
            physical = plain(task.physical_eps(eps, getattr(attack, "norm", "linf")))
            measured = physical | measured | UNDEFENDED.of_all(beside)
            runs.append(Run.of(name, eps, Execution(**how), measured, is_certificate=False))
            if keep_inputs:
                kept.append(x_adv)
    inputs = gathered_inputs(test_set, kept) if keep_inputs else None
    withholds = not disclose and any(origin_of(each).get("privacy") for each in (model, other))
    return Evaluation(task, described_settings(task, test_set, sampling), runs, inputs, withholds)


def described_settings(task: Task, test_set: TestSet, sampling: Sampling) -> Row:
    """The task's settings, and how its test set was drawn."""
    drawn = {"samples": len(test_set.x), "seed": sampling.seed, "device": str(sampling.device)}
    return {"task": task.name, **asdict(task.settings), **drawn}


def gathered_inputs(test_set: TestSet, attacked: Sequence[Tensor]) -> dict[str, Tensor]:
    """`x` and each row's `x_adv`, with what the test set exports for them."""
    kept = [{"x": x_adv, **test_set.export(x_adv)} for x_adv in attacked]
    stacked = {f"{key}_adv": torch.stack([each[key] for each in kept]) for key in kept[0]}
    return {"x": test_set.x, **test_set.export(test_set.x)} | stacked


def _with_budget(labelled: Labelled) -> tuple[str, float, Attack]:
    if not (isinstance(labelled, tuple | list) and len(labelled) in (2, 3)):
        raise InputError('give the attacks as a list of pairs, such as [("pgd", PGD(eps=0.2))]')
    name, attack, own = labelled[0], labelled[-1], getattr(labelled[-1], "eps", None)
    if own is not None and not isinstance(own, float | int):
        own = float(as_tensor(own, "eps").max())
    if len(labelled) == 2:
        if own is None:
            raise InputError(f"the attack {name} has no eps; give it as (name, eps, attack)")
        return name, own, attack
    check_non_negative("eps", labelled[1])
    eps = float(labelled[1])
    picks_from_a_search = isinstance(attack, MinEps) and own is not None and eps <= own
    if not (own is None or picks_from_a_search or math.isclose(eps, own, rel_tol=_ROUNDING)):
        raise InputError(
            f"{name} is labelled with eps {eps:g}, but its attack has {own:g}; give (name, attack)"
        )
    return name, eps, attack


def _check_within(name: str, eps: float, norm: str, x: Tensor, found: Sequence[Tensor]) -> None:
    """A user's attack is not taken at its word. Each feature may round by a step of its own."""
    for x_adv in found:
        rounding = torch.finfo(x.dtype).eps * x_adv.abs()
        moves = ((x_adv - x).abs() - rounding).clamp_min(0).reshape(-1, x[0].numel())
        furthest = float((moves.norm(dim=1) if norm == "l2" else moves).max())
        if not furthest <= eps * (1 + 10 * _ROUNDING):
            raise InputError(f"{name} has eps {eps:g}, but moved an input by {furthest:g}")
