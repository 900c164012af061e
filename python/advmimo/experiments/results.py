"""Results on disk: one JSON object of settings, environment and rows."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from advmimo.errors import InputError
from advmimo.experiments.environment import environment
from advmimo.io.files import SUFFIX, Format, PathLike, check_readable, parsing, write_atomically
from advmimo.results.rows import Row

RESULTS_VERSION = 1
RESULTS_NAME = "results.json"
PAGE_NAME = "report.html"
REPORT_FILES = (
    PAGE_NAME,
    RESULTS_NAME,
    "figures",
    "results.csv",
    "results.tex",
    "claims.csv",
    "claims.tex",
)
INPUTS_FORMAT = Format("set of adversarial inputs", 1)
MAX_RESULTS_BYTES = 2**30


def as_results(settings: Row, rows: Sequence[Row], **more: Any) -> Row:
    head = {"format_version": RESULTS_VERSION, "settings": settings, "environment": environment()}
    return head | {"rows": list(rows)} | more


def save_results(path: PathLike, results: Row) -> None:
    write_atomically(path, json.dumps(results, allow_nan=False).encode())


def load_results(path: PathLike) -> Row:
    """From what `--json` printed, a folder that has `results.json`, or what `--save` wrote."""
    path = check_readable(Path(path) / RESULTS_NAME if Path(path).is_dir() else path)
    if path.suffix.lower() == SUFFIX:
        with INPUTS_FORMAT.read(path) as (header, _):
            return _checked(header["results"])
    if path.stat().st_size > MAX_RESULTS_BYTES:
        raise InputError(f"{path}: results may take at most {MAX_RESULTS_BYTES:,} bytes")
    with parsing(path, "file of results"):
        return _checked(json.loads(path.read_bytes()))


def _checked(results: Row) -> Row:
    if results["format_version"] > RESULTS_VERSION:
        raise InputError(f"has format version {results['format_version']}; upgrade advmimo")
    tables = [results["settings"], results["environment"], *results["rows"]]
    if not all(isinstance(table, dict) for table in tables):
        raise InputError("its settings, its environment and each row must be an object")
    return results
