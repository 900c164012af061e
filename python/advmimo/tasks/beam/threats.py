"""What an attacker of the beam task may do."""

from collections.abc import Callable

from advmimo.tasks.beam.settings import Settings
from advmimo.tasks.beam.users import SplitUsers, Users
from advmimo.threats.threat import Threat
from advmimo.threats.units import Decibels, Levels


def added_to_pilots(settings: Settings, users: Callable[[], SplitUsers]) -> Threat:
    """A change to the pilots as the networks get them. `users` reads the data, for dB."""

    def levels() -> Levels:
        own = users()
        noise_rms = settings.pilot_noise / own.scale if isinstance(own, Users) else 0
        return Levels(own.input_rms, noise_rms, own.inputs.shape[1])

    return Threat(per_network=settings.perturbation == "separate", unit=Decibels(levels))
