"""Figures for any results: each metric against the budget, a panel for each model."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import cycle

from matplotlib.axes import Axes

from advmimo.results import drawing
from advmimo.results.metrics import CLEAN, Metric, plain
from advmimo.results.reporting import Picture, Reporting
from advmimo.results.rows import Row
from advmimo.results.runs import Run, distinct, grouped
from advmimo.results.schema import EpsAxis
from advmimo.results.smoothed import ExpectedBound, confidence_text
from advmimo.results.stored import ATTACK_OPTIONS, Results

# Lines in one panel must share their baselines and their unit of eps, which these can change.
_NOT_COMPARABLE = ("norm", "samples", "feasible_for")
_PROVEN: Row = {"color": drawing.VERMILION, "marker": "v", "ls": "--"}
_STATISTICAL: Row = {"color": drawing.VERMILION, "marker": "d", "ls": ":", "mfc": "none"}
_BEST_ATTACK: Row = {"color": "black", "marker": "o"}
_CONTROL: Row = {"color": "black", "marker": "."}
_BASELINE_DASHES = (":", "-.", (0, (1, 4)))
_PANELS_A_FIGURE = 9
_MOST_PANELS = 36
_Series = tuple[Sequence[Run], str, Row]


def pictures(results: Results, reporting: Reporting) -> Iterator[Picture]:
    """The curves, and then the task's own figures."""
    common = replace(results, runs=[r for r in results.runs if not reporting.has_own_curves(r)])
    yield from () if results.setup.is_paper else curves(common)
    yield from reporting.figures(results) if reporting.figures else ()


def curves(results: Results) -> Iterator[Picture]:
    runs, schema, axes = results.runs, results.schema, results.axes
    if "eps" not in axes:
        return
    keys = [key for key in axes if key not in ("attack", "eps", "seed")]
    models = [key for key in keys if key not in ATTACK_OPTIONS]
    series = ["attack", *(key for key in keys if key in ATTACK_OPTIONS)]
    comparable = [key for key in models if _is_comparable(results, key)]
    if comparable and len(grouped(runs, series)) == 1 and not runs[0].is_certificate:
        # With one attack, the models are what there is to compare.
        series = comparable[-1:]
        models.remove(series[0])
    fixed = [key for key in results.setup.keys if len(grouped(runs, [key])) == 1]
    shared = schema.point_text(runs[0].coordinates, fixed)
    every_panel = grouped(runs, models)
    for metric in schema.curves(runs):
        for first in range(0, min(len(every_panel), _MOST_PANELS), _PANELS_A_FIGURE):
            shown = every_panel[first : first + _PANELS_A_FIGURE]
            columns = drawing.columns_for(len(shown))
            figure, panels = drawing.panels(len(shown), columns, 2.2, sharey=metric.scale == 100)
            for place, (panel, own) in enumerate(zip(panels, shown, strict=True)):
                draw_panel(panel, results, own, metric, series)
                title = schema.point_text(own[0].coordinates, models)
                drawing.title(panel, title, columns)
                panel.set_ylabel("" if place % columns else metric.heading)
            drawing.legend(figure)
            caption = (
                f"{metric.name} against the attack's budget{f' ({shared})' if shared else ''}."
            )
            suffix = f"_{first // _PANELS_A_FIGURE + 1}" if first else ""
            name = re.sub(r"\W", "_", metric.key) + suffix
            yield Picture(name, f"{caption} {_notes(shown, every_panel, metric)}", figure)


