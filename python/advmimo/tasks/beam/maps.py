"""Each test user's rate before and after an attack, as results store it for a map."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass

from torch import Tensor

from advmimo.results.rows import Row, rounded

_MOST_USERS = 5000


@dataclass(frozen=True, kw_only=True)
class UserMap:
    kind: str = "users"
    base_stations_m: list[list[float]]
    positions_m: list[list[float]]
    rate: list[float]
    rate_adv: list[float]


def map_of(inputs: Mapping[str, Tensor], index: int) -> Row | None:
    """None for arrays, which hold no positions."""
    if "positions_m" not in inputs:
        return None
    found = UserMap(
        base_stations_m=rounded(inputs["base_stations_m"][:, :2]),
        positions_m=rounded(inputs["positions_m"][:_MOST_USERS, :2]),
        rate=rounded(inputs["rate"][:_MOST_USERS]),
        rate_adv=rounded(inputs["rate_adv"][index, :_MOST_USERS]),
    )
    return asdict(found)
