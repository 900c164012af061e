"""What all attacks share: a threat, a call on some rows, and a run over a test set."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Self, TypedDict, cast

import torch
from torch import Tensor

from advmimo.arrays import can_read
from advmimo.attacks.problem import Models, Objectives, Problem, make_problem
from advmimo.attacks.rehearsal import Move, applied, as_one_row, best_of
from advmimo.attacks.result import Array, Result
from advmimo.attacks.testbed import Aim, Findings, Parts, Rehearsal, Testbed
from advmimo.backends.dispatch import BACKENDS, Backend, Run
from advmimo.errors import InputError, choose
from advmimo.objectives import Objective
from advmimo.threats.region import Chance
from advmimo.threats.threat import Amount, Bounds, Threat, as_threat
from advmimo.threats.units import NORMS, Norm


class SharedOptions(TypedDict, total=False):
    """The fields of `BudgetedAttack` but `eps`, for the functions' signatures."""

    bounds: Bounds | None
    norm: Norm | None
    threat: Threat | None
    fixed_inputs: Any
    generator: torch.Generator | None
    backend: Backend


@dataclass(frozen=True, kw_only=True, repr=False)
class BudgetedAttack:
    """An attack within a threat: `threat`, or the plain one of `eps`, `norm` and `bounds`."""

    eps: Amount | None = None
    """The budget: how far the input may move, in its own units. A number or an array."""
    bounds: Bounds | None = None
    """`(low, high)`: the range that the attacked input must stay in."""
    norm: Norm | None = None
    """Under "linf" each feature may move by `eps`; under "l2" that is a row's whole move. By
    default it is the threat's own, or else "linf"."""
    threat: Threat | None = None
    """What the attacker may do. `eps`, `bounds` and `norm` give what it leaves open."""
    fixed_inputs: Any = field(default=None, repr=False)
    """The model's further arguments; see `FixedInputs`."""
    generator: torch.Generator | None = None
    """For whatever is random. Without one, each call is seeded by the operating system."""
    backend: Backend = "auto"
    """Where it runs: "native" on a compiled kernel, "torch" on none, or "auto" to choose."""
    threat_model: Threat = field(init=False, repr=False, compare=False)
    """The whole threat, with its budget."""
    row_by_row: ClassVar[bool] = True
    """A row's result does not depend on the other rows' values, as privacy needs."""
    needs_threshold: ClassVar[bool] = False
    """Whether it works only on an objective that has a threshold."""
    serves_smaller_budgets: ClassVar[bool] = False
    """One search of a test set answers for every budget up to the attack's own."""
    is_aimed: ClassVar[bool] = True
    """False for noise, which runs once: the worse of a draw for each aim would flatter it."""
    comparing_rounds: ClassVar[int] = 1
    """Under a random threat, points are compared on this many times the draws of one step."""

    def __post_init__(self) -> None:
        if self.norm is not None and self.norm not in NORMS:
            object.__setattr__(self, "norm", choose("norm", self.norm, NORMS))
        if self.backend not in BACKENDS:
            object.__setattr__(self, "backend", choose("backend", self.backend, BACKENDS))
        whole = as_threat(self.threat, self.eps, self.norm, self.bounds, self.fixed_inputs)
        object.__setattr__(self, "threat_model", whole)

    def __repr__(self) -> str:
        shown = (f"{name}={value!r}" for name, value in shown_fields(self).items())
        return f"{type(self).__name__}({', '.join(shown)})"

    def __call__(self, model: Models, x: Array, objective: Objectives) -> Result[Array]:
        """Maximises `objective(model(x_adv))` for each row of `x`.

        Args:
            model: A module, a function of a batch, or a list of them, as in `pgd`.
            x: The clean inputs `[n, ...]`, as a tensor or a NumPy array.
            objective: The score to raise, `[n]` from the model's outputs.

        Returns:
            What the attack's function returns: the attacked inputs, with their scores.
        """
        problem = self._problem(model, x, objective)
        return problem.result(Result, self._run(problem))

    def under(self, threat: Threat) -> Self:
        """Returns the same attack, with `threat` and its budget in place of its own."""
        rest = replace(threat, eps=None, bounds=None)
        norm = None if self.norm is None else threat.norm
        limits: dict[str, Any] = {"eps": threat.eps, "norm": norm, "bounds": threat.bounds}
        return replace(self, **limits, threat=rest, fixed_inputs=None)

    def evaluate(self, testbed: Testbed, eps: float, label: str) -> Findings:
        """Attacks a test set within its task's threat, as `experiments.evaluate` asks.

        Args:
            testbed: The test inputs, with the task's threat and aims.
            eps: The budget to answer for, in input units.
            label: What the progress display calls this attack.

        Returns:
            The attacked inputs for each aim, which the test set then measures.
        """
        threat = held_to(self, testbed.threat)
        aims = testbed.aims if self.is_aimed and not testbed.rehearsal else testbed.aims[:1]
        threats = [held_to(self, aim.threat or testbed.threat) for aim in aims]
        if self.is_aimed and testbed.rehearsal:
            testbed.progress(label, 0, len(testbed.x))
            move = self._rehearse(testbed.rehearsal)
            runs = [self.under(threats[0])._over_with(move, testbed, aims[0], label)]
        else:
            pairs = zip(threats, aims, strict=True)
            runs = [self.under(own)._over(testbed, aim, label) for own, aim in pairs]
        threats = [replace(own, eps=eps) for own in threats]
        found = testbed.findings(runs, replace(threat, eps=eps), threats)
        presses_on = not testbed.rehearsal and all(map(self._presses_on, threats, aims))
        found = found._replace(ran_to_the_end=presses_on or not self.stops_when_broken)
        for aside in testbed.asides:
            first = self.threat_model.select(testbed.x, slice(len(aside.x)))
            attack = self._to_the_end().under(first)
            more = attack.evaluate(aside, eps, f"{label}, second aim").candidates
            found = found._replace(asides=[*found.asides, *more])
        return found

    @property
    def stops_when_broken(self) -> bool:
        """Whether the search leaves a row as soon as it is broken."""
        return False

    def pressed_on(
        self, model: Models, x: Tensor, further: Sequence[Objective], broken: Tensor
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Attacks broken rows again, for a greater harm than the one at which the search stopped.

        Args:
            model: The model that was attacked.
            x: All of the clean inputs, `[n, ...]`.
            further: Objectives to try in turn, each on the rows that the earlier ones left.
            broken: `[n]` bool, the rows to attack.

        Yields:
            For each objective, the indices, `x_adv` and `variable` of the rows that it breaks.
        """
        rows = broken.nonzero()[:, 0]
        for objective in further:
            attack = self._follow_up().under(self.threat_model.select(x, rows))
            more = attack(model, x[rows], objective.select(rows))
            done = cast(Tensor, more.success)
            yield rows[done], more.x_adv[done], more.variable[done]
            rows = rows[~done]

    def _presses_on(self, threat: Threat, aim: Aim) -> bool:
        # Under chance, the worse of two attempts would be partly luck.
        is_random = threat.is_random or aim.is_smoothed
        return self.stops_when_broken and bool(aim.further) and not is_random

    def _follow_up(self) -> "BudgetedAttack":
        """What presses on. It knows no more of the model than this attack does."""
        return self

    def _to_the_end(self) -> Self:
        """The same attack for an objective that may have no threshold to stop at."""
        return self

    def _rehearse(self, rehearsal: Rehearsal) -> Move:
        """It is given nothing of the test."""

        def one_row(aim: Aim) -> Problem:
            own = self.under(held_to(self, aim.threat or rehearsal.threat))
            problem = own._problem(aim.model, rehearsal.x, aim.objective)
            return as_one_row(problem, self._generator(rehearsal.x), self.comparing_rounds)

        runs = [self._run(one_row(aim)) for aim in rehearsal.aims]
        moves = [Move(run.outcome.points, run) for run in runs]
        return best_of(moves, one_row(rehearsal.judge or rehearsal.aims[0]))

    def _over_with(self, move: Move, testbed: Testbed, aim: Aim, label: str) -> Parts:
        def apply(rows: slice) -> Result[Tensor]:
            own = self.under(self.threat_model.select(testbed.x, rows))
            problem = own._problem(aim.model, testbed.x[rows], aim.objective_for(rows)).drawn()
            return problem.result(Result, applied(move, problem))

        return testbed.in_parts(apply, label)

    def _over(self, testbed: Testbed, aim: Aim, label: str) -> Parts:
        def attack(rows: slice) -> Result[Tensor]:
            own = self.under(self.threat_model.select(testbed.x, rows))
            x = testbed.x[rows]
            result = own(aim.model, x, aim.objective_for(rows))
            if result.success is None or not self._presses_on(self.threat_model, aim):
                return result
            x_adv, variable = result.x_adv.clone(), result.variable.clone()
            further = [each.select(rows) for each in aim.further]
            for at, worse, moved in own.pressed_on(aim.model, x, further, result.success):
                x_adv[at], variable[at] = worse, moved
            return replace(result, x_adv=x_adv, variable=variable)

        return testbed.in_parts(attack, label)

    def _problem(self, model: Models, x: Amount, objective: Objectives) -> Problem:
        threat = self.threat_model
        problem = make_problem(model, x, objective, threat, self.backend).under_noise(threat)
        to_inputs = problem.region.to_inputs
        if to_inputs is None or not to_inputs.threat.is_random:
            return problem
        centre, draws = problem.region.centre, to_inputs.threat.draws_per_step
        chance = Chance.of(self._generator(centre), draws, centre, self.comparing_rounds)
        return problem._replace(region=problem.region._replace(chance=chance))

    def _run(self, problem: Problem) -> Run:
        raise NotImplementedError

    def _uniform(self, problem: Problem) -> Tensor:
        """`[models, n, d]` in [0, 1), like the rows, drawn without the global generator."""
        x = problem.region.centre
        return draw_shares((len(problem.models), *x.shape), self._generator(x)).to(x)

    def _generator(self, x: Tensor) -> torch.Generator:
        generator = self.generator
        if not can_read(x) and (generator is None or generator.device.type != "cuda"):
            raise InputError("in a CUDA graph, give a CUDA generator that is registered with it")
        if generator is None:
            generator = torch.Generator(x.device)
            generator.seed()
        return generator


def held_to(attack: BudgetedAttack, task: Threat) -> Threat:
    """The attack's threat within a task's. A norm that was asked for is kept, or else refused."""
    task.norm_for(attack.norm)
    return attack.threat_model.within(task)


def shown_fields(attack: BudgetedAttack) -> dict[str, Any]:
    """Checkpoints record these, so a plain attack's are the same in every version."""
    shown = {each.name: getattr(attack, each.name) for each in fields(attack) if each.repr}
    if attack.threat is None:
        del shown["threat"]
    return shown | {"norm": attack.threat_model.norm}


def draw_shares(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    """Uniform in [0, 1), on the generator's device."""
    return torch.rand(shape, generator=generator, device=generator.device, dtype=torch.float32)
