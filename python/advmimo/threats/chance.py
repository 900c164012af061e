"""What a search does not know, and so averages over: a threat's draws, or the rows themselves."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from advmimo.threats.region import Region

# Draws go through the model together, up to so many rows and so many numbers of x.
_ROWS_AT_ONCE = {True: 2**12, False: 2**16}
_NUMBERS_AT_ONCE = 2**22


class Batch(NamedTuple):
    """Some draws for each of a search's n rows, a draw after another: `[draws · n]` rows."""

    rows: Tensor
    """Which of the objective's rows each one is."""
    region: Region
    """With its chance fixed."""
    points: Tensor


class Sampler:
    """The batches over which a region with a `Chance` is averaged."""

    def __init__(self, region: Region) -> None:
        assert region.chance is not None
        self._region, self._chance = region, region.chance
        self._repeated: dict[int, tuple[Tensor, Region]] = {}
        source = self._chance.stand_ins or region
        x = source.centre if source.to_inputs is None else source.to_inputs.x
        rows = min(_ROWS_AT_ONCE[x.is_cpu], _NUMBERS_AT_ONCE // max(math.prod(x.shape[1:]), 1))
        self._draws_at_once = max(rows // max(len(region.centre), 1), 1)

    def batches(self, points: Tensor, are_new: bool) -> Iterator[Batch]:
        """At `points` `[n, d]`: a step's new draws, or else the common ones."""
        chance = self._chance
        generator = chance.generator if are_new else chance.common()
        total = chance.draws * (1 if are_new else chance.rounds)
        for first in range(0, total, self._draws_at_once):
            count = min(self._draws_at_once, total - first)
            if chance.stand_ins is None:
                (rows, region), placed = self._repeat(count), points.repeat(count, 1)
            else:
                rows = _picks(len(chance.stand_ins.centre), count, generator).to(points.device)
                region = chance.stand_ins.select(rows)
                placed = (region.centre + points).clamp_min(region.low).clamp_max(region.high)
            yield Batch(rows, region.drawn(generator), placed.to(points.dtype))

    def _repeat(self, count: int) -> tuple[Tensor, Region]:
        if count not in self._repeated:
            centre = self._region.centre
            rows = torch.arange(len(centre), device=centre.device).repeat(count)
            self._repeated[count] = rows, self._region.select(rows)
        return self._repeated[count]


def _picks(population: int, count: int, generator: torch.Generator) -> Tensor:
    """No row comes again before all have, which is the least noisy."""
    order = torch.randperm(population, generator=generator, device=generator.device)
    return order.repeat(math.ceil(count / population))[:count]
