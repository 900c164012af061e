"""Results as they are stored, read into types, so that tables and figures need know no key."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, Self

from advmimo.results.rows import Row
from advmimo.results.runs import Run, grouped
from advmimo.results.schema import Schema

ATTACK_OPTIONS = ("steps", "step_size", "early_stop", "time_limit")


class Kind(Enum):
    ATTACKS = auto()
    CERTIFICATES = auto()
    SWEEP = auto()
    AUDIT = auto()

    @classmethod
    def of(cls, runs: Sequence[Run]) -> "Kind":
        """Of an evaluation."""
        return cls.CERTIFICATES if runs[0].is_certificate else cls.ATTACKS

    @classmethod
    def stored_in(cls, results: Row) -> "Kind":
        """The format has no key for it: each command writes parts that no other does."""
        if {"study", "keys"} <= results["settings"].keys():
            return cls.SWEEP
        if any("attack" not in row for row in results["rows"]):
            return cls.AUDIT
        return cls.CERTIFICATES if "time_limit_s" in results["settings"] else cls.ATTACKS


class PrivacyBudget(NamedTuple):
    epsilon: float
    delta: float

    @classmethod
    def read(cls, account: Row) -> Self:
        return cls(account["epsilon"], account["delta"])


def defense_names(stored: Row) -> list[str]:
    """From settings or a checkpoint's `info`, which hold each defence as `Name(options)`."""
    return [defense.partition("(")[0] for defense in stored.get("defenses", ())]


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What all the runs in some results share."""

    kind: Kind
    settings: Row
    """As stored, with the task's own among them."""
    models: Sequence[str] | None
    """Files. None for a model that was given as an object, and empty for the default one."""
    surrogates: Sequence[str]
    defenses: Sequence[str]
    privacy: PrivacyBudget | None
    norm: str | None
    seed: int | None
    device: str
    command: str | None
    title: str
    """This and the rest are a sweep's."""
    study: str
    keys: Sequence[str]
    is_paper: bool

    @classmethod
    def read(cls, settings: Row, kind: Kind) -> Self:
        # Elsewhere these keys could be a task's own settings.
        sweep = settings if kind is Kind.SWEEP else {}
        return cls(
            kind=kind,
            settings={key: value for key, value in settings.items() if not sweep or key != "study"},
            models=settings.get("model"),
            surrogates=settings.get("surrogate", ()),
            defenses=defense_names(settings),
            privacy=PrivacyBudget.read(settings["privacy"]) if settings.get("privacy") else None,
            norm=settings.get("norm"),
            seed=settings.get("seed"),
            device=settings.get("device", ""),
            command=settings.get("command"),
            title=sweep.get("title", ""),
            study=sweep.get("study", ""),
            keys=sweep.get("keys", ()),
            is_paper="paper" in sweep,
        )


class Failure(NamedTuple):
    point: Row
    error: str

    @classmethod
    def read(cls, row: Row) -> Self:
        return cls({key: value for key, value in row.items() if key != "error"}, row["error"])


@dataclass(frozen=True)
class Results:
    """Stored results read into types, as a task's `figures` and `finding` get them."""

    schema: Schema
    """What their keys mean: the task's metrics, baselines and labels."""
    setup: Setup
    """What all the runs share, such as the `settings`, the `seed` and the `command`."""
    runs: Sequence[Run]
    """One for each stored row."""
    failures: Sequence[Failure]
    """A sweep's runs that failed, each with its `point` and its `error`."""
    maps: Sequence[tuple[Run, Row]]
    """The runs that have a map, each with what the task's `map_of` gave for it."""
    task_keys: frozenset[str]
    """In a sweep, the names of the task's settings."""
    machines: Sequence[Row]
    """The versions and the platform of each kind of machine that took part."""

    @classmethod
    def read(cls, results: Row, schema: Schema, kind: Kind | None = None) -> Self:
        """Reads results from their stored form.

        Args:
            results: From `load_results` or `run_sweep`, or an evaluation's `as_json()`.
            schema: The task's `reporting`.
            kind: Whether they are of attacks, certificates, a sweep or an audit. By default that is
                worked out from their keys.

        Returns:
            The results, with a `Run` for each row.
        """
        setup = Setup.read(results["settings"], kind or Kind.stored_in(results))
        is_certificate = setup.kind is Kind.CERTIFICATES
        runs = [Run.from_row(row, setup.keys, is_certificate) for row in results["rows"]]
        return cls(
            schema,
            setup,
            runs,
            list(map(Failure.read, results.get("failures", ()))),
            [(runs[each.pop("row")], each) for each in map(dict, results.get("maps", ()))],
            frozenset().union(*results.get("task_settings", ())),
            results.get("worker_environments") or [results["environment"]],
        )

    @property
    def axes(self) -> list[str]:
        """The keys that tell the runs apart, with the attack and its budget last."""
        last = ["attack", "eps"] if self.runs and self.setup.kind is not Kind.AUDIT else []
        return [key for key in self.setup.keys if key not in last and self._varies(key)] + last

    @property
    def map_axes(self) -> list[str]:
        """Those that say what a map shows, and not which inputs were drawn for it."""
        return [key for key in self.axes if key not in ("seed", "samples", "feasible_for")]

    def _varies(self, key: str) -> bool:
        """An option that only some attacks have must differ among those."""
        takers = {run.attack for run in self.runs if run.point.get(key)}
        runs = (run for run in self.runs if key not in ATTACK_OPTIONS or run.attack in takers)
        return len(grouped(runs, [key])) > 1
