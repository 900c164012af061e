"""Redoing the paper that a task comes from, as an ordinary sweep."""

from advmimo.errors import InputError, choose
from advmimo.experiments.results import StoredResults, reporting_of
from advmimo.experiments.specification import command_line
from advmimo.experiments.sweeps import Study, parse_study, run_sweep
from advmimo.experiments.sweeps.scheduling import OnFailure
from advmimo.io.files import PathLike
from advmimo.results.reporting import Paper
from advmimo.results.rows import Row
from advmimo.results.stored import Kind, Results
from advmimo.runtime.progress import Progress, silent
from advmimo.runtime.workers import Cluster
from advmimo.tasks.registry import task_class, task_names


def _papers() -> dict[str, Paper]:
    """By the name of their task."""
    return {name: paper for name in task_names() if (paper := task_class(name).reporting.paper)}


def paper_study(paper: str, *, quick: bool = False, deepmimo: PathLike | None = None) -> Study:
    """Gives the study that redoes a paper, without running it.

    Args:
        paper: The name of the built-in task that comes from that paper.
        quick: Take the paper's smaller study, if it has one.
        deepmimo: A folder of DeepMIMO downloads, for a paper that used them. Each of the paper's
            places that it holds replaces the shipped stand-in.

    Returns:
        The study, for `run_sweep`. Its `text` is TOML that can be copied and edited.
    """
    papers = _papers()
    chosen = papers[choose("paper", paper, papers)]
    options = {key: value for key, value in {"quick": quick, "deepmimo": deepmimo}.items() if value}
    if options.keys() - chosen.options:
        takers = " or ".join(name for name, each in papers.items() if each.options)
        raise InputError(f"--quick and --deepmimo are for the {takers} paper")
    return parse_study(chosen.study(**options))


def claims_of(results: Row) -> list[Row]:
    """Empty unless the results are those of `reproduce`."""
    reporting = reporting_of(results)
    verdicts = reporting.verdicts(Results.read(results, reporting, Kind.SWEEP))
    return [each.as_row() for each in verdicts]


def reproduce(
    paper: str,
    out: PathLike,
    *,
    quick: bool = False,
    deepmimo: PathLike | None = None,
    workers: int | None = None,
    cluster: Cluster = None,
    device: str = "cpu",
    progress: Progress = silent,
    on_failure: OnFailure | None = None,
) -> StoredResults:
    """Runs a paper's study and tests the paper's claims, as `advmimo reproduce` does.

    Args:
        paper: The name of the built-in task that comes from that paper.
        out: The folder for the models and the results. The same call resumes there.
        quick: Take the paper's smaller study, if it has one.
        deepmimo: A folder of DeepMIMO downloads, as for `paper_study`.
        workers: The number of processes on this machine, as for `run_sweep`.
        cluster: A Dask scheduler's address or a cluster object, in place of `workers`.
        device: The torch device that the jobs use.
        progress: Called as `progress(label, done, total)` while the job runs.
        on_failure: Told of the runs that fail, as for `run_sweep`.

    Returns:
        The results of `run_sweep`, and under `claims` a verdict on each of the paper's claims.
    """
    paper = choose("paper", paper, _papers())
    options = {"out": out, "quick": quick, "deepmimo": deepmimo}
    options["device"] = None if device == "cpu" else device
    results = run_sweep(
        paper_study(paper, quick=quick, deepmimo=deepmimo),
        out,
        workers=workers,
        cluster=cluster,
        device=device,
        settings={"paper": paper, "command": command_line("reproduce", options, [paper])},
        progress=progress,
        on_failure=on_failure,
    )
    return StoredResults(results, claims=claims_of(results))
