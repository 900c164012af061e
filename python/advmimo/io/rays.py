"""Ray-traced paths between base stations and users, and advmimo's own file for them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from advmimo.arrays import check_finite
from advmimo.errors import InputError
from advmimo.io.container import Format
from advmimo.io.files import PathLike

FORMAT = Format("scenario", 1)
MAX_PATHS = 25
# Base stations * users * paths that are held at once: 4 GB.
MAX_RAYS = 200_000_000
SPEED_OF_LIGHT = 299_792_458.0
# Stored as 16-bit integers in these steps; the lowest code of the power means no path.
_ANGLE_STEP_DEG = 180 / 32767
_POWER_STEP_DB = 0.01
_ANGLES = ("phase_deg", "azimuth_deg", "zenith_deg")

UserNumbers = NDArray[np.int64]
"""Users' places in a file: from 0, rising."""


class Paths(NamedTuple):
    """Float32 `[..., path]`, strongest first; all 0 where there is no path.

    Angles stay in degrees, as files have them: rounded again as radians they would cost accuracy.
    """

    amplitude: Tensor
    """The square root of the received power in W, for 1 W sent."""
    phase_deg: Tensor
    delay_s: Tensor
    azimuth_deg: Tensor
    zenith_deg: Tensor
    """Both angles are of departure from the base station."""

    def of_users(self, users: Tensor | slice) -> "Paths":
        """From `[bs, user, path]`."""
        return Paths(*(part[:, users] for part in self))

    def to(self, device: torch.device) -> "Paths":
        return Paths(*(part.to(device) for part in self))


class Grid(NamedTuple):
    """A rectangle of users."""

    rows: int
    length: int
    """The users in a row."""
    by_column: bool = False
    """The file has the first user of every row, then the second of every row, and so on."""

    @property
    def size(self) -> int:
        return self.rows * self.length

    def users(self, rows: range) -> UserNumbers:
        if not self.by_column:
            return np.arange(rows.start * self.length, rows.stop * self.length)
        columns = self.rows * np.arange(self.length)
        return (columns[:, None] + np.arange(rows.start, rows.stop)).ravel()


@dataclass(frozen=True)
class Selection:
    """What to read. Base stations and rows count from 1, as in DeepMIMO's papers."""

    base_stations: Sequence[int] | None = None
    rows: tuple[int, int] | None = None
    """The first and the last."""
    paths: int = MAX_PATHS

    def stations_among(self, present: Sequence[int]) -> list[int]:
        chosen = list(present if self.base_stations is None else self.base_stations)
        if not chosen or len(set(chosen)) < len(chosen):
            raise InputError(f"choose one or more base stations, each once, not {chosen}")
        for number in chosen:
            if number not in present:
                whole = len(present) > 1 and list(present) == list(range(1, len(present) + 1))
                valid = f"1 to {len(present)}" if whole else ", ".join(map(str, present))
                raise InputError(f"there is no base station {number}; the valid ones are {valid}")
        return chosen

    def users_among(self, grids: Sequence[Grid], stations: int) -> UserNumbers:
        """The chosen rows' users in the file's order, from grids that follow each other."""
        total = sum(grid.rows for grid in grids)
        first, last = self.rows or (1, total)
        if not 1 <= first <= last <= total:
            raise InputError(
                f"there are no rows {first} to {last}; the valid ones are 1 to {total}"
            )
        chosen, row, user = [], 0, 0
        for grid in grids:
            if rows := range(max(first - 1 - row, 0), min(last - row, grid.rows)):
                chosen.append((grid, rows, user))
            row, user = row + grid.rows, user + grid.size
        count = sum(len(rows) * grid.length for grid, rows, _ in chosen)
        if stations * count * self.paths > MAX_RAYS:
            raise InputError(
                f"{stations} base stations * {count:,} users * {self.paths} paths pass the "
                f"limit of {MAX_RAYS:,}; choose fewer base stations or rows"
            )
        return np.concatenate([offset + grid.users(rows) for grid, rows, offset in chosen])


