"""The radio's settings. Free of torch, so that `--help` is quick."""

import math
from dataclasses import dataclass

from advmimo.errors import InputError, check_count, check_positive
from advmimo.settings import setting

PILOT_S = 10e-6
# The beam's coherence time at 50 mph; it falls in proportion to the speed.
COHERENCE_S_MPH = 14.45e-3 * 50
NOISE_DENSITY_DBW_HZ = -204.0
USER_POWER_DBM = 30.0
MOST_BEAMS = 8192


@dataclass(frozen=True, kw_only=True)
class Radio:
    """The antenna arrays and the band, which turn a scenario's paths into channels.

    Each base station has a planar array at half a wavelength's spacing, the user has one antenna,
    and the signal is OFDM. A `BeamTask` has the same fields, and serves wherever a `Radio` does.

    Example:
        >>> from advmimo.tasks.beam import Radio
        >>> Radio().codebook_size, Radio(antennas_y=8, antennas_z=2).codebook_size
        (512, 32)
    """

    antennas_y: int = setting(32, "Antennas along y; by default twice as many beams.")
    antennas_z: int = setting(8, "Antennas along z; the codebook has as many beams.")
    beams: int | None = setting(
        None, "A base station's beams; by default as the data or the antennas say.", binding=False
    )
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
        if self.beams is not None:
            check_count("beams", self.beams, least=2)
        check_count("the number of beams", self.codebook_size, most=MOST_BEAMS)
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
    def codebook_size(self) -> int:
        """The number of beams of a base station: `beams`, or else twice its number of antennas."""
        return self.beams or 2 * self.antennas_y * self.antennas_z

    @property
    def beams_y(self) -> int:
        """The codebook's columns. It has a row for each antenna along z."""
        if self.codebook_size % self.antennas_z:
            raise InputError(
                f"the codebook has a row of beams for each of the {self.antennas_z} antennas along "
                f"z, so --beams {self.beams} must be a multiple of that; or give --antennas-z"
            )
        return self.codebook_size // self.antennas_z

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
        """Says what the search for a beam costs: a beam serves a moving user only for a while.

            max(1 - pilots · 10 µs / T, 0), with T = 14.45 ms · 50 mph / speed

        Args:
            pilots: How many pilots are sent before the data.

        Returns:
            The share of the beam's life T that is left for data. Times the rate, it gives the
            effective rate.
        """
        return max(1 - pilots * PILOT_S * self.speed_mph / COHERENCE_S_MPH, 0.0)
