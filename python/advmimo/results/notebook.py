"""What results do in a notebook: show as a table, draw a figure, and become a DataFrame."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from advmimo.errors import InputError, choose
from advmimo.results.rows import Row

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from advmimo.results.sheet import Sheet


class Shown(ABC):
    """Its sheet is its `repr`, and its table in Jupyter."""

    @abstractmethod
    def sheet(self) -> "Sheet":
        """Lays the result out for reading.

        Returns:
            The tables and the lines round them that the terminal and a notebook show.
        """

    def __repr__(self) -> str:
        return self.sheet().as_text()

    def _repr_html_(self) -> str:
        return self.sheet().as_html()


def data_frame(table: Sequence[Mapping[str, Any]] | Mapping[str, Any]) -> Any:
    """From records, or from columns by name."""
    try:
        import pandas
    except ImportError:
        raise InputError('to_pandas needs pandas: pip install "advmimo[pandas]"') from None
    return pandas.DataFrame(table)


def runs_frame(rows: Sequence[Row], coordinates: Collection[str], by: str | None) -> Any:
    """A line for each of some JSON `rows`; or with `by`, for each of its groups of that kind."""
    if by is None:
        return data_frame(
            [
                {k: v for k, v in row.items() if "_by_" not in k or type(v) is not list}
                for row in rows
            ]
        )
    kinds = {
        key.rpartition("_by_")[2]
        for row in rows
        for key in row
        if type(row[key]) is list and "_by_" in key
    }
    if not kinds - {"fold"}:
        raise InputError("these results are not split into groups; leave out by")
    by = choose("kind of group", by, sorted(kinds - {"fold"}))
    lines, suffix = [], f"_by_{by}"
    for row in rows:
        place = {k: v for k, v in row.items() if k in coordinates or k.startswith("eps")}
        lists = {k.removesuffix(suffix): v for k, v in row.items() if k.endswith(suffix) and v}
        for number, values in enumerate(zip(*lists.values(), strict=True), start=1):
            lines.append(place | {by: number} | dict(zip(lists, values, strict=True)))
    return data_frame(lines)


def success_figure(
    budgets: Sequence[float], rates: Sequence[Sequence[float]], in_steps: bool = False
) -> "Figure":
    """A line for each model's `rates`, which follow `budgets`."""
    from advmimo.results import drawing  # matplotlib is slow to import

    with drawing.styled():
        figure, (axes,) = drawing.panels(1, 1, 2.4)
        for model, own in enumerate(rates):
            xs, shares = zip(*sorted(zip(budgets, own, strict=True)), strict=True)
            style: Row = drawing.style_of(model) | {"gid": f"model {model}" * (len(rates) > 1)}
            style |= {"drawstyle": "steps-post", "marker": ""} if in_steps else {}
            axes.plot(xs, [100 * share for share in shares], **style)
        axes.set(xlabel="Budget", ylabel="Broken (%)", ylim=(0, 103))
        if 0 < 20 * min(budgets) <= max(budgets):
            drawing.logarithmic(axes, "x")
        drawing.legend(figure)
    return drawing.kept_in_style(figure)


def plotted(figures: Iterable[tuple[str, "Figure"]], name: str | None = None) -> "Figure":
    """Of `figures`, which are drawn as they are asked for, that of this name or else the first."""
    from advmimo.results import drawing  # matplotlib is slow to import

    names = []
    with drawing.styled():
        for own, figure in figures:
            if name is None or name.lower() == own.lower():
                return drawing.kept_in_style(figure)
            names.append(own)
    if name is not None and names:
        choose("figure", name, names)
    raise InputError("these results have no figure")
