"""One point of a study's grid: a model, and a run on it."""

import re
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self, TypeVar

from advmimo.attacks.base import NORMS
from advmimo.defenses.settings import USED_BY, DefenseSettings
from advmimo.errors import InputError, check_count, check_non_negative, check_positive, choose
from advmimo.experiments.evaluation import MAX_SAMPLES
from advmimo.experiments.naming import ATTACKS, option_names
from advmimo.results.rows import Row

CERTIFY = "certify"
# A study's key for each of `DefenseSettings`' fields.
_DEFENSE_KEYS = {name: name for name in USED_BY} | {
    "eps": "training_eps",
    "attack": "training_attack",
    "attack_steps": "training_attack_steps",
}
_ATTACK_OPTIONS = ("steps", "step_size", "early_stop")
_SHARE = re.compile(r"(\d+\.?\d*|\.\d+)\s*%")


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """All that decides a model, beside the task's settings."""

    model: list[str] | None = None
    model_class: str | None = None
    defense: str | None = None
    """Names joined by +."""
    privacy_eps: float | None = None
    privacy_delta: float | None = None
    training_size: int | str | None = None
    """A count, or a share such as "25%"."""
    training_data: list[str] | None = None
    training_steps: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    fine_tune: bool = False
    training_eps: float | str | None = None
    training_attack: str | None = None
    training_attack_steps: int | None = None
    clean_target: bool = False
    rounds: int | None = None
    back_off: float | None = None
    seed: int = 0

    def applicable(self) -> Self:
        """Checked, and without the options that none of its defences has."""
        names = self._defense_names
        unused = [key for name, key in _DEFENSE_KEYS.items() if not set(USED_BY[name]) & set(names)]
        defense = "+".join(name for name in names if name != "dp") or None
        made = replace(_without(self, unused), defense=defense)
        if "dp" in names and self.privacy_eps is None:
            raise InputError("the defense dp needs privacy_eps, which alone makes a model private")
        made.defenses()
        check_count("seed", self.seed, least=0)
        for name in ("training_steps", "batch_size", "learning_rate", "privacy_eps"):
            if getattr(self, name) is not None:
                check_positive(name, getattr(self, name))
        if isinstance(self.training_size, int):
            check_count("training_size", self.training_size)
        return replace(made, training_size=None) if made.share == 1 else made

    @property
    def share(self) -> float | None:
        """Of all records, where `training_size` is given so."""
        if not isinstance(self.training_size, str):
            return None
        text = self.training_size.strip().lower()
        match = _SHARE.fullmatch("100%" if text == "all" else text)
        if match is None or not 0 < float(match[1]) <= 100:
            raise InputError(f'write training_size like 1000, "25%" or "all", not {text!r}')
        return float(match[1]) / 100

    @property
    def asks_for_training(self) -> bool:
        untrained = ModelSpec(model=self.model, model_class=self.model_class, seed=self.seed)
        return self != untrained

    @property
    def recipe(self) -> Row:
        changes = {
            "steps": self.training_steps,
            "batch_size": self.batch_size,
            "learning_rate": self.learning_rate,
        }
        return {name: value for name, value in changes.items() if value is not None}

    def defenses(self) -> DefenseSettings:
        options = {name: getattr(self, key) for name, key in _DEFENSE_KEYS.items()}
        options["eps"] = None if self.training_eps is None else str(self.training_eps)
        options["attack"] = split_names(self.training_attack) or None
        return DefenseSettings(defense=self._defense_names, **options)

    @property
    def _defense_names(self) -> list[str]:
        private = [] if self.privacy_eps is None else ["dp"]
        return list(dict.fromkeys(split_names(self.defense) + private))


@dataclass(frozen=True, kw_only=True)
class AttackSpec:
    """All that decides a run on a model, but its budget."""

    attack: str = "pgd"
    norm: str = "linf"
    steps: int | None = None
    step_size: float | str | None = None
    early_stop: bool = False
    samples: int | None = None
    surrogate: list[str] | None = None
    feasible_for: list[str] | None = None
    time_limit: float | None = None

    def applicable(self) -> Self:
        """Checked, and without the options that its attack does not have."""
        name = choose("attack", self.attack, [*ATTACKS, CERTIFY])
        norm = choose("norm", self.norm, ("linf",) if name == CERTIFY else NORMS)
        if self.samples is not None:
            check_count("samples", self.samples, most=MAX_SAMPLES)
        check_non_negative("time_limit", self.time_limit or 0)
        if name == CERTIFY:
            unused = [*_ATTACK_OPTIONS, "surrogate", "feasible_for"]
        else:
            unused = [key for key in _ATTACK_OPTIONS if key not in option_names(name)]
            unused += ["time_limit"] + ["feasible_for"] * bool(self.surrogate)
        return replace(_without(self, unused), attack=name, norm=norm)

    @property
    def shares_work_between_budgets(self) -> bool:
        return self.attack in (CERTIFY, "min_eps")


@dataclass(frozen=True)
class Point:
    settings: Row
    """The task's."""
    model: ModelSpec
    attack: AttackSpec
    eps: float | str
    map: bool | None = field(default=None, compare=False)

    def value(self, key: str) -> Any:
        for spec in (self.model, self.attack):
            if key in spec.__dataclass_fields__:
                return getattr(spec, key)
        return self.eps if key == "eps" else self.settings.get(key)


Spec = TypeVar("Spec", bound="ModelSpec | AttackSpec")


def _without(spec: Spec, keys: list[str]) -> Spec:
    defaults: Row = {each.name: each.default for each in fields(spec) if each.name in keys}
    return replace(spec, **defaults)


def split_names(names: str | None) -> list[str]:
    parts = (part.strip().lower().replace("-", "_") for part in (names or "").split("+"))
    return [part for part in parts if part]
