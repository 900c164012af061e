"""Tables of text, which the terminal, the page, CSV and LaTeX each lay out in their own way."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from advmimo.results.metrics import Metric
from advmimo.results.runs import Run


class Column(NamedTuple):
    header: str
    cell: Callable[[Run], str]
    is_spare: bool = False
    """In a table that fills 80 columns, it makes room for the share of stuck inputs."""


class Table(NamedTuple):
    headers: Sequence[str]
    sections: Sequence[Sequence[Sequence[Any]]]
    """Groups of lines."""
    text_columns: int = 1
    """The first so many are words, and the rest numbers."""

    @property
    def lines(self) -> list[Sequence[Any]]:
        return [line for section in self.sections for line in section]


def tabulate(
    columns: Sequence[Column], sections: Iterable[Iterable[Run]], text_columns: int = 1
) -> Table:
    cells = [[[each.cell(run) for each in columns] for run in runs] for runs in sections]
    return Table([each.header for each in columns], cells, text_columns)


def column(
    metric: Metric,
    header: str = "",
    text: Callable[[Run], str] | None = None,
    *,
    is_spare: bool = False,
) -> Column:
    """Blank for a run without `metric`. For the others it has their `text`, or else the value."""

    def cell(run: Run) -> str:
        return "" if metric not in run else text(run) if text else metric.text(run[metric])

    stacked = f"{metric.noun}\n{metric.unit}" if metric.unit else metric.noun.replace(" ", "\n")
    return Column(header or stacked, cell, is_spare)
