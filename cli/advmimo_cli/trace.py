from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from advmimo.tasks import beam
from advmimo_cli.options import Overwrite
from advmimo_cli.output import progress_display


def trace(
    recipe: Annotated[
        str,
        Argument(
            help=f"A TOML file of scene, base stations and users, or {', '.join(beam.SHIPPED)}."
        ),
    ],
    out: Annotated[Path, Option(help="The scenario to write, a .safetensors file.")],
    spacing: Annotated[
        float | None, Option(help="Metres between users.", show_default="the recipe's")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Ray-trace a scenario for the beam task. Run it again to resume after an interrupt."""
    loaded = beam.load_recipe(recipe)
    if spacing is not None:
        loaded = replace(loaded, users=replace(loaded.users, spacing=spacing))
    with progress_display() as progress:
        rays = beam.trace(loaded, out, overwrite=overwrite, progress=progress)
    served = int((rays.paths.amplitude > 0).any(2).any(0).sum())
    print(f"{out} holds {len(rays.users):,} users, {served:,} of them with a path.")
