"""Which numbers of some results are shown, and with what words round them."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import Any

from advmimo.results.metrics import CERTIFIED, QUERIES, STUCK, Metric
from advmimo.results.reporting import Reporting, Screen
from advmimo.results.rows import Row
from advmimo.results.runs import Run
from advmimo.results.sheet import Sheet
from advmimo.results.smoothed import CONFIDENCE, expected_bounds, noise_notes
from advmimo.results.smoothed_words import finding_of, smoothed_screen
from advmimo.results.stored import Kind, Results, Setup
from advmimo.results.tables import Column, Table, column, tabulate
from advmimo.results.words import budget_note, defense_lines, failure_line, path_text, title_of

_MOST_ROWS = 200
_ATTACK = Column("attack", lambda run: run.attack)
_EPS = Column("eps", lambda run: "" if math.isnan(run.eps) else f"{run.eps:.3g}")


def evaluation_sheet(task: Any, settings: Row, runs: Sequence[Run]) -> Sheet:
    setup, reporting = Setup.read(settings, Kind.of(runs)), task.reporting
    is_statistical = CONFIDENCE in runs[0]
    screen = smoothed_screen(runs, reporting) if is_statistical else reporting.screen(task, runs)
    paths = (path_text(run.backend, run.kernel, run.reason) for run in runs)
    notes = [
        *screen.below,
        *noise_notes(runs),
        budget_note(setup),
        *(
            f"{run.attack} at {run.eps:.3g} took {run[QUERIES]:,.0f} queries an input."
            for run in runs
            if QUERIES in run
        ),
        f"Ran on {' and '.join(dict.fromkeys(paths))}.",
    ]
    above = [*defense_lines(setup), *screen.above]
    tables = [("", _screen_table(screen, runs)), *screen.tables]
    return Sheet(title_of(setup, task.reporting), above, tables, stuck_warning(runs), notes)


def stored_sheet(results: Results, reporting: Reporting) -> Sheet:
    """Of any results, with no need of their task's data."""
    is_audit = results.setup.kind is Kind.AUDIT
    table = results_table(results, None if is_audit else reporting.brief(results))
    notes = [failure_line(failure, reporting) for failure in results.failures[:_MOST_ROWS]]
    if len(results.runs) > _MOST_ROWS:
        notes.insert(0, f"These are the first {_MOST_ROWS} of {len(results.runs):,} runs.")
    return Sheet(
        title_of(results.setup, reporting),
        [*defense_lines(results.setup), finding_of(results, reporting)],
        [("", table._replace(sections=[table.lines[:_MOST_ROWS]]))] if results.runs else [],
        stuck_warning(results.runs),
        notes,
    )


def stuck_warning(runs: Sequence[Run]) -> str:
    most = max((run.get(STUCK) or 0 for run in runs), default=0)
    return bool(most) * (
        f"Up to {most:.1%} of inputs are stuck: the attack found no direction to move them in. "
        "They count as unharmed, but are no evidence of robustness."
    )


def results_table(results: Results, brief: Sequence[Metric] | None = None) -> Table:
    """With `brief`, only those metrics, the budget, and the shares proven safe and stuck."""
    schema, keys = results.schema, results.axes
    metrics = [metric for metric in schema.columns(results.runs) if metric.key not in keys]
    if brief is not None:
        bounds = expected_bounds(results.runs, schema.metrics)
        wanted = (*brief, CERTIFIED, STUCK, *(m for b in bounds for m in (b.metric, b.column)))
        metrics = [each for each in metrics if each.shown_as == "budget" or each in wanted]

    def coordinate(key: str, run: Run) -> str:
        return schema.value_text(key, run.coordinates.get(key))

    columns = [Column(schema.heading(key), partial(coordinate, key)) for key in keys]
    if len(brief or ()) > 1:
        # A terminal has no room for their intervals too.
        columns += map(column, metrics)
    else:
        columns += [column(each, each.heading, partial(_with_interval, each)) for each in metrics]
    return tabulate(columns, [results.runs], len(keys) - ("eps" in keys))


def _with_interval(metric: Metric, run: Run) -> str:
    value, low, high = map(metric.text, run.estimate(metric))
    is_shown = metric.shown_as == "curve" and run.measurements[metric].interval
    return f"{value} ({low} to {high})" if is_shown else value


def _screen_table(screen: Screen, runs: Sequence[Run]) -> Table:
    columns = [each for each in screen.columns if any(map(each.cell, runs))]
    baselines = [run for run in screen.baselines if any(each.cell(run) for each in columns)]
    if any(run.get(STUCK) for run in runs):
        columns = [*(each for each in columns if not each.is_spare), column(STUCK, "stuck\n%")]
    if runs[0].is_certificate and not baselines:
        return tabulate([_EPS, *columns], [runs])
    sections = [
        [*same, *(run for run in baselines if run.eps == eps)]
        for eps, same in groupby(runs, lambda run: run.eps)
    ]
    if runs[0].is_certificate and all(len(same) == 1 for same in sections):
        sections = [list(runs)]
    baselines = [run for run in baselines if math.isnan(run.eps)]
    return tabulate([_ATTACK, _EPS, *columns], [*sections, baselines])
