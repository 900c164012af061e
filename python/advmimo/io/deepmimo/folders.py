"""Finding a scenario's rays and parameters, and telling the versions apart by their files."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from advmimo.errors import InputError
from advmimo.io.deepmimo import v2, v3, v4
from advmimo.io.files import PathLike
from advmimo.io.rays import Rays, Selection


class _Layout(NamedTuple):
    rays: str
    parameters: str
    """Both are patterns of file names."""
    read: Callable[[Path, Path, Selection], Rays]
    """From the folder of the rays, and the parameter file."""


_V4 = _Layout("power_t*_tx*_r*", "params.json", v4.read)
_LAYOUTS = (
    _V4,
    _Layout("*BS*_UE_*.mat", "params.mat", v3.read),
    _Layout("*.CIR.mat", "*.params.mat", v2.read),
)
_NUMBERED = re.compile(r"(.*?)(\d+)")


def read_deepmimo(path: PathLike, selection: Selection) -> Rays:
    """Reads only the files that `selection` needs. Of a dynamic scenario, the first scene."""
    folder = Path(path)
    layout = _layout(folder)
    if layout is None:
        return read_deepmimo(_inner_folder(folder), selection)
    # A dynamic scenario may keep one parameter file above all its scenes.
    above = folder.resolve().parent
    for place in (folder,) if _layout(above) else (folder, above):
        found = [
            file
            for file in _matching(place, layout.parameters)
            # Version 2 describes the links between base stations in a second such file.
            if not file.name.endswith(".BSBS.params.mat")
        ]
        if len(found) > 1:
            raise InputError(f"{place} holds several scenarios; give each a folder of its own")
        if found:
            return layout.read(folder, found[0], selection)
    raise InputError(f"{folder} holds DeepMIMO's rays, but not their {layout.parameters}")


def _matching(folder: Path, pattern: str) -> list[Path]:
    """Without the hidden copies that macOS adds to archives."""
    return sorted(
        each for each in folder.glob(pattern) if not each.name.startswith((".", "__MACOSX"))
    )


def _layout(folder: Path) -> _Layout | None:
    return next((layout for layout in _LAYOUTS if _matching(folder, layout.rays)), None)


def _inner_folder(folder: Path) -> Path:
    """Where the rays are, for a folder that holds none itself."""
    inside = [child for child in _matching(folder, "*") if child.is_dir()]
    # An archive often unpacks to a folder within a folder of the same name.
    if len(inside) == 1 and inside[0].name.lower() == folder.resolve().name.lower():
        return inside[0]
    names = {child: _NUMBERED.fullmatch(child.name) for child in inside}
    scenes = {int(m[2]): child for child, m in names.items() if m and m[1] == "scene_"}
    if scenes:
        return scenes[min(scenes)]
    holders = [child for child in inside if _layout(child)]
    if not holders:
        patterns = ", ".join(layout.rays for layout in _LAYOUTS)
        raise InputError(f"{folder} is no DeepMIMO scenario: it has no files like {patterns}")
    if _are_scenes(holders):
        return holders[0]
    listed = ", ".join(child.name for child in holders[:5]) + ", ..." * (len(holders) > 5)
    raise InputError(f"{folder} is a folder of scenarios; give one of them: {listed}")


def _are_scenes(folders: Sequence[Path]) -> bool:
    """Version 4 takes scenes of any name, in sorted order. `o1_28` and `o1_60` are not scenes."""
    for place in (folders[0].parent, folders[0]):
        if (place / _V4.parameters).exists() and v4.scene_count(place / _V4.parameters) > 1:
            return True
    names = [m for m in (_NUMBERED.fullmatch(folder.name) for folder in folders) if m]
    numbers = sorted(int(m[2]) for m in names)
    counts = (list(range(first, first + len(folders))) for first in (0, 1))
    return len({m[1] for m in names}) == 1 and numbers in counts
