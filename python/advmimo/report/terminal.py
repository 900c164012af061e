"""Results as text in the terminal."""

from collections.abc import Sequence

import rich.table
from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from advmimo.experiments.evaluation import Evaluation
from advmimo.experiments.results import AnyTask, declared_by, reporting_of
from advmimo.results.claims import HOLDS, Verdict
from advmimo.results.layouts import results_table, stuck_warning
from advmimo.results.rows import Row
from advmimo.results.schema import Schema
from advmimo.results.sheet import laid_out
from advmimo.results.smoothed_words import finding_of
from advmimo.results.stored import Failure, Kind, Results, Setup
from advmimo.results.tables import Table
from advmimo.results.words import defense_lines, failure_line, privacy_text, title_of

_MOST_ROWS = 40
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
    """Prints an evaluation as the table of `advmimo attack` or `advmimo certify`.

    Args:
        evaluation: From `run_attacks`, `run_certify` or `evaluate`.
        console: The rich `Console` to print to; by default the standard output.
    """
    evaluation.sheet().print(console or Console())


def print_sweep(results: Row, console: Console | None = None) -> None:
    """Prints a sweep's finding, and then a paper's claims or else its first 40 runs.

    Args:
        results: From `run_sweep` or `reproduce`, or the same from `load_results`.
        console: The rich `Console` to print to; by default the standard output.
    """
    console, reporting = console or Console(highlight=False), reporting_of(results)
    sweep = Results.read(results, reporting, Kind.SWEEP)
    console.print(Text(title_of(sweep.setup, reporting), "bold"))
    console.print(Text(finding_of(sweep, reporting)), end="\n\n")
    if verdicts := reporting.verdicts(sweep):
        _print_verdicts(verdicts, console)
        if sequel := reporting.sequel(sweep):
            console.print(Text.assemble("\n", (sequel.question, "bold"), f"\n{sequel.answer}\n"))
            console.print(laid_out(sequel.table))
    elif sweep.runs:
        table = results_table(sweep, reporting.brief(sweep))
        _print_runs(table._replace(sections=[table.lines[:_MOST_ROWS]]), console)
        if len(sweep.runs) > _MOST_ROWS:
            note = f"These are the first {_MOST_ROWS} of {len(sweep.runs):,} runs."
            console.print(Text(note, "dim"))
    if warning := stuck_warning(sweep.runs):
        console.print(Text(f"\n{warning}"))


def _print_runs(table: Table, console: Console) -> None:
    """Where words would be broken to fit, those of each case go above its numbers."""
    count = table.text_columns
    widths = [
        max(map(len, [*header.split(), *cells]))
        for header, *cells in zip(table.headers, *table.lines, strict=True)
    ]
    if sum(widths) + 2 * (len(widths) - 1) <= console.width or count in (0, len(widths)):
        console.print(laid_out(table))
        return
    cases: dict[str, list[Sequence[str]]] = {}
    for line in table.lines:
        named = zip(table.headers[:count], line[:count], strict=True)
        case = "; ".join(f"{header} {cell}" for header, cell in named if cell)
        cases.setdefault(case, []).append(line[count:])

    def numbers(lines: Sequence[Sequence[str]]) -> rich.table.Table:
        laid = laid_out(Table(table.headers[count:], [lines], 0))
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


def print_audit(result: Row) -> None:
    """Prints an audit of privacy, as `advmimo audit` does.

    Args:
        result: From `audit_training`.
    """
    (row,) = result["rows"]
    defenses = defense_lines(Setup.read(result["settings"], Kind.AUDIT))
    print(*defenses, _MEMBERSHIP.format(**row), sep="\n")
    if "epsilon" in row:
        print(_PRIVACY.format(spent=privacy_text(row), **row))
    else:
        print("Without --defense dp there is no ε to audit.")


def failure_text(failure: Row, task: AnyTask | None = None) -> str:
    """Puts a sweep's failed run into words.

    Args:
        failure: One of the results' `failures`: the run's keys, and its `error`.
        task: The task, its class or its name, for its own words for those keys.

    Returns:
        One line that names the run and the cause.

    Example:
        >>> from advmimo.report import failure_text
        >>> failure_text({"attack": "pgd", "eps": 0.1, "error": "out of memory"})
        'PGD, eps 0.1: out of memory'
    """
    return failure_line(Failure.read(failure), Schema() if task is None else declared_by(task))
