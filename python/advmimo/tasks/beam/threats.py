"""What an attacker of the beam task may do."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from advmimo.errors import choose
from advmimo.tasks.beam.measures import EPS_DB, EPS_DBM
from advmimo.tasks.beam.settings import Settings
from advmimo.tasks.beam.transmitter import Transmitter
from advmimo.tasks.beam.users import SplitUsers, Users
from advmimo.threats.relative import Digital
from advmimo.threats.threat import Threat
from advmimo.threats.through import Through
from advmimo.threats.units import Decibels, Levels, Metres

SEARCH_DRAWS = 4
"""Of the unknown phases, for each user and step. With half as many, attacks are a little weaker."""


def added_to_inputs(settings: Settings, users: Callable[[], SplitUsers]) -> Threat:
    """A change to the inputs as the networks get them. `users` reads the data, for dB."""
    per_network = settings.perturbation == "separate"
    if settings.takes_positions:
        return Threat(per_network=per_network, unit=Metres(1.0))
    if settings.budget_against == "user":
        return Digital(
            per_network=per_network, relative=True, features=lambda: users().inputs.shape[1]
        )

    def levels() -> Levels:
        own = users()
        noise_rms = settings.pilot_noise / own.scale if isinstance(own, Users) else 0
        return Levels(own.input_rms, noise_rms, own.inputs.shape[1])

    return Threat(per_network=per_network, unit=Decibels(levels))


def over_the_air(
    settings: Settings,
    transmitter: Transmitter,
    phases: Tensor | None = None,
    draws: int = SEARCH_DRAWS,
) -> Through:
    """A waveform from `transmitter`, within a power: eps² times that of the user's pilot.

    Args:
        settings: The radio's, for the budget in dBm.
        transmitter: Where the attacker stands.
        phases: `[n, bs]`, the users' `common_phases`, for an attacker who knows them. With None,
            its signal reaches each base station turned by a uniform angle.
        draws: How many such angles a search averages over at each step.
    """
    is_random = phases is None
    return Through(
        _Front(transmitter),
        transmitter.size,
        None if phases is None else -phases,
        draw=transmitter.unknown_turns if is_random else None,
        draws=draws,
        norm="l2",
        fixed_norm=True,
        variable_name="the waveform, over that of the user's pilot",
        unit=TransmitPower(settings.pilot_dbm),
    )


@dataclass(frozen=True)
class _Front:
    transmitter: Transmitter

    def __call__(
        self, x: Tensor, u: Tensor, known: Tensor | None, drawn: Tensor | None = None
    ) -> Tensor:
        turns = known if drawn is None else drawn
        assert turns is not None
        return self.transmitter.heard(x, u, turns)


@dataclass(frozen=True)
class TransmitPower:
    """In dB over the user's pilot, or in dBm. A bare number is the ratio of the RMS amplitudes."""

    pilot_dbm: float

    def to_input_units(self, amount: float, unit: str, norm: str) -> float:
        if not unit:
            return amount
        over_pilot_db = amount - self.pilot_dbm * (choose("unit", unit, ["dB", "dBm"]) == "dBm")
        return float(10 ** (min(over_pilot_db, 1000) / 20))

    def physical_eps(self, eps: float, norm: str) -> dict[str, float | None]:
        if not eps:
            return {EPS_DB.key: None, EPS_DBM.key: None}
        # Rounded, so that -10dB comes back as -10.
        db = 20 * math.log10(eps)
        return {EPS_DB.key: round(db, 10) + 0.0, EPS_DBM.key: round(db + self.pilot_dbm, 10) + 0.0}
