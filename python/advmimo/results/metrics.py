"""What is measured, and what a measurement of it holds."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from advmimo.errors import check_count
from advmimo.results.rows import Row

_PART = re.compile(r"(.+)_(?:low|high|by_(.+))")


@dataclass(frozen=True)
class Bound:
    """Where a certificate states how bad a metric can get: under `key`, or as 1 less that."""

    key: str
    is_complement: bool = False


@dataclass(frozen=True, eq=False)
class Metric:
    """A quantity in a task's results, and how to show it. Two with one `key` are the same metric.

    Example:
        >>> from advmimo.results import Metric
        >>> found = Metric("found", "Found", "%", scale=100, digits=1, higher_is_better=True)
        >>> found.heading, found.text(0.9312)
        ('Found (%)', '93.1')
    """

    key: str
    """Its name in JSON and CSV, where the value is not scaled: letters, digits and `_`."""
    name: str = ""
    """Its name in tables and figures; by default the key, in words."""
    unit: str = ""
    """The unit of the value times `scale`."""
    scale: float = 1.0
    """What the value is multiplied by to be shown, such as 100 for a percentage."""
    digits: int | None = None
    """How many digits are shown after the point; None for four significant ones."""
    higher_is_better: bool = False
    """Whether more is better for the model. That makes a `bound` a floor, and not a ceiling."""
    shown_as: Literal["curve", "column", "budget", "hidden"] = "curve"
    """A curve is a figure against eps, and a column too. A budget is eps in a physical unit. What
    is hidden is only in JSON and CSV."""
    bound: Bound | None = None
    """`results.metrics.Bound(key)` names the key under which a certificate limits this metric."""

    def __post_init__(self) -> None:
        check_count("a metric's digits", self.digits or 0, least=0, most=17)
        object.__setattr__(self, "name", self.name or self.key.replace("_", " ").capitalize())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Metric) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    @property
    def heading(self) -> str:
        """The name with its unit, for a column or an axis."""
        return f"{self.name} ({self.unit})" if self.unit else self.name

    @property
    def noun(self) -> str:
        """The name within a sentence, where an acronym keeps its capitals."""
        return self.name if self.name[1:2].isupper() else self.name[:1].lower() + self.name[1:]

    def text(self, value: float) -> str:
        """Formats a value for a table.

        Args:
            value: As it is stored, before `scale`.

        Returns:
            The scaled and rounded number, without its unit.
        """
        value *= self.scale
        is_fixed = self.digits is not None and abs(value) < 1e6
        return f"{value:.{self.digits}f}" if is_fixed else f"{value:.4g}"


def percentage(key: str, name: str, unit: str = "%") -> Metric:
    """A column for a share between 0 and 1."""
    return Metric(key, name, unit, scale=100, digits=1, shown_as="column")


def fact(key: str) -> Metric:
    """What only JSON and CSV hold, such as a count."""
    return Metric(key, shown_as="hidden")


class Measurement(NamedTuple):
    """What one run measured of one metric."""

    value: float | str | None
    """The number, before the metric's `scale`; or a word, for some facts. It is None where the
    metric does not apply, which voids the other parts."""
    interval: tuple[float, float] | None = None
    """The low and the high end of its 95% confidence interval."""
    by_group: Mapping[str, Sequence[Any]] = {}
    """For each way to group, by its name, a value for each group."""
    by_fold: Sequence[float] | None = None
    """Its means over up to 20 consecutive parts of the test inputs. Two runs on the same inputs are
    compared part by part, which gives their difference an interval."""


Measurements = dict[Metric, Measurement]


@dataclass(frozen=True)
class Baseline:
    """What an attacked model is set beside, such as the same model under no attack.

    Example:
        >>> from advmimo.results import Baseline, Metric
        >>> Baseline("ideal", "the ideal").of(Metric("error")).key
        'ideal_error'
    """

    key: str
    """Goes, with a `_`, before a metric's key to name this baseline's value of that metric."""
    name: str
    """What tables and figures call it."""
    follows_budget: bool = False
    """It is measured at each budget, as noise of the attack's size is."""

    def of(self, metric: Metric) -> Metric:
        """Names this baseline's value of a metric.

        Args:
            metric: A metric of the attacked model.

        Returns:
            The metric under which a run holds the baseline's value, in the same unit.
        """
        name = f"{self.key.replace('_', ' ').capitalize()} {metric.noun}"
        shown_as = "column" if metric.shown_as == "curve" else metric.shown_as
        key = f"{self.key}_{metric.key}"
        return replace(metric, key=key, name=name, shown_as=shown_as, bound=None)

    def of_all(self, measurements: Measurements) -> Measurements:
        """Marks measurements as this baseline's, so that they can join those of a run.

        Args:
            measurements: What the baseline scored, under the metrics' own keys.

        Returns:
            The same measurements, each under `of` its metric.
        """
        return {self.of(metric): each for metric, each in measurements.items()}


CLEAN = Baseline("clean", "no attack")
UNDEFENDED = Baseline("undefended", "undefended")

# What any task's results may hold. A task can declare one again, in its own words.
CERTIFIED = percentage("certified_rate", "Proven safe")
BROKEN = replace(
    percentage("success_rate", "Broken"), shown_as="curve", bound=Bound(CERTIFIED.key, True)
)
VALUE_BOUND = Metric("value_bound", shown_as="column")
VALUE = Metric("value", bound=Bound(VALUE_BOUND.key))
"""The mean of the objective."""
STUCK = percentage("stuck_rate", "Stuck", "% never moved")
SAMPLES, QUERIES, SECONDS = fact("samples"), fact("queries"), fact("seconds")
TRAINING_RECORDS = fact("training_records")
PRIVACY_EPS_SPENT, PRIVACY_DELTA_SPENT = fact("privacy_eps_spent"), fact("privacy_delta_spent")
_FACTS = (SAMPLES, QUERIES, SECONDS, TRAINING_RECORDS, PRIVACY_EPS_SPENT, PRIVACY_DELTA_SPENT)
COMMON = (BROKEN, VALUE, CERTIFIED, VALUE_BOUND, STUCK, *_FACTS)


def plain(
    values: Mapping[Metric, float | str | None] | Mapping[str, float | None],
) -> Measurements:
    """Measurements that are a value alone, by metric or by its key."""
    return {
        key if isinstance(key, Metric) else Metric(key): Measurement(value)
        for key, value in values.items()
    }


def flattened(measurements: Measurements) -> Row:
    row: Row = {}
    for metric, (value, interval, by_group, by_fold) in measurements.items():
        parts: Row = {"_low": interval[0], "_high": interval[1]} if interval else {}
        parts |= {f"_by_{group}": values for group, values in by_group.items()}
        parts |= {} if by_fold is None else {"_by_fold": by_fold}
        row[metric.key] = value
        row |= {metric.key + end: None if value is None else part for end, part in parts.items()}
    return row


def unflattened(row: Row) -> Measurements:
    found = {key: Measurement(value) for key, value in row.items()}
    for key, value in row.items():
        whole, group = match.groups() if (match := _PART.fullmatch(key)) else (None, None)
        if whole not in found:
            continue
        if group is None and {f"{whole}_low", f"{whole}_high"} <= row.keys():
            part: Row = {"interval": (row[f"{whole}_low"], row[f"{whole}_high"])}
        elif group == "fold":
            part = {"by_fold": value or ()}
        elif group is not None and isinstance(value, list | None):
            part = {"by_group": {**found[whole].by_group, group: value or ()}}
        else:
            continue
        found[whole] = found[whole]._replace(**part)
        del found[key]
    return {Metric(key): each for key, each in found.items()}
