"""An evaluation as a table in the terminal."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from advmimo.experiments.evaluation import Evaluation
from advmimo.protocols import Row


def print_evaluation(evaluation: Evaluation, console: Console | None = None) -> None:
    console = console or Console()
    summary = evaluation.task.summary(evaluation.rows)
    table = Table(box=box.HORIZONTALS, pad_edge=False, show_edge=False, padding=(0, 0, 0, 1))
    for index, header in enumerate(summary.headers):
        table.add_column(Text(header), justify="right" if index else "left", overflow="fold")
    for section in summary.sections:
        for line in section:
            table.add_row(*map(Text, line))
        table.add_section()

    # Everything goes through `Text`, so that a file's name is never read as markup.
    console.print(Text(_title(evaluation.settings), "bold"))
    console.print(Text("\n".join(summary.above)), end="\n\n")
    console.print(table)
    paths = dict.fromkeys(map(_path_taken, evaluation.rows))
    console.print(Text("\n".join(["", *summary.below, f"Ran on {' and '.join(paths)}."]), "dim"))


def _title(settings: Row) -> str:
    model = ", ".join(settings.get("model", ())) or f"the default {settings.get('arch', 'model')}"
    surrogate = ", ".join(settings.get("surrogate", ()))
    if surrogate:
        return f"Black-box attacks on {model}, made on {surrogate}"
    return f"White-box attacks on {model}"


def _path_taken(row: Row) -> str:
    if row["kernel"] is None:
        return "plain torch"
    kind = "whole-loop" if row["kernel"] == "loop" else "step"
    return f"the {row['backend'].upper()} {kind} kernel"
