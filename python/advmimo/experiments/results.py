"""Results on disk: one JSON object of settings, environment and rows.

Version 2 adds `schema`, what a task from outside the package declares. All other results are
written as version 1, whose schema is that of the built-in task that they name, or else the default.
"""

import json
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from advmimo import backends
from advmimo.errors import InputError
from advmimo.io.container import Format
from advmimo.io.files import SUFFIX, PathLike, check_readable, parsing, write_atomically
from advmimo.live import as_text
from advmimo.results.layouts import stored_sheet
from advmimo.results.notebook import Shown, plotted, runs_frame
from advmimo.results.reporting import DEFAULT_REPORTING, Reporting
from advmimo.results.rows import Row
from advmimo.results.schema import Schema
from advmimo.results.sheet import Sheet
from advmimo.results.stored import Kind, Results
from advmimo.tasks.protocol import Task
from advmimo.tasks.registry import task_class, task_names
from advmimo.version import __version__

if TYPE_CHECKING:
    from matplotlib.figure import Figure

RESULTS_VERSION = 2
RESULTS_NAME = "results.json"
PAGE_NAME = "report.html"
_TABLES = [f"{name}.{kind}" for name in ("results", "claims", "sequel") for kind in ("csv", "tex")]
REPORT_FILES = (PAGE_NAME, RESULTS_NAME, "figures", *_TABLES)
INPUTS_FORMAT = Format("set of adversarial inputs", 1)
MAX_RESULTS_BYTES = 2**30
AnyTask = Task | type[Task] | str
"""A task, its class, or what `--task` takes."""


class StoredResults(Shown, dict[str, Any]):
    """Results as their JSON has them. In Jupyter they show as a table."""

    __repr__ = dict.__repr__

    def sheet(self) -> Sheet:
        reporting = reporting_of(self)
        return stored_sheet(Results.read(self, reporting), reporting)

    def plot(self, name: str | None = None, *, task: AnyTask | None = None) -> "Figure":
        """Draws one of the report's figures.

        Args:
            name: The figure's name; by default the first.
            task: A task of your own, for its figures, as for `write_report`.

        Returns:
            A matplotlib `Figure`, which needs no pyplot.
        """
        return figure_of(self, reporting_of(self, task), name)

    def to_pandas(self, by: str | None = None) -> Any:
        """Gives the results as a table. It needs pandas.

        Args:
            by: A kind of group that the task measures, such as "cell", for a line for each group.

        Returns:
            A DataFrame with a line for each run, or for each run and group.
        """
        return runs_frame(self["rows"], ["attack", *self["settings"].get("keys", ())], by)


def figure_of(
    results: Row, reporting: Reporting, name: str | None, kind: Kind | None = None
) -> "Figure":
    from advmimo.results.curves import pictures  # matplotlib is slow to import

    found = pictures(Results.read(results, reporting, kind), reporting)
    return plotted(((each.name, each.figure) for each in found), name)


def environment() -> Row:
    """The software and hardware that a result came from."""
    return {
        "advmimo": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "platform": f"{platform.system()} {platform.machine()}",
        "threads": torch.get_num_threads(),
        "backends": {
            status.name: {"available": status.available, "detail": status.detail}
            for status in backends.available()
        },
    }


def as_results(settings: Row, rows: Sequence[Row], task: AnyTask | None = None, **more: Any) -> Row:
    head = {"format_version": 1, "settings": as_text(settings), "environment": environment()}
    results = head | {"rows": list(rows)} | more
    if task is None or (own := declared_by(task)) is _built_in(settings.get("task")):
        return results
    stored = _schemas().dump_python(own, mode="json") | {"has_figures": own.figures is not None}
    return results | {"format_version": RESULTS_VERSION, "schema": stored}


def reporting_of(results: Row, task: AnyTask | None = None) -> Reporting:
    """The code of a task from outside is imported only if the caller names it, never the file."""
    named = results["settings"].get("task")
    if task is not None:
        own = _task(task)
        kind = own if isinstance(own, type) else type(own)
        if named not in (task, own.name) and not str(named).endswith(f":{kind.__qualname__}"):
            raise InputError(f"the results are of the task {named}, not {own.name}")
        return own.reporting
    if "schema" in results:
        return Reporting(**vars(_schemas().validate_python(results["schema"])))
    return _built_in(named)


def lacks_figures(results: Row, reporting: Reporting) -> bool:
    """Whether the task of `results` draws figures that `reporting` cannot."""
    return reporting.figures is None and results.get("schema", {}).get("has_figures", False)


def declared_by(task: AnyTask) -> Reporting:
    return _task(task).reporting


def _schemas() -> Any:
    from pydantic import TypeAdapter  # slow to import

    return TypeAdapter(Schema)


def _task(task: AnyTask) -> Task | type[Task]:
    return task_class(task) if isinstance(task, str) else task


def _built_in(name: str | None) -> Reporting:
    return task_class(name).reporting if name and name in task_names() else DEFAULT_REPORTING


def save_results(path: PathLike, results: Row) -> None:
    write_atomically(path, json.dumps(results, allow_nan=False).encode())


def load_results(path: PathLike) -> StoredResults:
    """Reads stored results. It never imports code that a file names.

    Args:
        path: A file of what `--json` printed, a folder that has `results.json`, or the
            `.safetensors` file that `--save` wrote.

    Returns:
        A dict of `settings`, `environment` and `rows`, which also has `plot()` and `to_pandas()`,
        and shows as a table in Jupyter.

    Raises:
        InputError: The file holds no results, is over 1 GiB, or is of a later format.
    """
    path = check_readable(Path(path) / RESULTS_NAME if Path(path).is_dir() else path)
    if path.suffix.lower() == SUFFIX:
        with INPUTS_FORMAT.read(path) as (header, _):
            return _checked(header["results"])
    if path.stat().st_size > MAX_RESULTS_BYTES:
        raise InputError(f"{path}: results may take at most {MAX_RESULTS_BYTES:,} bytes")
    with parsing(path, "file of results"):
        return _checked(json.loads(path.read_bytes()))


def _checked(results: Row) -> StoredResults:
    if results["format_version"] > RESULTS_VERSION:
        raise InputError(f"has format version {results['format_version']}; upgrade advmimo")
    tables = [results["settings"], results["environment"], *results["rows"]]
    if not all(isinstance(table, dict) for table in tables):
        raise InputError("its settings, its environment and each row must be an object")
    return StoredResults(results)
