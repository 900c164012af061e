"""The radio's settings and the task's. Free of torch, so that `--help` is quick."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from advmimo.errors import InputError, check_count, check_positive, choose, match_choice
from advmimo.settings import as_paths, setting, settle_choices

PILOT_S = 10e-6
# The beam's coherence time at 50 mph; it falls in proportion to the speed.
COHERENCE_S_MPH = 14.45e-3 * 50
NOISE_DENSITY_DBW_HZ = -204.0
USER_POWER_DBM = 30.0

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
PRESETS = {name: (bs, rows) for names, bs, rows in STANDS_IN_FOR.values() for name in names}
OVER_THE_AIR = "over_the_air"
KNOWLEDGE = ("full", "no_phase", "no_user")


def _place(typed: object) -> tuple[float, float]:
    """From "X,Y", or from a pair of numbers."""
    with suppress(ValueError):
        x, y = map(float, typed if isinstance(typed, tuple | list) else str(typed).split(","))
        if math.isfinite(x + y):
            return x, y
    raise InputError(f"write the attacker's place in metres like -4,10.5, not {typed!r}")


def shipped_name(scenario: object) -> str | None:
    """The shipped scenario that is meant. Spelled another way, it yields to a file of that name."""
    name = match_choice(scenario, SHIPPED)
    return name if name and (name == scenario or not Path(str(scenario)).exists()) else None


@dataclass(frozen=True, kw_only=True)
class Radio:
    """A planar array at half a wavelength at each base station, one antenna at the user, OFDM."""

    antennas_y: int = setting(32, "Antennas along y; the codebook has twice as many beams.")
    antennas_z: int = setting(8, "Antennas along z; the codebook has as many beams.")
    rotation_deg: float = setting(0.0, "Turns the arrays about z; at 0 they face along x.")
    tilt_deg: float = setting(0.0, "Tilts the arrays down, after the rotation.")
    bandwidth_hz: float = setting(0.5e9, "The bandwidth (B).")
    subcarriers: int = setting(1024, "Subcarriers in all (K).")
    used_subcarriers: int = setting(64, "How many are used, from subcarrier 0 on.")
    paths: int = setting(5, "The strongest paths that make a channel.")
    speed_mph: float = setting(
        50.0, "The users' speed, for the effective rate.", binding=False, scoring=True
    )

    def __post_init__(self) -> None:
        check_count("antennas_y", self.antennas_y, most=256)
        check_count("antennas_z", self.antennas_z, most=256)
        check_count("the number of beams", self.beams, most=8192)
        check_count("subcarriers", self.subcarriers, most=2**16)
        check_count("used_subcarriers", self.used_subcarriers, most=min(self.subcarriers, 4096))
        check_count("paths", self.paths, most=25)
        check_positive("speed_mph", self.speed_mph)
        check_positive("bandwidth_hz", self.bandwidth_hz)
        if self.bandwidth_hz < 1e3:
            raise InputError(f"bandwidth_hz is {self.bandwidth_hz}; write 0.5 GHz as 0.5e9")
        if not math.isfinite(self.rotation_deg + self.tilt_deg):
            raise InputError("rotation_deg and tilt_deg must be finite")

    @property
    def beams(self) -> int:
        return 2 * self.antennas_y * self.antennas_z

    @property
    def snr(self) -> float:
        """1 W over the noise in the whole band, as a ratio: 117 dB by default."""
        return float(10 ** (-NOISE_DENSITY_DBW_HZ / 10) / self.bandwidth_hz)

    @property
    def pilot_noise(self) -> float:
        """The standard deviation of a pilot's real part, in √W: -152.1 dBW by default."""
        return math.sqrt(
            10 ** ((NOISE_DENSITY_DBW_HZ - 5) / 10) * self.bandwidth_hz / self.subcarriers
        )

    @property
    def pilot_dbm(self) -> float:
        """What a user sends on the used subcarriers, of its 1 W on all: 18 dBm by default."""
        return USER_POWER_DBM + 10 * math.log10(self.used_subcarriers / self.subcarriers)

    def time_left(self, pilots: int) -> float:
        """The share of a beam's life that is left for data after that many pilots."""
        return max(1 - pilots * PILOT_S * self.speed_mph / COHERENCE_S_MPH, 0.0)


@dataclass(frozen=True, kw_only=True)
class Settings(Radio):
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

    def _settle_attacker(self) -> None:
        if not self.is_over_the_air:
            for name in ("attacker_at", "knowledge"):
                if getattr(self, name) is not None:
                    raise InputError(f"--{name.replace('_', '-')} needs --threat {OVER_THE_AIR}")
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
        if self.knowledge == "no_user" and self.split == "all":
            raise InputError("--split all leaves no training users to fit no_user's waveform on")

    @property
    def is_over_the_air(self) -> bool:
        return self.threat == OVER_THE_AIR

    @property
    def attacker_place_m(self) -> tuple[float, float] | None:
        return None if self.attacker_at is None else _place(self.attacker_at)

    @property
    def is_shipped(self) -> bool:
        return not self.data and self.scenario in SHIPPED

    @property
    def station_numbers(self) -> list[int] | None:
        return [int(number) for number in re.findall(r"\d+", self.base_stations)] or None

    @property
    def row_range(self) -> tuple[int, int] | None:
        ends = [int(number) for number in re.findall(r"\d+", self.rows)]
        return (ends[0], ends[1]) if ends else None
