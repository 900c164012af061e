"""A report: one page that needs no other file, and its figures and tables as files."""

import base64
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from advmimo.errors import InputError
from advmimo.experiments.papers import claims_of, rules_of
from advmimo.experiments.results import (
    PAGE_NAME,
    REPORT_FILES,
    RESULTS_NAME,
    load_results,
    save_results,
)
from advmimo.io.destinations import sole_writer
from advmimo.io.files import PathLike, check_destination, write_atomically
from advmimo.report import tables
from advmimo.report.labels import failure_text
from advmimo.report.terminal import defense_lines, privacy_text, title_of
from advmimo.results.rows import Row
from advmimo.runtime.interrupts import interruptible, uninterrupted

_LIST_NAME = ".advmimo-report"
_MOST_ROWS_SHOWN = 2000
_CLAIM_COLUMNS = "".join(f"p{{{share}\\linewidth}}" for share in (0.08, 0.33, 0.1, 0.24, 0.1))


def check_report(out: PathLike, *, overwrite: bool = False) -> tuple[Path, Path]:
    """The page and the folder of its files. For `NAME.html` that is `NAME_files`."""
    page, folder = Path(out) / PAGE_NAME, Path(out)
    if folder.suffix.lower() == ".html":
        page, folder = folder, folder.with_name(f"{folder.stem}_files")
    check_destination(page, overwrite=overwrite, suffix=".html")
    _check_free(folder, () if overwrite else REPORT_FILES)
    return page, folder


@contextmanager
def reserved_report(out: PathLike, *, overwrite: bool = False) -> Iterator[Callable[[Row], Path]]:
    """Keeps other writers from `out` while the results are made, and gives what writes them."""

    def write(results: Row) -> Path:
        page, folder = check_report(out, overwrite=overwrite)
        with interruptible():
            text, files = _rendered(results)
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


def write_report(results: Row, out: PathLike, *, overwrite: bool = False) -> Path:
    """Of a sweep's results, or an evaluation's `as_json()`. It gives the page's path."""
    with reserved_report(out, overwrite=overwrite) as write:
        return write(results)


def report_file(results: PathLike, out: PathLike | None = None, *, overwrite: bool = False) -> Path:
    """`write_report` from stored results: in their own folder, or beside their file."""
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
            return write(loaded)
        except InputError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"{source}: not results as advmimo writes them ({error!r})") from error


def _rendered(results: Row) -> tuple[str, dict[str, bytes]]:
    """The page, and the other files by name."""
    import jinja2

    settings, claims, table = results["settings"], claims_of(results), tables.results_table(results)
    files = {
        "results.csv": tables.as_csv(results["rows"]).encode(),
        "results.tex": tables.as_latex(table).encode(),
    }
    if claims:
        files["claims.csv"] = tables.as_csv(claims).encode()
        files["claims.tex"] = tables.as_latex(tables.claims_table(claims), _CLAIM_COLUMNS).encode()
    pictures = []
    for name, caption, png, pdf in _figures(results):
        files |= {f"figures/{name}.png": png, f"figures/{name}.pdf": pdf}
        pictures.append({"name": name, "caption": caption, "png": base64.b64encode(png).decode()})
    template = jinja2.Template(
        Path(__file__).with_name("page.html").read_text("utf-8"), autoescape=True
    )
    text = template.render(
        title=title_of(settings),
        notes=_notes(results),
        claims=claims,
        rules=rules_of(results) if claims else "",
        failures=[failure_text(failure) for failure in results.get("failures", ())],
        pictures=pictures,
        table=table,
        most_rows=_MOST_ROWS_SHOWN,
        facts=_facts(results),
        command=settings.get("command"),
        study=settings.get("study"),
        settings=json.dumps({k: v for k, v in settings.items() if k != "study"}, indent=2),
    )
    return text, files


def _check_free(folder: Path, names: Iterable[str]) -> None:
    for taken in filter(Path.exists, map(folder.joinpath, sorted(names))):
        raise InputError(f"{taken} exists; choose another name, or overwrite it with --overwrite")


def _retire_others(folder: Path, names: list[str]) -> None:
    """An earlier report's figure would pass for one of these results."""
    listing = folder / _LIST_NAME
    earlier = set(listing.read_text("utf-8").splitlines()) if listing.exists() else set()
    for file in [*folder.glob("figures/*"), *folder.glob("claims.*")]:
        if file.relative_to(folder).as_posix() in earlier.difference(names):
            file.unlink()
    write_atomically(listing, "\n".join(names).encode())


def _notes(results: Row) -> list[str]:
    notes, rows = defense_lines(results["settings"]), results["rows"]
    if results["settings"].get("norm") == "l2":
        notes.append("eps limits the L2 norm of a whole input.")
    if private := [row for row in rows if row.get("privacy_eps_spent")]:
        most = {
            key: max(row[f"privacy_{name}_spent"] for row in private)
            for key, name in (("epsilon", "eps"), ("delta", "delta"))
        }
        notes.append(
            f"No private model spends more than {privacy_text(most)}. Models from the same data "
            "add their budgets, and this page, which reads the data, is not private."
        )
    return notes


def _figures(results: Row) -> Iterator[tuple[str, str, bytes, bytes]]:
    # matplotlib is slow to import, and a table in the terminal does without it.
    from advmimo.report import beam_figures, curves, drawing, maps, power_figures

    papers = {"power": power_figures.power_figures, "beam": beam_figures.beam_figures}
    paper = results["settings"].get("paper")
    pictures = papers[paper](results["rows"]) if paper in papers else curves.curves(results)
    with drawing.styled():
        for name, caption, figure in itertools.chain(pictures, maps.maps(results)):
            yield name, caption, drawing.rendered(figure, "png"), drawing.rendered(figure, "pdf")


def _facts(results: Row) -> dict[str, str]:
    rows, settings = results["rows"], results["settings"]
    machines = results.get("worker_environments") or [results["environment"]]

    def listed(values: Iterator[object]) -> str:
        return ", ".join(dict.fromkeys(str(value) for value in values if value is not None))

    facts = {
        name: listed(machine.get(name.lower()) for machine in machines)
        for name in ("advmimo", "torch", "Python", "Platform")
    }
    return facts | {
        "Device": str(settings.get("device", "")),
        "Backends": listed(row.get("backend") for row in rows),
        "Seeds": listed(row.get("seed", settings.get("seed")) for row in rows),
    }
