"""The little of an attack's inputs that a map needs, as JSON can hold it."""

from collections.abc import Mapping

from torch import Tensor

from advmimo.results.rows import Row
from advmimo.tasks.power.metrics import infeasible

_MOST_USERS = 5000


def maps_of(inputs: Mapping[str, Tensor] | None, index: int) -> Row:
    """The `maps` of an evaluation's results, if it has any."""
    found = inputs and map_of(inputs, index)
    return {"maps": [{"row": index} | found]} if found else {}


def map_of(inputs: Mapping[str, Tensor], index: int) -> Row | None:
    """For row `index` of an evaluation's kept inputs; None where they hold no positions."""
    if "base_stations_m" not in inputs:
        return None
    stations = {"base_stations_m": _rounded(inputs["base_stations_m"][:, :2])}
    if "powers_mw" in inputs:
        return stations | _cells(inputs, index)
    return stations | {
        "kind": "users",
        "positions_m": _rounded(inputs["positions_m"][:_MOST_USERS, :2]),
        "rate": _rounded(inputs["rate"][:_MOST_USERS]),
        "rate_adv": _rounded(inputs["rate_adv"][index, :_MOST_USERS]),
    }


def _cells(inputs: Mapping[str, Tensor], index: int) -> Row:
    """The first drop that breaks in some cell, or else the first."""
    totals = inputs["powers_mw_adv"][index].sum(-1).nan_to_num()
    drop = int(infeasible(inputs["powers_mw_adv"][index].nan_to_num()).any(1).int().argmax())
    before = inputs["positions_m"][drop]
    after = inputs["positions_m_adv"][index].select(-4, drop)
    return {
        "kind": "cells",
        "drop": drop,
        "positions_m": _rounded(before),
        # What each cell's network sees: [network, cell, ue, xy].
        "positions_m_adv": _rounded(after.expand(len(before), *before.shape)),
        "sum_power_mw": _rounded(inputs["powers_mw"][drop].sum(-1)),
        "sum_power_mw_adv": _rounded(totals[drop]),
        "infeasible_adv": infeasible(inputs["powers_mw_adv"][index, drop]).tolist(),
    }


def _rounded(values: Tensor) -> list[float]:
    return values.double().round(decimals=3).tolist()
