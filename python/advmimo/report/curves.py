"""Figures for any results: each metric against the budget, a panel for each model."""

from collections.abc import Iterator, Sequence
from dataclasses import fields

from matplotlib.axes import Axes

from advmimo.experiments.sweeps.point import ModelSpec
from advmimo.report import drawing
from advmimo.report.drawing import Picture, grouped
from advmimo.report.labels import (
    ATTACK_OPTIONS,
    BROKEN,
    GAIN,
    MSE,
    RATE,
    Metric,
    coordinates_of,
    headline,
    setting_text,
)
from advmimo.results.rows import Row

# Lines in one panel must share their baselines and their unit of eps, as they do across these.
_COMPARABLE = ("arch", "surrogate", *(each.name for each in fields(ModelSpec)))
_CEILING: Row = {"color": drawing.VERMILION, "marker": "v", "ls": "--"}
_BEST_ATTACK: Row = {"color": "black", "marker": "o"}
_PANELS_A_FIGURE = 9
_MOST_PANELS = 36


def curves(results: Row) -> Iterator[Picture]:
    rows = [{"norm": results["settings"].get("norm")} | row for row in results["rows"]]
    if not rows or "eps" not in rows[0]:
        return
    keys = [key for key in coordinates_of(results) if key not in ("attack", "eps", "seed")]
    models = [key for key in keys if key not in ATTACK_OPTIONS]
    series = ["attack", *(key for key in keys if key in ATTACK_OPTIONS)]
    comparable = [key for key in models if key in _COMPARABLE and len(grouped(rows, [key])) <= 7]
    fixed = [key for key in results["settings"].get("keys", ()) if len(grouped(rows, [key])) == 1]
    if comparable and len(grouped(rows, series)) == 1 and not _is_certificate(rows[0]):
        # With one attack, the models are what there is to compare.
        series = comparable[-1:]
        models.remove(series[0])
    shared = setting_text(rows[0], fixed)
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
            caption = (
                f"{metric.name} against the attack's budget{f' ({shared})' if shared else ''}."
            )
            caption += f" {_notes(shown, every_panel)}"
            suffix = f"_{first // _PANELS_A_FIGURE + 1}" if first else ""
            name = metric.key if metric in (BROKEN, RATE, GAIN, MSE) else "metric"
            yield Picture(name + suffix, caption, figure)


def draw_panel(
    axes: Axes, rows: Sequence[Row], metric: Metric, series: Sequence[str], styles: dict[str, Row]
) -> None:
    x = "eps_metres" if "eps_metres" in rows[0] else "eps"
    budgets = sorted({row[x] for row in rows})
    units = (
        ("m an axis", "input units")
        if rows[0].get("norm") != "l2"
        else ("m, L2 norm", "input units, L2 norm")
    )
    unit, drawn = units[x == "eps"], []
    for same in grouped(rows, series):
        name = setting_text(same[0], series)
        if _is_certificate(same[0]):
            drawn += _both_sides(axes, same, x, metric, band=len(budgets) > 1)
        else:
            drawn.append((same, metric, name, styles[name]))
    for place, (own, shown, name, style) in enumerate(drawn):
        if len(budgets) > 1:
            drawing.line(axes, own, x, shown, name, **style)
        else:
            hatch, heights = (
                drawing.HATCHES[place % len(drawing.HATCHES)],
                drawing.spread(own, shown),
            )
            drawing.bar(axes, place, heights, 0.7, color=style["color"], hatch=hatch, gid=name)
            axes.set(xticks=[], xlim=(-0.9, len(drawn) - 0.1))
    axes.set_xlabel(f"eps ({unit})" if len(budgets) > 1 else f"eps = {budgets[0]:.3g} ({unit})")
    if metric is not BROKEN:
        if series[0] == "attack":
            drawing.level(axes, rows, metric._replace(key=f"clean_{metric.key}"), "no attack", "--")
        drawing.level(axes, rows, metric._replace(key=f"constant_{metric.key}"), "constant beam")
    if budgets[0] > 0 and budgets[-1] >= 20 * budgets[0]:
        drawing.logarithmic(axes, "x")
    if metric.scale == 100:
        axes.set_ylim(0, 103)


def _is_certificate(row: Row) -> bool:
    return "certified_rate" in row or "value_bound" in row


def _both_sides(
    axes: Axes, rows: Sequence[Row], x: str, metric: Metric, band: bool
) -> list[tuple[Sequence[Row], Metric, str, Row]]:
    """The series of the attack and of the certificate. The truth lies in the band between them."""
    attack, floor = (
        (rows, metric, "best attack", _BEST_ATTACK),
        metric.key.replace("_r", "_floor_r"),
    )
    is_ceiling = metric is BROKEN or metric.key == "value"
    if metric.key == "value" and "value_bound" in rows[0]:
        proven = [row | {"proven": row["value_bound"]} for row in rows]
    elif metric is BROKEN:
        proven = [row | {"proven": 1 - row["certified_rate"]} for row in rows]
    elif floor != metric.key and floor in rows[0]:
        proven = [row | {"proven": row[floor]} for row in rows]
    else:
        return [attack]
    limit = metric._replace(key="proven")
    if band:
        points = sorted(
            (same[0][x], drawing.spread(same, metric)[0], drawing.spread(same, limit)[0])
            for same in grouped(proven, [x])
        )
        xs, ones, others = zip(*points, strict=True)
        axes.fill_between(xs, ones, others, color=drawing.ORANGE, alpha=0.25, lw=0, gid="undecided")
    return [
        attack,
        (proven, limit, f"proven {'ceiling' if is_ceiling else 'floor'}", _CEILING),
    ]


def _styles(rows: Sequence[Row], series: Sequence[str]) -> dict[str, Row]:
    firsts = [same[0] for same in grouped(rows, series) if not _is_certificate(same[0])]
    names = [setting_text(row, series) for row in firsts]
    if list(series) == ["attack"] and all(row["attack"] in drawing.ATTACK_STYLES for row in firsts):
        return {
            n: drawing.ATTACK_STYLES[row["attack"]] for n, row in zip(names, firsts, strict=True)
        }
    # A certificate's two colours come last in the list.
    return {name: drawing.style_of(index) for index, name in enumerate(names)}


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
