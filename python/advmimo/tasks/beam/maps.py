"""What results store for maps: of the users who are harmed, and of the attacker's places."""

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
    survey: Row | None = None
    """Over the air, a `Survey`."""


@dataclass(frozen=True, kw_only=True)
class Survey:
    """The share of the genie's rate that a few users keep, with the attacker at each place."""

    places_m: list[list[float]]
    rate_ratio: list[float]
    clean_rate_ratio: float
    users: int
    steps: int

    @property
    def own_m(self) -> list[float]:
        """The run's own place."""
        return self.places_m[0]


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
    return {key: value for key, value in asdict(found).items() if value is not None}
