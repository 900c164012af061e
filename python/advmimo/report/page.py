"""A report: one page that needs no other file, and its figures and tables as files."""

import base64
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from advmimo.errors import InputError
from advmimo.experiments.results import (
    PAGE_NAME,
    REPORT_FILES,
    RESULTS_NAME,
    AnyTask,
    lacks_figures,
    load_results,
    reporting_of,
    save_results,
)
from advmimo.io.destinations import check_destination, sole_writer
from advmimo.io.files import PathLike, write_atomically
from advmimo.report import tables
from advmimo.results.layouts import results_table
from advmimo.results.metrics import PRIVACY_DELTA_SPENT, PRIVACY_EPS_SPENT
from advmimo.results.reporting import Picture, Reporting
from advmimo.results.rows import Row
from advmimo.results.smoothed_words import finding_of
from advmimo.results.stored import Kind, PrivacyBudget, Results
from advmimo.results.words import budget_note, budget_text, defense_lines, failure_line, title_of
from advmimo.runtime.interrupts import interruptible, uninterrupted

_LIST_NAME = ".advmimo-report"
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


def check_report(out: PathLike, *, overwrite: bool = False) -> tuple[Path, Path]:
    """Checks that a report can be written, before the work that it is to show. It writes nothing.

    Args:
        out: A folder, or the name of a page that ends in `.html`.
        overwrite: Accept a place that holds a report already.

    Returns:
        The page's path, and the folder of its other files. For `NAME.html` that is `NAME_files`.

    Raises:
        InputError: A file is in the way, or the place cannot be written to.
    """
    page, folder = Path(out) / PAGE_NAME, Path(out)
    if folder.suffix.lower() == ".html":
        page, folder = folder, folder.with_name(f"{folder.stem}_files")
    check_destination(page, overwrite=overwrite, suffix=".html")
    _check_free(folder, () if overwrite else REPORT_FILES)
    return page, folder


@contextmanager
def reserved_report(out: PathLike, *, overwrite: bool = False) -> Iterator[Callable[..., Path]]:
    """Keeps other writers from `out` while the results are made, and gives what writes them."""

    def write(results: Row, task: AnyTask | None = None, kind: Kind | None = None) -> Path:
        page, folder = check_report(out, overwrite=overwrite)
        with interruptible():
            text, files = _rendered(results, reporting_of(results, task), kind)
        # As one, or a page would stand beside the figures of other results.
        with uninterrupted():
            save_results(folder / RESULTS_NAME, results)
            for name, content in files.items():
                write_atomically(folder / name, content)
            write_atomically(page, text.encode())
            _retire_others(folder, list(files))
        return page

    page, folder = check_report(out, overwrite=True)
    with sole_writer(page), sole_writer(folder / RESULTS_NAME):
        check_report(out, overwrite=overwrite)
        yield write


def write_report(
    results: Row, out: PathLike, *, task: AnyTask | None = None, overwrite: bool = False
) -> Path:
    """Writes results as one HTML page, with its figures and tables as files too.

    The page needs no other file and no network. Each figure is also written as PDF and PNG, and the
    results as JSON, CSV and LaTeX.

    Args:
        results: Those of `run_sweep` or `load_results`, or an evaluation's `as_json()`.
        out: A folder, which gets `report.html`; or `NAME.html`, whose files go in `NAME_files`.
        task: A task of your own, its class or its name. Its figures are drawn only if it is given.
        overwrite: Replace what is at `out`, which is otherwise refused.

    Returns:
        The page's path.
    """
    with reserved_report(out, overwrite=overwrite) as write:
        return write(results, task)


def report_file(
    results: PathLike,
    out: PathLike | None = None,
    *,
    task: AnyTask | None = None,
    overwrite: bool = False,
) -> Path:
    """Writes the report of stored results, as `advmimo report` does.

    Args:
        results: A file or a folder that `load_results` takes.
        out: As for `write_report`. By default it is the results' own folder, where an earlier
            report is replaced; or for `NAME.json`, the folder `NAME.report`.
        task: A task of your own, as for `write_report`.
        overwrite: Replace what is at `out`, which is otherwise refused.

    Returns:
        The page's path.
    """
    source = Path(results)
    if out is None and source.is_dir():
        # An earlier report follows from these results, so making it again loses nothing.
        if not overwrite and not (source / _LIST_NAME).exists():
            _check_free(source, set(REPORT_FILES) - {RESULTS_NAME})
        out, overwrite = source, True
    # Read under the lock, since what is read is written back.
    with reserved_report(out or source.with_suffix(".report"), overwrite=overwrite) as write:
        loaded = load_results(source)
        try:
            return write(loaded, task)
        except InputError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"{source}: not results as advmimo writes them ({error!r})") from error


def _rendered(stored: Row, reporting: Reporting, kind: Kind | None) -> tuple[str, dict[str, bytes]]:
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


def _check_free(folder: Path, names: Iterable[str]) -> None:
    for taken in filter(Path.exists, map(folder.joinpath, sorted(names))):
        raise InputError(f"{taken} exists; choose another name, or overwrite it with --overwrite")


def _retire_others(folder: Path, names: list[str]) -> None:
    """An earlier report's figure would pass for one of these results."""
    listing = folder / _LIST_NAME
    earlier = set(listing.read_text("utf-8").splitlines()) if listing.exists() else set()
    for file in [*folder.glob("figures/*"), *folder.glob("claims.*"), *folder.glob("sequel.*")]:
        if file.relative_to(folder).as_posix() in earlier.difference(names):
            file.unlink()
    write_atomically(listing, "\n".join(names).encode())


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
