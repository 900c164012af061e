"""What an attacker of the power task may do."""

from advmimo.tasks.power.settings import CELL_WIDTH_M, INPUT_UNIT_M, Settings
from advmimo.threats.threat import Threat
from advmimo.threats.units import Metres

_AMBIGUOUS = "with --scaling or --statistics a bare number is ambiguous; give a unit, as in 5m"


def false_positions(settings: Settings) -> Threat:
    """Users report false positions, and may tell each cell's network a different lie."""
    spoofed = [user in settings.spoofed for user in range(settings.cells * settings.users)]
    edge = CELL_WIDTH_M / 2 / INPUT_UNIT_M
    return Threat(
        # The input has every user's x, and then every user's y.
        free=2 * spoofed if settings.spoofed else None,
        bounds=(-edge, edge) if settings.stay_in_cell else None,
        per_network=True,
        unit=Metres(INPUT_UNIT_M, _AMBIGUOUS if settings.has_own_scaling else ""),
    )
