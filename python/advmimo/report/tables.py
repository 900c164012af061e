"""The tables of a report, and any table as CSV or LaTeX, in which what a user typed stays text."""

import csv
import io
from collections.abc import Iterable, Sequence
from typing import Any

from advmimo.results.claims import Verdict
from advmimo.results.rows import Row
from advmimo.results.tables import Table

_FORMULA_STARTS = ("=", "+", "-", "@")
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


def claims_table(verdicts: Sequence[Verdict]) -> Table:
    lines = [
        [claim.place, claim.text, claim.paper, found.ours, found.verdict]
        for claim, found in verdicts
    ]
    return Table(["Where", "Claim", "Paper", "Ours (95% interval)", "Verdict"], [lines], 5)


def full_table(rows: Sequence[Row]) -> Table:
    """Every key, at full precision. A list takes a column for each entry, counted from 1."""
    flat = [_flattened(row) for row in rows]
    keys = list(dict.fromkeys(key for row in flat for key in row))
    return Table(keys, [[[row.get(key) for key in keys] for row in flat]])


def as_csv(table: Table) -> str:
    text = io.StringIO()
    lines = (map(_inert, line) for line in (table.headers, *table.lines))
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(lines)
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
