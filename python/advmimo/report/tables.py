"""Tables as CSV and LaTeX, in which what a user typed stays text."""

import csv
import io
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from advmimo.report.labels import Metric, coordinates_of, heading, headline, metrics_of, value_text
from advmimo.results.rows import Row

_FORMULA_STARTS = ("=", "+", "-", "@")
_BRIEF = ("eps_metres", "eps_db", "certified_rate", "stuck_rate")
_ROWS_ON_A_PAGE = 40
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {character: f"${character}$" for character in "<>|"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "`": r"\textasciigrave{}",
        "-": "-{}",
        "−": "$-$",
        "×": r"$\times$",
        "ε": r"$\varepsilon$",
        "⁻": "$^{-}$",
        "³": "$^{3}$",
    }
)


class Table(NamedTuple):
    headers: Sequence[str]
    lines: Sequence[Sequence[str]]
    text_columns: int
    """The first so many are words, and the rest numbers."""


def results_table(results: Row, brief: bool = False) -> Table:
    keys, rows = coordinates_of(results), results["rows"]
    metrics = metrics_of(rows)
    if brief:
        metrics = [m for m in metrics if m.key in _BRIEF or m in headline(rows)[:1]]
    metrics = [metric for metric in metrics if metric.key not in keys]
    lines = [
        [*(value_text(key, row.get(key)) for key in keys), *(_figure(row, m) for m in metrics)]
        for row in rows
    ]
    headers = [*map(heading, keys), *(metric.heading for metric in metrics)]
    return Table(headers, lines, len(keys) - ("eps" in keys))


def claims_table(claims: Sequence[Row]) -> Table:
    keys = ("place", "claim", "paper", "ours", "verdict")
    lines = [[claim[key] for key in keys] for claim in claims]
    return Table(["Where", "Claim", "Paper", "Ours (95% interval)", "Verdict"], lines, len(keys))


def as_csv(rows: Sequence[Row]) -> str:
    """At full precision. A list takes a column for each entry, counted from 1."""
    flat = [_flattened(row) for row in rows]
    keys = list(dict.fromkeys(key for row in flat for key in row))
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_inert, keys))
    writer.writerows([_inert(row.get(key)) for key in keys] for row in flat)
    return text.getvalue()


def as_latex(table: Table, columns: str | None = None) -> str:
    """It needs booktabs, and longtable if it is longer than a page."""
    kind = "longtable" if len(table.lines) > _ROWS_ON_A_PAGE or columns else "tabular"
    columns = columns or "l" * table.text_columns + "r" * (len(table.headers) - table.text_columns)

    def line(cells: Iterable[str]) -> str:
        # The braces keep a leading [ or * from being read as an argument of the last \\.
        return " & ".join(f"{{{cell}}}" for cell in cells) + r" \\"

    head = [r"\toprule", line(map(_stacked, table.headers)), r"\midrule"]
    head += [r"\endhead"] * (kind == "longtable")
    return "\n".join(
        [
            f"% \\usepackage{{booktabs{',longtable' * (kind == 'longtable')}}}",
            f"\\begin{{{kind}}}{{{columns}}}",
            *head,
            *(line(map(_escaped, cells)) for cells in table.lines),
            r"\bottomrule",
            f"\\end{{{kind}}}\n",
        ]
    )


def _escaped(text: str) -> str:
    return " ".join(text.split()).translate(_LATEX)


def _stacked(header: str) -> str:
    """With the unit on a line of its own, a column is little wider than its numbers."""
    name, bracket, unit = _escaped(header).partition(" (")
    return rf"\shortstack{{{name}\\({unit}}}" if bracket else name


def _figure(row: Row, metric: Metric) -> str:
    def text(key: str) -> str:
        value = metric.scale * row[key]
        return f"{value:.{metric.digits}f}" if abs(value) < 1e6 else f"{value:.3g}"

    if row.get(metric.key) is None:
        return ""
    if f"{metric.key}_low" not in row or metric.unit == "%":
        return text(metric.key)
    return f"{text(metric.key)} ({text(f'{metric.key}_low')} to {text(f'{metric.key}_high')})"


def _flattened(row: Row) -> Row:
    flat = {}
    for key, value in row.items():
        if not isinstance(value, list):
            flat[key] = value
        elif not key.endswith("_by_fold"):
            flat |= {f"{key}_{place}": each for place, each in enumerate(value, start=1)}
    return flat


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula; an apostrophe marks it as text."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS)
    return f"'{value}" if is_formula else value
