"""One drop's users before and after an attack, as results store it for a map."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor

from advmimo.results.rows import Row, rounded
from advmimo.tasks.power.metrics import infeasible


@dataclass(frozen=True, kw_only=True)
class CellMap:
    kind: str = "cells"
    base_stations_m: list[Any]
    drop: int
    positions_m: list[Any]
    positions_m_adv: list[Any]
    """What each cell's network sees: `[network, cell, ue, xy]`."""
    sum_power_mw: list[float]
    sum_power_mw_adv: list[float]
    infeasible_adv: list[bool] | None = None
    """Absent in the results of 0.1.0."""


def map_of(inputs: Mapping[str, Tensor], index: int) -> Row | None:
    """The first drop that breaks in some cell, or else the first. False gains have no map."""
    if "positions_m" not in inputs:
        return None
    powers = inputs["powers_mw_adv"][index]
    drop = int(infeasible(powers.nan_to_num()).any(1).int().argmax())
    before, after = inputs["positions_m"][drop], inputs["positions_m_adv"][index].select(-4, drop)
    found = CellMap(
        base_stations_m=rounded(inputs["base_stations_m"][:, :2]),
        drop=drop,
        positions_m=rounded(before),
        positions_m_adv=rounded(after.expand(len(before), *before.shape)),
        sum_power_mw=rounded(inputs["powers_mw"][drop].sum(-1)),
        sum_power_mw_adv=rounded(powers[drop].sum(-1).nan_to_num()),
        infeasible_adv=infeasible(powers[drop]).tolist(),
    )
    return asdict(found)
