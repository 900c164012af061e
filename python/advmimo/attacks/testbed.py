"""A test set as an attack meets it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from advmimo.attacks.problem import Models
from advmimo.attacks.result import Result
from advmimo.models.noise import Smoothed
from advmimo.objectives import Objective
from advmimo.results.runs import Execution
from advmimo.runtime.progress import Progress, silent
from advmimo.threats.threat import Threat

# Rows for one call of an attack: enough to keep a device busy, few enough to show progress.
_CPU_ROWS_AT_ONCE = 2400
_GPU_ROWS_AT_ONCE = 2**16

Parts = Sequence[Result[Tensor]]
"""The results on consecutive runs of a test set's rows."""


class Aim(NamedTuple):
    """One harm to attempt on a test set: what an attack meets, and what it maximises."""

    model: Models
    """The module to attack, or a list of networks that are each attacked apart."""
    objective: Objective | Sequence[Objective]
    """What to maximise, for all of the test rows; or one objective for each network of a list."""
    threat: Threat | None = None
    """What the attacker may do to those rows, with no budget; by default the test set's."""
    aside_on: int | None = None
    """Makes it an attack of its own on the first so many rows, which gives `Findings.asides`.
    Built-in attacks at a fixed budget make it; `min_eps` and a user's own do not."""
    further: Sequence[Objective] = ()
    """Ways to one greater harm, which an attack that stops at `objective` then tries in turn."""

    def under(self, default: Threat) -> "Aim":
        """Takes a `Joint` apart, if the threat gives each of its networks a change of its own.

        Args:
            default: The test set's threat, for an aim that has none.

        Returns:
            The aim, with its model as that threat meets it.
        """
        return self._replace(model=(self.threat or default).targets(self.model))

    @property
    def is_smoothed(self) -> bool:
        """Whether a model that is attacked adds noise to its input."""
        models = self.model if isinstance(self.model, Sequence) else [self.model]
        return any(isinstance(each, Smoothed) for each in models)

    def objective_for(self, rows: Tensor | slice) -> Objective | Sequence[Objective]:
        """Narrows the objective to some of the test rows.

        Args:
            rows: Their indices `[m]`, or a slice.

        Returns:
            The objective for those rows, or one for each network, as `objective` is.
        """
        if isinstance(self.objective, Sequence):
            return [each.select(rows) for each in self.objective]
        return self.objective.select(rows)


class Rehearsal(NamedTuple):
    """Other rows than the test's, on which an attacker fits one variable for all that it meets."""

    x: Tensor
    """`[m, ...]`: the rows that the attacker knows, in the model's input units."""
    threat: Threat
    """The task's threat, with the data of these rows."""
    aims: Sequence[Aim]
    """The aims on these rows. One variable is fitted for each."""
    judge: Aim | None = None
    """Its mean chooses among the variables, so it needs no gradient; by default the first aim."""


class Findings(NamedTuple):
    """What an attack found on a test set, for each aim that was attacked.

    Under a random threat each candidate is on a draw of its own, so the worst of them is partly
    luck: choose among the `variables` on other draws than those that you score.
    """

    candidates: list[Tensor]
    """For each aim, the attacked inputs `x_adv`: `[n, ...]`, or `[networks, n, ...]` where the
    networks were attacked apart."""
    execution: Execution
    """How the attack ran: its backend and kernel, and any count of its queries."""
    threat: Threat
    """The attack's, held to the task's, with one number as its budget."""
    variables: list[Tensor]
    """What the attacker chose, for each candidate."""
    threats: list[Threat]
    """Each candidate's: `threat`, or its aim's own with the same budget."""
    asides: Sequence[Tensor] = ()
    """An `x_adv` for each aim that has `aside_on`, if the attack made them."""
    ran_to_the_end: bool = False
    """No row stopped for good once it was broken, so the harm past that point counts too."""
    noise_draw: int = 0
    """A smoothed model is measured on several draws of its noise, and this counts them. After the
    first, what is slow to work out, and is not of the model, may be left out."""

    @classmethod
    def of(cls, candidates: Sequence[Tensor], threat: Threat) -> "Findings":
        """Makes findings from attacked inputs that came from elsewhere, for a test set to measure.

        Args:
            candidates: For each aim, the attacked inputs, in the shape of that field.
            threat: What they were held to, with its budget. Its variable must be the model's input.

        Returns:
            Findings in which each candidate is its own variable.
        """
        found = list(candidates)
        return cls(found, Execution("torch", None), threat, found, [threat] * len(found))


class Testbed:
    """Test inputs `x` `[n, ...]`, the task's threat to them, and the aims to attack in turn."""

    def __init__(
        self,
        x: Tensor,
        threat: Threat,
        aims: Iterable[Aim],
        progress: Progress = silent,
        rehearsal: Rehearsal | None = None,
    ) -> None:
        self.x, self.threat, self.progress = x, threat, progress
        given = [Aim(*aim) for aim in aims]
        self.aims = [aim.under(threat) for aim in given if aim.aside_on is None]
        self.asides = [
            Testbed(x[: aim.aside_on], aim.threat or threat, [Aim(*aim[:2])], progress)
            for aim in given
            if aim.aside_on is not None
        ]
        self.rehearsal = rehearsal
        self.searches: dict[int, Any] = {}
        """What an attack keeps from one budget to the next, by its `id`."""

    def in_parts(self, attack: Callable[[slice], Result[Tensor]], label: str) -> Parts:
        count, parts = len(self.x), []
        size = _CPU_ROWS_AT_ONCE if self.x.is_cpu else _GPU_ROWS_AT_ONCE
        self.progress(label, 0, count)
        for first in range(0, count, size):
            parts.append(attack(slice(first, first + size)))
            self.progress(label, min(first + size, count), count)
        return parts

    def findings(self, runs: Sequence[Parts], threat: Threat, threats: list[Threat]) -> Findings:
        """From a run for each aim. A user's attack may give any object with a result's fields."""
        execution = getattr(runs[0][0], "execution", Result.execution)(runs)
        candidates = [joined(parts, "x_adv") for parts in runs]
        pairs = zip(runs, candidates, threats, strict=True)
        variables = [x if own.is_plain else joined(parts, "variable") for parts, x, own in pairs]
        return Findings(candidates, execution, threat, variables, threats)


def joined(parts: Parts, name: str) -> Tensor:
    """A field of the parts, for all of the rows. Their axis follows any of the models."""
    return torch.cat([getattr(part, name) for part in parts], parts[0].value.ndim - 1)
