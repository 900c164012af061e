"""Figures for any results: each metric against the budget, a panel for each model."""

from collections.abc import Iterator, Sequence

from matplotlib.axes import Axes

from advmimo.protocols import Row
from advmimo.report import drawing
from advmimo.report.drawing import Picture, grouped
from advmimo.report.labels import (
    BROKEN,
    GAIN,
    MSE,
    RATE,
    Metric,
    coordinates_of,
    headline,
    setting_text,
)

_ATTACK_OPTIONS = ("steps", "step_size", "early_stop", "time_limit")
_PANELS_A_FIGURE = 9
_MOST_PANELS = 36


def curves(results: Row) -> Iterator[Picture]:
    rows = results["rows"]
    if not rows or "eps" not in rows[0]:
        return
    keys = [key for key in coordinates_of(results) if key not in ("attack", "eps", "seed")]
    models = [key for key in keys if key not in _ATTACK_OPTIONS]
    series = ["attack", *(key for key in keys if key in _ATTACK_OPTIONS)]
    if models and len(grouped(rows, series)) == 1 and "certified_rate" not in rows[0]:
        # With one attack, the models are what there is to compare.
        series = [models.pop()] if len(grouped(rows, models[-1:])) <= 8 else series
    every_panel = grouped(rows, models)
    styles = _styles(rows, series)
    for metric in headline(rows):
        for first in range(0, min(len(every_panel), _MOST_PANELS), _PANELS_A_FIGURE):
            shown = every_panel[first : first + _PANELS_A_FIGURE]
            columns = 2 if len(shown) in (2, 4) else 3
            figure, axes = drawing.panels(len(shown), columns, 2.2, sharey=metric is not MSE)
            for place, (panel, own) in enumerate(zip(axes, shown, strict=True)):
                draw_panel(panel, own, metric, series, styles)
                drawing.title(panel, setting_text(own[0], models), min(columns, len(shown)))
                panel.set_ylabel("" if place % columns else metric.heading)
            drawing.legend(figure)
            caption = f"{metric.name} against the attack's budget. {_notes(shown, every_panel)}"
            suffix = f"_{first // _PANELS_A_FIGURE + 1}" if first else ""
            name = metric.key if metric in (BROKEN, RATE, GAIN, MSE) else "metric"
            yield Picture(name + suffix, caption, figure)


def draw_panel(
    axes: Axes, rows: Sequence[Row], metric: Metric, series: Sequence[str], styles: dict[str, Row]
) -> None:
    x = "eps_metres" if "eps_metres" in rows[0] else "eps"
    budgets = sorted({row[x] for row in rows})
    unit = "m an axis" if x == "eps_metres" else "input units"
    groups = grouped(rows, series)
    for place, same in enumerate(groups):
        name = setting_text(same[0], series)
        style = styles.get(name, drawing.style_of(0))
        if "certified_rate" in same[0]:
            _band(axes, same, x, metric)
            name = "best attack"
        if len(budgets) > 1 or "certified_rate" in same[0]:
            drawing.line(axes, same, x, metric, name, **style)
        else:
            hatch = drawing.HATCHES[place % len(drawing.HATCHES)]
            heights = drawing.spread(same, metric)
            drawing.bar(axes, place, heights, 0.7, color=style["color"], hatch=hatch, gid=name)
            axes.set(xticks=[], xlim=(-0.9, len(groups) - 0.1))
    axes.set_xlabel(f"eps ({unit})" if len(budgets) > 1 else f"eps = {budgets[0]:.3g} ({unit})")
    if metric is not BROKEN:
        if series[0] == "attack":
            drawing.level(axes, rows, metric._replace(key=f"clean_{metric.key}"), "no attack", "--")
        drawing.level(axes, rows, metric._replace(key=f"constant_{metric.key}"), "constant beam")
    if budgets[0] > 0 and budgets[-1] >= 20 * budgets[0]:
        drawing.logarithmic(axes, "x")
    if metric.scale == 100:
        axes.set_ylim(0, 103)


def _band(axes: Axes, rows: Sequence[Row], x: str, metric: Metric) -> None:
    """Between the attack and the certificate, where the truth lies."""
    floor = metric.key.replace("_ratio", "_floor_ratio")
    if metric is BROKEN:
        proven = [row | {"proven": 1 - row["certified_rate"]} for row in rows]
    elif floor != metric.key and floor in rows[0]:
        proven = [row | {"proven": row[floor]} for row in rows]
    else:
        return
    limit = metric._replace(key="proven")
    points = sorted(
        (same[0][x], drawing.spread(same, metric)[0], drawing.spread(same, limit)[0])
        for same in grouped(proven, [x])
    )
    xs, attacked, limits = zip(*points, strict=True)
    axes.fill_between(xs, attacked, limits, color=drawing.ORANGE, alpha=0.25, lw=0, gid="undecided")
    name = "proven ceiling" if metric is BROKEN else "proven floor"
    drawing.line(axes, proven, x, limit, name, color=drawing.VERMILION, marker="v", ls="--")


def _styles(rows: Sequence[Row], series: Sequence[str]) -> dict[str, Row]:
    firsts = [same[0] for same in grouped(rows, series)]
    usual = list(series) == ["attack"] and all(r["attack"] in drawing.ATTACK_STYLES for r in firsts)
    return {
        setting_text(row, series): (
            drawing.ATTACK_STYLES[row["attack"]] if usual else drawing.style_of(index)
        )
        for index, row in enumerate(firsts)
    }


def _notes(shown: Sequence[Sequence[Row]], every_panel: Sequence[Sequence[Row]]) -> str:
    rows = [row for panel in shown for row in panel]
    notes = []
    if any(key.endswith("_low") for key in rows[0]):
        notes.append("Shading and whiskers are 95% intervals.")
    if len({row.get("seed") for row in rows}) > 1:
        notes.append("Seeds are averaged, and the interval spans them all.")
    if len(every_panel) > _MOST_PANELS:
        notes.append(f"The first {_MOST_PANELS} of {len(every_panel):,} models are drawn.")
    return " ".join(notes)
