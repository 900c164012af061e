"""A scenario: rays, from wherever they come, and the channels that they make."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from advmimo.arrays import as_tensor
from advmimo.errors import InputError, check_count, choose
from advmimo.io.deepmimo import read_deepmimo
from advmimo.io.files import PathLike
from advmimo.io.rays import MAX_PATHS, SPEED_OF_LIGHT, Paths, Rays, Selection, load_rays
from advmimo.tasks.beam.radio import Radio
from advmimo.tasks.beam.responses import channels
from advmimo.tasks.beam.settings import PRESETS, SHIPPED, shipped_name

FOLDER = Path(__file__).parent / "data"
MAX_CHANNEL_BYTES = 2**33
_DOWNLOADED = (".zip", ".json", ".mat", ".npz")


@dataclass(frozen=True)
class Scenario:
    name: str
    rays: Rays
    is_fixed: bool = False
    """Whether the file is a shipped one, or a copy of one, whose users never change."""

    def paths(self, radio: Radio) -> Paths:
        """`[bs, user, path]`: the strongest `radio.paths`, or as many as there are."""
        return Paths(*(part[..., : radio.paths] for part in self.rays.paths))

    def served(self, radio: Radio) -> Tensor:
        """Bool `[user]`: some base station has a path that arrives within a symbol."""
        paths = self.paths(radio)
        in_time = paths.delay_s.double() * radio.bandwidth_hz < radio.subcarriers
        return ((paths.amplitude > 0) & in_time).any(2).any(0)

    def input_scale(self, radio: Radio) -> float:
        """A pilot's amplitude in free space at the reference distance. No user's data enters it."""
        distance_m = self.rays.info.get("recipe", {}).get("reference_distance_m")
        distance_m = distance_m or max(float(self.rays.bs_positions_m[:, 2].min()), 1.0)
        wavelength_m = SPEED_OF_LIGHT / self.rays.carrier_hz
        return float(wavelength_m / (4 * math.pi * distance_m) / math.sqrt(radio.subcarriers))

    def channels(
        self,
        users: Sequence[int] | Tensor | None = None,
        *,
        subcarrier_numbers: Sequence[int] | Tensor | None = None,
        **settings: Any,
    ) -> Tensor:
        """Complex `[bs, user, antenna, subcarrier]`; `settings` are the fields of `Radio`.

        Users count from 0 in the file's order, whichever rows were loaded. One with no path has a
        channel of 0; `served` tells which. Subcarriers count from 0 too.
        """
        radio, loaded = Radio(**settings), self.rays.users
        places = _places("user", loaded if users is None else users, loaded)
        used = range(radio.used_subcarriers) if subcarrier_numbers is None else subcarrier_numbers
        subcarriers = _places("subcarrier", used, range(radio.subcarriers))
        links = len(self.rays.base_stations) * len(places)
        size = 8 * links * radio.antennas_y * radio.antennas_z * len(subcarriers)
        if size > MAX_CHANNEL_BYTES:
            raise InputError(
                f"these channels take {size / 1e9:.0f} GB; ask for fewer users at once"
            )
        return channels(self.paths(radio).of_users(places), radio, subcarriers)


def load_scenario(
    path: PathLike = "street",
    *,
    base_stations: Sequence[int] | None = None,
    rows: tuple[int, int] | None = None,
    preset: str | None = None,
    paths: int = MAX_PATHS,
) -> Scenario:
    """A shipped scenario by name, a file from `trace`, or a DeepMIMO folder.

    Base stations count from 1, and so do `rows`, the first and the last. By default all are read,
    but a folder named as one of the paper's scenarios, or `preset`, takes the paper's choice.
    """
    check_count("paths", paths, most=MAX_PATHS)
    place = FOLDER / f"{shipped}.safetensors" if (shipped := shipped_name(path)) else Path(path)
    if not place.exists():
        hint = "; give the folder of your download" if place.name.lower() in PRESETS else ""
        raise InputError(f"{path}: no such file or folder, nor one of {', '.join(SHIPPED)}{hint}")
    if place.is_file() and place.suffix.lower() in _DOWNLOADED:
        raise InputError(f"{path}: of a DeepMIMO scenario, give the whole folder, unpacked")
    name = place.resolve().name if place.is_dir() else place.stem
    chosen = choose("preset", preset, PRESETS) if preset else name.lower() * place.is_dir()
    paper_stations, paper_rows = PRESETS.get(chosen, (None, None))
    stations = paper_stations if base_stations is None else base_stations
    selection = Selection(stations, rows or paper_rows, paths)
    rays = (read_deepmimo if place.is_dir() else load_rays)(place, selection)
    return Scenario(name, rays, bool(shipped) or (place.is_file() and _is_copy(place)))


def _is_copy(place: Path) -> bool:
    """Of a shipped scenario. Every path's power tells that, even if the file was saved anew."""
    own = load_file(place)["power"]
    return any(torch.equal(own, load_file(file)["power"]) for file in FOLDER.glob("*.safetensors"))


def _places(name: str, numbers: Sequence[int] | Tensor, valid: Sequence[int]) -> Tensor:
    """Where `numbers` stand among the `valid` ones, which rise."""
    values = as_tensor(numbers, f"{name} numbers")
    if values.ndim != 1 or (
        len(values) and (values.is_floating_point() or values.dtype == torch.bool)
    ):
        raise InputError(f"{name} numbers must be a list of whole numbers")
    values = values.long().cpu().contiguous()
    known = torch.arange(valid.start, valid.stop) if type(valid) is range else torch.tensor(valid)
    places = torch.searchsorted(known, values).clamp_max(len(known) - 1)
    outside = values[known[places] != values]
    if len(outside):
        some = "" if type(valid) is range else "those of the chosen rows, from "
        raise InputError(
            f"there is no {name} {int(outside[0])}; "
            f"the valid ones are {some}{valid[0]} to {valid[-1]}"
        )
    return places
