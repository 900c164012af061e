"""Drops as training and tests take them, from a simulation or from a user's file."""

from typing import NamedTuple

import torch
from torch import Tensor

from advmimo.errors import InputError
from advmimo.results.rows import Row
from advmimo.tasks.power.dataset import Dataset
from advmimo.tasks.power.fading import fading_db, fading_to_inputs
from advmimo.tasks.power.gains import Gains
from advmimo.tasks.power.geometry import to_inputs
from advmimo.tasks.power.settings import Settings

_DROPS_AT_ONCE = 10_000


class Drops(NamedTuple):
    positions_m: Tensor | None
    """`[n, cell, ue, xy]`, float64; None if only the fading is known."""
    powers_mw: Tensor | None
    gains: Gains | None
    source: Row
    names_precoder: bool = True
    """Whether the file says which precoder its powers are for."""
    fading_db: Tensor | None = None
    """`[n, bs, cell, ue]`, float64, where it does not follow from positions."""

    @property
    def size(self) -> int:
        return len(self.positions() if self.fading_db is None else self.fading_db)

    def positions(self, need: str = "this") -> Tensor:
        if self.positions_m is None:
            raise InputError(
                f"{need} needs the users' positions, but the data has gains that follow from none"
            )
        return self.positions_m

    def inputs(self, settings: Settings) -> Tensor:
        """The model's, `[n, width]`."""
        if self.fading_db is not None:
            return fading_to_inputs(self.fading_db)
        if not settings.takes_fading:
            return to_inputs(self.positions(), settings)
        parts = self.positions().split(_DROPS_AT_ONCE)
        return torch.cat([fading_to_inputs(fading_db(part, settings)) for part in parts])

    def truth(self, settings: Settings) -> Tensor:
        """What the attacker makes false, `[n, width]`."""
        if settings.lies_through_path_loss:
            return to_inputs(self.positions("--misreported positions"), settings)
        return self.inputs(settings)

    def select(self, rows: Tensor | slice) -> "Drops":
        def of(values: Tensor | None) -> Tensor | None:
            return None if values is None else values[rows]

        return self._replace(
            positions_m=of(self.positions_m),
            powers_mw=of(self.powers_mw),
            gains=self.gains and self.gains.select(rows),
            fading_db=of(self.fading_db),
        )


def from_dataset(dataset: Dataset, precoder: str) -> Drops:
    source = {"source": "simulation", "seed": dataset.seed, "realisations": dataset.realisations}
    gains = dataset.gains(precoder) if dataset.has_gains else None
    return Drops(dataset.positions_m, dataset.powers_mw(precoder), gains, source)
