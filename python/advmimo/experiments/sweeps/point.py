"""One point of a study's grid: a model, and a run on it."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from advmimo.defenses.settings import ATTACKING, DEFENSES, DefenseSettings
from advmimo.errors import InputError, check_count, choose
from advmimo.experiments.named_attacks import ATTACKS, option_names
from advmimo.experiments.specification import (
    OTHER_MODELS,
    SETTING_PREFIX,
    AttackRun,
    CertifyRun,
    RecipeOptions,
    StartingModel,
    setting_key,
)
from advmimo.results.runs import CERTIFY
from advmimo.runtime.options import Option, Specification, options_of
from advmimo.threats.units import parse_number

S = TypeVar("S", bound=Specification)
_SHARE = re.compile(r"(\d+\.?\d*|\.\d+)\s*%")


def _keys_of(part: type[Specification]) -> dict[str, Option]:
    offered = (each for each in options_of(part) if each.help)
    return {e.study_prefix + e.name: e for e in offered if e.study_prefix is not None}


def _as_key(key: str, option: Option) -> Option:
    if option.study_kind is None:
        return replace(option, field=key)
    # Joined names are checked by their specification, once they are split.
    return replace(option, field=key, kind=option.study_kind, default=None, choices=())


_PARTS = (AttackRun, CertifyRun, StartingModel, RecipeOptions, DefenseSettings)
_KEYS_OF: dict[type[Specification], dict[str, Option]] = {part: _keys_of(part) for part in _PARTS}
KEYS = {key: _as_key(key, each) for keys in _KEYS_OF.values() for key, each in keys.items()} | {
    "attack": Option("attack", str, "pgd", choices=(*ATTACKS, CERTIFY)),  # also picks the command
    "training_size": Option("training_size", int | str | None),
    "map": Option("map", bool),
}
"""A study's keys, but for its task's settings."""
HEAD = {"title": str, "task": str, "folder": str, "disclose": bool}
"""Those that it has once, at the top."""


def study_key(setting: str) -> str:
    """What a study calls a task's setting: as a run does, and apart from the study's own keys."""
    is_taken = setting in (*KEYS, *HEAD, "grid", "setting", "error")
    return SETTING_PREFIX + setting if is_taken else setting_key(setting)


@dataclass(frozen=True)
class ModelSpec:
    """All that decides a model, beside the task's settings."""

    start: StartingModel
    recipe: RecipeOptions
    defenses: DefenseSettings
    count: int | None
    """Of the records to train on."""
    share: float | None
    """Of all records, in place of a `count`."""
    own_records: Mapping[str, Any] = field(hash=False)
    """Settings of the task that name other files for the training than for the test."""
    against: Mapping[str, Any] = field(hash=False)
    """Settings of the task that describe the attacker whom its defences train against."""
    seed: int

    @property
    def asks_for_training(self) -> bool:
        changes = self.recipe.changes() | self.defenses.changes()
        starts = self.start.fine_tune or self.start.from_scratch
        return any((changes, starts, self.count, self.share, self.own_records))


@dataclass(frozen=True)
class Point:
    model: ModelSpec
    run: AttackRun | CertifyRun
    """With one attack, at one budget."""
    values: Mapping[str, Any] = field(compare=False, repr=False)
    """By the study's keys, less those that do not apply here."""
    map: bool | None = field(default=None, compare=False, repr=False)

    def value(self, key: str) -> Any:
        value = self.values.get(key, KEYS[key].default if key in KEYS else None)
        if key == "model_class" and value and len(value) == 1:
            return value[0]
        return (list(value) or None) if isinstance(value, tuple) else value

    @property
    def settings(self) -> Mapping[str, Any]:
        """The task's."""
        return self.run.task_settings

    @property
    def eps(self) -> float | str:
        eps: float | str = self.values["eps"]
        return eps

    @property
    def shares_work_between_budgets(self) -> bool:
        name = self.values["attack"]
        return name == CERTIFY or ATTACKS[name].serves_smaller_budgets


