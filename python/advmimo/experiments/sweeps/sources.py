"""A study's files: where they are, and keys that change when their content does."""

import functools
import os
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from advmimo.errors import InputError, match_choice
from advmimo.experiments.attack_run import check_run
from advmimo.experiments.digests import OwnCode, library_digest, own_code, value_digest
from advmimo.experiments.subjects import TaskAndModel, named_model, open_subject
from advmimo.experiments.sweeps.point import Point
from advmimo.experiments.sweeps.probes import sampling_digest, training_digest
from advmimo.experiments.sweeps.study import Study
from advmimo.experiments.withholding import any_private, path_settings
from advmimo.io.files import file_digest, fingerprint
from advmimo.io.sources import is_bare_name, parse_source
from advmimo.models.noise import Smoothed
from advmimo.results.rows import Row
from advmimo.runtime.importing import import_named
from advmimo.runtime.workers import pack
from advmimo.settings import attacker_names, names_with, path_names, stored_names
from advmimo.tasks import task_class
from advmimo.tasks.protocol import Task
from advmimo.tasks.registry import with_settings

T = TypeVar("T")
_MOST_DIGESTED_BYTES = 2**30


class Sources:
    """Reads each file once, when its key is taken, however many runs need it."""

    def __init__(self, study: Study) -> None:
        declared = task_class(study.task).settings_type
        self._study, self._built_in = study, path_names(declared)
        self._columns = names_with(declared, "column")
        self._digest, self._any_private = functools.cache(_digest), functools.cache(any_private)
        self._known: dict[str, Any] = {}
        self._this_sweep = uuid.uuid4().bytes  # pickle ignores what follows its end
        self.has_paths = False
        self.data_paths: set[str] = set()
        """Those that the study names, and those that its checkpoints do."""

    def subject(self, point: Point) -> TaskAndModel:
        settings = {key: self._placed(key, value) for key, value in point.settings.items()}
        self.code(point)
        files, model_class = self._paths(point.run.model), point.run.model_class
        subject = self._once(open_subject, self._study.task, settings, files, model_class)
        for sources in path_settings(subject.task, asdict(subject.task.settings)).values():
            self._note(sources)
        return subject

    def is_trained(self, point: Point) -> bool:
        """Whether the sweep makes the model."""
        task, model, _ = self.subject(point)
        return point.model.asks_for_training or (
            model is None and not self._once(_ships_a_model, task)
        )

    def is_private(self, point: Point) -> bool:
        """Whether any model of this run is."""
        files = [path for name in point.run.model_files for path in self._model_paths([str(name)])]
        # A file that cannot be read fails its own runs, and may be private for all we know.
        try:
            return point.model.defenses.privacy_eps is not None or self._any_private(tuple(files))
        except InputError:
            return True

    def code(self, point: Point) -> dict[str, OwnCode]:
        """The user's, by the names that the study gives, as it was before any of it ran."""
        names = [name for name in (self._study.task, *point.run.model_class) if ":" in name]
        return {name: self._once(code_named, name) for name in names}

    def training_task(self, point: Point) -> Task:
        """Without what only describes the test, such as its files and its attacker."""
        task = self.subject(point).task
        kept, own = stored_names(task.settings), {**point.model.own_records, **point.model.against}
        # A table's inputs leave out the columns that these name.
        kept += names_with(task.settings, "column")
        defaults = {f.name: f.default for f in fields(task.settings) if f.name not in kept}
        return with_settings(task, **defaults | {key: self._placed(key, own[key]) for key in own})

    def check_run(self, point: Point) -> None:
        subject, defenses = self.subject(point), point.model.defenses.names
        is_smoothed = "smoothing" in defenses or isinstance(subject.model, Smoothed)
        check_run(point.run, subject.task, is_smoothed)

    def check_training_budget(self, point: Point) -> None:
        if (eps := point.model.defenses.eps) is not None:
            self.training_task(point).threat_model.parse(str(eps))

    def other_models(self, point: Point) -> dict[str, nn.Module | None]:
        task, model_class = self.subject(point).task, point.run.model_class
        return {
            role: self._once(named_model, task, "model", self._model_paths(sources), model_class)
            for role, sources in point.run.other_models.items()
        }

    def packed(self, task: Task) -> bytes:
        """The same bytes for the same settings, so that a worker knows a task that it has."""
        # A cluster's worker outlives a sweep, and must not keep a task with the last one's data.
        return self._once(pack, task) + self._this_sweep

    def model_key(self, point: Point) -> str:
        spec, code = point.model, self.code(point)
        subject, task = self.subject(point), self.training_task(point)
        files = [self._digest(path) for path in self._paths(point.run.model)]
        # How foreign networks take their input is part of the model.
        tested = self._contents(subject.task) | dict.fromkeys(attacker_names(task.settings))
        settings = [self._contents(task), tested] if files else [self._contents(task)]
        scoring_only = dict.fromkeys(names_with(task.settings, "scoring"))
        bare = replace(spec, start=replace(spec.start, model=files), own_records={}, against={})
        facts: Row = {
            "advmimo": library_digest(),
            "task": self._study.task,
            "code": code,
            "spec": asdict(bare),
            "settings": [each | scoring_only for each in settings],
            # Its weights can lie in further files, as ONNX's do.
            "loaded": self._once(value_digest, subject.model),
        }
        if self._study.task in code:
            facts["made"] = self._once(
                training_digest, task, self.is_trained(point), spec.count, spec.defenses.attacks
            )
        return fingerprint(facts)

    def run_key(self, point: Point) -> str:
        """Of all but the model and the budget."""
        run, (task, model, _) = point.run, self.subject(point)
        spec = replace(run, model=(), model_class=(), eps=()).changes()
        spec |= {k: self._once(value_digest, v) for k, v in self.other_models(point).items()}
        facts: Row = {"command": run.command, "spec": spec, "of": self._contents(task)}
        if ":" in self._study.task:
            facts["made"] = self._once(sampling_digest, task, model, run.samples, run.seed)
        return fingerprint(facts)

    def _once(self, make: Callable[..., T], *arguments: Any) -> T:
        key = repr((make, list(map(_known_by, arguments))))
        if key not in self._known:
            self._known[key] = make(*arguments)
        made: T = self._known[key]
        return made

    def _contents(self, task: Task) -> Row:
        settings = asdict(task.settings)
        files = path_settings(task, settings)
        return settings | {name: list(map(self._content, paths)) for name, paths in files.items()}

    def _content(self, source: str) -> str:
        path, part = parse_source(source)
        return self._digest(str(path)) + f":{part}" * bool(part)

    def _note(self, sources: Sequence[str]) -> None:
        """In each form in which a message may name them."""
        for source in sources:
            path, _ = parse_source(source)
            self.data_paths |= {source, str(path), *[path.name] * bool(path.suffix)}

    def _placed(self, key: str, value: Any) -> Any:
        if key not in self._built_in or not value or value in self._built_in[key]:
            return value
        if key in self._columns and is_bare_name(value):
            return value
        name = match_choice(value, self._built_in[key])
        if name and not (self._study.folder / value).exists():
            return name
        paths = self._paths(value if isinstance(value, list) else [value])
        self._note(paths)
        # Before they are read, or rows appended meanwhile would be in the key and not in the run.
        with suppress(InputError, OSError):
            for path in paths:
                self._content(path)
        return paths if isinstance(value, list) else paths[0]

    def _paths(self, names: Sequence[str | Path]) -> list[str]:
        self.has_paths |= bool(names)
        return [str(self._path(name)) for name in names]

    def _path(self, name: str | Path) -> Path:
        # Absolute, since a file in the working folder could pass for a built-in name.
        return self._study.folder.absolute() / os.path.expanduser(name)  # noqa: PTH111

    def _model_paths(self, sources: Sequence[str]) -> list[str]:
        """As `_paths`, but the name of a shipped model stays as it is."""
        is_bare = len(sources) == 1 and not Path(sources[0]).suffix
        if is_bare and not self._path(sources[0]).is_file():
            return list(sources)
        return self._paths(sources)


def code_named(name: str) -> OwnCode:
    return own_code(import_named(name))


def _ships_a_model(task: Task) -> bool:
    return task.model_source.shipped(None) is not None


def _known_by(argument: Any) -> object:
    """A `repr` leaves out a model's weights, and may leave out a task's settings."""
    if isinstance(argument, nn.Module):
        return id(argument)
    if hasattr(argument, "settings_type"):
        return [getattr(argument.settings, each.name) for each in fields(argument.settings)]
    return argument


def _digest(name: str) -> str:
    """A folder or a file of data can take gigabytes, and is then known by sizes and times."""
    path = Path(name)
    if path.is_dir():
        files = sorted(each for each in path.rglob("*") if each.is_file())
        facts = {str(f.relative_to(path)): (f.stat().st_size, f.stat().st_mtime_ns) for f in files}
        return fingerprint({"name": path.resolve().name, "files": facts})
    if not path.is_file():
        raise InputError(f"{path}: no such file or folder")
    if (status := path.stat()).st_size > _MOST_DIGESTED_BYTES:
        size, time = status.st_size, status.st_mtime_ns
        return fingerprint({"name": path.name, "size": size, "time": time})
    return file_digest(path)
