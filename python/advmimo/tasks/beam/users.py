"""A scenario's served users, with their inputs, split into those to train on and to test."""

import math
from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass
from functools import cached_property

import torch
from torch import Tensor

from advmimo.errors import InputError
from advmimo.io.rays import Paths
from advmimo.runtime.seeding import stream
from advmimo.tasks.beam import features
from advmimo.tasks.beam.array_data import Arrays, read_pairs
from advmimo.tasks.beam.array_targets import check_size
from advmimo.tasks.beam.positions import Positions
from advmimo.tasks.beam.scenario import Scenario, load_scenario
from advmimo.tasks.beam.settings import Settings
from advmimo.tasks.beam.splits import split_groups, split_users
from advmimo.tasks.fingerprints import fingerprints

_FEWEST_USERS = 10


@dataclass(frozen=True)
class SplitUsers(ABC):
    """The noise and the split are fixed, so that no seed can put a training user in the test."""

    settings: Settings
    inputs: Tensor
    train: Tensor
    test: Tensor
    """Both are rows of `inputs`, in a random order."""
    keys: Tensor
    """A fingerprint for each row: of its user's position to the millimetre, or else of itself."""
    stations: int
    _: KW_ONLY
    beams: int
    """Of each base station."""
    row_shape: tuple[int, ...]
    """In which the data has a row of `inputs`, which is flat."""
    positions: Positions | None = None
    """Where those are the inputs."""
    has_labels: bool = False
    """Only the best beam is known, and no other's power."""
    groups: Tensor | None = None
    """A key for each row, where whole groups are held out."""

    @abstractmethod
    def targets(self, users: Tensor) -> Tensor:
        """`[user, bs, beam]`, for rows of `inputs`."""

    @cached_property
    def train_targets(self) -> Tensor:
        return self.targets(self.train)

    @cached_property
    def input_rms(self) -> float:
        return math.sqrt(float(self.inputs.square().mean(1).double().mean()))

    @property
    def pilot_scale(self) -> float | None:
        """What the inputs were divided by, where they are a scenario's pilots."""
        return None

    @property
    def on_either_side(self) -> Tensor:
        """The rows of all who are for training or for testing, rising."""
        rows: Tensor = torch.cat([self.train, self.test]).unique()
        return rows


@dataclass(frozen=True)
class Users(SplitUsers):
    """Those that a scenario's base stations serve."""

    scenario: Scenario
    served: Tensor
    """Their places among those loaded."""
    paths: Paths
    scale: float

    @property
    def pilot_scale(self) -> float | None:
        return self.scale if self.positions is None else None

    @cached_property
    def common_phases(self) -> Tensor:
        """`[user, bs]` in radians: what was taken from each row of `inputs`."""
        noise = _receiver_noise(self.settings, self.scenario, self.keys)
        return features.common_phases(self.paths, self.settings, self.scale, noise)

    def targets(self, users: Tensor) -> Tensor:
        check_size(len(users), self.stations, self.beams)
        return features.targets(self.paths.of_users(users), self.settings, self.settings.target)


@dataclass(frozen=True)
class ArrayUsers(SplitUsers):
    """Users that came as arrays. With no rays there is no rate."""

    all_targets: Tensor
    columns: dict[str, list[str]]
    """As `Arrays.columns`."""

    def targets(self, users: Tensor) -> Tensor:
        return self.all_targets[users]


def read_source(settings: Settings) -> Scenario | Arrays:
    """All that comes from files: a scenario, or inputs and targets."""
    if settings.data:
        return read_pairs(settings.data, settings)
    return load_scenario(
        settings.scenario,
        base_stations=settings.station_numbers,
        rows=settings.row_range,
        preset=settings.preset,
        paths=settings.paths,
    )


def array_users(settings: Settings, arrays: Arrays) -> ArrayUsers:
    targets = arrays.targets.shares(settings)
    served = (targets.amax((1, 2)) > 0).nonzero()[:, 0]
    if len(served) < _FEWEST_USERS:
        raise InputError(
            f"the arrays hold {len(served)} users with a beam; {_FEWEST_USERS} are needed"
        )
    keys = fingerprints(arrays.inputs)
    if arrays.groups is None:
        train, test = split_users(settings.split, keys[served], None, settings.split == "numbered")
    else:
        train, test = split_groups(keys[served], arrays.groups[served], str(settings.split_by))
    positions = Positions.of(arrays.inputs, settings) if settings.takes_positions else None
    inputs, (_, stations, beams) = positions.inputs if positions else arrays.inputs, targets.shape
    return ArrayUsers(
        *(settings, inputs, served[train], served[test], keys, stations, targets, arrays.columns),
        beams=beams,
        row_shape=arrays.row_shape,
        positions=positions,
        has_labels=arrays.targets.are_labels,
        groups=arrays.groups,
    )


def scenario_users(settings: Settings, scenario: Scenario) -> Users:
    served = scenario.served(settings).nonzero()[:, 0]
    if len(served) < _FEWEST_USERS:
        raise InputError(
            f"only {len(served)} of the {len(scenario.rays.users):,} users of {scenario.name} have "
            "a path; choose other base stations or rows"
        )
    paths = scenario.paths(settings).of_users(served)
    scale = settings.input_scale or scenario.input_scale(settings)
    positions_m = scenario.rays.user_positions_m[served]
    keys = fingerprints((1000 * positions_m.double()).round())
    positions = None
    if settings.takes_positions:
        positions = Positions.of(positions_m[:, :2].double(), settings)
        inputs = positions.inputs
    else:
        inputs = features.pilots(paths, settings, scale, _receiver_noise(settings, scenario, keys))
    train, test = split_users(settings.split, keys, positions_m, _is_numbered(settings, scenario))
    stations = len(scenario.rays.base_stations)
    return Users(
        *(settings, inputs, train, test, keys, stations, scenario, served, paths, scale),
        beams=settings.beams_y * settings.antennas_z,
        row_shape=(inputs.shape[1],),
        positions=positions,
    )


def _is_numbered(settings: Settings, scenario: Scenario) -> bool:
    return settings.split == "numbered" or scenario.is_fixed


def _receiver_noise(
    settings: Settings, scenario: Scenario, keys: Tensor
) -> torch.Generator | Tensor:
    return stream(0, "receiver noise") if _is_numbered(settings, scenario) else keys
