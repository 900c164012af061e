"""The task's settings. Free of torch, so that `--help` is quick."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from advmimo.errors import InputError, check_positive, choose, match_choice
from advmimo.live import as_source
from advmimo.settings import as_paths, setting, settle_choices
from advmimo.tasks.beam.radio import Radio

# The paper's scenario that each shipped one stands in for: its names in DeepMIMO, the preferred one
# first; then the paper's base stations, and its rows of users.
STANDS_IN_FOR = {
    "street": (("o1_60", "o1_28"), (1, 2), (100, 300)),
    "street_blocked": (("o1b_28", "o1_28b"), (1, 2), (100, 700)),
    "street_vehicles": (("o2_dyn_3p5",), (1, 2), (700, 800)),
    "room": (("i1_2p4", "i1_2p5"), (1,), (200, 400)),
    "room_blocked": (("i2_28b",), (1,), (100, 500)),
    "conference_room": (("i3_60", "i3_2p4"), (1, 2), (600, 1000)),
}
SHIPPED = tuple(STANDS_IN_FOR)
"""The names of the ray-traced scenarios that come with the package."""
PRESETS = {name: (bs, rows) for names, bs, rows in STANDS_IN_FOR.values() for name in names}
"""By the name of a DeepMIMO scenario, the paper's base stations and its first and last row of
users, all counted from 1."""
OVER_THE_AIR = "over_the_air"
KNOWLEDGE = ("full", "no_phase", "no_user")
LAT_LON, LON_LAT = "lat_lon", "lon_lat"
SCALINGS = ("none", "min_max", "z_score")


def _place(typed: object) -> tuple[float, float]:
    """From "X,Y", or from a pair of numbers."""
    with suppress(ValueError):
        x, y = map(float, typed if isinstance(typed, tuple | list) else str(typed).split(","))
        if math.isfinite(x + y):
            return x, y
    raise InputError(f"write the attacker's place in metres like -4,10.5, not {typed!r}")


def corners(typed: object) -> list[float]:
    """The coordinates of two corners, from text with commas or from numbers."""
    with suppress(ValueError, TypeError):
        parts = typed if isinstance(typed, tuple | list) else str(typed).split(",")
        values = list(map(float, parts))
        if len(values) in (4, 6) and math.isfinite(sum(values)):
            return values
    raise InputError(f"write the area as two corners, like 0,0,80,25.5, not {typed!r}")


def shipped_name(scenario: object) -> str | None:
    """The shipped scenario that is meant. Spelled another way, it yields to a file of that name."""
    name = match_choice(scenario, SHIPPED)
    return name if name and (name == scenario or not Path(str(scenario)).exists()) else None


@dataclass(frozen=True, kw_only=True)
class Settings(Radio):
    """The options of the beam task."""

    scenario: str = setting(
        "street",
        f"A DeepMIMO folder, a traced file, or one of {', '.join(SHIPPED)}.",
        binding=False,
        data=True,
        names=SHIPPED,
    )
    data: list[str] | None = setting(
        None, "In its place, arrays: inputs, then targets.", binding=False, data=True
    )
    samples_in: str = setting(
        "auto",
        "How they hold samples: auto, rows or columns.",
        binding=False,
        choices=("auto", "rows", "columns"),
    )
    inputs: str = setting(
        "features",
        "What networks take: features (pilots), positions in metres, lat_lon or lon_lat.",
        choices=("features", "positions", LAT_LON, LON_LAT),
    )
    area: str | None = setting(
        None, "Positions: two corners of the site; by default the data's.", binding=False
    )
    scaling: str | None = setting(
        None,
        "How your own networks take positions: none, min_max or z_score.",
        stored=False,
        choices=SCALINGS,
    )
    statistics: str | None = setting(
        None, "The positions that scaling came from; by default the data.", stored=False, path=True
    )
    targets_are: str = setting(
        "auto",
        "Arrays' targets: auto, labels, linear (powers) or db.",
        binding=False,
        choices=("auto", "labels", "linear", "db"),
    )
    first_beam: int | None = setting(None, "The label of the first beam: 0 (the default) or 1.")
    preset: str = setting("", "The paper's choice for this DeepMIMO name; by default the folder's.")
    base_stations: str = setting("", "Which, counted from 1, such as 1,2; by default all.")
    rows: str = setting("", "The first and last row of users, from 1, such as 100-300.")
    input_scale: float = setting(0.0, "What pilots are divided by; 0 takes the link budget's.")
    target: str = setting(
        "gain", "What the network learns for each beam: gain or rate.", choices=("gain", "rate")
    )
    split: str = setting(
        "random",
        "Test users: random, area (two strips), all (a test set), or numbered (as in 0.1.0).",
        choices=("random", "area", "all", "numbered"),
        fitted=True,
    )
    split_by: str | None = setting(
        None,
        "Each row's group, such as its drive; whole ones are held out.",
        binding=False,
        column=True,
    )
    recipe: str = setting(
        "default", "How to train: default, or paper for its Table II.", choices=("default", "paper")
    )
    perturbation: str = setting(
        "joint",
        "joint: one meets all base stations; separate: one each.",
        threat=True,
        choices=("joint", "separate"),
        needs=("threat", ["digital"]),
    )
    budget_against: str = setting(
        "all",
        "What a budget is set against: all users' mean power, or each user's own.",
        threat=True,
        choices=("all", "user"),
        needs=("threat", ["digital"]),
    )
    threat: str = setting(
        "digital",
        "digital changes the networks' input; over_the_air is a transmitter in the scenario.",
        threat=True,
        choices=("digital", OVER_THE_AIR),
    )
    attacker_at: str | None = setting(
        None,
        "Over the air: its place in metres, as X,Y; by default a typical served one.",
        threat=True,
        needs=("threat", [OVER_THE_AIR]),
    )
    knowledge: str | None = setting(
        None,
        "Over the air, what it knows: full (the default), no_phase or no_user.",
        threat=True,
        choices=KNOWLEDGE,
        needs=("threat", [OVER_THE_AIR]),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "data", as_paths(self.data))
        for name in ("split_by", "statistics"):
            object.__setattr__(self, name, as_source(getattr(self, name)))
        settle_choices(self)
        if self.preset:
            object.__setattr__(self, "preset", choose("preset", self.preset, PRESETS))
        object.__setattr__(self, "scenario", shipped_name(self.scenario) or self.scenario)
        if self.input_scale != 0:
            check_positive("input_scale", self.input_scale)
        if not re.fullmatch(r"(\d+(\s*,\s*\d+)*)?", self.base_stations.strip()):
            raise InputError(f"write base stations like 1,2, not {self.base_stations!r}")
        if not re.fullmatch(r"(\d+\s*-\s*\d+)?", self.rows.strip()):
            raise InputError(f"write rows like 100-300, not {self.rows!r}")
        self._settle_attacker()
        self._settle_positions()
        self._check_arrays()

    def _settle_positions(self) -> None:
        if not self.takes_positions:
            self._refuse(("area", "scaling", "statistics"), f"--inputs positions or {LAT_LON}")
            return
        if self.area is not None:
            object.__setattr__(self, "area", ",".join(map(repr, corners(self.area))))
        if self.statistics is not None and self.scaling in (None, "none"):
            raise InputError("--statistics needs --scaling min_max or z_score")
        if self.inputs != "positions" and not self.data:
            raise InputError("a scenario's positions are metres; give --inputs positions")
        if self.is_over_the_air or self.budget_against == "user":
            option = f"--threat {OVER_THE_AIR}" if self.is_over_the_air else "--budget-against user"
            raise InputError(f"a position's error is in metres, and has no power; drop {option}")

    def _check_arrays(self) -> None:
        if self.first_beam not in (None, 0, 1):
            raise InputError(f"first_beam must be 0 or 1, not {self.first_beam!r}")
        if not self.data:
            self._refuse(("split_by", "first_beam"), "--data")
        elif self.split == "area":
            raise InputError(
                "arrays hold no positions to cut strips from, so their split must be random or "
                "all; to hold out groups, give --split-by"
            )

    def _refuse(self, names: Sequence[str], needed: str) -> None:
        for name in names:
            if getattr(self, name) is not None:
                raise InputError(f"--{name.replace('_', '-')} needs {needed}")

    def _settle_attacker(self) -> None:
        if not self.is_over_the_air:
            self._refuse(("attacker_at", "knowledge"), f"--threat {OVER_THE_AIR}")
            return
        object.__setattr__(self, "knowledge", self.knowledge or KNOWLEDGE[0])
        if self.attacker_at is not None:
            place = ",".join(f"{each:.12g}" for each in _place(self.attacker_at))
            object.__setattr__(self, "attacker_at", place)
        if self.data:
            raise InputError(
                "arrays hold no rays for a transmitter's signal to take; over the air, give a "
                "--scenario"
            )
        if self.perturbation == "separate":
            raise InputError(
                "over the air one waveform meets every base station; drop --perturbation separate"
            )
        if self.budget_against == "user":
            raise InputError(
                "over the air a budget is set against the user's pilot; drop --budget-against"
            )
        if self.knowledge == "no_user" and self.split == "all":
            raise InputError("--split all leaves no training users to fit no_user's waveform on")

    @property
    def takes_positions(self) -> bool:
        """Whether the networks take a user's position, and not pilots or other features."""
        return self.inputs != "features"

    @property
    def splits_by_group(self) -> bool:
        """Whether whole groups of rows are held out for the test."""
        return self.split_by is not None and self.split != "all"

    @property
    def is_over_the_air(self) -> bool:
        """Whether the attacker is a transmitter in the scenario."""
        return self.threat == OVER_THE_AIR

    @property
    def attacker_place_m(self) -> tuple[float, float] | None:
        """`attacker_at` as (x, y) in metres, if it is given."""
        return None if self.attacker_at is None else _place(self.attacker_at)

    @property
    def is_shipped(self) -> bool:
        """Whether the data is a scenario that comes with the package."""
        return not self.data and self.scenario in SHIPPED

    @property
    def station_numbers(self) -> list[int] | None:
        """`base_stations` as numbers from 1; None if none are named."""
        return [int(number) for number in re.findall(r"\d+", self.base_stations)] or None

    @property
    def row_range(self) -> tuple[int, int] | None:
        """`rows` as the first and the last, from 1; None if none are named."""
        ends = [int(number) for number in re.findall(r"\d+", self.rows)]
        return (ends[0], ends[1]) if ends else None
