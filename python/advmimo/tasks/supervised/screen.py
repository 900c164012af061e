"""An evaluation in the terminal: the attacks beside noise, and then by group."""

from collections.abc import Sequence
from dataclasses import replace

from advmimo.results.findings import most_harmful
from advmimo.results.metrics import CLEAN, SAMPLES, UNDEFENDED, Metric, plain
from advmimo.results.reporting import Screen
from advmimo.results.runs import Run, grouped
from advmimo.results.tables import Column, Table, column
from advmimo.tasks.supervised.layout import long_axes
from advmimo.tasks.supervised.measures import EPS_DB, GROUP, GROUPED_BY, NOISE
from advmimo.tasks.supervised.settings import DIGITAL, DataSettings

THREAT_WORDS = {
    "synchronous": "synchronous transmitter",
    "unknown_phase": "transmitter of unknown phase",
    "asynchronous": "transmitter of unknown phase and timing",
    "rayleigh": "transmitter under Rayleigh fading",
}
_MOST_BUDGETS_BY_GROUP = 3


def screen_of(
    settings: DataSettings, runs: Sequence[Run], metrics: Sequence[Metric], about: str
) -> Screen:
    """The first of `metrics` leads. `about` follows the number of samples."""
    lead, above = metrics[0], [f"On {runs[0][SAMPLES]:,} test samples{about}."]
    if settings.row_shape and len(long_axes(settings.row_shape)) > 1:
        above.append(f"Each is read as {list(settings.row_shape)}, with the last axis fastest.")
    if settings.threat != DIGITAL:
        above.append(f"The attacker is a {THREAT_WORDS[settings.threat]}.")
    budgets = grouped(runs, ["eps"])
    below = ["Noise is white and Gaussian, with all the power that the budget allows."]
    if EPS_DB in runs[0]:
        about_offset = f" about {settings.offset:g}" if settings.offset else ""
        below.append(
            f"dB is that power over each sample's own{about_offset}; eps is in units of its RMS."
        )
    return Screen(
        above,
        [column(EPS_DB), column(lead), _interval(lead), *map(column, metrics[1:])],
        [
            *(_noise(same[0]) for same in budgets),
            runs[0].baseline(CLEAN),
            runs[0].baseline(UNDEFENDED),
        ],
        below,
        [_by_group(budgets, lead)] if GROUPED_BY in runs[0] else (),
    )


def budget_text(run: Run) -> str:
    return f"{run[EPS_DB]:g} dB" if EPS_DB in run else f"{run.eps:.3g}"


def _noise(run: Run) -> Run:
    noise = run.baseline(NOISE)
    budget = plain({EPS_DB: run.get(EPS_DB)})
    return replace(noise, eps=run.eps, measurements=noise.measurements | budget)


def _interval(metric: Metric) -> Column:
    def cell(run: Run) -> str:
        return " to ".join(map(metric.text, run.measurements[metric].interval or ()))

    return column(metric, "95%\ninterval", cell, is_spare=True)


def _by_group(budgets: Sequence[Sequence[Run]], metric: Metric) -> tuple[str, Table]:
    worst = [most_harmful(same, metric) for same in budgets]
    title = f"{metric.heading} by {worst[0][GROUPED_BY]}, under each budget's strongest attack"
    series = [("no\nattack", worst[0], CLEAN.of(metric))]
    for run in worst[-_MOST_BUDGETS_BY_GROUP:]:
        series += [(f"{run.attack}\n{budget_text(run)}", run, metric)]
        series += [(f"noise\n{budget_text(run)}", run, NOISE.of(metric))]
    values, counts = (worst[0].measurements[m].by_group[GROUP] for m in (GROUPED_BY, SAMPLES))
    columns = [
        [each if isinstance(each, str) else f"{each:.10g}" for each in values],
        [f"{each:,}" for each in counts],
        *(
            ["" if v is None else metric.text(v) for v in run.measurements[own].by_group[GROUP]]
            for _, run, own in series
        ),
    ]
    headers = [str(worst[0][GROUPED_BY]), "samples", *(header for header, *_ in series)]
    return title, Table(headers, [list(zip(*columns, strict=True))])
