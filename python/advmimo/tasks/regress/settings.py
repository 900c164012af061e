"""The task's settings. Free of torch, so that `--help` is quick."""

import math
from dataclasses import dataclass

from advmimo.errors import InputError, check_positive
from advmimo.settings import setting
from advmimo.tasks.supervised.settings import IQ_LAYOUTS, DataSettings


@dataclass(frozen=True, kw_only=True)
class Settings(DataSettings):
    """The options of the regress task."""

    target_iq: str | None = setting(
        None, "As --iq, for the model's outputs; by default the same.", choices=IQ_LAYOUTS
    )
    target_offset: float | None = setting(
        None,
        "The target value that means no signal, for the NMSE; an autoencoder's is --offset.",
        binding=False,
        scoring=True,
    )
    target_scale: float | None = setting(
        None, "As --input-scale, for the targets.", binding=False, picks_model=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.target_scale is not None:
            check_positive("--target-scale", self.target_scale)
        if self.target_offset is not None and not math.isfinite(self.target_offset):
            raise InputError(f"--target-offset must be a finite number, not {self.target_offset}")

    @property
    def is_autoencoder(self) -> bool:
        """Whether `data` is one source, so that the targets are the inputs."""
        return len(self.data or ()) == 1
