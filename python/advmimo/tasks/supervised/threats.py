"""What an attacker may do to a user's samples, and the noise that it is set beside."""

import math
import re
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from advmimo.errors import InputError
from advmimo.tasks.supervised.dataset import Dataset
from advmimo.tasks.supervised.levels import warn_of_level
from advmimo.tasks.supervised.settings import DIGITAL, DataSettings
from advmimo.threats.baseband import Baseband
from advmimo.threats.channels import Rayleigh, Stage, TimeShift, UnknownPhase
from advmimo.threats.relative import Digital, real_numbers
from advmimo.threats.threat import Threat


def threat_for(settings: DataSettings, dataset: Callable[[], Dataset]) -> Threat:
    """It needs nothing of any row. `dataset` is read only for a budget in dB."""

    def features() -> int:
        x = dataset().inputs(dataset().probe)
        if settings.offset is None:
            warn_of_level(x, "inputs", "--offset")
        return real_numbers(x).shape[1]

    if settings.threat == DIGITAL:
        return Digital(offset=settings.offset or 0.0, features=cache(features))
    stages: dict[str, list[Stage]] = {
        "synchronous": [],
        "unknown_phase": [UnknownPhase()],
        "asynchronous": [UnknownPhase(), TimeShift()],
        "rayleigh": [Rayleigh(settings.tap_powers_db), TimeShift()],
    }
    iq_axis = None if settings.shape else {"first": 0, "last": -1}.get(settings.iq or "")
    return Baseband(stages[settings.threat], iq_axis=iq_axis, time_axis=settings.time_axis)


def check_applies(threat: Threat, x: Tensor, name: str) -> None:
    """That a transmitter finds I, Q and time in the rows x; if not, in the options' words."""
    try:
        threat.variable(x)
    except InputError as error:
        cause = str(error).replace("time_axis=", "--time-axis ").replace("time_axis", "time axis")
        cause = re.sub(r"iq_axis=.*", "--iq first or --iq last", cause)
        raise InputError(f"--threat {name} needs a baseband signal as x: {cause}") from None


def with_noise(x: Tensor, threat: Threat, generator: torch.Generator) -> Tensor:
    """White Gaussian noise in the attacker's place, with all the power that its budget allows."""
    start, scale = threat.variable(x), threat.row_scale(x)
    noise = torch.randn(start.shape, generator=generator, dtype=start.dtype).to(x.device)
    flat = real_numbers(noise)
    size = threat.largest_eps * (1 if threat.norm == "l2" else math.sqrt(flat.shape[1]))
    factor = (size / flat.norm(dim=1)).view(-1, *[1] * (start.ndim - 1))
    factor = factor if scale is None else factor * scale.to(factor)
    return threat.drawn(x, generator).inputs(x, start + factor * noise)
