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
    """A site, from `load_scenario`: the ray-traced paths between its base stations and users."""

    name: str
    """The name of its file or folder."""
    rays: Rays
    """The `paths` `[bs, user, path]` and the `carrier_hz`, with `bs_positions_m` `[bs, 3]` and
    `user_positions_m` `[user, 3]` in metres."""
    is_fixed: bool = False
    """Whether the file is a shipped one, or a copy of one, whose users never change."""

    def paths(self, radio: Radio) -> Paths:
        """Gives the paths that make the channels, as `pilots` and `targets` take them.

        Args:
            radio: Its `paths` is how many of the strongest are kept, if there are so many.

        Returns:
            A named tuple of float32 `[bs, user, path]`, strongest first: `amplitude` (in √W, for 1
            W sent), `phase_deg`, `delay_s`, and the `azimuth_deg` and `zenith_deg` of departure
            from the base station. All are 0 where there is no path.
        """
        return Paths(*(part[..., : radio.paths] for part in self.rays.paths))

    def served(self, radio: Radio) -> Tensor:
        """Tells which users are reached at all.

        Args:
            radio: The band, which sets the length of an OFDM symbol.

        Returns:
            Bool `[user]`: some base station has a path that arrives within a symbol.
        """
        paths = self.paths(radio)
        in_time = paths.delay_s.double() * radio.bandwidth_hz < radio.subcarriers
        return ((paths.amplitude > 0) & in_time).any(2).any(0)

    def input_scale(self, radio: Radio) -> float:
        """Gives the amplitude that `pilots` are divided by. No user's data enters it.

        It is a pilot's amplitude in free space, λ / (4π d √K), for the wavelength λ and K
        subcarriers. The distance d is the tracing recipe's `reference_distance_m`, or else the
        height of the lowest base station, and at least 1 m.

        Args:
            radio: Gives the number of subcarriers.

        Returns:
            The amplitude in √W.
        """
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
        """Builds the channel from each antenna to each user, on each subcarrier.

        Path l has the power P_l, phase φ_l, delay τ_l, zenith θ_l and azimuth ψ_l. For K
        subcarriers in the bandwidth B, antenna m = m_y + M_y m_z of an array that is not turned has

            h[m, k] = Σ_l √(P_l / K) exp(j(φ_l - 2π k τ_l B / K))
                          · exp(jπ(m_y sin θ_l sin ψ_l + m_z cos θ_l))

        Args:
            users: Their numbers, from 0 in the file's order, whichever rows were loaded; by default
                all that were. One with no path has a channel of 0, and `served` tells which.
            subcarrier_numbers: Their numbers, from 0; by default the first `used_subcarriers`.
            **settings: The fields of `Radio`, such as `antennas_y=16`.

        Returns:
            `[bs, user, antenna, subcarrier]`, complex64, in √W for 1 W sent.

        Raises:
            InputError: There is no such user or subcarrier, or the result would pass 8 GiB.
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
    """Loads the paths of a site.

    By default all base stations and users are read. A DeepMIMO folder that is named as one of
    `PRESETS` takes the paper's choice of them instead.

    Args:
        path: One of `SHIPPED`, a file from `trace`, or an unpacked DeepMIMO folder.
        base_stations: Which to read, counted from 1.
        rows: The first and the last row of users to read, counted from 1.
        preset: One of `PRESETS`, to take the paper's choice whatever the folder is called.
        paths: The most paths to keep for each link, from the strongest; at most 25.

    Returns:
        The scenario.

    Raises:
        InputError: The file or folder cannot be read, or lacks those base stations or rows.

    Example:
        >>> from advmimo.tasks import beam
        >>> room = beam.load_scenario("room", rows=(1, 1))
        >>> room.channels([0, 1, 2], antennas_y=4, antennas_z=2).shape
        torch.Size([1, 3, 8, 64])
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
