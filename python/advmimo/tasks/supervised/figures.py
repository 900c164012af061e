"""A metric against the column of `--by`, as accuracy is drawn against the SNR."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean

from matplotlib.axes import Axes

from advmimo.results import drawing
from advmimo.results.metrics import CLEAN, Metric
from advmimo.results.reporting import Picture
from advmimo.results.rows import Row
from advmimo.results.runs import Run, grouped
from advmimo.results.stored import Results
from advmimo.tasks.supervised.groups import place_of
from advmimo.tasks.supervised.measures import GROUP, GROUPED_BY, NOISE
from advmimo.tasks.supervised.screen import budget_text

_MOST_PANELS = 12
_LONGEST_TICK = 14
_UNJOINED: Row = {"ls": "", "ms": 4.5}


def by_group(results: Results) -> Iterator[Picture]:
    """A panel for each model and attack, with a line for each budget."""
    runs = [run for run in results.runs if GROUPED_BY in run]
    if not runs:
        return
    metric = results.schema.curves(runs)[0]
    keys = [key for key in results.axes if key not in ("eps", "seed")]
    every = grouped([run for run in runs if run.attack != "random_sign"] or runs, keys)
    shown, budgets = every[:_MOST_PANELS], sorted({run.eps for run in runs})
    columns = drawing.columns_for(len(shown))
    figure, panels = drawing.panels(len(shown), columns, 2.4, sharey=True)
    for place, (axes, own) in enumerate(zip(panels, shown, strict=True)):
        first = grouped(own, ["eps"])[0]
        _line(axes, first, CLEAN.of(metric), CLEAN.name, {"color": "black", "marker": "."})
        for same in grouped(own, ["eps"]):
            style = drawing.ordered_style(budgets.index(same[0].eps), len(budgets))
            _line(axes, same, metric, budget_text(same[0]), style)
            noise = style | {"ls": ":", "mfc": "none"}
            _line(axes, same, NOISE.of(metric), f"noise, {budget_text(same[0])}", noise)
        _shorten_names(axes)
        drawing.title(axes, results.schema.point_text(own[0].coordinates, keys), columns)
        axes.set(xlabel=own[0][GROUPED_BY], ylabel="" if place % columns else metric.heading)
        if metric.scale == 100:
            axes.set_ylim(0, 103)
    drawing.legend(figure)
    caption = f"{metric.name} by {runs[0][GROUPED_BY]}, beside noise of each budget's power."
    caption += f" The first {_MOST_PANELS} panels are drawn." * (len(every) > len(shown))
    yield Picture(f"{metric.key}_by_group", caption, figure)


def _line(axes: Axes, seeds: Sequence[Run], metric: Metric, name: str, style: Row) -> None:
    """Each seed draws other test rows, which may lack a group."""
    found: dict[str | float, list[float]] = {}
    for run in (each for each in seeds if metric in each):
        places, values = (run.measurements[each].by_group[GROUP] for each in (GROUPED_BY, metric))
        for place, value in zip(places, values, strict=True):
            found.setdefault(place_of(place), []).append(math.nan if value is None else value)
    is_named = any(isinstance(place, str) for place in found)
    places = list(found) if is_named else sorted(found)
    heights = [metric.scale * fmean(found[place]) for place in places]
    axes.plot(
        list(map(str, places)) if is_named else places,
        heights,
        gid=name,
        **(style | _UNJOINED if is_named else style),
    )
    if is_named:
        axes.tick_params("x", labelrotation=90, labelsize=6.5)


def _shorten_names(axes: Axes) -> None:
    names = [each.get_text() for each in axes.get_xticklabels()]
    if max(map(len, names), default=0) > _LONGEST_TICK:
        short = [name[:_LONGEST_TICK] + "…" * (len(name) > _LONGEST_TICK) for name in names]
        axes.set_xticks(axes.get_xticks(), short)
