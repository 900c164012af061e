"""What an attacker may change, by how much, and what that is in physical units."""

from advmimo.threats.baseband import Baseband
from advmimo.threats.channels import KnownChannel, Rayleigh, TimeShift, UnknownPhase
from advmimo.threats.threat import Threat
from advmimo.threats.through import Through
from advmimo.threats.units import Decibels, Levels, Metres, PowerRatio, Unit

__all__ = [
    "Baseband",
    "Decibels",
    "KnownChannel",
    "Levels",
    "Metres",
    "PowerRatio",
    "Rayleigh",
    "Threat",
    "Through",
    "TimeShift",
    "Unit",
    "UnknownPhase",
]
