"""What a sweep records of its runs: a row for each, with what it was and where it came from."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from advmimo.experiments.naming import Subject
from advmimo.experiments.results import as_results
from advmimo.experiments.sweeps.point import Point
from advmimo.protocols import Row


@dataclass(eq=False)
class Run:
    point: Point
    subject: Subject | None = None
    checkpoint: str | None = None
    """Within the sweep's folder, if the sweep trains the model."""
    file: Path | None = None
    result: Row | None = None
    error: str | None = None

    def coordinates(self, keys: Sequence[str]) -> Row:
        """As the study has them; what it leaves open is as the task or the model's file has it."""
        row = {key: self.point.value(key) for key in keys}
        if self.subject is not None:
            actual = _settings_of(self.subject) | _defenses_of(self.subject.info)
            row |= {key: actual.get(key) for key, value in row.items() if value is None}
        return {k: " + ".join(v) if isinstance(v, list) else v for k, v in row.items()}

    def failure(self, keys: Sequence[str]) -> Row:
        return self.coordinates(keys) | {"error": self.error}


def results_of(runs: Sequence[Run], settings: Row) -> Row:
    rows: list[Row] = []
    maps = []
    environments: list[Row] = []
    tasks: list[Row] = []
    for run in runs:
        if run.result is None or run.subject is None:
            continue
        if run.point.map and run.result["map"]:
            maps.append({"row": len(rows)} | run.result["map"])
        origin = {
            "checkpoint": run.checkpoint,
            "task_settings": _place_in(tasks, _settings_of(run.subject)),
            "worker_environment": _place_in(environments, run.result["environment"]),
        }
        rows.append(run.coordinates(settings["keys"]) | run.result["rows"][0] | origin)
    failures = [run.failure(settings["keys"]) for run in runs if run.error is not None]
    more = {"maps": maps, "task_settings": tasks, "worker_environments": environments}
    return as_results(settings, rows, failures=failures, **more)


def _settings_of(subject: Subject) -> Row:
    settings = asdict(subject.task)
    if subject.model is not None and "arch" not in subject.info.get("settings", {}):
        settings.pop("arch", None)  # It picks a shipped model, and says nothing of a foreign file.
    return settings


def _defenses_of(info: Row) -> Row:
    names = [defense.partition("(")[0] for defense in info.get("defenses", ())]
    return {"defense": names or None, "privacy_eps": (info.get("privacy") or {}).get("epsilon")}


def _place_in(seen: list[Any], value: Any) -> int:
    if value not in seen:
        seen.append(value)
    return seen.index(value)