@dataclass(frozen=True)
class Rays:
    paths: Paths
    """`[bs, user, path]`."""
    carrier_hz: float
    base_stations: list[int]
    """Their numbers in the file, from 1."""
    bs_positions_m: Tensor
    users: Sequence[int]
    """Their numbers in the file, from 0, rising."""
    user_positions_m: Tensor
    info: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        stations, users = len(self.base_stations), len(self.users)
        shapes = {name: [stations, users, self.paths.amplitude.shape[-1]] for name in Paths._fields}
        shapes |= {"bs_positions_m": [stations, 3], "user_positions_m": [users, 3]}
        arrays = (*self.paths, self.bs_positions_m, self.user_positions_m)
        for (name, shape), values in zip(shapes.items(), arrays, strict=True):
            if list(values.shape) != shape:
                raise InputError(f"{name} has shape {list(values.shape)}, not {shape}")
            check_finite(values, name)
        if not 0 < self.carrier_hz < math.inf:
            raise InputError(f"the carrier frequency is {self.carrier_hz}")


def strongest_paths(count: int, power_db: Tensor, *others: Tensor) -> Paths:
    """The `count` strongest of `[..., path]`, in any order, where a power of NaN means no path.

    `others` are the fields of `Paths` that follow the amplitude.
    """
    amplitude = (10 ** (power_db.double() / 20)).nan_to_num(0, math.inf)
    parts = [torch.where(amplitude > 0, part, 0).float() for part in (amplitude, *others)]
    parts = [torch.nn.functional.pad(part, (0, max(count - part.shape[-1], 0))) for part in parts]
    order = parts[0].argsort(dim=-1, descending=True, stable=True)[..., :count]
    return Paths(*(part.gather(-1, order) for part in parts))


def join_paths(parts: Sequence[Paths], axis: int | None = None) -> Paths:
    """Stacked on a new first axis, or else joined along `axis`."""
    columns = zip(*parts, strict=True)
    return Paths(
        *(torch.stack(same) if axis is None else torch.cat(same, axis) for same in columns)
    )


def save_rays(path: PathLike, rays: Rays, users_a_row: int) -> None:
    """Powers are kept to 0.01 dB and angles to 0.006 degrees; delays stay float32."""
    paths = rays.paths
    power = (20 * paths.amplitude.double().log10() / _POWER_STEP_DB).round().clamp(-32768, 32767)
    tensors = {"power": power.short(), "delay_s": paths.delay_s}
    for name in _ANGLES:
        wrapped = (getattr(paths, name).double() + 180) % 360 - 180
        tensors[name.removesuffix("_deg")] = (wrapped / _ANGLE_STEP_DEG).round().short()
    tensors |= {"bs_positions_m": rays.bs_positions_m, "user_positions_m": rays.user_positions_m}
    header = {"carrier_hz": rays.carrier_hz, "users_a_row": users_a_row, "info": dict(rays.info)}
    FORMAT.write(path, header, tensors)


def load_rays(path: PathLike, selection: Selection) -> Rays:
    with FORMAT.read(path) as (header, tensors):
        power = tensors["power"]
        stations = selection.stations_among(range(1, len(power) + 1))
        length = int(header["users_a_row"])
        users = selection.users_among([Grid(power.shape[1] // length, length)], len(stations))
        chosen, part = [number - 1 for number in stations], slice(users[0], users[-1] + 1)
        power, phase, azimuth, zenith, delay = (
            tensors[name][chosen, part].double()
            for name in ("power", "phase", "azimuth", "zenith", "delay_s")
        )
        phase, azimuth, zenith = (angle * _ANGLE_STEP_DEG for angle in (phase, azimuth, zenith))
        power_db = torch.where(power == -32768, math.nan, power * _POWER_STEP_DB)
        count = min(selection.paths, power.shape[-1])
        return Rays(
            strongest_paths(count, power_db, phase, delay, azimuth, zenith),
            float(header["carrier_hz"]),
            stations,
            tensors["bs_positions_m"][chosen],
            range(part.start, part.stop),
            tensors["user_positions_m"][part],
            dict(header["info"]),
        )
