"""What the power task tells a report."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from advmimo.results.metrics import CERTIFIED, CLEAN
from advmimo.results.reporting import Paper, Picture, Reporting
from advmimo.results.schema import SURROGATE, EpsAxis, Label
from advmimo.results.stored import Results
from advmimo.tasks.power import claims, measures, sequel
from advmimo.tasks.power.attackers import AIM_NAMES, LIE_NAMES, brief
from advmimo.tasks.power.maps import map_of
from advmimo.tasks.power.measures import NAMES
from advmimo.tasks.power.screen import screen


def _figures(results: Results) -> Iterator[Picture]:
    from advmimo.tasks.power.figures import figures  # matplotlib is slow to import

    return figures(results)


REPORTING = Reporting(
    metrics=(
        measures.EPS_METRES,
        measures.EPS_DB,
        measures.BROKEN,
        CERTIFIED,
        measures.EXCESS,
        measures.SUM_SE,
        # `figures` draws each SE, beside the other aims and the solver.
        replace(measures.WORST_SUM_SE, shown_as="column"),
        measures.SUM_SE_FLOOR,
        measures.SOLVER_SUM_SE,
        measures.WEAKEST_USER_SE,
        measures.WEAKEST_USER_SE_FLOOR,
        measures.OWN_SE,
        measures.OWN_SE_CEILING,
        measures.USER_SE,
        measures.USER_SE_FLOOR,
        measures.WORST_USER_SE,
        measures.SOLVER_SAMPLES,
        CLEAN.of(measures.SUM_SE),
        replace(measures.EQUAL_POWER.of(measures.SUM_SE), name="Equal power"),
        measures.CLEAN_FAILURE_RATE,
    ),
    baselines=(measures.OPTIMUM, measures.EQUAL_POWER),
    labels=(
        Label("arch", "network", NAMES, stands_alone=True, picks_model=True),
        Label("precoder", words=NAMES, stands_alone=True),
        Label(
            "central",
            "allocation",
            words={"True": "central", "False": "per cell"},
            stands_alone=True,
        ),
        Label("misreported", "false", unset="gains"),
        Label("aim", "aimed at", AIM_NAMES, unset=AIM_NAMES["budget"], picks_model=True),
        Label(
            "threat", "lie", LIE_NAMES, unset=LIE_NAMES["auto"], stands_alone=True, picks_model=True
        ),
        Label("training_aim", "trained for attacks on", AIM_NAMES),
        Label("training_threat", "trained against", LIE_NAMES),
        Label("budget_only", words={"True": "yes", "False": "no"}),
        Label("feasible_for", words=NAMES),
        replace(SURROGATE, words=NAMES),
    ),
    eps_axis=EpsAxis(measures.EPS_METRES.key, "m an axis", "m, L2 norm"),
    other_eps_axes=(EpsAxis(measures.EPS_DB.key, "dB a gain", "dB, L2 norm"),),
    screen=screen,
    finding=sequel.opening,
    brief=brief,
    map_of=map_of,
    figures=_figures,
    has_own_curves=lambda run: measures.SUM_SE_FLOOR in run,
    paper=Paper(
        lambda: Path(__file__).with_name("study.toml").read_text("utf-8"),
        claims.claims,
        lambda results: claims.RULES,
        sequel=sequel.sequel,
    ),
)
