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
    """Each of the paper's places that the folder `deepmimo` holds replaces its stand-in."""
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
    """`run_sweep` on the paper's study. The results gain `claims`, with a verdict on each."""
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
