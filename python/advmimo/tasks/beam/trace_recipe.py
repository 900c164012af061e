"""What to trace: a scene, base stations and a grid of users, from a TOML file."""

import math
import tomllib
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from advmimo.errors import InputError, check_choice, check_count, check_positive, choose
from advmimo.io.files import PathLike, check_readable, parsing
from advmimo.io.rays import MAX_PATHS

FOLDER = Path(__file__).parent / "recipes"
MAX_USERS = 5_000_000


@dataclass(frozen=True, kw_only=True)
class Box:
    """A cuboid along the axes, which reflects from inside and outside."""

    low: list[float]
    high: list[float]
    material: str
    """One of ITU-R P.2040's, such as concrete, glass, metal or wood."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "material", self.material.lower())
        _check_numbers("low", self.low, 3)
        _check_numbers("high", self.high, 3)
        if not all(low < high for low, high in zip(self.low, self.high, strict=True)):
            raise InputError(f"a box's low, {self.low}, must be below its high, {self.high}")


@dataclass(frozen=True, kw_only=True)
class Grid:
    """Users in rows along x, from the lowest y to the highest."""

    x: list[float]
    y: list[float]
    height: float
    spacing: float

    def __post_init__(self) -> None:
        _check_numbers("height", [self.height], 1)
        check_positive("spacing", self.spacing)
        for name, span in (("x", self.x), ("y", self.y)):
            _check_numbers(name, span, 2)
            if span[0] > span[1]:
                raise InputError(f"{name} must run from low to high, not {span}")
        check_count("the number of users", math.prod(self.shape), most=MAX_USERS)

    @property
    def shape(self) -> tuple[int, int]:
        """Rows, and users in a row."""
        rows, length = (int((b - a) / self.spacing + 1e-9) + 1 for a, b in (self.y, self.x))
        return rows, length


@dataclass(frozen=True, kw_only=True)
class TraceRecipe:
    """What to trace: a scene, its base stations and a grid of users, with lengths in metres.

    `load_recipe` reads one from a TOML file with these keys.
    """

    carrier_hz: float
    """The carrier frequency in Hz, such as 28e9."""
    base_stations: list[list[float]]
    """The position `[x, y, z]` of each, with z up."""
    users: Grid
    """A rectangle of users: the ranges `x` and `y` as `[low, high]`, their `height` and their
    `spacing`."""
    description: str = ""
    """A line about the site, which is stored with the scenario."""
    scene: str | None = None
    """One of Sionna's scenes by name, or a Mitsuba XML file; the boxes are added to it."""
    boxes: tuple[Box, ...] = ()
    """Cuboids such as rooms and obstacles, each with its corners `low` and `high` and its
    `material`."""
    max_depth: int = 3
    """The most times that a path may meet a surface or an edge; 0 leaves only the line of sight."""
    rays: int = 20_000
    """How many rays each base station launches; small surfaces need more."""
    diffraction: bool = False
    """Whether paths may bend round edges too."""
    paths: int = 5
    """How many paths are kept for each link, from the strongest."""
    reference_distance_m: float | None = None
    """The distance that sets `Scenario.input_scale`; by default the lowest base station's
    height."""

    def __post_init__(self) -> None:
        check_positive("carrier_hz", self.carrier_hz)
        if self.carrier_hz < 1e8:
            raise InputError(f"carrier_hz is {self.carrier_hz}; write 28 GHz as 28e9")
        check_count("the number of base stations", len(self.base_stations), most=64)
        for position in self.base_stations:
            _check_numbers("a base station", position, 3)
        check_count("max_depth", self.max_depth, least=0, most=10)
        check_count("rays", self.rays, most=10**7)
        check_count("paths", self.paths, most=MAX_PATHS)
        if self.reference_distance_m is not None:
            check_positive("reference_distance_m", self.reference_distance_m)


def load_recipe(source: PathLike) -> TraceRecipe:
    """Reads what to trace.

    Args:
        source: A TOML file with the fields of `TraceRecipe`, or one of `SHIPPED` for the recipe of
            that scenario.

    Returns:
        The recipe, for `trace`.

    Raises:
        InputError: The file cannot be read, or has an unknown key or a value that is not valid.

    Example:
        >>> from advmimo.tasks import beam
        >>> recipe = beam.load_recipe("room")
        >>> recipe.carrier_hz / 1e9, recipe.base_stations
        (2.4, [[0.3, 3, 4]])
    """
    shipped = {file.stem: file for file in sorted(FOLDER.glob("*.toml"))}
    path = Path(source)
    if not path.suffix and not path.is_file():
        path = shipped.get(choose("recipe", str(source), [*shipped, "a .toml file"]), path)
    with parsing(check_readable(path), "tracing recipe"):
        table = _lower_keys(tomllib.loads(path.read_text("utf-8-sig")))
        table["users"] = _build(Grid, table["users"])
        table["boxes"] = tuple(_build(Box, box) for box in table.get("boxes", ()))
        if table.get("scene", "").lower().endswith(".xml"):
            table["scene"] = str(path.parent / table["scene"])
        recipe: TraceRecipe = _build(TraceRecipe, table)
        return recipe


def _build(kind: type[Any], table: dict[str, Any]) -> Any:
    table = _lower_keys(table)
    for key in table:
        check_choice("key", key, [field.name for field in fields(kind)])
    return kind(**table)


def _lower_keys(table: dict[str, Any]) -> dict[str, Any]:
    return {key.lower(): value for key, value in table.items()}


def _check_numbers(name: str, values: object, count: int) -> None:
    numbers = isinstance(values, list | tuple) and len(values) == count and values
    if not numbers or not all(isinstance(v, int | float) and math.isfinite(v) for v in numbers):
        raise InputError(f"{name} must be {count} finite number(s), without quotes, not {values!r}")
