"""Where a report goes, and writing its files there as one."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from advmimo.errors import InputError
from advmimo.experiments.results import (
    PAGE_NAME,
    REPORT_FILES,
    RESULTS_NAME,
    AnyTask,
    load_results,
    reporting_of,
    save_results,
)
from advmimo.io.destinations import check_destination, sole_writer
from advmimo.io.files import PathLike, write_atomically
from advmimo.report.page import rendered
from advmimo.results.rows import Row
from advmimo.results.stored import Kind
from advmimo.runtime.interrupts import interruptible, uninterrupted

_LIST_NAME = ".advmimo-report"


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
            text, files = rendered(results, reporting_of(results, task), kind)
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
