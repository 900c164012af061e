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
    attack: str
    eps: float = math.nan
    """In input units. A baseline has none."""
    measurements: Measurements = field(default_factory=dict)
    """With eps in physical units, and the baselines."""
    backend: str | None = None
    kernel: str | None = None
    is_certificate: bool = False
    point: Mapping[str, Any] = field(default_factory=dict)
    """In a sweep, its value for each key of the study."""
    reason: str | None = None
    """Why the whole-loop kernel did not run. A row has the key only if there is one."""

    @classmethod
    def of(
        cls, attack: str, eps: float, how: Execution, found: Measurements, *, is_certificate: bool
    ) -> Self:
        counts = {QUERIES: how.queries, STUCK: how.stuck_rate}
        known = plain({metric: count for metric, count in counts.items() if count is not None})
        return cls(
            attack, eps, found | known, how.backend, how.kernel, is_certificate, reason=how.reason
        )

    @classmethod
    def from_row(cls, row: Row, keys: Sequence[str] = (), is_certificate: bool = False) -> Self:
        """`keys` are the study's. An audit's row has no attack."""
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
        own = {key: getattr(self, key) for key in RUN_KEYS if key != "reason" or self.reason}
        return {**self.point, **own, **flattened(self.measurements)}

    def __contains__(self, metric: Metric) -> bool:
        """Whether it was measured, and applies."""
        return self.get(metric) is not None

    def __getitem__(self, metric: Metric) -> float:
        return cast(float, self.measurements[metric].value)

    def get(self, metric: Metric) -> float | None:
        return cast(float | None, self.measurements.get(metric, Measurement(None)).value)

    def estimate(self, metric: Metric) -> Estimate:
        """Where there is no interval, its ends are the value."""
        value = self[metric]
        return Estimate(value, *(self.measurements[metric].interval or (value, value)))

    def proven(self, metric: Metric) -> float | None:
        """The worst that any attack could make `metric`, if this run proves that."""
        if metric.bound is None or (bound := self.get(Metric(metric.bound.key))) is None:
            return None
        return 1 - bound if metric.bound.is_complement else bound

    def baseline(self, baseline: Baseline) -> "Run":
        """What it scored on the same inputs, under the metrics' own keys."""
        start = f"{baseline.key}_"
        own = {
            Metric(metric.key.removeprefix(start)): each
            for metric, each in self.measurements.items()
            if metric.key.startswith(start)
        }
        return Run(baseline.name, measurements=own)

    @cached_property
    def coordinates(self) -> Row:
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
