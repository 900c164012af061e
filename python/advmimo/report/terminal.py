"""Results as text in the terminal."""

import decimal
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from advmimo.experiments.evaluation import Evaluation
from advmimo.experiments.papers import claims_of
from advmimo.experiments.papers.claims import HOLDS
from advmimo.report.tables import results_table
from advmimo.results.rows import Row

_MOST_ROWS = 40


def print_evaluation(evaluation: Evaluation, console: Console | None = None) -> None:
    console = console or Console()
    summary = evaluation.task.summary(evaluation.rows)
    table = _table(summary.headers, summary.sections, 1)

    # Everything goes through `Text`, so that a file's name is never read as markup.
    console.print(Text(title_of(evaluation.settings), "bold"))
    console.print(
        Text("\n".join([*defense_lines(evaluation.settings), *summary.above])), end="\n\n"
    )
    console.print(table)
    _note_stuck(evaluation.rows, console)
    paths = dict.fromkeys(map(_path_taken, evaluation.rows))
    l2 = evaluation.settings.get("norm") == "l2"
    notes = [f"eps limits {'the L2 norm of a whole input' if l2 else 'each input feature'}."]
    notes += [
        f"{row['attack']} at {row['eps']:.3g} took {row['queries']:,.0f} queries an input."
        for row in evaluation.rows
        if "queries" in row
    ]
    console.print(
        Text("\n".join(["", *summary.below, *notes, f"Ran on {' and '.join(paths)}."]), "dim")
    )


def print_sweep(results: Row, console: Console | None = None) -> None:
    """A paper's claims, or else the first rows."""
    console = console or Console(highlight=False)
    console.print(Text(title_of(results["settings"]), "bold"), end="\n\n")
    if claims := claims_of(results):
        figures = [claim for claim in claims if claim["place"].startswith("Fig.")]
        for claim in (claim for claim in claims if claim not in figures):
            console.print(Text(claim["claim"]))
            detail = f". Paper: {claim['paper']}. Ours: {claim['ours']}." if claim["ours"] else "."
            verdict = Text.assemble((claim["verdict"].capitalize(), "bold"), detail)
            console.print(Padding(verdict, (0, 0, 0, 4), expand=False))
        if figures:
            held = sum(claim["verdict"] == HOLDS for claim in figures)
            console.print(f"\nOf the {len(figures)} percentages that its text quotes, {held} hold.")
    elif results["rows"]:
        headers, lines, words = results_table(results, brief=True)
        console.print(_table(headers, [lines[:_MOST_ROWS]], words))
        if len(lines) > _MOST_ROWS:
            console.print(Text(f"These are the first {_MOST_ROWS} of {len(lines):,} runs.", "dim"))
    _note_stuck(results["rows"], console)


def _note_stuck(rows: Sequence[Row], console: Console) -> None:
    if most := max((row.get("stuck_rate", 0) for row in rows), default=0):
        console.print(
            f"\nUp to {most:.1%} of inputs are stuck: the attack found no direction to move them "
            "in. They count as unharmed, but are no evidence of robustness.",
            highlight=False,
        )


def _table(
    headers: Sequence[str], sections: Sequence[Sequence[Sequence[str]]], text_columns: int
) -> Table:
    table = Table(box=box.HORIZONTALS, pad_edge=False, show_edge=False, padding=(0, 0, 0, 1))
    for index, header in enumerate(headers):
        is_text = index < text_columns
        table.add_column(Text(header), justify="left" if is_text else "right", overflow="fold")
    for section in sections:
        for line in section:
            table.add_row(*map(Text, line))
        table.add_section()
    return table


def print_audit(result: Row) -> None:
    (row,) = result["rows"]
    lines = [
        *defense_lines(result["settings"]),
        f"Trained on {row['records']:,} records; a further fifth of all was held out.",
        "",
        "Membership inference, from each record's loss",
        f"  AUC {row['membership_auc']:.3f}, where guessing gives 0.5 "
        f"(p = {row['membership_p_value']:.2g})",
        f"  {row['members_found_at_1_percent']:.1%} of members found, at 1% false alarms",
        "",
    ]
    if "epsilon" in row:
        lines += [
            "Privacy",
            f"  at most {privacy_text(row)}, by the accountant",
            f"  at least ε = {row['epsilon_lower_bound']:.2f} with 95% confidence: "
            f"{row['canary_guesses_correct']} of {row['canary_guesses']} canaries guessed right",
        ]
    else:
        lines.append("Without --defense dp there is no ε to audit.")
    print("\n".join(lines))


def defense_lines(settings: Row) -> list[str]:
    names = [defense.partition("(")[0] for defense in settings.get("defenses", ())]
    privacy = settings.get("privacy")
    budget = f" ({privacy_text(privacy)})" if privacy else ""
    return [f"Defences: {', '.join(names)}{budget}."] if names else []


def title_of(settings: Row) -> str:
    if "study" in settings:
        return str(settings["title"] or "A sweep")
    if "training" in settings:
        return "An audit of privacy"
    # A model that `evaluate` was given has no file, and is not the default.
    files = settings.get("model", ["the given model"])
    model = ", ".join(files) or f"the default {settings.get('arch', 'model')}"
    surrogate = ", ".join(settings.get("surrogate", ()))
    if surrogate:
        return f"Black-box attacks on {model}, made on {surrogate}"
    return f"{'Certificates for' if 'time_limit_s' in settings else 'White-box attacks on'} {model}"


def _path_taken(row: Row) -> str:
    if row["kernel"] is None:
        return "plain torch"
    kind = "whole-loop" if row["kernel"] == "loop" else "step"
    return f"the {row['backend'].upper()} {kind} kernel"


def privacy_text(account: Row) -> str:
    """Rounded up, so that it never claims more than the accountant does."""
    upward = decimal.Context(prec=3, rounding=decimal.ROUND_CEILING)
    epsilon, delta = (
        float(upward.create_decimal(repr(account[key]))) for key in ("epsilon", "delta")
    )
    return f"ε = {epsilon:g}, δ = {delta:g}"
