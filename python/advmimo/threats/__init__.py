"""What an attacker may change, by how much, and what that is in physical units."""

from advmimo.threats.threat import Threat
from advmimo.threats.through import Through
from advmimo.threats.units import Decibels, Levels, Metres, Unit

__all__ = ["Decibels", "Levels", "Metres", "Threat", "Through", "Unit"]
