"""The errors that advmimo raises on purpose, and the checks that several modules share."""

import math
import re
from collections.abc import Collection
from numbers import Integral, Real

__all__ = ["AdvmimoError", "BackendError", "InputError", "InputWarning"]


class AdvmimoError(Exception):
    """The base of the errors that a user can mend. The message names the cause in one line."""


class InputError(AdvmimoError, ValueError):
    """An argument, a setting or a file's content is not valid. It is also a `ValueError`.

    Example:
        >>> from advmimo import InputError, threats
        >>> try:
        ...     threats.Threat(eps=-1)
        ... except InputError as error:
        ...     print(error)
        eps must be finite and not negative, not -1
    """


class InputWarning(UserWarning):
    """The input is valid and is taken at its word, but may not be what was meant."""


class BackendError(AdvmimoError, RuntimeError):
    """The backend or device that was asked for cannot do the job. It is also a `RuntimeError`."""


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """For exact names, as files hold them. What a user types goes through `choose`."""
    if value not in choices:
        raise InputError(f"unknown {name} {value!r}; choose from {', '.join(choices)}")


def match_choice(typed: object, choices: Collection[str]) -> str | None:
    """The choice that `typed` spells, whatever its letter case, hyphens and spaces: M-MMSE, L2."""
    if not isinstance(typed, str):
        return None
    if typed in choices:
        return typed
    return next((choice for choice in choices if _letters(choice) == _letters(typed)), None)


def choose(name: str, typed: object, choices: Collection[str]) -> str:
    """As `match_choice`, or an error. Use what it returns: that is the one spelling."""
    choice = match_choice(typed, choices)
    if choice is None:
        raise InputError(f"unknown {name} {typed!r}; choose from {', '.join(choices)}")
    return choice


def _letters(text: str) -> str:
    return re.sub(r"[-_\s]", "", text).casefold()


def check_count(name: str, value: int, least: int = 1, most: int = 2**31 - 1) -> None:
    whole = type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))
    if not whole or not least <= value <= most:
        raise InputError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}")


def check_non_negative(name: str, value: float) -> None:
    if not isinstance(value, (float, int, Real)) or not 0 <= value < math.inf:
        raise InputError(f"{name} must be finite and not negative, not {value!r}")


def check_positive(name: str, value: float) -> None:
    if not isinstance(value, (float, int, Real)) or not 0 < value < math.inf:
        raise InputError(f"{name} must be finite and above 0, not {value!r}")
