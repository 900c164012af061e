"""A scenario's served users, with their inputs, split into those to train on and to test."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from advmimo.errors import InputError
from advmimo.io.rays import Paths
from advmimo.seeding import stream
from advmimo.tasks.beam import features
from advmimo.tasks.beam.array_data import read_pairs
from advmimo.tasks.beam.scenario import Scenario, load_scenario
from advmimo.tasks.beam.settings import Settings

TEST_SHARE = 0.2
# Held-out strips, as shares of the users' extent along its longer side.
_STRIPS = ((0.25, 0.35), (0.65, 0.75))
_FEWEST_USERS = 10
MAX_TARGET_BYTES = 2**33


@dataclass(frozen=True)
class Users:
    """The noise and the split are fixed, so that no seed can put a training user in the test."""

    settings: Settings
    scenario: Scenario
    served: Tensor
    """The served users' places among those loaded."""
    paths: Paths
    scale: float
    inputs: Tensor
    train: Tensor
    test: Tensor
    """Both are places among the served, in a random order."""

    @property
    def stations(self) -> int:
        return len(self.scenario.rays.base_stations)

    @cached_property
    def input_rms(self) -> float:
        return _rms(self.inputs)

    @property
    def noise_rms(self) -> float:
        return self.settings.pilot_noise / self.scale

    @cached_property
    def train_targets(self) -> Tensor:
        return self.targets(self.train)

    def targets(self, users: Tensor) -> Tensor:
        size = 4 * len(users) * self.stations * self.settings.beams
        if size > MAX_TARGET_BYTES:
            raise InputError(
                f"the targets take {size / 1e9:.0f} GB; choose fewer base stations or rows"
            )
        return features.targets(self.paths.of_users(users), self.settings, self.settings.target)


@dataclass(frozen=True)
class ArrayUsers:
    """Users that came as arrays. With no rays there is no rate, and no position to split by."""

    settings: Settings
    inputs: Tensor
    all_targets: Tensor
    train: Tensor
    test: Tensor

    @property
    def stations(self) -> int:
        return self.all_targets.shape[1]

    @cached_property
    def input_rms(self) -> float:
        return _rms(self.inputs)

    @cached_property
    def train_targets(self) -> Tensor:
        return self.targets(self.train)

    def targets(self, users: Tensor) -> Tensor:
        return self.all_targets[users]


def read_source(settings: Settings) -> Scenario | tuple[Tensor, Tensor]:
    """All that comes from files: a scenario, or inputs and targets."""
    if settings.data:
        if settings.split == "area":
            raise InputError("arrays hold no positions, so their split must be random or all")
        return read_pairs(settings.data, settings)
    if settings.split == "all":
        raise InputError("--split all is for a test set that is given with --data")
    return load_scenario(
        settings.scenario,
        base_stations=settings.station_numbers,
        rows=settings.row_range,
        preset=settings.preset,
        paths=settings.paths,
    )


def array_users(settings: Settings, inputs: Tensor, targets: Tensor) -> ArrayUsers:
    served = targets.amax((1, 2)) > 0
    order = served.nonzero()[torch.randperm(int(served.sum()), generator=stream(0, "split")), 0]
    if len(order) < _FEWEST_USERS:
        raise InputError(
            f"the arrays hold {len(order)} users with a beam; {_FEWEST_USERS} are needed"
        )
    if settings.split == "all":
        return ArrayUsers(settings, inputs, targets, order, order)
    tested = math.ceil(TEST_SHARE * len(order))
    return ArrayUsers(settings, inputs, targets, order[tested:], order[:tested])


def _rms(inputs: Tensor) -> float:
    return math.sqrt(float(inputs.square().mean(1).double().mean()))


def scenario_users(settings: Settings, scenario: Scenario) -> Users:
    served = scenario.served(settings).nonzero()[:, 0]
    if len(served) < _FEWEST_USERS:
        raise InputError(
            f"only {len(served)} of the {len(scenario.rays.users):,} users of {scenario.name} have "
            "a path; choose other base stations or rows"
        )
    paths = scenario.paths(settings).of_users(served)
    scale = settings.input_scale or scenario.input_scale(settings)
    inputs = features.pilots(paths, settings, scale, stream(0, "receiver noise"))
    order = torch.randperm(len(served), generator=stream(0, "split"))
    if settings.split == "random":
        held_out = torch.arange(len(order)) < TEST_SHARE * len(order)
    else:
        held_out = _in_strips(scenario.rays.user_positions_m[served[order]])
    if held_out.all() or not held_out.any():
        raise InputError("the held-out strips leave no users to train or to test on")
    return Users(
        settings, scenario, served, paths, scale, inputs, order[~held_out], order[held_out]
    )


def _in_strips(positions_m: Tensor) -> Tensor:
    offsets = positions_m[:, :2] - positions_m[:, :2].amin(0)
    along = offsets[:, offsets.amax(0).argmax()]
    share = along / along.max()
    return torch.stack([(low <= share) & (share < high) for low, high in _STRIPS]).any(0)
