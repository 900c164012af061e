"""Some tables with a few lines round them, for the terminal and for a notebook."""

import html
import io
from collections.abc import Sequence
from typing import NamedTuple

import rich.table
from rich import box
from rich.console import Console
from rich.text import Text

from advmimo.results.tables import Table

_TEXT_WIDTH = 100


class Sheet(NamedTuple):
    title: str
    above: Sequence[str]
    tables: Sequence[tuple[str, Table]]
    """Each with its title, if it needs one."""
    warning: str = ""
    notes: Sequence[str] = ()

    def print(self, console: Console) -> None:
        # Everything goes through `Text`, so that a file's name is never read as markup.
        console.print(Text(self.title, "bold"))
        console.print(Text("\n".join(self.above)), end="\n\n" if self.above else "\n")
        wide = console.options.update_width(10_000)
        for title, table in self.tables:
            laid = laid_out(table)
            if console.measure(laid, options=wide).maximum > console.width:
                laid.padding = 0  # Closer columns read better than wrapped ones.
            if title:
                console.print(Text(f"\n{title}\n"))
            console.print(laid)
        if self.warning:
            console.print(Text(f"\n{self.warning}"))
        if self.notes:
            console.print(Text("\n".join(["", *self.notes]), "dim"))

    def as_text(self) -> str:
        text = io.StringIO()
        self.print(Console(file=text, width=_TEXT_WIDTH, color_system=None, force_jupyter=False))
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    def as_html(self) -> str:
        """What a user named stays text: neither markup nor, between two dollars, a formula."""
        parts = [f"<p><strong>{_text(self.title)}</strong></p>", _paragraph(*self.above)]
        parts += [_paragraph(title) + _html_table(table) for title, table in self.tables]
        parts += [_paragraph(self.warning), f"<small>{_paragraph(*self.notes)}</small>"]
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def laid_out(table: Table) -> rich.table.Table:
    laid = rich.table.Table(
        box=box.HORIZONTALS, pad_edge=False, show_edge=False, padding=(0, 0, 0, 1)
    )
    for index, header in enumerate(table.headers):
        is_text = index < table.text_columns
        laid.add_column(Text(header), justify="left" if is_text else "right", overflow="fold")
    for section in table.sections:
        for line in section:
            laid.add_row(*map(Text, line))
        laid.add_section()
    return laid


def _text(text: str) -> str:
    return html.escape(text).replace("\n", "<br>")


def _paragraph(*lines: str) -> str:
    return f"<p>{'<br>'.join(map(_text, lines))}</p>" if any(lines) else ""


def _html_table(table: Table) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        sides = ["left"] * table.text_columns + ["right"] * len(cells)
        pairs = zip(cells, sides, strict=False)
        inner = (f'<{tag} style="text-align:{side}">{_text(cell)}</{tag}>' for cell, side in pairs)
        return f"<tr>{''.join(inner)}</tr>"

    bodies = ("".join(row(line, "td") for line in lines) for lines in table.sections if lines)
    body = "".join(f'<tbody style="border-top:1px solid #999">{each}</tbody>' for each in bodies)
    return f"<table><thead>{row(table.headers, 'th')}</thead>{body}</table>"
