from pathlib import Path
from typing import Annotated

from typer import Option

from advmimo.errors import choose
from advmimo.experiments.specification import Seeded
from advmimo.tasks import power
from advmimo.tasks.power.settings import TRAINING_DROPS
from advmimo_cli.options import Cluster, Overwrite, Workers
from advmimo_cli.output import progress_display


def simulate(
    *,
    system: Annotated[power.System, "The system"],
    out: Annotated[Path, Option(help="The dataset to write, a .safetensors or .mat file.")],
    task: Annotated[str, Option(hidden=True)] = "power",
    drops: Annotated[int, Option(help="Random placements of the users.")] = TRAINING_DROPS,
    realisations: Annotated[int, Option(help="Channel draws for each drop.")] = 100,
    keep_gains: Annotated[
        bool, Option("--keep-gains", help="Also store the gains, from which SE follows.")
    ] = False,
    seeded: Seeded,
    workers: Workers = None,
    cluster: Cluster = None,
    overwrite: Overwrite = False,
) -> None:
    """Simulate drops and their optimal powers. Run it again to resume or to add drops."""
    choose("task to simulate", task, ["power"])
    with progress_display() as progress:
        power.simulate(
            drops,
            out,
            system=system,
            realisations=realisations,
            seed=seeded.seed,
            keep_gains=keep_gains,
            device=seeded.device,
            workers=workers,
            cluster=cluster,
            overwrite=overwrite,
            progress=progress,
        )
    print(f"{out} holds {drops:,} drops, with optimal powers for MR and M-MMSE.")
