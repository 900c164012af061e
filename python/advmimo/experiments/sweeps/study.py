"""Reading a study: TOML in which every list is an axis of the grid."""

import difflib
import itertools
import json
import math
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import NoneType
from typing import Any, get_origin

from advmimo.errors import InputError, match_choice
from advmimo.experiments.specification import OTHER_MODELS, SETTING_PREFIX
from advmimo.experiments.sweeps.point import (
    HEAD,
    KEYS,
    Point,
    point_of,
    split_names,
    study_key,
    trains_against_one,
)
from advmimo.io.files import PathLike, check_readable, parsing
from advmimo.results.rows import Row
from advmimo.runtime.options import WORDS, Option, options_of
from advmimo.settings import applicable, data_names, names_with, spelled_out, stored_names
from advmimo.tasks.protocol import Task
from advmimo.tasks.registry import DEFAULT_TASK, task_class

MAX_STUDY_BYTES = 2**20
MAX_RUNS = 100_000
_WORDS = WORDS | {str: "text in quotes", bool: "true or false"}


@dataclass(frozen=True)
class Study:
    """A grid of models, attacks and budgets for `run_sweep`, from `load_study` or `parse_study`."""

    title: str
    """The heading of its report. For a file that gives none, it is the file's name."""
    task: str
    """The task's name, or `package.module:Class`."""
    points: list[Point]
    """One for each run: a combination of one value from each list."""
    keys: list[str]
    """The keys that the study sets; they become columns of its rows."""
    text: str
    """The TOML that it was read from."""
    folder: Path
    """What its paths are relative to."""
    path: Path | None = None
    """Its file, if it was read from one."""
    disclose: bool = False
    """Keeps the data's paths in the results, though a model is private."""

    def text_in(self, other: Path) -> str:
        """Rewrites the study for another folder.

        Args:
            other: The folder in which the text is to be saved.

        Returns:
            Its TOML, with a `folder` key by which its paths still lead to the same files.
        """
        way = os.path.relpath(self.folder.resolve(), other.resolve())
        rest = re.sub(r"""(?im)^\s*["']?folder["']?\s*=.*\n?""", "", self.text)
        return f"folder = {json.dumps(way, ensure_ascii=False)}\n{rest}"


def load_study(path: PathLike) -> Study:
    """Reads a study from a file. `parse_study` describes the format.

    Args:
        path: A TOML file of at most 1 MiB. The paths in it are relative to its folder.

    Returns:
        The study, checked and expanded into its points.

    Raises:
        InputError: The file cannot be read, or is no valid study.
    """
    path = check_readable(path)
    if path.stat().st_size > MAX_STUDY_BYTES:
        raise InputError(f"{path}: a study may take at most {MAX_STUDY_BYTES:,} bytes")
    with parsing(path, "TOML study"):
        study = parse_study(path.read_text("utf-8-sig"), path.parent)
    return replace(study, title=study.title or path.stem, path=path)


def parse_study(text: str, folder: PathLike = ".") -> Study:
    """Reads a study from text: TOML in which every list is an axis of a grid.

    The keys are `task`, the task's settings, and the options of the commands. Keys at the top hold
    for every `[[grid]]`, which may add to them or replace them.

    Args:
        text: The TOML.
        folder: What the paths in it are relative to.

    Returns:
        The study, checked and expanded into its points. No model or data is read yet.

    Raises:
        InputError: A key is unknown or applies to no run, a value is not valid, or there are more
            than 100,000 runs.

    Example:
        >>> from advmimo.experiments import AttackRun, parse_study
        >>> study = parse_study(f'''
        ...     task = "{AttackRun().task}"
        ...     attack = ["fgsm", "pgd"]
        ...     eps = [0.1, 0.2, 0.3]
        ... ''')
        >>> len(study.points), study.keys
        (6, ['attack', 'eps'])
    """
    try:
        shared = _table(tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"not valid TOML: {error}") from error
    title, name, way, disclose = (
        Option(key, kind).checked(shared.pop(key, kind()), _WORDS) for key, kind in HEAD.items()
    )
    if not name:
        raise InputError(f'a study needs a task, such as task = "{DEFAULT_TASK}"')
    name = name if ":" in name else name.lower()
    known = _Keys(name)
    grids = shared.pop("grid", None) or [{}]
    grids = [shared | _table(grid) for grid in (grids if isinstance(grids, list) else [grids])]
    axes = [dict(known.axis(*each) for each in grid.items()) for grid in grids]
    if sum(math.prod(map(len, each.values())) for each in axes) > MAX_RUNS:
        raise InputError(f"a study may have at most {MAX_RUNS:,} runs")

    for each in axes:
        _check_baselines(each)

    points: dict[str, Point] = {}
    given: set[str] = set()
    used: set[str] = set()
    has_files = any(each.keys() & {"model", *OTHER_MODELS} for each in axes)
    for values in itertools.chain.from_iterable(map(_combinations, axes)):
        if "model_class" in values and not has_files:
            values["from_scratch"] = True
        point = known.point(values)
        given |= values.keys()
        used |= {key for key, value in values.items() if key in point.values or not value}
        identity = repr(point)
        points[identity] = point if point.map else points.get(identity, point)
    # An option that is ignored would leave the user believing in something that is not there.
    if unused := sorted(given - used - {"training_size"}):
        raise InputError(f"{unused[0]} applies to none of the study's defences or attacks")
    keys = [key for key in dict.fromkeys(itertools.chain(*axes)) if key != "map"]
    return Study(title, name, [*points.values()], keys, text, Path(folder, way), disclose=disclose)


