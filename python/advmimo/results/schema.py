"""What the keys of a task's results mean. It is data alone, so a file of results can hold it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from advmimo.errors import InputError
from advmimo.results.metrics import CLEAN, COMMON, STUCK, UNDEFENDED, Baseline, Metric
from advmimo.results.runs import RUN_KEYS, Run
from advmimo.results.smoothed import FACTS, expected_bounds

_LONGEST_NAME = 40


@dataclass(frozen=True)
class Label:
    """How a setting, or another key of a study, is put in words."""

    key: str
    heading: str = ""
    words: Mapping[str, str] = field(default_factory=dict)
    """For its values."""
    absent: str = ""
    """What it means to have no value."""
    unset: str = ""
    """The same, under its heading in a table."""
    stands_alone: bool = False
    """Its value needs no heading before it."""
    picks_model: bool = False
    """Its values are models for the same inputs, whose curves can share a panel."""


@dataclass(frozen=True)
class EpsAxis:
    """The key that curves are drawn against, and its unit under each norm."""

    key: str = "eps"
    linf_unit: str = "input units"
    l2_unit: str = "input units, L2 norm"


ATTACK_NAMES = {
    "random_sign": "random signs",
    "fgsm": "FGSM",
    "mi_fgsm": "MI-FGSM",
    "pgd": "PGD",
    "spsa": "SPSA",
    "min_eps": "smallest eps",
}
SURROGATE = Label("surrogate", absent="white box", unset="none")
_LABELS = (
    Label("attack", words=ATTACK_NAMES, stands_alone=True),
    Label("model", stands_alone=True),
    Label("defense", "defence", absent="undefended", unset="none", stands_alone=True),
    Label("privacy_eps", "privacy ε", absent="non-private", unset="none"),
    Label("training_size", unset="all"),
    SURROGATE,
)


@dataclass(frozen=True, kw_only=True)
class Schema:
    metrics: Sequence[Metric] = ()
    """The task's metrics, in the order of their columns. Any other number in the results gets a
    plain column."""
    baselines: Sequence[Baseline] = ()
    """What the attacked model is set beside, other than itself under no attack and the undefended
    model."""
    labels: Sequence[Label] = ()
    """Words for the task's settings and their values, each a `results.schema.Label`."""
    eps_axis: EpsAxis = field(default_factory=EpsAxis)
    """The key and the unit of the axis that curves are drawn against; by default eps in input
    units."""
    other_eps_axes: Sequence[EpsAxis] = ()
    """For runs that lack the key of `eps_axis`, since their threat has another unit."""

    def __post_init__(self) -> None:
        for metric in self.metrics:
            # The key names a figure's file too.
            if metric.key in RUN_KEYS or not re.fullmatch(r"\w+", metric.key):
                raise InputError(
                    f"a metric's key cannot be {metric.key!r}; it takes letters, digits and _, "
                    f"and is none of {', '.join(RUN_KEYS)}"
                )

    @property
    def every_baseline(self) -> list[Baseline]:
        """The model under no attack, the undefended model, and then `baselines`."""
        return [CLEAN, UNDEFENDED, *self.baselines]

    def columns(self, runs: Sequence[Run]) -> list[Metric]:
        """Chooses the columns of a table.

        Args:
            runs: The table's runs.

        Returns:
            The metrics that they have and that are not hidden, budgets first.
        """
        measured = {metric for run in runs for metric in run.measurements if metric in run}
        if not any(run.get(STUCK) for run in runs):
            measured.discard(STUCK)
        bounds = [each.column for each in expected_bounds(runs, self.metrics)]
        declared = dict.fromkeys([*self.metrics, *COMMON, *FACTS, *bounds])
        known = [each for each in declared if each in measured]
        lead = [metric for metric in known if metric.shown_as == "curve"][:1]
        known += [each.of(metric) for metric in lead for each in (CLEAN, *self.baselines)]
        shown = (
            metric
            for metric in dict.fromkeys([*known, *self._undeclared(runs)])
            if metric in measured and metric.shown_as != "hidden"
        )
        return sorted(shown, key=lambda metric: metric.shown_as != "budget")

    def curves(self, runs: Sequence[Run]) -> list[Metric]:
        """Chooses the metrics to draw against eps.

        Args:
            runs: The figures' runs.

        Returns:
            The curves that every run has; failing any, the first column that every run has.
        """
        shared = [metric for metric in self.columns(runs) if all(metric in run for run in runs)]
        others = [metric for metric in shared if metric.shown_as == "column" and metric != STUCK]
        curves = [metric for metric in shared if metric.shown_as == "curve"] or others[:1]
        bounded = (each.metric for each in expected_bounds(runs, self.metrics))
        return [*dict.fromkeys([*curves, *(metric for metric in bounded if metric in shared)])]

    def _undeclared(self, runs: Sequence[Run]) -> list[Metric]:
        derived = {each.of(metric) for metric in self.metrics for each in self.every_baseline}
        return [
            Metric(metric.key, "eps", metric.key[4:].replace("db", "dB"), shown_as="budget")
            if metric.key.startswith("eps_")
            else Metric(metric.key, shown_as="column")
            for run in runs[:1]
            for metric, each in run.measurements.items()
            if isinstance(each.value, float) and not (metric in derived or metric.key in run.point)
        ]

    def label(self, key: str) -> Label:
        """Finds the words for a key.

        Args:
            key: A setting, or another key of a study.

        Returns:
            Its `Label`: the task's, the library's, or else a plain one.
        """
        # What a model was trained against has the words of what it is attacked by.
        trained = (Label(f"training_{each.key}", words=each.words) for each in self.labels)
        known = (*self.labels, *_LABELS, *trained)
        return next((each for each in known if each.key == key), Label(key))

    def heading(self, key: str) -> str:
        """Names a key, for the head of a column.

        Args:
            key: A setting, or another key of a study.

        Returns:
            Its label's heading, or else the key with spaces for its underscores.
        """
        return self.label(key).heading or key.replace("_", " ")

    def value_text(self, key: str, value: Any) -> str:
        """Puts a key's value into words.

        Args:
            key: A setting, or another key of a study.
            value: Its value, or None where it is not set.

        Returns:
            The label's words for it, or else the value as text.
        """
        if value is None:
            return self.label(key).unset
        text = f"{value:.4g}" if isinstance(value, float) else str(value)
        return self.label(key).words.get(text, text)

    def short_text(self, key: str, value: Any) -> str:
        """As `value_text`, for a figure, where a long path would push all else out.

        Args:
            key: A setting, or another key of a study.
            value: Its value.

        Returns:
            The end of that text, in at most 40 characters.
        """
        text = " ".join(self.value_text(key, value).split())
        return text if len(text) <= _LONGEST_NAME else f"…{text[1 - _LONGEST_NAME :]}"

    def point_text(self, point: Mapping[str, Any], keys: Sequence[str] | None = None) -> str:
        """Puts a point of a study into words.

        Args:
            point: The value of each key.
            keys: Those to name; by default all.

        Returns:
            Text such as "PGD, iterative, privacy ε 8".
        """

        def part(key: str) -> str:
            if point.get(key) is None:
                return self.label(key).absent
            prefix = "" if self.label(key).stands_alone else f"{self.heading(key)} "
            return prefix + self.short_text(key, point[key])

        return ", ".join(filter(None, map(part, point if keys is None else keys)))
