"""A classifier's metrics."""

from dataclasses import replace

from advmimo.results.metrics import CERTIFIED, Bound, Metric, fact, percentage

PROVEN = replace(CERTIFIED, name="Proven right")
ACCURACY = replace(
    percentage("accuracy", "Accuracy"),
    higher_is_better=True,
    shown_as="curve",
    bound=Bound(PROVEN.key),
)
COMMONEST = fact("commonest_class_share")
"""The accuracy of always choosing one class."""


def top(k: int) -> Metric:
    return replace(percentage(f"top{k}", f"Top-{k}"), higher_is_better=True)
