"""Running a study, from its folder to its results."""

import time
from contextlib import ExitStack
from pathlib import Path

from advmimo.experiments.results import RESULTS_NAME, StoredResults, save_results
from advmimo.experiments.specification import ModelRun, command_line
from advmimo.experiments.sweeps.folder import STUDY_NAME, holding
from advmimo.experiments.sweeps.jobs import unpack_task
from advmimo.experiments.sweeps.record import results_of, withheld
from advmimo.experiments.sweeps.scheduling import OnFailure, Schedule
from advmimo.experiments.sweeps.study import Study
from advmimo.io.files import PathLike, write_atomically
from advmimo.results.rows import Row
from advmimo.runtime.devices import resolve_device
from advmimo.runtime.interrupts import interruptible, stopping, uninterrupted
from advmimo.runtime.progress import Progress, silent
from advmimo.runtime.workers import Cluster, open_workers
from advmimo.tasks import task_class


def run_sweep(
    study: Study,
    out: PathLike,
    *,
    workers: int | None = None,
    cluster: Cluster = None,
    device: str = "cpu",
    backend: str = "auto",
    settings: Row | None = None,
    progress: Progress = silent,
    on_failure: OnFailure | None = None,
) -> StoredResults:
    """Runs every point of a study, and trains each model that they need once.

    Runs that an earlier call finished in `out` are kept. A run that fails does not stop the others:
    it is listed under `failures`, and is tried again by the next call.

    Args:
        study: From `load_study` or `parse_study`.
        out: The folder for the models, the finished runs and `results.json`.
        workers: The number of processes on this machine. By default there is one for each of
            torch's threads, up to 16, or one for a GPU.
        cluster: A Dask scheduler's address or a cluster object, in place of `workers`.
        device: The torch device that the jobs use.
        backend: auto, native or torch, as for an attack.
        settings: Further entries for the `settings` that the results record.
        progress: Called as `progress(label, done, total)` while the job runs.
        on_failure: Called once for each distinct error, with a run that it stopped, as a dict that
            `report.failure_text` takes.

    Returns:
        The results as `load_results` gives them, with one of `rows` for each finished run.
        `report.write_report` makes the page from them.
    """
    where = ModelRun(device=device, backend=backend)
    if cluster is None:
        resolve_device(where.device)
    out, began = Path(out), time.monotonic()
    with interruptible(), holding(out), ExitStack() as ending:
        ending.callback(unpack_task.cache_clear)
        sweep = Schedule(study, out, where, cluster is not None, on_failure)
        with open_workers(sweep.jobs, where.device, workers, cluster) as pool:
            sweep.run(pool, stopping(progress))
        options, file = {"out": out} | where.changes(), study.path or out / STUDY_NAME
        described = {
            "task": study.task,
            "title": study.title,
            "keys": sweep.columns,
            "study": study.text,
            "device": where.device,
            "backend": where.backend,
            "command": command_line("sweep", options, [str(file)]),
            "seconds": time.monotonic() - began,
        }
        results = results_of(sweep.runs, described | (settings or {}))
        if sweep.is_private and not study.disclose and (paths := sweep.sources.data_paths):
            results = withheld(results, task_class(study.task), paths)
        text = study.text_in(out) if sweep.sources.has_paths else study.text
        with uninterrupted():
            write_atomically(out / STUDY_NAME, text.encode())
            save_results(out / RESULTS_NAME, results)
        return StoredResults(results)
