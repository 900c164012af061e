"""Figures of a transmitter's attack: the rate against its power, and against its place."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from scipy.spatial import KDTree

from advmimo.results import drawing
from advmimo.results.findings import over_seeds
from advmimo.results.metrics import CLEAN, Metric
from advmimo.results.reporting import Picture
from advmimo.results.rows import Row
from advmimo.results.runs import Run, distinct, grouped, matching
from advmimo.results.stored import Results
from advmimo.tasks.beam import air_runs
from advmimo.tasks.beam.air_runs import KNOWS, place_of, place_words, signed, strongest
from advmimo.tasks.beam.map_figure import ATTACKER, finish_map
from advmimo.tasks.beam.maps import Survey, UserMap
from advmimo.tasks.beam.measures import CONSTANT, EPS_DB, EPS_DBM, JAMMER, RATE_RATIO, REPLAY

_TILE_PIXELS = 500
_MOST_PANELS = 12
_MOST_PLACES_AS_PANELS = 3
_POWER = "Attacker's power over a user's pilot (dB)"
_BY_KNOWLEDGE: dict[str, Row] = {
    level: {"color": colour, "marker": marker}
    for level, colour, marker in zip(
        KNOWS, (drawing.VERMILION, drawing.BLUE, drawing.GREEN), "os^", strict=True
    )
}
_CONTROLS: dict[Metric, Row] = {
    REPLAY.of(RATE_RATIO): {"gid": REPLAY.name, "color": drawing.PURPLE, "marker": "D", "ls": "--"},
    JAMMER.of(RATE_RATIO): {"gid": JAMMER.name, "color": "#444444", "marker": "v", "ls": "--"},
}


class _Series(NamedTuple):
    runs: Sequence[Run]
    metric: Metric
    style: Row


class _Places(NamedTuple):
    """A panel of a map."""

    title: str
    places_m: Sequence[Sequence[float]]
    shares: Sequence[float]
    base_stations_m: Sequence[Sequence[float]] = ()
    own_m: Sequence[float] | None = None

    @property
    def worst(self) -> tuple[Sequence[float], float]:
        index = int(np.argmin(self.shares))
        return self.places_m[index], 100 * self.shares[index]


def figures(results: Results) -> Iterator[Picture]:
    """Of `air_runs.over_the_air`."""
    keys, runs = air_runs.case_keys(results), [run for run in results.runs if EPS_DB in run]
    others = [key for key in keys if key != "attacker_at"]
    if runs and len(distinct(runs, "attacker_at")) > _MOST_PLACES_AS_PANELS:
        picture = against_power(results, list(map(_at_worst_place, grouped(runs, others))), others)
        yield picture._replace(caption=f"{picture.caption} Only the worst place is drawn.")
    elif runs:
        yield against_power(results, grouped(runs, keys), others)
    yield from _swept_places(results, others)
    yield from surveys(results)


def against_power(
    results: Results, cases: Sequence[Sequence[Run]], keys: Sequence[str], paper: Run | None = None
) -> Picture:
    """A panel for each case, named by `keys`. The `paper`'s digital attack is a level in it."""
    shown, levels = cases[:_MOST_PANELS], distinct(results.runs, "knowledge")
    columns = drawing.columns_for(len(shown))
    figure, axes = drawing.panels(len(shown), columns, 2.9 if columns == 1 else 2.4, sharey=True)
    for index, (panel, runs) in enumerate(zip(axes, shown, strict=True)):
        _draw_powers(panel, _series(results, runs))
        drawing.level(panel, runs, RATE_RATIO, CLEAN, "-.")
        drawing.level(panel, runs, RATE_RATIO, CONSTANT)
        if paper is not None:
            name = f"the paper's attack, eps {paper.eps:g}"
            panel.axhline(100 * paper[RATE_RATIO], color=drawing.ORANGE, lw=1.2, gid=name)
        place = place_of(runs[0])
        words = (
            results.schema.point_text(runs[0].coordinates, keys),
            f"attacker at {place_words(place)}" if place else "",
            KNOWS[levels[0]] if len(levels) == 1 else "",
        )
        drawing.title(panel, ", ".join(filter(None, words)), columns)
        panel.set(ylim=(0, 103), ylabel="" if index % columns else RATE_RATIO.heading)
    drawing.legend(figure, 4)
    first, attacks = shown[0][0], distinct(results.runs, "attack")
    caption = [
        "Rate against the power of a transmitter in the scenario, beside a jammer and a replayed "
        f"pilot of the same power. 0 dB is {signed(first[EPS_DBM] - first[EPS_DB])} dBm"
        f"{' in the first panel' * (len(shown) > 1)}. Shading and whiskers are 95% intervals."
    ]
    if len(attacks) == 1:
        caption.append(f"The attack is {results.schema.short_text('attack', attacks[0])}.")
    elif len(levels) > 1:
        caption.append("Each point is that of the strongest attack.")
    if len(distinct(results.runs, "eps")) == 1:
        caption.append("Several budgets (eps) give curves.")
    caption.append(_left_out(len(cases)))
    return Picture("rate_against_power", " ".join(caption).strip(), figure)


