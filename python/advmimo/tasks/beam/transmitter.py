"""An attacker with one antenna, at a grid point of a scenario."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from advmimo.errors import InputError
from advmimo.tasks.beam import features
from advmimo.tasks.beam.users import Users

# A typical place is heard as loudly as those between these quantiles of all served ones.
_TYPICAL = (0.45, 0.55)
_ALWAYS_NEAR_M = 0.5
# On a square grid the third is a step away, and at a corner a diagonal step.
_NEIGHBOURS = 3


@dataclass(frozen=True, eq=False)
class Transmitter:
    """It sends w[k] on the pilots' subcarriers, where the user sends 1.

    The attacker's variable u, `[subcarrier, 2]`, is the real and imaginary parts of w over the
    root of the number of subcarriers. So ‖u‖₂² is mean |w|², its power over the pilot's.
    """

    position_m: tuple[float, float]
    channel: Tensor = field(repr=False)
    """Complex `[bs, subcarrier]`: to each base station's antenna 0, in input units."""

    @classmethod
    def at_row(cls, users: Users, row: int) -> Self:
        """Where the user of `users.inputs[row]` is."""
        x, y = users.scenario.rays.user_positions_m[users.served[row], :2].tolist()
        paths = users.paths.of_users(slice(row, row + 1))
        channel = features.omni_channels(paths, users.settings, users.scale)[0]
        return cls((round(x, 3) + 0.0, round(y, 3) + 0.0), channel)

    @classmethod
    def near(cls, users: Users, place_m: tuple[float, float] | None) -> Self:
        """At the grid point nearest to `place_m`; for None, at a typical served one."""
        return cls.at_row(users, _typical_row(users) if place_m is None else _row(users, place_m))

    @property
    def size(self) -> tuple[int, int]:
        """Of a row's variable."""
        return self.channel.shape[1], 2

    def heard(self, x: Tensor, u: Tensor, turns: Tensor) -> Tensor:
        """The networks' input while it sends, from the clean one `x` `[n, d]`.

        `turns` `[n, bs]` are the angles in radians by which its signal is turned against `x`. As x
        has lost its common phase already, they are the negatives of that phase, and of any other
        rotation. The common phase is then removed from the sum, as a receiver would.
        """
        stations, subcarriers = self.channel.shape
        clean = torch.complex(*x.unflatten(1, (stations, 2, subcarriers)).unbind(2))
        channel = self.channel.to(clean) * math.sqrt(subcarriers)
        turned = torch.complex(turns.cos(), turns.sin()).to(clean)[..., None] * channel
        added = turned * torch.complex(*u.unbind(-1))[:, None]
        return features.as_inputs(features.realigned(clean + added))

    def unknown_turns(self, x: Tensor, generator: torch.Generator) -> Tensor:
        """`[n, bs]`: uniform angles, each on its own."""
        shape = len(x), len(self.channel)
        shares = torch.rand(shape, generator=generator, device=generator.device, dtype=x.dtype)
        return math.tau * shares.to(x.device)


def waveform(u: Tensor) -> Tensor:
    """`[..., subcarrier, 2]`: the real and imaginary parts of w, from the variable."""
    return u * math.sqrt(u.shape[-2])


def _typical_row(users: Users) -> int:
    """Of the tenth of the served places around the median loudness, the nearest to their centre."""
    places = users.scenario.rays.user_positions_m[users.served, :2].double()
    order = users.paths.amplitude.double().square().sum((0, 2)).argsort(stable=True)
    low, high = (share * len(order) for share in _TYPICAL)
    middle = order[math.floor(low) : math.ceil(high)]
    return int(middle[(places[middle] - places.mean(0)).norm(dim=1).argmin()])


def _row(users: Users, place_m: tuple[float, float]) -> int:
    grid = users.scenario.rays.user_positions_m[:, :2].double()
    distance, nearest = (grid - grid.new_tensor(place_m)).norm(dim=1).min(0)
    steps = (grid - grid[nearest]).norm(dim=1)
    steps = steps[steps > 0].sort().values[:_NEIGHBOURS]
    if distance > max([_ALWAYS_NEAR_M, *steps.tolist()]):
        (west, south), (east, north) = (ends.tolist() for ends in grid.aminmax(dim=0))
        is_within = west <= place_m[0] <= east and south <= place_m[1] <= north
        raise InputError(
            f"{place_text(place_m)} is {distance:.3g} m from the nearest grid point of "
            f"{users.scenario.name}, {place_text(grid[nearest].tolist())}, and has no rays"
            if is_within
            else f"{place_text(place_m)} is outside {users.scenario.name}, whose grid has x from "
            f"{west:g} to {east:g} m and y from {south:g} to {north:g} m"
        )
    rows = (users.served == nearest).nonzero()
    if not len(rows):
        raise InputError(
            f"no base station hears a transmitter at {place_text(place_m)}: the grid point there "
            "has no path; choose another place"
        )
    return int(rows[0])


def place_text(place_m: Sequence[float]) -> str:
    return f"({place_m[0]:g}, {place_m[1]:g})"
