"""A certificate of a smoothed model in columns and in a sentence, the same for every task."""

from collections.abc import Sequence

from advmimo.results.findings import budget_of, most_harmful, over_seeds, quantity, where_text
from advmimo.results.metrics import BROKEN, CLEAN, SAMPLES, VALUE
from advmimo.results.reporting import Reporting, Screen
from advmimo.results.runs import Run
from advmimo.results.smoothed import (
    CONFIDENCE,
    DRAWS,
    NOISE,
    REACH,
    confidence_text,
    expected_bounds,
)
from advmimo.results.stored import Results
from advmimo.results.tables import column


def smoothed_screen(runs: Sequence[Run], reporting: Reporting) -> Screen:
    run, (bound,) = runs[0], expected_bounds(runs, reporting.metrics)
    metric = bound.metric
    budgets = [each for each in reporting.columns(runs) if each.shown_as == "budget"]
    columns = [
        *(column(each, each.unit.replace(" to ", " to\n")) for each in budgets),
        column(REACH, "L2 radius\nover σ", lambda run: f"{run[REACH] / run[NOISE]:.2f}"),
        column(CLEAN.of(metric), "no\nattack"),
        column(metric, "attacked"),
        column(bound.column, f"statistical\n{bound.side}"),
    ]
    above = [f"{metric.heading}, on {run[SAMPLES]:,} test inputs."]
    passing = "lower" if bound.is_floor else "higher"
    note = (
        f"With {confidence_text(run)} for the whole table, no attack takes the mean over these "
        f"inputs and the noise {passing} than the {bound.side}. It rests on {run[DRAWS]:,} draws "
        "an input, and is no proof: one pass can do worse."
    )
    return Screen(above, columns, below=[note])


def finding_of(results: Results, reporting: Reporting) -> str:
    """The task's, unless all runs are certificates of smoothed models."""
    runs = over_seeds(results)
    if not runs or not all(CONFIDENCE in run for run in runs):
        return reporting.finding(results)
    bound = expected_bounds(runs, reporting.metrics)[0]
    metric = bound.metric
    worst = most_harmful([run for run in runs if bound.column in run], metric)
    noun = {BROKEN: "share broken", VALUE: "objective"}.get(metric, metric.noun)
    return (
        f"At {budget_of(results, worst)}, the best attack found takes the expected {noun} "
        f"from {metric.text(worst[CLEAN.of(metric)])} to {quantity(metric, worst[metric])}"
        f"{where_text(results, worst)}. With {confidence_text(worst)}, no attack of that size "
        f"takes it {'below' if bound.is_floor else 'above'} "
        f"{quantity(metric, worst[bound.column])}."
    )