def surveys(results: Results) -> Iterator[Picture]:
    maps = [(run, UserMap(**each)) for run, each in results.maps]
    found = [(run, users, Survey(**users.survey)) for run, users in maps if users.survey]
    runs = [run for run, *_ in found]
    keys = [key for key in air_runs.case_keys(results) if len(grouped(runs, [key])) > 1]
    panels = [
        _Places(
            _title(results, run, keys), s.places_m, s.rate_ratio, users.base_stations_m, s.own_m
        )
        for run, users, s in found
    ]
    if panels:
        first = found[0][-1]
        caption = (
            f"{_where_worst(panels)} A dot is one of {len(first.places_m)} places, spread over "
            f"those that a base station hears, and colours the ground nearest to it. From each, "
            f"PGD with {first.steps} steps attacks the "
            f"same {first.users} test users, who keep {100 * first.clean_rate_ratio:.0f}% with no "
            "attack. That is a rough survey, with a light attack: measure a place "
            f"with --attacker-at. {_left_out(len(panels))}"
        )
        yield Picture("map_attacker", caption.strip(), _map(panels[:_MOST_PANELS]))


def _at_worst_place(runs: Sequence[Run]) -> list[Run]:
    def mean_share(same: Sequence[Run]) -> float:
        return drawing.spread(same, RATE_RATIO)[0]

    return min(grouped(runs, ["attacker_at"]), key=mean_share)


def _series(results: Results, runs: Sequence[Run]) -> list[_Series]:
    """One for each level of knowledge; with one level and several attacks, for each of those."""
    attacks, series = distinct(results.runs, "attack"), []
    if len(distinct(results.runs, "knowledge")) == 1 and len(attacks) > 1:
        for index, attack in enumerate(attacks):
            style = drawing.ATTACK_STYLES.get(attack) or drawing.style_of(index + 2)
            name = results.schema.short_text("attack", attack)
            series.append((matching(runs, attack=attack), style | {"gid": name}))
    else:
        for level, style in _BY_KNOWLEDGE.items():
            series.append((matching(runs, knowledge=level), style | {"gid": KNOWS[level]}))
    aimed = [_Series(strongest(own, ["eps", "seed"]), RATE_RATIO, s) for own, s in series if own]
    return aimed + [_Series(runs, metric, style) for metric, style in _CONTROLS.items()]


def _draw_powers(axes: Axes, series: Sequence[_Series]) -> None:
    """Bars, where there is only one power."""
    powers = {run[EPS_DB] for each in series for run in each.runs}
    for index, (runs, metric, style) in enumerate(series):
        if len(powers) > 1:
            drawing.line(axes, runs, lambda run: run[EPS_DB], metric, **style)
            continue
        look = {"color": style["color"], "hatch": drawing.HATCHES[index % len(drawing.HATCHES)]}
        drawing.bar(axes, index, drawing.spread(runs, metric), 0.7, gid=style["gid"], **look)
        axes.set(xticks=[], xlim=(-0.9, len(series) - 0.1))
    axes.set_xlabel(
        _POWER if len(powers) > 1 else f"At {signed(powers.pop())} dB over a user's pilot"
    )


def _swept_places(results: Results, keys: Sequence[str]) -> Iterator[Picture]:
    placed = [run for run in over_seeds(results) if place_of(run)]
    panels = []
    for same in grouped(placed, [*keys, "knowledge", "eps"]):
        runs = strongest(same, ["attacker_at"])
        if len(runs) < 2:
            continue
        # A stored map tells where the base stations are only for its own scenario.
        of_scenario = [key for key in keys if key in ("scenario", "base_stations", "preset")]
        where = {key: runs[0].point.get(key) for key in of_scenario}
        masts = (UserMap(**each) for run, each in results.maps if matching([run], **where))
        places = [place for run in runs if (place := place_of(run))]
        shares = [run[RATE_RATIO] for run in runs]
        stations = next((each.base_stations_m for each in masts), [])
        panels.append(_Places(_title(results, runs[0], keys), places, shares, stations))
    if panels:
        caption = (
            f"{_where_worst(panels)} A dot is a place of the study, under the strongest of its "
            f"attacks. {_left_out(len(panels))}"
        )
        yield Picture("map_attacker_swept", caption.strip(), _map(panels[:_MOST_PANELS]))


