"""Spectral efficiency against the attack's budget, and its distribution over users."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple, cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from advmimo.results import drawing
from advmimo.results.curves import eps_axis
from advmimo.results.metrics import CLEAN, Bound, Measurement, Metric
from advmimo.results.reporting import Picture
from advmimo.results.rows import Row
from advmimo.results.runs import Run, distinct, grouped, matching
from advmimo.results.stored import ATTACK_OPTIONS, Results
from advmimo.tasks.power import attackers, measures
from advmimo.tasks.power.attackers import AIM_NAMES, ATTACKER_KEYS, lie_text, loss
from advmimo.tasks.power.measures import (
    QUANTILE,
    QUANTILES,
    SE_SAMPLES,
    SOLVER_SUM_SE,
    SUM_SE,
    USER_SE,
)

_LEVELS = {CLEAN: "-", measures.OPTIMUM: ":", measures.EQUAL_POWER: "-."}
_SOLVER = "exact solver, same lie"
_HOLLOW: Row = {"marker": "D", "mfc": "white", "ms": 4, "zorder": 4}
_LONGEST_TICK = 12
# In heights of the panel without them.
_FARTHEST_LIMIT = 2
_MOST_PANELS = 12
_MOST_DISTRIBUTIONS = 4


class Line(NamedTuple):
    name: str
    style: Row
    runs: Sequence[Run]
    """They differ in their budgets and seeds."""


class Panel(NamedTuple):
    title: str
    lines: Sequence[Line]

    @property
    def runs(self) -> list[Run]:
        return [run for line in self.lines for run in line.runs]


def se_figures(results: Results) -> Iterator[Picture]:
    """The SE of each aim that was taken, the sum SE, and the users' distribution."""
    scored = [run for run in results.runs if CLEAN.of(SUM_SE) in run]
    attacks = [run for run in scored if not run.is_certificate or measures.SUM_SE_FLOOR in run]
    runs = attackers.by_attacker(results, attacks)
    aimed = [each for each in attackers.aimed_at(results) if each not in (measures.BROKEN, SUM_SE)]
    for metric in [*aimed, SUM_SE] if runs else ():
        measured = [run for run in runs if metric in run]
        yield against_eps(results, [*_panels(results, measured, by_attack=True)], metric)
    if spread := [run for run in runs if USER_SE in run]:
        strongest = list(_strongest(results, spread))
        yield distribution(results, [*_panels(results, strongest, by_attack=False)])


def _strongest(results: Results, runs: Sequence[Run]) -> Iterator[Run]:
    """For each model and attacker, the strongest attack at the largest budget, with its seeds."""
    models, attack = _keys(results)
    for model in grouped(runs, models):
        for same in grouped(matching(model, eps=max(distinct(model, "eps"))), ATTACKER_KEYS):
            attacks = grouped(same, attack)
            yield from max(attacks, key=lambda seeds: fmean(map(attackers.success, seeds)))


def _panels(results: Results, runs: Sequence[Run], by_attack: bool) -> Iterator[Panel]:
    """A panel for each model; and for each attacker too, if there are attacks to compare."""
    text, (models, attack) = results.schema.point_text, _keys(results)
    is_one_attack = len(grouped(runs, attack)) == 1
    by_attack = by_attack and not is_one_attack

    def attacker(run: Run) -> str:
        return f"aimed at {AIM_NAMES[run.point['aim']]}, {lie_text(run)}"

    def name(run: Run) -> str:
        method = "best attack" if run.is_certificate else text(run.coordinates, attack)
        if by_attack:
            return method
        method = "" if is_one_attack else method
        return f"{method} {attacker(run)}".strip()

    named = {name(run): run.attack for run in runs}
    is_usual = by_attack and attack == ["attack"] and {*named.values()} <= {*drawing.ATTACK_STYLES}
    styles = {
        each: drawing.ATTACK_STYLES[method] if is_usual else drawing.style_of(index)
        for index, (each, method) in enumerate(named.items())
    }
    for model in grouped(runs, models):
        # An aim at SE can be scored on more drops, and then has other baselines.
        scored = [replace(r, point={**r.point, "drops": r.get(SE_SAMPLES)}) for r in model]
        for own in grouped(scored, ["drops", *ATTACKER_KEYS * by_attack]):
            is_named = is_one_attack and not own[0].is_certificate
            shared = text(own[0].coordinates, [*models, *attack * is_named])
            title = [shared, attacker(own[0]) * by_attack]
            lines = grouped(own, [*attack, *ATTACKER_KEYS])
            drawn = [Line(name(same[0]), styles[name(same[0])], same) for same in lines]
            yield Panel(", ".join(filter(None, title)), drawn)


