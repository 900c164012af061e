"""Reading a study: TOML in which every list is an axis of the grid."""

import difflib
import itertools
import json
import math
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from advmimo.errors import InputError, match_choice
from advmimo.experiments.naming import parse_number
from advmimo.experiments.sweeps.point import AttackSpec, ModelSpec, Point, split_names
from advmimo.io.files import PathLike, check_readable, parsing
from advmimo.results.rows import Row
from advmimo.settings import spelled_out
from advmimo.tasks import task_class
from advmimo.tasks.protocol import Task

MAX_STUDY_BYTES = 2**20
MAX_RUNS = 100_000
_KINDS = {int: "a whole number", float: "a number", str: "text in quotes", bool: "true or false"}


@dataclass(frozen=True)
class Study:
    title: str
    task: str
    points: list[Point]
    keys: list[str]
    """Those that the study sets; they become columns of its rows."""
    text: str
    folder: Path
    """What its paths are relative to."""
    path: Path | None = None
    disclose: bool = False
    """Keeps the data's paths in the results, though a model is private."""

    def text_in(self, other: Path) -> str:
        """As a file in another folder, from which its paths still lead to the same files."""
        way = json.dumps(
            os.path.relpath(self.folder.resolve(), other.resolve()), ensure_ascii=False
        )
        return f"folder = {way}\n" + re.sub(r"(?im)^\s*folder\s*=.*\n", "", self.text)


def load_study(path: PathLike) -> Study:
    path = check_readable(path)
    if path.stat().st_size > MAX_STUDY_BYTES:
        raise InputError(f"{path}: a study may take at most {MAX_STUDY_BYTES:,} bytes")
    with parsing(path, "TOML study"):
        study = parse_study(path.read_text("utf-8-sig"), path.parent)
    return replace(study, title=study.title or path.stem, path=path)


def parse_study(text: str, folder: PathLike = ".") -> Study:
    """Keys at the top hold for every `[[grid]]`, which may add to them or replace them."""
    try:
        shared = _table(tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"not valid TOML: {error}") from error
    title, name, way = (_typed(k, shared.pop(k, ""), str) for k in ("title", "task", "folder"))
    disclose = _typed("disclose", shared.pop("disclose", False), bool)
    if not name:
        raise InputError('a study needs a task, such as task = "power"')
    name = name if ":" in name else name.lower()
    kind = task_class(name)
    grids = shared.pop("grid", None) or [{}]
    grids = [shared | _table(grid) for grid in (grids if isinstance(grids, list) else [grids])]
    types = _types(kind)
    axes = [{key: _axis(key, value, types) for key, value in grid.items()} for grid in grids]
    if sum(math.prod(map(len, each.values())) for each in axes) > MAX_RUNS:
        raise InputError(f"a study may have at most {MAX_RUNS:,} runs")

    for each in axes:
        _check_baselines(each)

    points: dict[str, Point] = {}
    given: set[str] = set()
    used = {"map"}
    for values in itertools.chain.from_iterable(map(_combinations, axes)):
        point = _point(kind, values)
        given |= values.keys()
        used |= {key for key, value in values.items() if point.value(key) or not value}
        identity = repr(replace(point, map=None))
        points[identity] = point if point.map else points.get(identity, point)
    # An option that is ignored would leave the user believing in something that is not there.
    if unused := sorted(given - used - {"defense", "training_size"}):
        raise InputError(f"{unused[0]} applies to none of the study's defences or attacks")
    keys = [key for key in dict.fromkeys(itertools.chain(*axes)) if key != "map"]
    return Study(
        title, name, list(points.values()), keys, text, Path(folder) / way, disclose=disclose
    )


def _table(table: object) -> Row:
    if not isinstance(table, dict):
        raise InputError("write each grid as a table, under [[grid]]")
    keys = [key.lower().replace("-", "_").replace("defence", "defense") for key in table]
    if len(set(keys)) < len(keys):
        raise InputError(f"{max(keys, key=keys.count)} is given twice")
    return dict(zip(keys, table.values(), strict=True))


def _types(kind: type[Task]) -> Row:
    types = {"eps": float | str, "map": bool}
    for owner in (ModelSpec, AttackSpec, kind):
        hints = get_type_hints(owner)
        types = {each.name: hints[each.name] for each in fields(owner)} | types
    return types


def _axis(key: str, values: Any, types: Mapping[str, Any]) -> list[Any]:
    if key not in types:
        near = difflib.get_close_matches(key, list(types), 1)
        hint = f"did you mean {near[0]}?" if near else f"choose from {', '.join(sorted(types))}"
        raise InputError(f"unknown key {key!r}; {hint}")
    if values == []:
        raise InputError(f"{key} is an empty list, which leaves no run")
    return [_typed(key, v, types[key]) for v in (values if isinstance(values, list) else [values])]


def _typed(key: str, value: Any, kind: Any) -> Any:
    """TOML has no null, so "none" stands for it."""
    options = get_args(kind) if isinstance(kind, UnionType) else (kind,)
    if type(None) in options and isinstance(value, str) and value.strip().lower() == "none":
        return None
    if any(get_origin(option) is list for option in options):
        return [_typed(key, each, str) for each in (value if isinstance(value, list) else [value])]
    if type(value) is int and float in options and int not in options:
        return float(value)
    if type(value) not in options:
        wanted = " or ".join(_KINDS[option] for option in options if option in _KINDS)
        raise InputError(f"{key} must be {wanted or kind}, not {value!r}")
    return value


def _check_baselines(axes: Mapping[str, list[Any]]) -> None:
    with_dp = {"dp" in split_names(defense) for defense in axes.get("defense", ())}
    if len(with_dp) > 1:
        raise InputError(
            "privacy_eps makes every defence private; leave dp out, "
            'and write privacy_eps = ["none", 8]'
        )


def _combinations(axes: Mapping[str, list[Any]]) -> Iterator[Row]:
    for values in itertools.product(*axes.values()):
        yield {key: value for key, value in zip(axes, values, strict=True) if value is not None}


def _point(kind: type[Task], values: Row) -> Point:
    left = dict(values)

    def take(spec: Any) -> Any:
        return spec(**{f.name: left.pop(f.name) for f in fields(spec) if f.name in left})

    model, attack = take(ModelSpec).applicable(), take(AttackSpec).applicable()
    eps, wants_map = left.pop("eps", kind.default_eps), left.pop("map", None)
    number, unit = parse_number(eps, "eps")
    if not math.isfinite(number) or (number < 0 and not unit):
        raise InputError(f"eps must be finite and not negative, not {eps}")
    if model.model_class and not (model.model or attack.surrogate or attack.feasible_for):
        model = replace(model, model_class=None)
    for role in ("surrogate", "feasible_for"):
        if names := getattr(attack, role):
            spelled: Row = {role: [match_choice(n, kind.shipped_models) or n for n in names]}
            attack = replace(attack, **spelled)
    left = spelled_out(kind, left)
    kind(**left)  # checks the settings, and reads no file
    return Point(dict(sorted(left.items())), model, attack, eps if unit else number, wants_map)