def _title(results: Results, run: Run, keys: Sequence[str]) -> str:
    case = results.schema.point_text(run.coordinates, keys)
    power = f"{signed(run[EPS_DB])} dB" if EPS_DB in run else "0"
    return ", ".join(filter(None, (case, f"power {power}", KNOWS[run.point["knowledge"]])))


def _where_worst(panels: Sequence[_Places]) -> str:
    panel = min(panels[:_MOST_PANELS], key=lambda each: each.worst[1])
    place, share = panel.worst
    case = f" ({panel.title})" if len(panels) > 1 else ""
    return (
        f"Where an attacker does the most harm. The worst place is {place_words(place)}, from "
        f"which it leaves {share:.0f}% of the genie's rate{case}."
    )


def _left_out(count: int) -> str:
    return f"The first {_MOST_PANELS} of {count:,} cases are drawn." * (count > _MOST_PANELS)


def _map(panels: Sequence[_Places]) -> Figure:
    columns = drawing.columns_for(len(panels))
    spans = (np.ptp([*each.places_m, *each.base_stations_m], axis=0) + 1 for each in panels)
    tallness = float(np.clip(max(y / x for x, y in spans), 0.5, 1.5 if len(panels) < 4 else 0.9))
    height_in = 0.8 + tallness * (2.4 if columns < 3 else 1.6)
    figure, axes = drawing.panels(len(panels), columns, height_in)
    if columns == 1:
        figure.set_figwidth(4.0)
    shares = [100 * share for each in panels for share in each.shares]
    scale = Normalize(10 * (min(shares) // 10), 10 * (max(shares) // 10 + (max(shares) < 100)))
    colours = ScalarMappable(scale, "cividis")
    for index, (panel, each) in enumerate(zip(axes, panels, strict=True)):
        _draw_places(panel, each, colours)
        worst = f"worst: {each.worst[1]:.0f}% from {place_words(each.worst[0])}"
        # The colour bar takes about a column's room.
        drawing.title(panel, each.title, 4 if columns == 3 else 2)
        panel.set_title(f"{panel.get_title()}\n{worst}")
        finish_map(panel, index, len(panels), columns)
    figure.colorbar(colours, ax=axes, label="Users' rate left (% of the genie's)", aspect=30)
    drawing.legend(figure)
    return figure


def _draw_places(axes: Axes, panel: _Places, colours: ScalarMappable) -> None:
    places, faces = np.array(panel.places_m), colours.to_rgba(100 * np.array(panel.shares))
    is_survey = panel.own_m is not None
    if is_survey and np.ptp(places, axis=0).all():
        _draw_tiles(axes, places, faces)
        axes.plot(*places.T, ".", color="white", ms=1.5)
    else:
        axes.scatter(places[:, 0], places[:, 1], 45, faces, lw=0)
    ring: Row = {"ls": "", "mfc": "none", "mew": 1.4, "ms": 9, "clip_on": False}
    axes.plot(*panel.worst[0], marker="o", color=drawing.VERMILION, gid="worst place", **ring)
    if panel.own_m is not None:
        axes.plot(*panel.own_m, gid="this run's place", **ATTACKER)
    if panel.base_stations_m:
        drawing.masts(axes, panel.base_stations_m)


def _draw_tiles(axes: Axes, places: np.ndarray, faces: np.ndarray) -> None:
    """Each point takes the colour of its nearest place.

    A survey leaves no served point further from a place than its two closest are from each other,
    so what lies further stays blank.
    """
    low, high = places.min(0), places.max(0)
    points = np.stack(np.meshgrid(*np.linspace(low, high, _TILE_PIXELS).T), -1)
    tree = KDTree(places)
    distances, nearest = tree.query(points)
    image = faces[nearest]
    image[distances > tree.query(places, 2)[0][:, 1].min(), 3] = 0
    axes.imshow(image, origin="lower", extent=(low[0], high[0], low[1], high[1]))
    axes.use_sticky_edges = False
