from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import advmimo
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
    task: Annotated[
        str | None,
        Option(help="Your own task, as package.module:Class, to draw its figures too."),
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a page, figures and tables from results."""
    print(f"Wrote {advmimo.report.report_file(results, out, task=task, overwrite=overwrite)}.")
