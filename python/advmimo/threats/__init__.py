"""Threats: what an attacker may change, by how much, and what that is in physical units.

The attacker's *variable* is what it chooses, and what the budget `eps` limits. In a plain `Threat`
that is the model's input. In a `Baseband` it is a transmitted waveform, and in a `Through` whatever
you put before the model. Attacks and certificates take any of them as `threat=`.
"""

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