def _keys(results: Results) -> tuple[list[str], list[str]]:
    """Those that tell models apart, and those that tell attacks apart."""
    keys = attackers.model_keys(results)
    options = [key for key in keys if key in ATTACK_OPTIONS]
    return [key for key in keys if key not in options], ["attack", *options]


def against_eps(results: Results, panels: Sequence[Panel], metric: Metric) -> Picture:
    shown = panels[:_MOST_PANELS]
    columns = drawing.columns_for(len(shown))
    levels = {round(panel.runs[0][CLEAN.of(metric)], 6) for panel in shown}
    figure, all_axes = drawing.panels(len(shown), columns, 2.4, sharey=len(levels) == 1)
    for place, (axes, panel) in enumerate(zip(all_axes, shown, strict=True)):
        x, unit = eps_axis(results, panel.runs[0])
        budgets = sorted(set(map(x, panel.runs)))
        if len(budgets) > 1:
            _curves(axes, panel, x, metric)
            axes.set_xlabel(f"eps ({unit})")
            if budgets[0] > 0 and budgets[-1] >= 20 * budgets[0]:
                drawing.logarithmic(axes, "x")
        else:
            _bars(axes, panel, metric)
            axes.set_xlabel(f"eps = {budgets[0]:.3g} ({unit})")
        if metric == SUM_SE and any(SOLVER_SUM_SE in run for run in panel.runs):
            # One entry in the legend stands for every colour.
            axes.plot([], [], color="black", ls="--" * (len(budgets) > 1), gid=_SOLVER, **_HOLLOW)
        for baseline, dashes in _LEVELS.items():
            drawing.level(axes, panel.runs, metric, baseline, dashes)
        _limits(axes, panel, x, metric, is_curve=len(budgets) > 1)
        drawing.title(axes, panel.title, columns)
        axes.set_ylabel("" if place % columns else metric.heading)
    _legend(figure)
    caption = f"{metric.name} against the attack's budget, with infeasible cells scaled back."
    if any(run.measurements[metric].by_fold for run in shown[0].runs):
        caption += " Shading and whiskers are 95% intervals of the change from no attack."
    if any(run.proven(metric) is not None for panel in shown for run in panel.runs):
        caption += " The worst case lies between the attack and the proven limit."
    return Picture(metric.key, caption + _notes(shown, panels), figure)


def _limits(
    axes: Axes, panel: Panel, x: Callable[[Run], float], metric: Metric, is_curve: bool
) -> None:
    """What is proven. A limit that is far off leaves the panel, so as not to flatten the rest."""
    low, high = axes.get_ylim()
    for place, line in enumerate(panel.lines):
        if not (proven := [run for run in line.runs if run.proven(metric) is not None]):
            continue
        xs, limits, *_ = drawing.along(proven, x, Metric(cast(Bound, metric.bound).key))
        look = _proven_style(panel, line, "ceiling" if metric == measures.OWN_SE else "floor")
        look |= {} if is_curve else {"ls": ""}
        axes.plot(xs if is_curve else [place], limits, **look)
        if is_curve:
            found = drawing.along(proven, x, metric)[1]
            axes.fill_between(xs, found, limits, color=drawing.ORANGE, alpha=0.25, lw=0)
        nearest = limits[0]
        reach = _FARTHEST_LIMIT * (max(high, nearest) - min(low, nearest))
        bottom, top = axes.get_ylim()
        axes.set_ylim(max(bottom, low - reach), min(top, high + reach), auto=None)


def _proven_style(panel: Panel, line: Line, side: str = "floor") -> Row:
    """In its attack's colour, where there are several."""
    is_alone = len(panel.lines) == 1
    colour = drawing.VERMILION if is_alone else line.style["color"]
    name = f"proven {side}" if is_alone else f"proven {side}, {line.name}"
    return {"color": colour, "marker": "v", "ls": "--", "gid": name}


def _paired(runs: Sequence[Run], metric: Metric) -> list[Run]:
    """Those that have `metric`, with the interval of its change in place of its own.

    Seeds draw other drops, so each change is taken from their mean with no attack.
    """
    measured = [run for run in runs if metric in run]

    def paired(run: Run) -> Run:
        clean = fmean(each[CLEAN.of(metric)] for each in matching(measured, eps=run.eps))
        lost, least, most = loss(run, metric)
        found = Measurement(clean - lost, (clean - most, clean - least))
        return replace(run, measurements=run.measurements | {metric: found})

    return list(map(paired, measured))


def _curves(axes: Axes, panel: Panel, x: Callable[[Run], float], metric: Metric) -> None:
    for name, style, runs in panel.lines:
        _curve(axes, _paired(runs, metric), x, metric, gid=name, **style)
        if metric == SUM_SE and (misled := _paired(runs, SOLVER_SUM_SE)):
            _curve(axes, misled, x, SOLVER_SUM_SE, color=style["color"], ls="--", **_HOLLOW)


