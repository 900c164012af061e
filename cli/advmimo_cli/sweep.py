import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import advmimo
from advmimo import experiments
from advmimo_cli.options import Backend, Cluster, Device, Json, Workers
from advmimo_cli.output import print_json, progress_display


def sweep(
    study: Annotated[Path, Argument(help="A TOML file, in which every list is an axis.")],
    out: Annotated[
        Path | None,
        Option(help="The folder for models, results and the report.", show_default="STUDY.out"),
    ] = None,
    workers: Workers = None,
    cluster: Cluster = None,
    device: Device = "cpu",
    backend: Backend = "auto",
    json: Json = False,
) -> None:
    """Run a grid of models and attacks, and write its report. Run it again to resume."""
    loaded, out = experiments.load_study(study), out or study.with_suffix(".out")
    with progress_display() as progress:
        results = experiments.run_sweep(
            loaded,
            out,
            workers=workers,
            cluster=cluster,
            device=device,
            backend=backend,
            progress=progress,
            on_failure=partial(_print_failure, loaded.task),
        )
    _finish(results, loaded.task, out, json)


def reproduce(
    paper: Annotated[str, Argument(help="power or beam.")],
    out: Annotated[Path, Option(help="The folder for models, results and the report.")],
    quick: Annotated[
        bool, Option("--quick", help="Beam: only the four main models, on one scenario.")
    ] = False,
    deepmimo: Annotated[
        Path | None, Option(help="Beam: a folder of DeepMIMO scenarios, to use in place of ours.")
    ] = None,
    workers: Workers = None,
    cluster: Cluster = None,
    device: Device = "cpu",
    json: Json = False,
) -> None:
    """Redo a paper's experiments, and test its claims. Run it again to resume."""
    with progress_display() as progress:
        results = experiments.reproduce(
            paper,
            out,
            quick=quick,
            deepmimo=deepmimo,
            workers=workers,
            cluster=cluster,
            device=device,
            progress=progress,
            on_failure=partial(_print_failure, paper),
        )
    _finish(results, paper, out, json)


def _print_failure(task: str, failure: dict[str, Any]) -> None:
    print(f"Failed: {advmimo.report.failure_text(failure, task)}", file=sys.stderr, flush=True)


def _finish(results: dict[str, Any], task: str, out: Path, json: bool) -> None:
    from advmimo.report.writing import reserved_report
    from advmimo.results.stored import Kind

    with reserved_report(out, overwrite=True) as write:
        page = write(results, task, Kind.SWEEP)
    if json:
        print_json(results)
    else:
        advmimo.report.print_sweep(results)
        print(f"\nWrote {page}, with figures, tables and results.json beside it.")
    if failed := len(results["failures"]):
        raise advmimo.AdvmimoError(
            f"{failed:,} of {failed + len(results['rows']):,} runs failed; "
            "finished runs are kept, and the same command tries these again"
        )
