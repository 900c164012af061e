"""An evaluation of the beam task, in words and columns."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from advmimo.results.metrics import CERTIFIED, CLEAN, SAMPLES, UNDEFENDED, plain
from advmimo.results.reporting import Screen
from advmimo.results.runs import Run
from advmimo.results.tables import column
from advmimo.tasks.beam import measures
from advmimo.tasks.beam.air_test_set import DRAWS
from advmimo.tasks.beam.measures import CONSTANT, EFFECTIVE_RATE, MSE, RATE, RATE_RATIO
from advmimo.tasks.beam.transmitter import place_text
from advmimo.tasks.beam.users import SplitUsers, Users

_BUDGET = (column(measures.EPS_DB, "dB to\nsignal"), column(measures.EPS_NOISE_DB, "dB to\nnoise"))
_POWER = (column(measures.EPS_DB, "dB to\npilot"), column(measures.EPS_DBM, "dBm"))
_HARM = (
    *_BUDGET,
    column(MSE, "MSE\n× 1000", lambda run: f"{1000 * run[MSE]:{'.2f' if run[MSE] < 1 else '.2g'}}"),
    column(measures.TOP1),
)
_LOST = column(measures.POWER_LOST, "lost\ndB")
_MOST_LOST = column(measures.POWER_LOST_BOUND, "at most\ndB")
_OF_RATES = (
    _LOST,
    column(RATE, "rate"),
    column(RATE_RATIO, "% of\ngenie"),
    column(EFFECTIVE_RATE, "eff.\nrate"),
)
_OF_GAINS = (
    column(measures.ACCURACY, "top-1\n%"),
    column(measures.ACCURACY_FLOOR, "proven\nfloor"),
    column(measures.TOP3),
    column(measures.GAIN_RATIO, "gain, %\nof best"),
    column(measures.GAIN_FLOOR_RATIO, "proven\nfloor"),
    _LOST,
    _MOST_LOST,
)
_FLOORS = (
    *_BUDGET,
    column(CLEAN.of(RATE_RATIO), "clean"),
    column(RATE_RATIO, "attacked"),
    column(measures.RATE_FLOOR_RATIO, "proven\nfloor"),
    column(CERTIFIED, "beams proven\nfixed, %"),
    column(measures.POSSIBLE_BEAMS, "beams left,\nmedian"),
)
_KNOWS = {
    "full": "It knows each user's pilots and phases; for less, give --knowledge.",
    "no_phase": "It knows each user's pilots, but no phase.",
    "no_user": "It sends one waveform, fitted on training users, and knows no phase.",
}
_LOST_NOTE = "The loss is the mean over users of the best beam's power over the chosen one's."
_SPLITS = {"area": "two held-out strips", "all": "all users"}


def screen(task: Any, runs: Sequence[Run]) -> Screen:
    run, users = runs[0], task.users
    tested = f"The attacks are on {run[SAMPLES]:,} test users"
    no_mse = [] if MSE in run else ["The outputs only rank the beams, so they have no MSE."]
    budgets = {each.eps: each for each in runs}.values()
    models = [run.baseline(CLEAN), run.baseline(UNDEFENDED), run.baseline(measures.LOOKUP)]
    models += [replace(each.baseline(measures.MISLED_LOOKUP), eps=each.eps) for each in budgets]
    notes = [*_budget_notes(users), *([_LOST_NOTE] if measures.POWER_LOST in run else [])]
    if run.baseline(measures.LOOKUP).measurements:
        notes.append("The lookup takes the beams of the nearest training user.")
    if not isinstance(users, Users):
        notes += [] if users.has_labels else no_mse
        above = [_of_arrays(users), f"{tested}, from {_held_out(users)}."]
        harm = [
            each for each in _HARM if not (run.is_certificate and each.header.startswith("MSE"))
        ]
        return Screen(above, (*harm, *_OF_GAINS), [*models, run.baseline(CONSTANT)], notes)
    settings, rays = users.settings, users.scenario.rays
    above = [
        f"{users.scenario.name}: {rays.carrier_hz / 1e9:g} GHz, {users.beams} beams, base "
        f"station{'s' * (users.stations > 1)} {', '.join(map(str, rays.base_stations))}.",
        f"{run[measures.USERS_WITHOUT_PATH]:,} of {run[measures.USERS]:,} users left out: no path.",
        f"{tested}, from {_held_out(users)}.",
    ]
    if run.is_certificate:
        note = "Rates are in % of the genie's. The worst case lies between floor and attacked."
        return Screen(above, _FLOORS, below=[note, *_budget_notes(users)])
    below = [
        f"Rates are in bit/s/Hz; effective ones allow for pilots at {settings.speed_mph:g} mph.",
        "Each attack has several aims; a user is scored by the worst.",
        *no_mse,
        *notes,
    ]
    columns = (*_HARM, column(measures.TOP3, is_spare=MSE in run), *_OF_RATES)
    baselines = [*models, *_searches(run)]
    if not task.is_over_the_air:
        return Screen(above, columns, baselines, below)
    if task.knowledge == "no_user":
        below[1] = "Each attack has several aims; the worst for the training users is sent."
    if task.knowledge != "full":
        below.append(f"Each user is scored on {DRAWS} new draws of the phases.")
    below.append("The jammer sends Gaussian noise, and replay the pilot; neither knows a phase.")
    return Screen(
        [*above, *_attacker(task, run)],
        (*_POWER, *columns[len(_BUDGET) :]),
        [*_controls(runs), *baselines],
        below,
    )


def _of_arrays(users: SplitUsers) -> str:
    stations = f"{users.stations} base station{'s' * (users.stations > 1)}"
    first = users.settings.first_beam or 0
    targets = f"the best beams, counted from {first}" if users.has_labels else "each beam's power"
    return f"{stations}, {users.beams} beams. The targets are {targets}."


def _held_out(users: SplitUsers) -> str:
    if users.groups is None:
        return _SPLITS.get(users.settings.split, "a random fifth")
    tested, every = (len(groups.unique()) for groups in (users.groups[users.test], users.groups))
    return f"{tested:,} held-out group{'s' * (tested > 1)} of {every:,}"


def _budget_notes(users: SplitUsers) -> list[str]:
    if users.positions is not None:
        return ["eps is in metres."]
    is_own = users.settings.budget_against == "user"
    return ["eps and dB are against each user's own inputs."] if is_own else []


def _attacker(task: Any, run: Run) -> list[str]:
    x, y, asked = (
        run.get(measures.ATTACKER_X_M),
        run.get(measures.ATTACKER_Y_M),
        task.attacker_place_m,
    )
    how = "a typical served place"
    if asked is not None:
        how = f"the grid point nearest to {place_text(asked)}"
    where = f"{how} (withheld)" if x is None or y is None else f"{place_text((x, y))} m, {how}"
    return [f"The attacker is at {where}.", _KNOWS[task.knowledge]]


def _controls(runs: Sequence[Run]) -> list[Run]:
    lines = []
    for eps, run in {run.eps: run for run in runs}.items():
        power = {each: run.measurements[each] for each in (measures.EPS_DB, measures.EPS_DBM)}
        for own in map(run.baseline, measures.CONTROLS):
            lines.append(replace(own, eps=eps, measurements=power | own.measurements))
    return lines


def _searches(run: Run) -> list[Run]:
    """Exhaustive search finds the genie's beams, and it alone spends pilots on that."""
    genie, exhaustive, constant = map(run.baseline, (measures.GENIE, measures.EXHAUSTIVE, CONSTANT))
    best = plain({RATE: genie[RATE], RATE_RATIO: 1.0, EFFECTIVE_RATE: genie[RATE]})
    implied = (
        (genie, best),
        (exhaustive, best),
        (constant, plain({EFFECTIVE_RATE: constant[RATE]})),
    )
    return [replace(own, measurements=rest | own.measurements) for own, rest in implied]