def _table(table: object) -> Row:
    if not isinstance(table, dict):
        raise InputError("write each grid as a table, under [[grid]]")
    pairs: list[tuple[str, Any]] = []
    for key, value in table.items():
        # TOML reads `setting.samples = 3` as a table.
        is_dotted = isinstance(value, dict) and f"{key.lower()}." == SETTING_PREFIX
        pairs += [(f"{key}.{k}", v) for k, v in value.items()] if is_dotted else [(key, value)]
    keys = [key.lower().replace("-", "_").replace("defence", "defense") for key, _ in pairs]
    if len(set(keys)) < len(keys):
        raise InputError(f"{max(keys, key=keys.count)} is given twice")
    return {key: value for key, (_, value) in zip(keys, pairs, strict=True)}


class _Keys:
    """Those of a study of one task: a run's options, and the task's settings."""

    def __init__(self, task: str) -> None:
        self._task, self._kind = task, task_class(task)
        settings = {each.field: each for each in options_of(self._kind.settings_type)}
        self._settings = {study_key(name): name for name in settings}
        self._records = training_keys(self._kind)
        threats = names_with(self._kind.settings_type, "threat")
        self._against = {f"training_{study_key(name)}": name for name in threats}
        own = (self._records | self._against | self._settings).items()
        self._options = KEYS | {key: replace(settings[name], field=key) for key, name in own}

    def axis(self, key: str, values: Any) -> tuple[str, list[Any]]:
        if key not in self._options:
            near = [each for each in (SETTING_PREFIX + key,) if each in self._options]
            near += difflib.get_close_matches(key, self._options, 1)
            every = ", ".join(sorted(self._options))
            hint = f"did you mean {near[0]}?" if near else f"choose from {every}"
            raise InputError(f"unknown key {key!r}; {hint}")
        if values == []:
            raise InputError(f"{key} is an empty list, which leaves no run")
        listed = values if isinstance(values, list) else [values]
        is_flat = not any(isinstance(each, list) for each in listed)
        if is_flat and self._settings.get(key) in names_with(self._kind.settings_type, "several"):
            listed = [values]
        return key, [_typed(self._options[key], each) for each in listed]

    def point(self, values: Row) -> Point:
        kind = self._kind
        settings = self._applicable(self._settings, values, {})
        task = kind(**settings)  # checks them, and reads no file
        records = {name: values[key] for key, name in self._records.items() if key in values}
        stored = stored_names(kind.settings_type)
        if needless := records.keys() & stored:
            name = min(needless)
            raise InputError(f"the {kind.name} task has no use for training_{name}; give {name}")
        shared = {name: value for name, value in settings.items() if name in stored}
        against = (
            self._applicable(self._against, values, shared) if trains_against_one(values) else {}
        )
        kind(**shared, **against)
        own = {k: v for k, v in values.items() if k not in self._settings | self._against}
        own |= {study_key(name): value for name, value in settings.items()}
        own |= {key: against[name] for key, name in self._against.items() if name in against}
        for role in values.keys() & OTHER_MODELS:
            shipped = task.model_source.shipped_names
            own[role] = tuple(match_choice(n, shipped) or n for n in values[role])
        return point_of({"eps": task.default_eps} | own, self._task, settings, records, against)

    def _applicable(self, keys: Mapping[str, str], values: Row, beside: Row) -> Row:
        """The settings that `keys` name, less those that the others leave no part to play."""
        given = {name: values[key] for key, name in keys.items() if key in values}
        given = spelled_out(self._kind.settings_type, dict(sorted(given.items())))
        kept = applicable(self._kind.settings_type, beside | given)
        return {name: value for name, value in given.items() if name in kept}


def training_keys(kind: type[Task]) -> dict[str, str]:
    """The keys that name other files for training than for the test, and the setting of each."""
    return {f"training_{name}": name for name in data_names(kind.settings_type)}


def _typed(option: Option, value: Any) -> Any:
    """TOML has no null, so "none" stands for it. One value stands for a list of one."""
    is_optional = NoneType in option.kinds or option.takes_several
    if is_optional and isinstance(value, str) and value.strip().lower() == "none":
        return None
    if any(get_origin(kind) is list for kind in option.kinds) and not isinstance(value, list):
        value = [value]
    return option.checked(value, _WORDS)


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