def _curve(
    axes: Axes, runs: Sequence[Run], x: Callable[[Run], float], metric: Metric, **style: object
) -> None:
    drawing.line(axes, runs, x, metric, **style)
    if len(set(map(x, runs))) == 1:
        axes.vlines(x(runs[0]), *drawing.spread(runs, metric)[1:], color=style["color"], lw=0.8)


def _bars(axes: Axes, panel: Panel, metric: Metric) -> None:
    """Each hangs from the level of no attack, so that its length is the harm."""
    names = [line.name for line in panel.lines]
    has_ticks = len(names) <= 4 and max(map(len, names)) <= _LONGEST_TICK
    for place, (name, style, runs) in enumerate(panel.lines):
        clean = drawing.spread(runs, CLEAN.of(metric))[0]
        value, low, high = drawing.spread(_paired(runs, metric), metric)
        look = {"color": style["color"], "hatch": drawing.HATCHES[place % len(drawing.HATCHES)]}
        look["gid"] = None if has_ticks else name
        drawing.bar(axes, place, (value - clean, low, high), 0.6, bottom=clean, **look)
        if metric == SUM_SE and (misled := _paired(runs, SOLVER_SUM_SE)):
            value, low, high = drawing.spread(misled, SOLVER_SUM_SE)
            axes.vlines(place + 0.4, low, high, color="black", lw=0.8)
            axes.plot(place + 0.4, value, color="black", **_HOLLOW)
    axes.use_sticky_edges = False
    axes.set_xticks(range(len(names) * has_ticks), names * has_ticks, fontsize=7)
    axes.set_xlim(-0.6, len(names) - 0.4)
    axes.grid(False, axis="x")


def distribution(results: Results, panels: Sequence[Panel]) -> Picture:
    """Each panel's runs have one budget. The curves lie close, so their gaps are drawn too."""
    shown = panels[:_MOST_DISTRIBUTIONS]
    figure, all_axes = drawing.panels(2 * len(shown), 2, 2.3, sharey=True)
    percent = 100 * np.array(QUANTILES)
    for whole, gaps, panel in zip(all_axes[::2], all_axes[1::2], shown, strict=True):
        curves: list[tuple[np.ndarray, Row]] = [
            (_quantiles(runs, USER_SE), {"gid": name, "markevery": (2 + place % 4, 5), **style})
            for place, (name, style, runs) in enumerate(panel.lines)
        ]
        for baseline, dashes in _LEVELS.items():
            look: Row = {"gid": baseline.name, "color": "black", "lw": 0.9, "ls": dashes}
            curves.append((_quantiles(panel.runs, baseline.of(USER_SE)), look))
        clean = _quantiles(panel.runs, CLEAN.of(USER_SE))
        for se, look in curves:
            whole.plot(se, percent, **look)
            # The least and the most are single users.
            gaps.plot((se - clean)[1:-1], percent[1:-1], **look)
        for line in panel.lines:
            if measures.USER_SE_FLOOR in line.runs[0]:
                floors = _quantiles(line.runs, measures.USER_SE_FLOOR)
                whole.plot(floors, percent, **_proven_style(panel, line), markevery=5)
        x, unit = eps_axis(results, panel.runs[0])
        size = f"eps = {x(panel.runs[0]):.3g} ({unit})"
        drawing.title(whole, ", ".join(filter(None, [panel.title, size])), 2)
        whole.set(xlabel="A user's SE (bit/s/Hz)", ylabel="Users below it (%)", ylim=(0, 100))
        gaps.set(xlabel="Change from no attack (bit/s/Hz)")
    _legend(figure)
    caption = "The distribution of users' SE (left), and how far each percentile moves (right)."
    return Picture(USER_SE.key, caption + _notes(shown, panels), figure)


def _quantiles(runs: Sequence[Run], metric: Metric) -> np.ndarray:
    return np.asarray(np.mean([run.measurements[metric].by_group[QUANTILE] for run in runs], 0))


def _legend(figure: Figure) -> None:
    """The figure grows by its height, which would else be taken from the panels."""
    drawing.legend(figure)
    height_in = figure.legends[0].get_window_extent().height / figure.dpi
    figure.set_figheight(figure.get_figheight() + height_in - 0.3)


def _notes(shown: Sequence[Panel], panels: Sequence[Panel]) -> str:
    notes = " Seeds are averaged." * (len(distinct(shown[0].runs, "seed")) > 1)
    return notes + f" The first {len(shown)} of {len(panels)} cases are drawn." * (shown != panels)
