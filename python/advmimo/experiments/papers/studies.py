"""The studies that redo each paper. They are ordinary sweeps."""

import json
from pathlib import Path

from advmimo.errors import InputError, choose
from advmimo.experiments.papers.verdicts import claims_of
from advmimo.experiments.specification import command_line
from advmimo.experiments.sweeps import Study, parse_study, run_sweep
from advmimo.experiments.sweeps.scheduling import OnFailure
from advmimo.io.files import PathLike
from advmimo.results.rows import Row
from advmimo.runtime.progress import Progress, silent
from advmimo.runtime.workers import Cluster

PAPERS = ("power", "beam")
# The DeepMIMO names that each shipped scenario stands in for, the preferred one first.
_STANDS_IN_FOR = {
    "street": ("o1_60", "o1_28"),
    "street_blocked": ("o1b_28", "o1_28b"),
    "street_vehicles": ("o2_dyn_3p5",),
    "room": ("i1_2p4", "i1_2p5"),
    "room_blocked": ("i2_28b",),
    "conference_room": ("i3_60", "i3_2p4"),
}


def paper_study(paper: str, *, quick: bool = False, deepmimo: PathLike | None = None) -> Study:
    """Each of the paper's scenarios that the folder `deepmimo` holds replaces its stand-in."""
    paper = choose("paper", paper, PAPERS)
    if paper != "beam" and (quick or deepmimo):
        raise InputError("--quick and --deepmimo are for the beam paper")
    text = (Path(__file__).parent / f"{paper}{'_quick' * quick}.toml").read_text("utf-8")
    if deepmimo is None:
        return parse_study(text)
    folders = {each.name.lower(): each for each in Path(deepmimo).iterdir() if each.is_dir()}
    wanted = {name: names for name, names in _STANDS_IN_FOR.items() if f'"{name}"' in text}
    found = {
        shipped: folders[name].absolute()
        for shipped, names in wanted.items()
        for name in reversed(names)
        if name in folders
    }
    if not found:
        names = ", ".join(name for names in wanted.values() for name in names)
        raise InputError(f"{deepmimo} holds no folder with one of these names: {names}")
    for shipped, folder in found.items():
        text = text.replace(f'"{shipped}"', json.dumps(str(folder), ensure_ascii=False))
    # DeepMIMO is public, and its folders' names label the figures.
    return parse_study(f"disclose = true\n{text}")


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
) -> Row:
    """`run_sweep` on the paper's study. The results gain `claims`, with a verdict on each."""
    paper = choose("paper", paper, PAPERS)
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
    return results | {"claims": claims_of(results)}