def draw_panel(
    axes: Axes, results: Results, runs: Sequence[Run], metric: Metric, series: Sequence[str]
) -> None:
    """Some of the runs of `results`, with a line for each value of the keys `series`."""
    x, unit = eps_axis(results, runs[0])
    budgets, styles, drawn = sorted(set(map(x, runs))), _styles(results, series), []
    for same in grouped(runs, series):
        if same[0].is_certificate:
            drawn += _both_sides(axes, same, x, metric, band=len(budgets) > 1)
        else:
            name = results.schema.point_text(same[0].coordinates, series)
            drawn.append((same, name, styles[name]))
    for place, (own, name, style) in enumerate(drawn):
        if len(budgets) > 1:
            drawing.line(axes, own, x, metric, gid=name, **style)
        else:
            hatch = drawing.HATCHES[place % len(drawing.HATCHES)]
            heights = drawing.spread(own, metric)
            drawing.bar(axes, place, heights, 0.7, color=style["color"], hatch=hatch, gid=name)
            axes.set(xticks=[], xlim=(-0.9, len(drawn) - 0.1))
    axes.set_xlabel(f"eps ({unit})" if len(budgets) > 1 else f"eps = {budgets[0]:.3g} ({unit})")
    if series[0] == "attack":
        drawing.level(axes, runs, metric, CLEAN, "--")
    measured = (
        each for each in results.schema.baselines if any(each.of(metric) in r for r in runs)
    )
    for baseline, dashes in zip(measured, cycle(_BASELINE_DASHES)):
        if not baseline.follows_budget or len(budgets) == 1:
            drawing.level(axes, runs, metric, baseline, dashes)
            continue
        # Each model has its own, where the lines are of several.
        lines = [(runs, "", _CONTROL)] if series[0] == "attack" else drawn
        for own, name, style in lines:
            known = [run for run in own if baseline.of(metric) in run]
            look: Row = style | {"ls": dashes, "mfc": "none"}
            label = ", ".join(filter(None, [name, baseline.name]))
            drawing.line(axes, known, x, baseline.of(metric), gid=label, **look)
    if budgets[0] > 0 and budgets[-1] >= 20 * budgets[0]:
        drawing.logarithmic(axes, "x")
    if metric.scale == 100 and all(0 <= run[metric] <= 1.03 for run in results.runs):
        axes.set_ylim(0, 103)


def _is_comparable(results: Results, key: str) -> bool:
    changes_inputs = key.rpartition(".")[2] in results.task_keys or key in _NOT_COMPARABLE
    is_model = results.schema.label(key).picks_model or not changes_inputs
    return is_model and len(grouped(results.runs, [key])) <= 7


def eps_axis(results: Results, first: Run) -> tuple[Callable[[Run], float], str]:
    """The budget of a run like `first`, in a physical unit if it has one; and that unit."""
    axes = results.schema.eps_axis, *results.schema.other_eps_axes
    axis = next((each for each in axes if Metric(each.key) in first), EpsAxis())
    physical = Metric(axis.key)
    is_l2 = first.point.get("norm", results.setup.norm) == "l2"
    unit = axis.l2_unit if is_l2 else axis.linf_unit
    return (lambda run: run[physical] if physical in first else run.eps), unit


def _both_sides(
    axes: Axes, runs: Sequence[Run], x: Callable[[Run], float], metric: Metric, band: bool
) -> list[_Series]:
    """The series of the attack and of the certificate. The truth lies in the band between them."""
    attack = (runs, "best attack", _BEST_ATTACK)
    for bound in (ExpectedBound(metric, is_floor) for is_floor in (True, False)):
        if bound.column in runs[0]:
            # It has no band, which is for proofs.
            sides = [plain({metric: run[bound.column]}) for run in runs]
            own = [
                replace(r, measurements=r.measurements | m)
                for r, m in zip(runs, sides, strict=True)
            ]
            return [attack, (own, f"{bound.side}, {confidence_text(runs[0])}", _STATISTICAL)]
    if runs[0].proven(metric) is None:
        return [attack]
    proven = [
        replace(run, measurements=run.measurements | plain({metric: run.proven(metric)}))
        for run in runs
    ]
    if band:
        (xs, found, *_), (_, limits, *_) = (drawing.along(s, x, metric) for s in (runs, proven))
        axes.fill_between(
            xs, found, limits, color=drawing.ORANGE, alpha=0.25, lw=0, gid="undecided"
        )
    return [
        attack,
        (proven, f"proven {'floor' if metric.higher_is_better else 'ceiling'}", _PROVEN),
    ]


def _styles(results: Results, series: Sequence[str]) -> dict[str, Row]:
    """By the name of each series, the same in every panel."""
    firsts = [same[0] for same in grouped(results.runs, series) if not same[0].is_certificate]
    known = list(series) == ["attack"] and {r.attack for r in firsts} <= {*drawing.ATTACK_STYLES}
    # A certificate's two colours come last in the list.
    return {
        results.schema.point_text(run.coordinates, series): (
            drawing.ATTACK_STYLES[run.attack] if known else drawing.style_of(index)
        )
        for index, run in enumerate(firsts)
    }


def _notes(
    shown: Sequence[Sequence[Run]], every_panel: Sequence[Sequence[Run]], metric: Metric
) -> str:
    runs = [run for panel in shown for run in panel]
    notes = []
    if runs[0].measurements[metric].interval:
        notes.append("Shading and whiskers are 95% intervals.")
    if len(distinct(runs, "seed")) > 1:
        notes.append("Seeds are averaged, and the interval spans them all.")
    if len(every_panel) > _MOST_PANELS:
        notes.append(f"The first {_MOST_PANELS} of {len(every_panel):,} models are drawn.")
    return " ".join(notes)
