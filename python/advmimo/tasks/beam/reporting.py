"""What the beam task tells a report."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from advmimo.errors import InputError
from advmimo.io.files import PathLike
from advmimo.results.metrics import CERTIFIED, CLEAN, Metric
from advmimo.results.reporting import Paper, Picture, Reporting
from advmimo.results.schema import EpsAxis, Label
from advmimo.results.stored import Results
from advmimo.tasks.beam import air_runs, claims, measures
from advmimo.tasks.beam.findings import finding
from advmimo.tasks.beam.maps import map_of
from advmimo.tasks.beam.screen import screen
from advmimo.tasks.beam.sequel import sequel
from advmimo.tasks.beam.settings import OVER_THE_AIR, STANDS_IN_FOR

_RATIOS = (measures.RATE_RATIO, measures.GAIN_RATIO, measures.ACCURACY)
_LOST = measures.POWER_LOST


def _study(quick: bool = False, deepmimo: PathLike | None = None) -> str:
    """Each of the paper's scenarios that the folder `deepmimo` holds replaces its stand-in."""
    text = Path(__file__).with_name(f"study{'_quick' * quick}.toml").read_text("utf-8")
    if deepmimo is None:
        return text
    folders = {each.name.lower(): each for each in Path(deepmimo).iterdir() if each.is_dir()}
    wanted = {name: names for name, (names, *_) in STANDS_IN_FOR.items() if f'"{name}"' in text}
    found = {
        shipped: folders[name].absolute()
        for shipped, names in wanted.items()
        for name in reversed(names)
        if name in folders
    }
    if not found:
        names = ", ".join(name for names in wanted.values() for name in names)
        raise InputError(f"{deepmimo} holds no folder with one of these names: {names}")
    for shipped, folder in found.items():
        text = text.replace(f'"{shipped}"', json.dumps(str(folder), ensure_ascii=False))
    # DeepMIMO is public, and its folders' names label the figures.
    return f"disclose = true\n{text}"


def _brief(results: Results) -> list[Metric]:
    controls = (each.of(measures.RATE_RATIO) for each in measures.CONTROLS)
    return [*results.schema.curves(results.runs)[:1], *controls]


def _figures(results: Results) -> Iterator[Picture]:
    from advmimo.tasks.beam.figures import figures  # matplotlib is slow to import

    return figures(results)


REPORTING = Reporting(
    metrics=(
        *(measures.EPS_DB, measures.EPS_NOISE_DB, measures.EPS_DBM, measures.EPS_METRES),
        *(CERTIFIED, *_RATIOS),
        *(measures.RATE_FLOOR_RATIO, measures.GAIN_FLOOR_RATIO, measures.ACCURACY_FLOOR),
        *(replace(CLEAN.of(each), unit="%") for each in _RATIOS),
        *(replace(measures.CONSTANT.of(each), name="Constant beam", unit="%") for each in _RATIOS),
        *(
            replace(each.of(measures.RATE_RATIO), name=each.name.capitalize(), unit="%")
            for each in measures.CONTROLS
        ),
        *(
            replace(each.of(metric), shown_as="hidden")
            for each in measures.CONTROLS
            for metric in measures.BESIDE_THE_RATIO
        ),
        *(_LOST, measures.POWER_LOST_BOUND, CLEAN.of(_LOST)),
        replace(measures.MISLED_LOOKUP.of(_LOST), name="Attacked lookup"),
        *(
            replace(measures.MISLED_LOOKUP.of(each), shown_as="hidden")
            for each in (*_RATIOS, measures.TOP1, measures.RATE)
        ),
        *(measures.TOP1, measures.MSE, *measures.HIDDEN),
    ),
    baselines=(measures.CONSTANT, measures.LOOKUP, measures.GENIE, measures.EXHAUSTIVE),
    eps_axis=EpsAxis(measures.EPS_METRES.key, "m along each axis", "m"),
    labels=(
        Label("scenario", stands_alone=True),
        Label("threat", words={OVER_THE_AIR: "over the air"}, stands_alone=True),
        Label("knowledge", "attacker", words=air_runs.KNOWS, stands_alone=True),
        Label("attacker_at", "attacker at"),
    ),
    finding=finding,
    brief=_brief,
    has_own_curves=air_runs.is_over_the_air,
    screen=screen,
    map_of=map_of,
    figures=_figures,
    paper=Paper(_study, claims.claims, claims.rules, ("quick", "deepmimo"), sequel),
)
