"""One attack or certificate at one budget: what a row of results says."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self, cast

from advmimo.results.metrics import (
    QUERIES,
    STUCK,
    Baseline,
    Measurement,
    Measurements,
    Metric,
    flattened,
    plain,
    unflattened,
)
from advmimo.results.rows import Row
from advmimo.results.statistics import Estimate

CERTIFY = "certify"
"""What a study calls a certificate, among its attacks."""
RUN_KEYS = ("attack", "eps", "backend", "kernel", "reason")


class Execution(NamedTuple):
    """How an attack ran."""

    backend: str
    kernel: str | None
    queries: float | None = None
    """For each input, if the attack counts them."""
    stuck_rate: float | None = None
    """The share of inputs that it found no direction for, if it can tell."""
    reason: str | None = None
    """Why the whole-loop kernel did not run."""


@dataclass(frozen=True)
class Run:
    """One attack or certificate at one budget, with what it measured.

    `run[metric]` is the value of a `Metric`, and `metric in run` says whether there is one.

    Example:
        >>> from advmimo.results import Measurement, Metric, Run
        >>> error = Metric("error")
        >>> run = Run("pgd", 0.1, {error: Measurement(2.5, interval=(2.0, 3.0))})
        >>> run[error], run.as_row()["error_high"], Metric("delay") in run
        (2.5, 3.0, False)
    """

    attack: str
    """The attack's name, such as "pgd"."""
    eps: float = math.nan
    """The budget, in input units. A baseline has none, and so NaN."""
    measurements: Measurements = field(default_factory=dict)
    """A `Measurement` for each `Metric`. The budget in physical units and the baselines' scores are
    among them."""
    backend: str | None = None
    """What the attack ran on: cpu or cuda for the kernels, or torch."""
    kernel: str | None = None
    """Which kernel ran (loop, pass or step), or None for plain torch."""
    is_certificate: bool = False
    """Whether it holds a proof, beside what its attack found."""
    point: Mapping[str, Any] = field(default_factory=dict)
    """In a sweep, its value for each key of the study."""
    reason: str | None = None
    """Why the whole-loop kernel did not run. A row has the key only if there is one."""

    @classmethod
    def of(
        cls, attack: str, eps: float, how: Execution, found: Measurements, *, is_certificate: bool
    ) -> Self:
        """Makes the run of an attack that has just finished.

        Args:
            attack: The attack's name.
            eps: Its budget, in input units.
            how: How it ran. Its counts of queries and of stuck rows join the measurements.
            found: What the task measured.
            is_certificate: Whether `found` holds a proof.

        Returns:
            The run.
        """
        counts = {QUERIES: how.queries, STUCK: how.stuck_rate}
        known = plain({metric: count for metric, count in counts.items() if count is not None})
        return cls(
            attack, eps, found | known, how.backend, how.kernel, is_certificate, reason=how.reason
        )

    @classmethod
    def from_row(cls, row: Row, keys: Sequence[str] = (), is_certificate: bool = False) -> Self:
        """Reads a run back from its stored form.

        Args:
            row: One of the results' `rows`. An audit's has no attack.
            keys: The study's keys, if it is from a sweep.
            is_certificate: The results are those of `certify`. A sweep's row says so itself.

        Returns:
            The run. Its metrics have only their keys, which is enough to look them up.
        """
        attack = row.get("attack", "")
        return cls(
            attack,
            row.get("eps", math.nan),
            unflattened({key: value for key, value in row.items() if key not in RUN_KEYS}),
            row.get("backend"),
            row.get("kernel"),
            is_certificate or attack == CERTIFY,
            {key: row[key] for key in keys if key in row},
            row.get("reason"),
        )

    def as_row(self) -> Row:
        """Flattens the run to its stored form.

        Returns:
            A dict with each metric's value under its key. An interval is under `KEY_low` and
            `KEY_high`, and the values of groups under `KEY_by_GROUP`.
        """
        own = {key: getattr(self, key) for key in RUN_KEYS if key != "reason" or self.reason}
        return {**self.point, **own, **flattened(self.measurements)}

    def __contains__(self, metric: Metric) -> bool:
        """Whether it was measured, and applies."""
        return self.get(metric) is not None

    def __getitem__(self, metric: Metric) -> float:
        """Returns the value of a `metric` that was measured, before its `scale`."""
        return cast(float, self.measurements[metric].value)

    def get(self, metric: Metric) -> float | None:
        """Looks up a value that may be missing.

        Args:
            metric: The metric, of which only the key counts.

        Returns:
            Its value, before `scale`; None if it was not measured, or does not apply.
        """
        return cast(float | None, self.measurements.get(metric, Measurement(None)).value)

    def estimate(self, metric: Metric) -> Estimate:
        """Looks up a value with its 95% interval.

        Args:
            metric: One that was measured.

        Returns:
            A named tuple of `value`, `low` and `high`. With no interval, both ends are the value.
        """
        value = self[metric]
        return Estimate(value, *(self.measurements[metric].interval or (value, value)))

    def proven(self, metric: Metric) -> float | None:
        """Looks up what a certificate proves of a metric.

        Args:
            metric: The task's own, whose `bound` says where the proof is stored.

        Returns:
            The worst that any attack within `eps` could make it; None if this run does not prove
            that.
        """
        if metric.bound is None or (bound := self.get(Metric(metric.bound.key))) is None:
            return None
        return 1 - bound if metric.bound.is_complement else bound

    def baseline(self, baseline: Baseline) -> "Run":
        """Looks up what a baseline scored on the same inputs.

        Args:
            baseline: Such as `results.metrics.CLEAN`, the model under no attack.

        Returns:
            A run with the baseline's name, and its scores under the metrics' own keys.
        """
        start = f"{baseline.key}_"
        own = {
            Metric(metric.key.removeprefix(start)): each
            for metric, each in self.measurements.items()
            if metric.key.startswith(start)
        }
        return Run(baseline.name, measurements=own)

    @cached_property
    def coordinates(self) -> Row:
        """What tells it from the other runs of a sweep: its `point`, `attack` and `eps`."""
        return {**self.point, "attack": self.attack, "eps": self.eps}


def matching(runs: Iterable[Run], **where: Any) -> list[Run]:
    for key, value in where.items():
        runs = [run for run in runs if run.coordinates.get(key) == value]
    return list(runs)


def distinct(runs: Iterable[Run], key: str) -> list[Any]:
    return list(dict.fromkeys(run.coordinates.get(key) for run in runs))


def grouped(runs: Iterable[Run], keys: Sequence[str]) -> list[list[Run]]:
    groups: dict[str, list[Run]] = {}
    for run in runs:
        groups.setdefault(repr([run.coordinates.get(key) for key in keys]), []).append(run)
    return list(groups.values())
