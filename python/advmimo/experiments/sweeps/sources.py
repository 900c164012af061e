"""A study's files: where they are, and keys that change when their content does."""

import functools
import hashlib
import inspect
import os
import sysconfig
from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from torch import nn

from advmimo.errors import InputError
from advmimo.experiments.naming import Subject, named_model, open_subject
from advmimo.experiments.sweeps.point import Point
from advmimo.experiments.sweeps.study import Study
from advmimo.importing import import_named
from advmimo.io.files import fingerprint
from advmimo.protocols import Row, Task
from advmimo.settings import stored_names
from advmimo.tasks import task_class
from advmimo.version import __version__
from advmimo.workers import pack

# They change how a model is scored, and not its weights.
_SCORING_ONLY = {"speed_mph": None}


class Sources:
    """Reads each file once, when its key is taken, however many runs need it."""

    def __init__(self, study: Study) -> None:
        self._study, self._kind = study, task_class(study.task)
        self._built_in = {
            each.name: each.metadata["names"]
            for each in fields(self._kind)
            if each.metadata.get("path")
        }
        self._digest, self._source_files = functools.cache(_digest), functools.cache(_source_files)
        self._others: dict[str, nn.Module | None] = {}
        self.has_paths = False
        self._subjects: dict[str, Subject] = {}
        self._packed: dict[str, bytes] = {}

    def subject(self, point: Point) -> Subject:
        settings = {key: self._placed(key, value) for key, value in point.settings.items()}
        files, model_class = self._paths(point.model.model), point.model.model_class
        key = repr((settings, files, model_class))
        if key not in self._subjects:
            self._subjects[key] = open_subject(self._study.task, settings, files, model_class)
        return self._subjects[key]

    def training_task(self, point: Point) -> Task:
        """Without what only describes the test, such as the power task's `data`."""
        task = self.subject(point).task
        kept = stored_names(task)
        changes = {each.name: each.default for each in fields(task) if each.name not in kept}
        if point.model.training_data:
            if "data" not in changes:
                raise InputError(f"the {task.name} task has no use for training_data; give data")
            changes["data"] = self._paths(point.model.training_data)
        return replace(task, **changes)

    def other_model(self, point: Point, sources: Sequence[str] | None) -> nn.Module | None:
        task, model_class = self.subject(point).task, point.model.model_class
        key = repr((task, sources, model_class))
        if key not in self._others:
            self._others[key] = named_model(task, "model", self._model_paths(sources), model_class)
        return self._others[key]

    def packed(self, task: Task) -> bytes:
        """The same bytes for the same settings, so that a worker knows a task that it has."""
        if repr(task) not in self._packed:
            self._packed[repr(task)] = pack(task)
        return self._packed[repr(task)]

    def model_key(self, point: Point) -> str:
        spec, task = point.model, self.training_task(point)
        files = [self._digest(path) for path in self._paths(spec.model)]
        named = [name for name in (self._study.task, spec.model_class or "") if ":" in name]
        # How foreign networks take their input is part of the model.
        tasks = [task, self.subject(point).task] if files else [task]
        return fingerprint(
            {
                "advmimo": __version__,
                "task": self._study.task,
                "code": [list(map(self._digest, self._source_files(name))) for name in named],
                "spec": asdict(spec) | {"model": files, "training_data": None},
                "settings": [self._contents(each) | _SCORING_ONLY for each in tasks],
            }
        )

    def run_key(self, point: Point) -> str:
        """Of all but the model and the budget."""
        spec = asdict(point.attack)
        for name in ("surrogate", "feasible_for"):
            paths = self._model_paths(spec[name])
            spec[name] = [self._digest(path) if Path(path).suffix else path for path in paths]
        return fingerprint({"spec": spec, "of": self._contents(self.subject(point).task)})

    def _contents(self, task: Task) -> Row:
        settings = asdict(task)
        for name, built_in in self._built_in.items():
            value = settings[name]
            if value and value not in built_in:
                settings[name] = list(map(self._digest, value if type(value) is list else [value]))
        return settings

    def _placed(self, key: str, value: Any) -> Any:
        if key not in self._built_in or not value or value in self._built_in[key]:
            return value
        return self._paths(value) if isinstance(value, list) else self._paths([value])[0]

    def _paths(self, names: Sequence[str] | None) -> list[str]:
        self.has_paths |= bool(names)
        # Absolute, since a file in the working folder could pass for a built-in name.
        folder = self._study.folder.absolute()
        return [str(folder / os.path.expanduser(name)) for name in names or ()]  # noqa: PTH111

    def _model_paths(self, sources: Sequence[str] | None) -> list[str]:
        if sources and len(sources) == 1 and not Path(sources[0]).suffix:
            return list(sources)
        return self._paths(sources)


def _source_files(name: str) -> list[str]:
    """Of the module of `package.module:name`, and of all the user's own that it reaches."""
    libraries = [sysconfig.get_path(each) for each in ("stdlib", "purelib", "platlib")]
    first = inspect.getmodule(import_named(name))
    files: set[str] = set()
    waiting = [first]
    while waiting:
        module = waiting.pop()
        file = getattr(module, "__file__", None)
        if (
            module is None
            or not file
            or file in files
            or module.__name__.split(".")[0] == "advmimo"
        ):
            continue
        if module is first or not any(map(Path(file).is_relative_to, libraries)):
            files.add(file)
            waiting += map(inspect.getmodule, vars(module).values())
    return sorted(files)


def _digest(name: str) -> str:
    """A folder of rays can take gigabytes, so it is known by its files' sizes and times."""
    path = Path(name)
    if path.is_dir():
        files = sorted(each for each in path.rglob("*") if each.is_file())
        facts = {str(f.relative_to(path)): (f.stat().st_size, f.stat().st_mtime) for f in files}
        return fingerprint({"name": path.resolve().name, "files": facts})
    if not path.is_file():
        raise InputError(f"{path}: no such file or folder")
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
