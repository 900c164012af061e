"""What a report holds: one page that needs no other file, and its figures and tables."""

import base64
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from advmimo.experiments.results import lacks_figures
from advmimo.report import tables
from advmimo.results.layouts import results_table
from advmimo.results.metrics import PRIVACY_DELTA_SPENT, PRIVACY_EPS_SPENT
from advmimo.results.reporting import Picture, Reporting
from advmimo.results.rows import Row
from advmimo.results.smoothed_words import finding_of
from advmimo.results.stored import Kind, PrivacyBudget, Results
from advmimo.results.words import budget_note, budget_text, defense_lines, failure_line, title_of

_MOST_ROWS_SHOWN = 2000
_NO_OWN_FIGURES = "The task has figures of its own, which advmimo report draws if given --task."
_CLAIM_COLUMNS = "".join(f"p{{{share}\\linewidth}}" for share in (0.08, 0.33, 0.1, 0.24, 0.1))


class _Drawn(NamedTuple):
    name: str
    caption: str
    png: bytes
    pdf: bytes

    @property
    def source(self) -> str:
        return f"data:image/png;base64,{base64.b64encode(self.png).decode()}"


def rendered(stored: Row, reporting: Reporting, kind: Kind | None) -> tuple[str, dict[str, bytes]]:
    """The page, and the other files by name."""
    import jinja2

    from advmimo.results import curves  # matplotlib is slow to import

    results = Results.read(stored, reporting, kind)
    setup, verdicts = results.setup, reporting.verdicts(results)
    table, claims = results_table(results), tables.claims_table(verdicts)
    texts = {
        "results.csv": tables.as_csv(tables.full_table(stored["rows"])),
        "results.tex": tables.as_latex(table),
    }
    if verdicts:
        texts["claims.csv"] = tables.as_csv(tables.full_table([v.as_row() for v in verdicts]))
        texts["claims.tex"] = tables.as_latex(claims, _CLAIM_COLUMNS)
    if sequel := reporting.sequel(results):
        texts["sequel.csv"] = tables.as_csv(sequel.table)
        texts["sequel.tex"] = tables.as_latex(sequel.table)
    pictures = _drawn(lambda: curves.pictures(results, reporting))
    sequel_pictures = _drawn(sequel.figures) if sequel else []
    files = {name: text.encode() for name, text in texts.items()}
    for name, _, png, pdf in (*pictures, *sequel_pictures):
        files |= {f"figures/{name}.png": png, f"figures/{name}.pdf": pdf}
    template = jinja2.Template(
        Path(__file__).with_name("page.html").read_text("utf-8"), autoescape=True
    )
    text = template.render(
        title=title_of(setup, reporting),
        finding=finding_of(results, reporting),
        notes=_notes(results) + [_NO_OWN_FIGURES] * lacks_figures(stored, reporting),
        claims=claims,
        rules=reporting.paper.rules(results) if reporting.paper and verdicts else "",
        sequel=sequel,
        sequel_pictures=sequel_pictures,
        failures=[failure_line(failure, reporting) for failure in results.failures],
        pictures=pictures,
        table=table,
        most_rows=_MOST_ROWS_SHOWN,
        facts=_facts(results),
        command=setup.command,
        study=setup.study,
        settings=json.dumps(setup.settings, indent=2),
    )
    return text, files


def _notes(results: Results) -> list[str]:
    notes = defense_lines(results.setup)
    if results.setup.norm not in (None, "linf") or "attacker_variable" in results.setup.settings:
        notes.append(budget_note(results.setup))
    if private := [run for run in results.runs if run.get(PRIVACY_EPS_SPENT)]:
        spent = (PRIVACY_EPS_SPENT, PRIVACY_DELTA_SPENT)
        most = PrivacyBudget(*(max(run[each] for run in private) for each in spent))
        notes.append(
            f"No private model spends more than {budget_text(most)}. Models from the same data "
            "add their budgets, and this page, which reads the data, is not private."
        )
    return notes


def _drawn(pictures: Callable[[], Iterable[Picture]]) -> list[_Drawn]:
    # matplotlib is slow to import, and a table in the terminal does without it.
    from advmimo.results import drawing

    with drawing.styled():
        return [
            _Drawn(name, caption, drawing.rendered(figure, "png"), drawing.rendered(figure, "pdf"))
            for name, caption, figure in pictures()
        ]


def _facts(results: Results) -> dict[str, str]:
    def listed(values: Iterator[object]) -> str:
        return ", ".join(dict.fromkeys(str(value) for value in values if value is not None))

    facts = {
        name: listed(machine.get(name.lower()) for machine in results.machines)
        for name in ("advmimo", "torch", "Python", "Platform")
    }
    return facts | {
        "Device": results.setup.device,
        "Backends": listed(run.backend for run in results.runs),
        "Seeds": listed(run.point.get("seed", results.setup.seed) for run in results.runs),
    }
