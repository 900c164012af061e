"""Telling the versions apart by their files."""

import re
from pathlib import Path

from advmimo.errors import InputError
from advmimo.io.deepmimo import v2, v3, v4
from advmimo.io.files import PathLike
from advmimo.io.rays import Rays, Selection

_READERS = {"params.json": v4.read, "params.mat": v3.read, "*.params.mat": v2.read}


def read_deepmimo(path: PathLike, selection: Selection) -> Rays:
    """Reads only the files that `selection` needs. Of a dynamic scenario, the first scene."""
    folder = Path(path)
    # An archive often unpacks to a folder within a folder of the same name.
    inside = [child for child in folder.iterdir() if child.is_dir() and child.name != "__MACOSX"]
    scenes = [child for child in inside if re.fullmatch(r"scene_\d+", child.name)]
    for pattern, read in _READERS.items():
        found = [file for file in folder.glob(pattern) if not file.name.startswith(".")]
        if len(found) > 1:
            raise InputError(f"{folder} holds several scenarios; give each a folder of its own")
        if found:
            return read(found[0], selection)
    if scenes:
        return read_deepmimo(min(scenes, key=lambda scene: int(scene.name[6:])), selection)
    if len(inside) == 1 and inside[0].name.lower() == folder.resolve().name.lower():
        return read_deepmimo(inside[0], selection)
    raise InputError(f"{folder} is no DeepMIMO scenario: it has none of {', '.join(_READERS)}")
