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
    column(replace(measures.EPS_DB, digits=None), "dB"),
    column(BROKEN, "broken\n%"),
)
_BUDGET = (
    *_SHARED,
    column(BROKEN, "95%\ninterval", lambda r: "-".join(map(BROKEN.text, r.estimate(BROKEN)[1:]))),
    _by_cell(BROKEN, "by cell\n%", 2),
    column(EXCESS, text=lambda run: EXCESS.text(run[EXCESS]) if run[BROKEN] else "-"),
)
_BESIDE = (column(SUM_SE, "sum\nSE"), column(measures.WORST_SUM_SE, "worst\nsum SE"))
_SE = (
    *_SHARED,
    column(SUM_SE, "sum\nSE"),
    column(measures.SOLVER_SUM_SE, "solver's\nsum SE"),
    column(measures.WEAKEST_USER_SE, "weakest\nuser's SE"),
    column(measures.OWN_SE, "liar's\nSE"),
)
_AIMS = {
    "sum_se": "The attacks lower the sum SE",
    "weakest_user": "The attacks lower the weakest user's SE",
    "own_se": "The liars raise their own SE",
}
_LIES = {
    "per_cell": "a lie for each cell",
    "shared": "one lie that all cells hear",
    "offset": "one offset that all cells hear",
}
_BUDGET_LIES = {
    "per_cell": [],
    "shared": ["All cells hear one lie, which is to break as many of them as it can."],
    "offset": ["The users move by one offset; each output meets the offset that is worst for it."],
}
_VERDICTS = (
    *_SHARED,
    Column("undecided\n%", lambda run: BROKEN.text(max(1 - run[BROKEN] - run[CERTIFIED], 0))),
    column(CERTIFIED),
    _by_cell(CERTIFIED, "safe by cell\n%", 3),
)
_FLOORS = (
    *_SHARED[:2],
    column(SUM_SE, "sum\nSE"),
    column(measures.SUM_SE_FLOOR, "proven\nfloor"),
    column(measures.SOLVER_SUM_SE, "solver's\nsum SE", is_spare=True),
    column(measures.WEAKEST_USER_SE, "weakest\nuser's SE"),
    column(measures.WEAKEST_USER_SE_FLOOR, "proven\nfloor"),
)
_CEILING = (
    column(measures.OWN_SE, "liar's\nSE"),
    column(measures.OWN_SE_CEILING, "proven\nceiling"),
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
    above[1:1] = _networks(settings)
    lie = _LIES[settings.threat_for("sum_se")]
    if settings.aim != "budget":
        above.append(f"{_AIMS[settings.aim]}, by {lie}.")
    elif run.measurements[measures.OBJECTIVE].value == SUM_SE.key:
        above.append(f"No output can be infeasible, so {lie} aims at sum SE.")
    elif not (run.is_certificate and settings.threat == "auto"):
        above += _budget_lie(settings)
    has_verdicts = CERTIFIED in run
    if settings.central and settings.threat in ("per_cell", "auto" * has_verdicts):
        above.append("Each cell's powers meet the lie that is worst for them, as if it ran a copy.")
    users = ", ".join(map(str, settings.spoofed))
    if settings.spoofed and settings.lies_about_gains:
        above.append(
            f"Only the gains of user{'s' * (len(settings.spoofed) > 1)} {users} are false."
        )
    elif len(settings.spoofed) == 1:
        above.append(f"Only user {users} is moved.")
    elif settings.spoofed:
        above.append(f"Only users {users} are moved.")
    if settings.stay_in_cell:
        above.append("Users stay in their cells.")
    if has_verdicts:
        notes = ["The true share of outputs that can be broken lies between broken and 100 - safe."]
        if settings.threat == "shared":
            notes.append("An output is safe only if no lie breaks it, even one aimed at it alone.")
        return Screen(above, _VERDICTS, below=notes)
    broken = "An output is broken if it is made infeasible"
    if measures.SE_SAMPLES not in run:
        unscored = "SE needs the users' positions, and the data's gains follow from none."
        return Screen(above, _BUDGET, below=[f"{broken}; excess is the mean over those.", unscored])
    baselines = list(map(run.baseline, (CLEAN, UNDEFENDED, measures.OPTIMUM, measures.EQUAL_POWER)))
    scored = (
        f"SE is in bit/s/Hz, over {run[measures.SE_SAMPLES]:,} of the drops, with infeasible "
        "cells scaled back."
    )
    if measures.SUM_SE_FLOOR in run:
        note = "No lie within the budget takes a figure past the proven one on its right."
        columns = _FLOORS + _CEILING * (settings.aim == "own_se")
        return Screen(above, columns, baselines, [note, scored, *_solver_notes(runs)])
    if settings.aim != "budget":
        return Screen(above, _SE, baselines, [f"{broken}.", scored, *_solver_notes(runs)])
    below = [f"{broken}; excess is the mean over those.", scored]
    is_beside = run.measurements[measures.OBJECTIVE].value != SUM_SE.key
    if not (is_beside and any(measures.WORST_SUM_SE in each for each in runs)):
        return Screen(above, (*_BUDGET, column(SUM_SE)), baselines, below)
    below.append(f"Worst sum SE: each attack aimed at sum SE, by {lie}.")
    return Screen(above, (*_BUDGET, *_BESIDE), baselines, below)


def _networks(settings: Settings) -> list[str]:
    """Nothing for the usual ones."""
    who = "One central network takes" if settings.central else "Each cell's network takes"
    if settings.lies_about_gains:
        return [f"{who} large-scale fading, which is misreported in dB."]
    if settings.lies_through_path_loss:
        return [f"{who} the large-scale fading of false positions."]
    return [f"{who} all positions; an output is a cell's powers."] * settings.central


def _budget_lie(settings: Settings) -> list[str]:
    if settings.threat == "offset" and settings.lies_about_gains:
        return ["The gains are off by one offset; each output meets the one that is worst for it."]
    return _BUDGET_LIES[settings.threat_for("budget")]


def _solver_notes(runs: Sequence[Run]) -> list[str]:
    if measures.SOLVER_SUM_SE not in runs[0]:
        return []
    notes = ["The exact solver is told the same lie: what it loses too is the lie's fault."]
    if (count := runs[0][measures.SOLVER_SAMPLES]) < runs[0][SAMPLES]:
        estimates = [run.estimate(measures.SOLVER_SUM_SE) for run in runs]
        error = max(high - value for value, _, high in estimates)
        within = f", to within {error:.2f}" if count > 1 else ""
        notes.append(f"Its lead over the network is measured on {count:,} of the drops{within}.")
    return notes
