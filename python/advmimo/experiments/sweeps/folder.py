"""A sweep's folder: who may write there, and which of its files still count."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from advmimo.errors import InputError
from advmimo.experiments.results import REPORT_FILES, RESULTS_NAME, load_results
from advmimo.experiments.sweeps.record import SweptRun
from advmimo.io.checkpoints import loading_advice
from advmimo.io.destinations import claim_folder, sole_writer, spare_name
from advmimo.io.files import DamagedFileError
from advmimo.results.rows import Row
from advmimo.runtime.interrupts import uninterrupted

STUDY_NAME = "study.used.toml"


@contextmanager
def holding(out: Path) -> Iterator[None]:
    """Keeps other sweeps from the folder, and reports from its results."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is not a folder")
    with ExitStack() as held:
        with uninterrupted():
            # First, or a report that is being made there would later pass for the sweep's own.
            held.enter_context(sole_writer(out / RESULTS_NAME, "sweep or report"))
            claim_folder(out, "sweep", ["models", "runs", STUDY_NAME, *REPORT_FILES])
            try:
                held.enter_context(FileLock(out / ".lock", blocking=False))
            except Timeout:
                raise InputError(f"another sweep is running in {out}") from None
        yield


def stored_result(run: SweptRun) -> Row | None:
    """A damaged result is made again. One that only cannot be read now raises, and stays."""
    assert run.file is not None
    try:
        result = load_results(run.file) if run.file.exists() else None
    except DamagedFileError:
        return None
    return result if result and ("map" in result or not run.point.map) else None


def needs_training(file: Path | None, is_private: bool) -> bool:
    """Raises where there is a checkpoint that cannot be read now, or must not be made again."""
    if file is None:
        return False
    if not file.exists():
        return True
    try:
        loading_advice(file)
    except DamagedFileError as error:
        if is_private:
            raise InputError(
                f"{error}; restore it, or delete it to spend its privacy budget again"
            ) from error
        set_aside(file)
        return True
    return False


def set_aside(path: Path) -> None:
    if path.exists():
        path.rename(spare_name(path, "superseded"))
