"""What a sweep records of its runs: a row for each, with what it was and where it came from."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from advmimo.experiments.results import as_results
from advmimo.experiments.specification import SETTING_PREFIX
from advmimo.experiments.subjects import TaskAndModel, recorded_settings
from advmimo.experiments.sweeps.jobs import LIMITED
from advmimo.experiments.sweeps.point import KEYS, Point, study_key
from advmimo.experiments.sweeps.study import training_keys
from advmimo.experiments.withholding import WITHHELD, path_settings, without_paths
from advmimo.results.rows import Row
from advmimo.results.stored import defense_names
from advmimo.settings import applicable
from advmimo.tasks.protocol import Task


@dataclass(eq=False)
class SweptRun:
    point: Point
    subject: TaskAndModel | None = None
    checkpoint: str | None = None
    """Within the sweep's folder, if the sweep trains the model."""
    file: Path | None = None
    result: Row | None = None
    error: str | None = None

    def coordinates(self, keys: Sequence[str]) -> Row:
        """As the study has them; what it leaves open is as the task or the model's file has it."""
        row = {key: self.point.value(key) for key in keys}
        if self.subject is not None:
            own = applicable(self.subject.task.settings_type, recorded_settings(self.subject))
            actual = {study_key(k): v for k, v in own.items()}
            actual["defense"] = defense_names(self.subject.info) or None
            actual["privacy_eps"] = (self.subject.info.get("privacy") or {}).get("epsilon")
            row |= {key: actual.get(key) for key, value in row.items() if value is None}
        if "norm" in row and self.result is not None:
            row["norm"] = self.result["settings"].get("norm", "linf")
        return {k: " + ".join(v) if isinstance(v, list) else v for k, v in row.items()}

    def failure(self, keys: Sequence[str]) -> Row:
        return self.coordinates(keys) | {"error": self.error}


def results_of(runs: Sequence[SweptRun], settings: Row) -> Row:
    keys = settings["keys"]
    # A threat may bring a norm of its own, and budgets in two norms are not comparable.
    own = [run.result["settings"] for run in runs if run.result]
    limited = {key: {each.get(key) for each in own} for key in LIMITED}
    if "norm" not in keys and len(limited["norm"]) > 1:
        keys = [*keys, "norm"]
    shared = {key: values.pop() for key, values in limited.items() if len(values) == 1}
    settings = {key: value for key, value in shared.items() if value} | settings
    # A task's setting may have the name of something that a row reports.
    reported = {key for run in runs if run.result for key in run.result["rows"][0]}
    reported = (reported | {"checkpoint", "worker_environment"}) - KEYS.keys()
    columns = {key: SETTING_PREFIX + key if key in reported else key for key in keys}

    def placed(row: Row) -> Row:
        return {columns.get(key, key): value for key, value in row.items()}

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
            "task_settings": _place_in(tasks, recorded_settings(run.subject)),
            "worker_environment": _place_in(environments, run.result["environment"]),
        }
        rows.append(placed(run.coordinates(keys)) | run.result["rows"][0] | origin)
    failures = [placed(run.failure(keys)) for run in runs if run.error is not None]
    more = {"maps": maps, "task_settings": tasks, "worker_environments": environments}
    settings = settings | {"keys": list(columns.values())}
    return as_results(settings, rows, settings["task"], failures=failures, **more)


def withheld(results: Row, task: type[Task], paths: Collection[str]) -> Row:
    """Without the data's `paths`. Each is numbered as it comes, so that rows can be told apart."""
    seen: dict[str, list[Any]] = {}
    columns = (key for key in results["settings"]["keys"] if key not in KEYS)
    settings = {key.removeprefix(SETTING_PREFIX): key for key in columns}

    def numbered(row: Row) -> Row:
        paths = path_settings(task, {name: row[key] for name, key in settings.items()})
        keys = [settings[name] for name in paths] + list(filter(row.get, training_keys(task)))
        places = {key: _place_in(seen.setdefault(key, []), row[key]) for key in keys}
        return row | {key: f"({key} {place + 1})" for key, place in places.items()}

    def failure(row: Row) -> Row:
        error = row["error"]
        for path in sorted(paths, key=len, reverse=True):
            error = error.replace(path, WITHHELD)
        return numbered(row) | {"error": error}

    return results | {
        "settings": results["settings"] | {"study": ""},
        "rows": list(map(numbered, results["rows"])),
        "failures": list(map(failure, results["failures"])),
        "task_settings": [without_paths(task, each) for each in results["task_settings"]],
    }


def _place_in(seen: list[Any], value: Any) -> int:
    if value not in seen:
        seen.append(value)
    return seen.index(value)
