"""Positions as inputs. The task's are metres from the middle of an area, and so is a budget."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from advmimo.errors import InputError
from advmimo.models.layers import Affine
from advmimo.tasks.beam.settings import LAT_LON, LON_LAT, Settings, corners

_LATITUDE_AXIS = {LAT_LON: 0, LON_LAT: 1}
# WGS 84.
_EQUATOR_RADIUS_M, _ECCENTRICITY_SQUARED = 6_378_137.0, 6.69437999014e-3
_WIDEST_M = 50_000.0
"""Up to here a flat map holds to about 1%, and float32 to 2 mm."""
_NARROWEST_M = 0.1


class Frame(NamedTuple):
    """A network takes (coordinates - centre) · scale. Both are float64 `[axis]`."""

    centre: Tensor
    scale: Tensor

    def inputs(self, coordinates: Tensor) -> Tensor:
        return ((coordinates - self.centre) * self.scale).float()

    def coordinates(self, inputs: Tensor) -> Tensor:
        return inputs.cpu().double() / self.scale + self.centre

    def layer_to(self, other: "Frame") -> Affine:
        """From this frame's inputs to the other's. The large centres cancel here, in float64."""
        layer = Affine(len(self.centre))
        layer.scale.copy_(other.scale / self.scale)
        layer.shift.copy_((self.centre - other.centre) * other.scale)
        return layer.eval()


@dataclass(frozen=True)
class Area:
    """A box of coordinates, from its corner `low` to `high`; `kind` is the task's `inputs`."""

    kind: str
    low: Tensor
    high: Tensor

    @classmethod
    def around(cls, kind: str, coordinates: Tensor) -> Self:
        return cls(kind, coordinates.amin(0), coordinates.amax(0))

    @classmethod
    def parse(cls, kind: str, text: str) -> Self:
        return cls.around(kind, torch.tensor(corners(text), dtype=torch.float64).view(2, -1))

    @property
    def text(self) -> str:
        """As `parse` and `--area` take it."""
        return ",".join(map(repr, [*self.low.tolist(), *self.high.tolist()]))

    @cached_property
    def metres(self) -> Frame:
        """Along the coordinates' own axes. Degrees lie on the plane that touches the middle."""
        middle, scale = (self.low + self.high) / 2, torch.ones_like(self.low)
        if (axis := _LATITUDE_AXIS.get(self.kind)) is not None:
            scale[axis], scale[1 - axis] = _metres_a_degree(float(middle[axis]))
        return Frame(middle, scale)

    @property
    def width_m(self) -> float:
        """Its longest side."""
        return float(((self.high - self.low) * self.metres.scale).max())

    def to_unit_width(self) -> Affine:
        """The first layer of a new network: from metres, to within ±1/2 in the area."""
        centre, scale = self.metres
        return self.metres.layer_to(Frame(centre, scale / self.width_m))

    def check_holds(self, coordinates: Tensor, name: str) -> None:
        """That most `coordinates` lie in it, or no further from its middle than it is wide."""
        if coordinates.shape[1] != len(self.low):
            raise InputError(
                f"{name} has {len(self.low)} coordinates, but the positions {coordinates.shape[1]}"
            )
        distance = float(self.metres.inputs(coordinates).norm(dim=1).median())
        if distance > self.width_m:
            raise InputError(
                f"the positions are typically {distance:,.0f} m from the middle of {name}, which "
                f"is {self.width_m:,.0f} m wide; check the site, and the columns' order"
            )


@dataclass(frozen=True)
class Positions:
    coordinates: Tensor
    """Float64 `[n, axis]`, as the data has them."""
    area: Area

    @classmethod
    def of(cls, coordinates: Tensor, settings: Settings) -> Self:
        area = Area.around(settings.inputs, coordinates)
        _check_width(area, "the positions span")
        if settings.area:
            area = Area.parse(settings.inputs, settings.area)
            _check_width(area, "--area spans")
            area.check_holds(coordinates, "the area")
        return cls(coordinates, area)

    @property
    def inputs(self) -> Tensor:
        return self.area.metres.inputs(self.coordinates)


def scaled_frame(scaling: str, coordinates: Tensor) -> Frame:
    """That of a user's network, which was trained on these `coordinates` under `scaling`."""
    if scaling == "none":
        return Frame(torch.zeros_like(coordinates[0]), torch.ones_like(coordinates[0]))
    if scaling == "min_max":
        centre, spread = coordinates.amin(0), coordinates.amax(0) - coordinates.amin(0)
    else:
        centre, spread = coordinates.mean(0), coordinates.std(0, correction=0)
    # As scikit-learn does, a constant is only shifted.
    is_constant = coordinates.amax(0) == coordinates.amin(0)
    return Frame(centre, 1 / spread.masked_fill(is_constant, 1))


def _check_width(area: Area, subject: str) -> None:
    if not _NARROWEST_M <= area.width_m <= _WIDEST_M:
        other = "positions if they are metres" if area.kind in _LATITUDE_AXIS else LAT_LON
        raise InputError(
            f"{subject} {area.width_m:.3g} m, and a site must span {_NARROWEST_M:g} m to "
            f"{_WIDEST_M / 1000:g} km; check the unit, or give --inputs {other}"
        )


def _metres_a_degree(latitude_deg: float) -> tuple[float, float]:
    """Towards north and east, from the ellipsoid's two radii of curvature."""
    latitude = math.radians(latitude_deg)
    squash = 1 - _ECCENTRICITY_SQUARED * math.sin(latitude) ** 2
    across = math.radians(_EQUATOR_RADIUS_M) / math.sqrt(squash)
    return across * (1 - _ECCENTRICITY_SQUARED) / squash, across * math.cos(latitude)
