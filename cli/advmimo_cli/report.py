from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from advmimo_cli.options import Overwrite


def report(
    results: Annotated[
        Path,
        Argument(help="A sweep's folder, what --json printed, or what attack --save wrote."),
    ],
    out: Annotated[
        Path | None,
        Option(help="The folder to write to.", show_default="that folder, or RESULTS.report"),
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a page, figures and tables from results."""
    from advmimo.experiments import load_results
    from advmimo.io.files import parsing
    from advmimo.report import check_report, write_report

    loaded = load_results(results)
    # A folder's report follows from its results, so making it again loses nothing.
    overwrite |= out is None and results.is_dir()
    out = out or (results if results.is_dir() else results.with_suffix(".report"))
    check_report(out, overwrite=overwrite)
    with parsing(results, "file of results"):
        page = write_report(loaded, out, overwrite=overwrite)
    print(f"Wrote {page}.")