def point_of(
    given: Mapping[str, Any],
    task: str,
    settings: Mapping[str, Any],
    own_records: Mapping[str, Any],
    against: Mapping[str, Any],
) -> Point:
    """From one value for each key. Options that its defences or its attack lack are dropped."""
    values = {"attack": KEYS["attack"].default, **given}
    kind: Any = CertifyRun if values["attack"] == CERTIFY else AttackRun
    names = _defense_names(values)
    count, share = _size(values.get("training_size"))
    values["defense"] = "+".join(name for name in names if name != "dp") or None
    values["eps"] = _budget(values["eps"])
    for key in _unused(kind, names, values) + ["training_size"] * (not count and not share):
        values.pop(key, None)
    split = {"defense": names, "training_attack": split_names(values.get("training_attack"))}
    # As text, since that is how the command line gives a task an amount to convert.
    typed = {key: str(values[key]) for key in ("eps", "step_size") if key in values}
    run = _made(kind, values | typed, task=task, task_settings=settings)
    model = ModelSpec(
        _made(StartingModel, values if _has_own_model(values) else values | {"model_class": ()}),
        _made(RecipeOptions, values),
        _made(DefenseSettings, values | split),
        count,
        share,
        own_records,
        against,
        run.seed,
    )
    return Point(model, run, values, values.get("map"))


def trains_against_one(values: Mapping[str, Any]) -> bool:
    """Whether the defences of a point with these values meet an attacker."""
    return any(name in ATTACKING for name in _defense_names(values))


def split_names(names: str | None) -> list[str]:
    parts = (part.strip().lower().replace("-", "_") for part in (names or "").split("+"))
    return [part for part in parts if part]


def _made(part: type[S], values: Mapping[str, Any], **more: Any) -> S:
    keys = _KEYS_OF[part]
    return part(**{each.field: values[key] for key, each in keys.items() if key in values}, **more)


def _unused(kind: type[Specification], defenses: list[str], values: Mapping[str, Any]) -> list[str]:
    own, of_runs = _KEYS_OF[kind], _KEYS_OF[AttackRun] | _KEYS_OF[CertifyRun]
    unused = [key for key in of_runs if key not in (*own, "attack")]
    for key, each in (own | _KEYS_OF[DefenseSettings]).items():
        no_defense_has = each.used_by and not set(each.used_by) & set(defenses)
        if no_defense_has or (each.of_attack and key not in option_names(values["attack"])):
            unused.append(key)
    if "surrogate" in values:
        unused.append("feasible_for")
    if not (_has_own_model(values) or (values.keys() - unused) & {*OTHER_MODELS}):
        unused.append("model_class")
    return unused


def _has_own_model(values: Mapping[str, Any]) -> bool:
    return "model" in values or bool(values.get("from_scratch"))


def _defense_names(values: Mapping[str, Any]) -> list[str]:
    names = [choose("defense", name, DEFENSES) for name in split_names(values.get("defense"))]
    if "dp" in names and "privacy_eps" not in values:
        raise InputError("the defense dp needs privacy_eps, which alone makes a model private")
    private = ["dp"] if "privacy_eps" in values else []
    return [name for name in dict.fromkeys(names) if name != "dp"] + private


def _size(size: int | str | None) -> tuple[int | None, float | None]:
    """A count of records or a share of them; neither for all."""
    if not isinstance(size, str):
        check_count("training_size", 1 if size is None else size)
        return size, None
    text = size.strip().lower()
    match = _SHARE.fullmatch("100%" if text == "all" else text)
    if match is None or not 0 < float(match[1]) <= 100:
        raise InputError(f'write training_size like 1000, "25%" or "all", not {text!r}')
    return None, None if float(match[1]) == 100 else float(match[1]) / 100


def _budget(eps: float | str) -> float | str:
    number, unit = parse_number(eps, "eps")
    if not math.isfinite(number) or (number < 0 and not unit):
        raise InputError(f"eps must be finite and not negative, not {eps}")
    return eps if unit else number
