from pathlib import Path
from typing import Annotated, Any

from typer import Option

from advmimo.errors import choose
from advmimo.tasks import power
from advmimo.tasks.power.settings import TRAINING_DROPS
from advmimo_cli.options import Cluster, Device, Overwrite, Seed, Workers
from advmimo_cli.output import progress_display


def simulate(
    *,
    settings: dict[str, Any],
    out: Annotated[Path, Option(help="The dataset to write, a .safetensors or .mat file.")],
    task: Annotated[str, Option(hidden=True)] = "power",
    drops: Annotated[int, Option(help="Random placements of the users.")] = TRAINING_DROPS,
    realisations: Annotated[int, Option(help="Channel draws for each drop.")] = 100,
    keep_gains: Annotated[
        bool, Option("--keep-gains", help="Also store the gains, from which SE follows.")
    ] = False,
    seed: Seed = 0,
    device: Device = "cpu",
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
            system=power.System(**settings),
            realisations=realisations,
            seed=seed,
            keep_gains=keep_gains,
            device=device,
            workers=workers,
            cluster=cluster,
            overwrite=overwrite,
            progress=progress,
        )
    print(f"{out} holds {drops:,} drops, with optimal powers for MR and M-MMSE.")
