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
    """What a budget means physically: the way from text such as "5m" to `eps`, and back.

    Any object with these two methods is one, as a `SimpleTask` is. A `Threat` takes it as `unit`.
    """

    def to_input_units(self, amount: float, unit: str, norm: str, /) -> float:
        """Converts a budget that a person typed.

        Args:
            amount: Its number.
            unit: The letters after the number; empty if there were none.
            norm: "linf" or "l2", the norm that the budget is for.

        Returns:
            The `eps`, in the model's input units.
        """

    def physical_eps(self, eps: float, norm: str, /) -> dict[str, float | None]:
        """Returns what `eps` means under `norm`, with keys such as "eps_metres"."""


@dataclass(frozen=True)
class Metres:
    """The `Unit` of a model whose inputs are positions: budgets in m, cm, mm or km.

    Example:
        >>> from advmimo.threats import Metres, Threat
        >>> Threat(unit=Metres(per_input_unit=250)).parse("5m")
        0.02
        >>> Threat(eps=0.02, unit=Metres(250)).physical_eps()
        {'eps_metres': 5.0}
    """

    per_input_unit: float
    """How many metres a change of 1 in the model's input stands for."""
    bare_refusal: str = ""
    """The error for a number with no unit, where that would be ambiguous. If it is empty, such a
    number is in input units."""

    def to_input_units(self, amount: float, unit: str, norm: str) -> float:
        """Returns the `eps` for a distance of `amount` in `unit`, under any `norm`."""
        if unit:
            return amount * _METRES[choose("unit", unit, _METRES)] / self.per_input_unit
        if self.bare_refusal:
            raise InputError(self.bare_refusal)
        return amount

    def physical_eps(self, eps: float, norm: str) -> dict[str, float | None]:
        """Returns `eps` in metres, as "eps_metres", under any `norm`."""
        # Rounded, so that 10m comes back as 10 and not as 9.999999999999998.
        return {"eps_metres": float(f"{eps * self.per_input_unit:.14g}")}


class Levels(NamedTuple):
    """How strong a signal and its noise are, which `Decibels` needs to know."""

    signal_rms: float
    """The root mean square of the signal's real numbers, in input units."""
    noise_rms: float
    """That of the noise, or 0 where it is not known."""
    features: int
    """The real numbers in a row; a complex one counts twice."""

    def gain(self, norm: str) -> float:
        """Returns the `norm` of a row of ones: √features for "l2", and 1 for "linf"."""
        return math.sqrt(self.features) if choose("norm", norm, NORMS) == "l2" else 1.0


@dataclass(frozen=True)
class Decibels:
    """The `Unit` for budgets in dB: the perturbation's power over the signal's mean power.

    -20 dB is a hundredth of the power, and so a tenth of the amplitude. Under "linf" that power is
    reached when every feature moves by `eps`.

    Example:
        >>> from advmimo.threats import Decibels, Levels, Threat
        >>> threat = Threat(unit=Decibels(lambda: Levels(signal_rms=2, noise_rms=0, features=100)))
        >>> threat.parse("-20dB"), threat.parse("-20dB", norm="l2")
        (0.2, 2.0)
    """

    levels: Callable[[], Levels]
    """Gives the `Levels`. It is called only when they are needed, since that may read the data."""

    def to_input_units(self, amount: float, unit: str, norm: str) -> float:
        """Returns the `eps` under `norm` for `amount` dB; with an empty `unit`, `amount` itself."""
        if not unit:
            return amount
        ratio, levels = amplitude_ratio(amount, unit), self.levels()
        return float(levels.signal_rms * levels.gain(norm) * ratio)

    def physical_eps(self, eps: float, norm: str) -> dict[str, float | None]:
        """Returns `eps` under `norm` in dB over the signal and over the noise.

        The keys are "eps_db" and "eps_noise_db". Either is None where the budget or that level is
        0.
        """
        levels = self.levels()
        eps /= levels.gain(norm)
        return {
            key: 20 * math.log10(eps / rms) if eps and rms else None
            for key, rms in (("eps_db", levels.signal_rms), ("eps_noise_db", levels.noise_rms))
        }


@dataclass(frozen=True)
class PowerRatio:
    """The `Unit` for budgets in dB where `eps` is itself a ratio of RMS amplitudes.

    So -20 dB is an `eps` of 0.1. It is the unit of a `Baseband`, whose budget is relative to each
    row.
    """

    def to_input_units(self, amount: float, unit: str, norm: str) -> float:
        """Returns the ratio for `amount` dB, under any `norm`; with an empty `unit`, `amount`."""
        return amplitude_ratio(amount, unit) if unit else amount

    def physical_eps(self, eps: float, norm: str) -> dict[str, float | None]:
        """Returns `eps` in dB, as "eps_db", under any `norm`. It is None for a budget of 0."""
        # Rounded, so that -10dB comes back as -10.
        return {"eps_db": round(20 * math.log10(eps), 10) + 0.0 if eps else None}


def amplitude_ratio(decibels: float, unit: str) -> float:
    """Refuses any `unit` but dB. The cap keeps an absurd level from overflowing."""
    choose("unit", unit, ["dB"])
    return float(10 ** (min(decibels, 1000) / 20))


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
