"""What every figure shares: its size and style, and lines and bars from runs."""

import io
import math
import textwrap
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from advmimo.results.metrics import Baseline, Metric
from advmimo.results.rows import Row
from advmimo.results.runs import Run

# Okabe and Ito's colours. Markers, dashes and hatches say the same again, for print.
BLUE, VERMILION, GREEN, ORANGE = "#0072B2", "#D55E00", "#009E73", "#E69F00"
PURPLE, SKY, GREY = "#CC79A7", "#56B4E9", "#777777"
COLOURS = (BLUE, ORANGE, GREEN, PURPLE, SKY, GREY, VERMILION, "black")
MARKERS = ("o", "s", "^", "D", "v", "P", "X", "*", "<")
HATCHES = ("", "////", "....", "\\\\\\\\", "xxxx")
ATTACK_STYLES: dict[str, Row] = {
    "random_sign": {"color": GREY, "marker": "x"},
    "fgsm": {"color": ORANGE, "marker": "^"},
    "mi_fgsm": {"color": SKY, "marker": "s"},
    "pgd": {"color": BLUE, "marker": "o"},
}
# Both columns of an IEEE page.
_WIDTH_IN = 7.16
_STYLE: Any = {
    "font.size": 8,
    "axes.titlesize": 8.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#E6E6E6",
    "grid.linewidth": 0.5,
    "lines.linewidth": 1.2,
    "lines.markersize": 3.5,
    "hatch.linewidth": 0.5,
    "legend.frameon": False,
    "pdf.fonttype": 42,
    # A dollar sign in a name is no formula.
    "text.parse_math": False,
    "text.usetex": False,
}
# matplotlib's style is global.
_ONE_THREAD_DRAWS = threading.RLock()


@contextmanager
def styled() -> Iterator[None]:
    with _ONE_THREAD_DRAWS, mpl.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def rendered(figure: Figure, kind: str) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format=kind, dpi=200)
    # The next format can keep this layout, which is most of the time.
    figure.set_layout_engine("none")
    return content.getvalue()


class _InStyle(Figure):
    def savefig(self, *args: Any, **kwargs: Any) -> None:
        with styled():
            super().savefig(*args, **kwargs)

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        """At twice the screen's resolution."""
        content = io.BytesIO()
        self.savefig(content, format="png", dpi=240)
        return content.getvalue(), {"width": round(120 * self.get_figwidth())}


def kept_in_style(figure: Figure) -> Figure:
    """For a user: it saves as a report's does, and Jupyter shows it with no help from pyplot."""
    if type(figure) is Figure:
        figure.__class__ = _InStyle
    return figure


def columns_for(count: int) -> int:
    """Of a grid of `count` panels: up to three, but four make a square."""
    return 2 if count == 4 else min(count, 3)


def panels(
    count: int, columns: int, height_in: float = 2.1, **shared: Any
) -> tuple[Figure, list[Axes]]:
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    width = _WIDTH_IN if columns > 1 else 5.0
    figure = Figure((width, rows * height_in + 0.5), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **shared).flat)
    for unused in axes[count:]:
        unused.remove()
    return figure, axes[:count]


def title(axes: Axes, text: str, columns: int = 1) -> None:
    axes.set_title(textwrap.fill(text, 96 // columns if columns > 1 else 64))


def legend(figure: Figure, columns: int = 6) -> None:
    """One for all panels. Labels are the artists' ids, as matplotlib hides any with a first _."""
    named = {
        artist.get_gid(): artist
        for axes in figure.axes
        for artist in (*axes.lines, *axes.patches, *axes.collections)
        if artist.get_gid()
    }
    if named:
        longest = max(len(str(name)) for name in named)
        fitting = max(int(figure.get_figwidth() * 15 // (longest + 6)), 1)
        rows = math.ceil(len(named) / min(columns, fitting))
        figure.legend(
            list(named.values()),
            list(map(str, named)),
            loc="outside upper center",
            ncols=math.ceil(len(named) / rows),
        )


def style_of(index: int) -> Row:
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)]}


def ordered_style(index: int, count: int) -> Row:
    """From dark to light, for budgets."""
    colour = mpl.colormaps["viridis"](0.88 * index / max(count - 1, 1))
    return {"color": colour, "marker": MARKERS[index % len(MARKERS)]}


def spread(same: Sequence[Run], metric: Metric) -> tuple[float, float, float]:
    """The mean of runs that differ in their seeds, and the span of their intervals."""
    found = [[metric.scale * each for each in run.estimate(metric)] for run in same]
    return fmean(each[0] for each in found), min(map(min, found)), max(map(max, found))


def along(
    runs: Sequence[Run], x: Callable[[Run], float], metric: Metric
) -> list[tuple[float, ...]]:
    """Each `x`, in order; and there, `spread`'s means, lows and highs."""
    xs = sorted(set(map(x, runs)))
    spreads = (spread([run for run in runs if x(run) == each], metric) for each in xs)
    return [tuple(xs), *zip(*spreads, strict=True)]


def line(
    axes: Axes, runs: Sequence[Run], x: Callable[[Run], float], metric: Metric, **style: Any
) -> None:
    if runs:
        xs, means, lows, highs = along(runs, x, metric)
        axes.plot(xs, means, **style)
        axes.fill_between(xs, lows, highs, color=style["color"], alpha=0.18, linewidth=0)


def level(
    axes: Axes, runs: Sequence[Run], metric: Metric, baseline: Baseline, dashes: Any = ":"
) -> None:
    """The baseline's score, where the runs have it."""
    metric = baseline.of(metric)
    if known := [run for run in runs if metric in run]:
        axes.axhline(spread(known, metric)[0], color="black", lw=0.9, ls=dashes, gid=baseline.name)


def masts(axes: Axes, positions_m: Sequence[Sequence[float]]) -> None:
    look: Row = {"color": "black", "mec": "white", "mew": 0.5, "ms": 7, "clip_on": False}
    axes.plot(*zip(*positions_m, strict=True), "^", gid="base station", **look)


def bar(
    axes: Axes, x: float, heights: tuple[float, float, float], width: float, **style: Any
) -> None:
    value, low, high = heights
    axes.bar(x, value, width, edgecolor="white", linewidth=0, **style)
    if high > low:
        axes.vlines(x, low, high, color="black", linewidth=0.8)


def logarithmic(axes: Axes, which: str) -> None:
    """With plain numbers at 1, 2 and 5, or fewer of them over a wide span."""
    axes.set(**{f"{which}scale": "log"})
    axis = getattr(axes, f"{which}axis")
    low, high = axis.get_view_interval()
    if high > 4 * low:
        steps = (1, 2, 5) if high < 30 * low else (1, 3) if high < 1000 * low else (1,)
        axis.set_major_locator(LogLocator(subs=steps))
    else:
        axis.set_major_locator(mpl.ticker.MaxNLocator(4))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())
