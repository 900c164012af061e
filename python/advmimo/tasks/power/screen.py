"""An evaluation of the power task, in words and columns."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from advmimo.results.metrics import CERTIFIED, CLEAN, SAMPLES, UNDEFENDED, Metric
from advmimo.results.reporting import Screen
from advmimo.results.runs import Run
from advmimo.results.tables import Column, column
from advmimo.tasks.power import measures
from advmimo.tasks.power.measures import BROKEN, CELL, EXCESS, NAMES, SUM_SE
from advmimo.tasks.power.settings import MAX_POWER_MW, Settings


def _by_cell(metric: Metric, header: str, width: int) -> Column:
    def text(run: Run) -> str:
        return " ".join(f"{100 * s:{width}.0f}" for s in run.measurements[metric].by_group[CELL])

    return column(metric, header, text, is_spare=True)


_SHARED = (
    column(replace(measures.EPS_METRES, digits=None), "metres"),
    column(BROKEN, "broken\n%"),
)
_HARM = (
    *_SHARED,
    column(BROKEN, "95%\ninterval", lambda r: "-".join(map(BROKEN.text, r.estimate(BROKEN)[1:]))),
    _by_cell(BROKEN, "by cell\n%", 2),
    column(EXCESS, text=lambda run: EXCESS.text(run[EXCESS]) if run[BROKEN] else "-"),
    column(SUM_SE),
)
_VERDICTS = (
    *_SHARED,
    Column("undecided\n%", lambda run: BROKEN.text(max(1 - run[BROKEN] - run[CERTIFIED], 0))),
    column(CERTIFIED),
    _by_cell(CERTIFIED, "safe by cell\n%", 3),
)


def screen(task: Any, runs: Sequence[Run]) -> Screen:
    settings: Settings = task.settings
    run = runs[0]
    above = [
        f"{NAMES[settings.precoder]} precoding, {settings.cells} cells of "
        f"{settings.users} users, {settings.antennas} antennas, {MAX_POWER_MW:g} mW a cell.",
        f"With no attack, {run[measures.CLEAN_INFEASIBLE_DROPS]:,} of "
        f"{run[measures.DROPS_EXAMINED]:,} drops were infeasible "
        f"({run[measures.CLEAN_FAILURE_RATE]:.1%} of outputs).",
        f"The attacks are on {run[SAMPLES]:,} drops that were feasible in every cell.",
    ]
    if run.measurements[measures.OBJECTIVE].value == SUM_SE.key:
        above.append(
            "No output can be infeasible, so one perturbation for all cells aims at sum SE."
        )
    if settings.spoofed:
        above.append(f"Only users {', '.join(map(str, settings.spoofed))} are moved.")
    if settings.stay_in_cell:
        above.append("Users stay in their cells.")
    if run.is_certificate:
        note = "The true share of outputs that can be broken lies between broken and 100 - safe."
        return Screen(above, _VERDICTS, below=[note])
    below = [
        "An output is broken if it is made infeasible; excess is the mean over those.",
        f"Sum SE is over {run[measures.SE_SAMPLES]:,} of the drops, with infeasible cells scaled "
        "back.",
    ]
    baselines = (CLEAN, UNDEFENDED, measures.OPTIMUM, measures.EQUAL_POWER)
    return Screen(above, _HARM, list(map(run.baseline, baselines)), below)
