"""Results as text in the terminal."""

import math
from collections.abc import Sequence
from itertools import groupby

import rich.table
from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from advmimo.experiments.evaluation import Evaluation
from advmimo.experiments.results import reporting_of
from advmimo.report.tables import results_table
from advmimo.report.words import budget_note, defense_lines, privacy_text, title_of
from advmimo.results.claims import HOLDS, Verdict
from advmimo.results.metrics import QUERIES, STUCK
from advmimo.results.reporting import Screen
from advmimo.results.rows import Row
from advmimo.results.runs import Run
from advmimo.results.stored import Kind, Results, Setup
from advmimo.results.tables import Column, Table, column, tabulate

_MOST_ROWS = 40
_ATTACK = Column("attack", lambda run: run.attack)
_EPS = Column("eps", lambda run: "" if math.isnan(run.eps) else f"{run.eps:.3g}")
_MEMBERSHIP = """\
Trained on {records:,} records; a further fifth of all was held out.

Membership inference, from each record's loss
  AUC {membership_auc:.3f}, where guessing gives 0.5 (p = {membership_p_value:.2g})
  {members_found_at_1_percent:.1%} of members found, at 1% false alarms
"""
_PRIVACY = """\
Privacy
  at most {spent}, by the accountant
  at least ε = {epsilon_lower_bound:.2f} with 95% confidence: \
{canary_guesses_correct} of {canary_guesses} canaries guessed right"""


def print_evaluation(evaluation: Evaluation, console: Console | None = None) -> None:
    console, runs, reporting = console or Console(), evaluation.runs, evaluation.task.reporting
    setup = Setup.read(evaluation.settings, Kind.of(runs))
    screen = reporting.screen(evaluation.task, runs)
    # Everything goes through `Text`, so that a file's name is never read as markup.
    console.print(Text(title_of(setup, reporting), "bold"))
    console.print(Text("\n".join([*defense_lines(setup), *screen.above])), end="\n\n")
    table = _laid_out(_screen_table(screen, runs))
    if console.measure(table, options=console.options.update_width(10_000)).maximum > console.width:
        table.padding = 0  # Closer columns read better than wrapped ones.
    console.print(table)
    for title, further in screen.tables:
        console.print(Text(f"\n{title}\n"), _laid_out(further), sep="")
    _note_stuck(runs, console)
    notes = [
        *screen.below,
        budget_note(setup),
        *(
            f"{run.attack} at {run.eps:.3g} took {run[QUERIES]:,.0f} queries an input."
            for run in runs
            if QUERIES in run
        ),
        f"Ran on {' and '.join(dict.fromkeys(map(_path_taken, runs)))}.",
    ]
    console.print(Text("\n".join(["", *notes]), "dim"))


def _screen_table(screen: Screen, runs: Sequence[Run]) -> Table:
    columns = [each for each in screen.columns if any(map(each.cell, runs))]
    baselines = [run for run in screen.baselines if any(each.cell(run) for each in columns)]
    if any(run.get(STUCK) for run in runs):
        columns = [*(each for each in columns if not each.is_spare), column(STUCK, "stuck\n%")]
    if runs[0].is_certificate and not baselines:
        return tabulate([_EPS, *columns], [runs])
    sections = [
        [*same, *(run for run in baselines if run.eps == eps)]
        for eps, same in groupby(runs, lambda run: run.eps)
    ]
    baselines = [run for run in baselines if math.isnan(run.eps)]
    return tabulate(
        [_ATTACK, _EPS, *columns], [*([runs] if runs[0].is_certificate else sections), baselines]
    )


def print_sweep(results: Row, console: Console | None = None) -> None:
    """A paper's claims, or else the first rows."""
    console, reporting = console or Console(highlight=False), reporting_of(results)
    sweep = Results.read(results, reporting, Kind.SWEEP)
    console.print(Text(title_of(sweep.setup, reporting), "bold"))
    console.print(Text(reporting.finding(sweep)), end="\n\n")
    if verdicts := reporting.verdicts(sweep):
        _print_verdicts(verdicts, console)
        if sequel := reporting.sequel(sweep):
            console.print(Text.assemble("\n", (sequel.question, "bold"), f"\n{sequel.answer}\n"))
            console.print(_laid_out(sequel.table))
    elif sweep.runs:
        table = results_table(sweep, reporting.brief(sweep))
        _print_runs(table._replace(sections=[table.lines[:_MOST_ROWS]]), console)
        if len(sweep.runs) > _MOST_ROWS:
            note = f"These are the first {_MOST_ROWS} of {len(sweep.runs):,} runs."
            console.print(Text(note, "dim"))
    _note_stuck(sweep.runs, console)


def _print_runs(table: Table, console: Console) -> None:
    """Where words would be broken to fit, those of each case go above its numbers."""
    count = table.text_columns
    widths = [
        max(map(len, [*header.split(), *cells]))
        for header, *cells in zip(table.headers, *table.lines, strict=True)
    ]
    if sum(widths) + 2 * (len(widths) - 1) <= console.width or count in (0, len(widths)):
        console.print(_laid_out(table))
        return
    cases: dict[str, list[Sequence[str]]] = {}
    for line in table.lines:
        named = zip(table.headers[:count], line[:count], strict=True)
        case = "; ".join(f"{header} {cell}" for header, cell in named if cell)
        cases.setdefault(case, []).append(line[count:])

    def numbers(lines: Sequence[Sequence[str]]) -> rich.table.Table:
        laid = _laid_out(Table(table.headers[count:], [lines], 0))
        laid.show_header = not lines
        for each, width in zip(laid.columns, widths[count:], strict=True):
            each.width = width
        return laid

    console.print(numbers([]))
    for case, lines in cases.items():
        console.print(Text(case, "bold"), numbers(lines))


def _print_verdicts(verdicts: Sequence[Verdict], console: Console) -> None:
    for claim, found in (each for each in verdicts if not each.claim.is_one_of_many):
        console.print(Text(claim.text))
        detail = f". Paper: {claim.paper}. Ours: {found.ours}." if found.ours else "."
        verdict = Text.assemble((found.verdict.capitalize(), "bold"), detail)
        console.print(Padding(verdict, (0, 0, 0, 4), expand=False))
    if held := [found.verdict == HOLDS for claim, found in verdicts if claim.is_one_of_many]:
        console.print(f"\nOf the {len(held)} percentages that its text quotes, {sum(held)} hold.")


def _note_stuck(runs: Sequence[Run], console: Console) -> None:
    if most := max((run.get(STUCK) or 0 for run in runs), default=0):
        console.print(
            f"\nUp to {most:.1%} of inputs are stuck: the attack found no direction to move them "
            "in. They count as unharmed, but are no evidence of robustness.",
            highlight=False,
        )


def _laid_out(table: Table) -> rich.table.Table:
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


def _path_taken(run: Run) -> str:
    why = f" ({run.reason})" if run.reason else ""
    if run.backend is None or run.kernel is None:
        return f"plain torch{why}"
    kernel = "whole-loop" if run.kernel == "loop" else run.kernel
    return f"the {run.backend.upper()} {kernel} kernel{why}"


def print_audit(result: Row) -> None:
    (row,) = result["rows"]
    defenses = defense_lines(Setup.read(result["settings"], Kind.AUDIT))
    print(*defenses, _MEMBERSHIP.format(**row), sep="\n")
    if "epsilon" in row:
        print(_PRIVACY.format(spent=privacy_text(row), **row))
    else:
        print("Without --defense dp there is no ε to audit.")
