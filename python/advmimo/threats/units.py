"""Budgets in physical units: from what a user types to `eps`, and back."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from advmimo.errors import InputError, choose

Norm = Literal["linf", "l2"]
NORMS = ("linf", "l2")
_AMOUNT = re.compile(r"\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*([^\W\d]*)\s*")
_METRES = {"m": 1.0, "cm": 0.01, "mm": 0.001, "km": 1000.0}


class Unit(Protocol):
    """What a budget means. A `SimpleTask` is one."""

    def to_input_units(self, amount: float, unit: str, norm: str, /) -> float:
        """The `eps` for a number that was typed with `unit`, which is empty if it had none."""

    def physical_eps(self, eps: float, norm: str, /) -> dict[str, float | None]:
        """What `eps` means, under keys such as `eps_metres`."""


@dataclass(frozen=True)
class Metres:
    """Distances, typed in m, cm, mm or km."""

    per_input_unit: float
    bare_refusal: str = ""
    """The error for a number with no unit, where that would be ambiguous."""

    def to_input_units(self, amount: float, unit: str, norm: str) -> float:
        if unit:
            return amount * _METRES[choose("unit", unit, _METRES)] / self.per_input_unit
        if self.bare_refusal:
            raise InputError(self.bare_refusal)
        return amount

    def physical_eps(self, eps: float, norm: str) -> dict[str, float | None]:
        # Rounded, so that 10m comes back as 10 and not as 9.999999999999998.
        return {"eps_metres": float(f"{eps * self.per_input_unit:.14g}")}


class Levels(NamedTuple):
    """Of a signal with `features` real numbers a row; `noise_rms` is 0 where it is not known."""

    signal_rms: float
    noise_rms: float
    features: int

    def gain(self, norm: str) -> float:
        """A row's norm, where each of its features is 1."""
        return math.sqrt(self.features) if choose("norm", norm, NORMS) == "l2" else 1.0


@dataclass(frozen=True)
class Decibels:
    """The perturbation's power over the signal's mean power, and over the noise's."""

    levels: Callable[[], Levels]
    """Called only when they are needed, since that may read the data."""

    def to_input_units(self, amount: float, unit: str, norm: str) -> float:
        if not unit:
            return amount
        choose("unit", unit, ["dB"])
        levels = self.levels()
        return float(levels.signal_rms * levels.gain(norm) * 10 ** (min(amount, 1000) / 20))

    def physical_eps(self, eps: float, norm: str) -> dict[str, float | None]:
        levels = self.levels()
        eps /= levels.gain(norm)
        return {
            key: 20 * math.log10(eps / rms) if eps and rms else None
            for key, rms in (("eps_db", levels.signal_rms), ("eps_noise_db", levels.noise_rms))
        }


@dataclass(frozen=True)
class PowerRatio:
    """For a budget that is itself a ratio of RMS amplitudes, as to each row's own."""

    def to_input_units(self, amount: float, unit: str, norm: str) -> float:
        if not unit:
            return amount
        choose("unit", unit, ["dB"])
        return float(10 ** (min(amount, 1000) / 20))

    def physical_eps(self, eps: float, norm: str) -> dict[str, float | None]:
        # Rounded, so that -10dB comes back as -10.
        return {"eps_db": round(20 * math.log10(eps), 10) + 0.0 if eps else None}


def parse_number(amount: float | str, name: str) -> tuple[float, str]:
    """The number, and its unit if it has one."""
    match = _AMOUNT.fullmatch(str(amount))
    if match is None:
        raise InputError(f"{name} must be a number, with or without a unit, not {amount!r}")
    return float(match[1]), match[2]


def is_distance(amount: float | str | None) -> bool:
    match = _AMOUNT.fullmatch(str(amount))
    return match is not None and match[2].lower() in _METRES


class TimesRms(float):
    """A budget that was given in dB: each row's is this many times its own RMS.

    A multiple of one is one too. Only a threat that knows each row's RMS takes it.
    """

    def __repr__(self) -> str:
        return f"{float(self)!r} times each row's RMS"

    def __mul__(self, factor: float) -> float:
        return _same_kind(super().__mul__(factor), factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> float:
        return _same_kind(super().__truediv__(divisor), divisor)


def _same_kind(result: float, other: object) -> float:
    is_scaled = isinstance(result, float) and not isinstance(other, TimesRms)
    return TimesRms(result) if is_scaled else result
