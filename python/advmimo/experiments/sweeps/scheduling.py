"""A study's jobs: each model once, then the runs that need it, keeping all that finishes."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from advmimo.errors import AdvmimoError, InputError
from advmimo.experiments.planning import own_factories
from advmimo.experiments.results import save_results
from advmimo.experiments.specification import ModelRun
from advmimo.experiments.sweeps.crossings import check_comparable, without_misfits
from advmimo.experiments.sweeps.folder import needs_training, set_aside, stored_result
from advmimo.experiments.sweeps.jobs import AttackJob, TrainingJob, WithSameCode
from advmimo.experiments.sweeps.point import Point
from advmimo.experiments.sweeps.record import SweptRun
from advmimo.experiments.sweeps.sources import Sources
from advmimo.experiments.sweeps.study import Study
from advmimo.io.checkpoints import load_checkpoint
from advmimo.io.files import SUFFIX, fingerprint, write_atomically
from advmimo.results.rows import Row
from advmimo.runtime.interrupts import uninterrupted
from advmimo.runtime.progress import Progress
from advmimo.runtime.workers import Job, Workers
from advmimo.settings import attacker_names
from advmimo.tasks import task_class

OnFailure = Callable[[Row], None]
"""Called once for each error, with the coordinates of the first run that had it."""


@dataclass(eq=False)
class _Model:
    key: str
    point: Point
    file: Path | None
    """Where it is kept, if the sweep trains it."""
    groups: dict[str, list[SweptRun]] = field(default_factory=dict)
    """Runs that differ in their budgets alone."""

    @property
    def runs(self) -> list[SweptRun]:
        return [run for runs in self.groups.values() for run in runs]


class _Work(NamedTuple):
    model: _Model
    runs: Sequence[SweptRun] = ()
    """Empty for training."""


class Schedule:
    def __init__(
        self, study: Study, out: Path, where: ModelRun, on_cluster: bool, tell: OnFailure | None
    ) -> None:
        """`where` has the device and the backend."""
        self._out, self._where, self._on_cluster = out.absolute(), where, on_cluster
        self.sources, self._on_failure = Sources(study), tell
        self.columns = list(dict.fromkeys([*study.keys, "attack", "eps", "seed"]))
        self.is_private = any(map(self.sources.is_private, study.points))
        of_attacker = attacker_names(task_class(study.task).settings_type)
        points = without_misfits(study.points, self.sources, of_attacker)
        check_comparable(points, self.sources)
        # A map shows where users are.
        points = points if self.is_private else _with_a_map(points)
        self.runs = [SweptRun(point) for point in points]
        self._told: set[str | None] = set()
        self._models: dict[str, _Model] = {}
        for run in self.runs:
            try:
                self._place(run)
            except (AdvmimoError, OSError) as error:
                self._fail([run], error)
        self._waiting: deque[_Work] = deque()
        self.jobs = 0
        for model in self._models.values():
            self._plan(model)

    def run(self, workers: Workers, progress: Progress) -> None:
        done = 0
        progress("Models and attacks", done, self.jobs)
        for finished in workers.drain(self._waiting, self._job):
            model, runs = finished.tag
            done += 1
            if finished.error is None and runs:
                with uninterrupted():
                    for run, result in zip(runs, finished.value, strict=True):
                        self._keep(run, result)
            elif finished.error is None:
                if finished.value is not None:
                    assert model.file is not None
                    write_atomically(model.file, finished.value)
                self._waiting += self._attacks(model)
            elif not runs:
                done += len(model.groups)
                self._fail(model.runs, finished.error)
            elif len(runs) > 1:
                # One by one, so that a budget that fails costs no other.
                self._waiting += [_Work(model, [run]) for run in runs]
                self.jobs += len(runs)
            else:
                self._fail(runs, finished.error)
            progress("Models and attacks", done, self.jobs)

    def _place(self, run: SweptRun) -> None:
        point, sources = run.point, self.sources
        run.subject = subject = sources.subject(point)
        key, group = sources.model_key(point), sources.run_key(point)
        sources.check_run(point)
        # Read now, so that a file which changes later is not kept under this key.
        sources.packed(subject.task)
        if key not in self._models:
            sources.packed(sources.training_task(point))
            trained = sources.is_trained(point)
            file = self._out / "models" / f"{key}{SUFFIX}" if trained else None
            self._models[key] = _Model(key, point, file)
        model = self._models[key]
        run.checkpoint = model.file.relative_to(self._out).as_posix() if model.file else None
        model.groups.setdefault(group, []).append(run)

    def _plan(self, model: _Model) -> None:
        folder = self._out / "runs" / model.key
        where = {"device": self._where.device.partition(":")[0], "backend": self._where.backend}
        for key, runs in model.groups.items():
            together = runs if runs[0].point.shares_work_between_budgets else []
            others = sorted(str(run.point.eps) for run in together)
            for run in runs:
                name = fingerprint({"run": key, "eps": run.point.eps, "with": others} | where)
                run.file = folder / f"{name}.json"
                try:
                    run.result = stored_result(run)
                except (AdvmimoError, OSError) as error:
                    self._fail([run], error)
        attacks, is_private = self._attacks(model), "dp" in model.point.model.defenses.names
        try:
            untrained = bool(attacks) and needs_training(model.file, is_private)
        except (AdvmimoError, OSError) as error:
            left = [run for work in attacks for run in work.runs if run.result is None]
            self._fail(left, error)
            return
        if untrained:
            # A private model never comes out the same twice, so its runs go with it.
            set_aside(folder)
            for run in model.runs:
                run.result = run.error = None
            self._waiting.append(_Work(model))
            self.jobs += 1 + len(model.groups)
        else:
            self._waiting += attacks
            self.jobs += len(attacks)

    def _attacks(self, model: _Model) -> list[_Work]:
        work = []
        for runs in model.groups.values():
            sound = [run for run in runs if run.error is None]
            if left := [run for run in sound if run.result is None]:
                whole = runs[0].point.shares_work_between_budgets
                work.append(_Work(model, sound if whole else left))
        return work

    def _job(self, work: _Work) -> Job:
        job = self._attack_job(work) if work.runs else self._training_job(work.model)
        return WithSameCode(job, self.sources.code(work.model.point), self._on_cluster)

    def _training_job(self, model: _Model) -> Job:
        point, out = model.point, None if self._on_cluster else model.file
        _, base, info = self.sources.subject(point)
        task = self.sources.packed(self.sources.training_task(point))
        return TrainingJob(model.key, task, base, info, point.model, self._where.device, out)

    def _attack_job(self, work: _Work) -> Job:
        points = [run.point for run in work.runs]
        task, network, info = self.sources.subject(points[0])
        if work.model.file is not None:
            spec = work.model.point.model
            known = own_factories(task, "dp" in spec.defenses.names)
            checkpoint = load_checkpoint(work.model.file, spec.start.model_class, known=known)
            network, info = checkpoint.model, checkpoint.info
        network = task.model_source.shipped(None) if network is None else network
        assert network is not None
        others = self.sources.other_models(points[0])
        return AttackJob(points, self.sources.packed(task), network, info, others, self._where)

    def _keep(self, run: SweptRun, result: Row) -> None:
        assert run.file is not None
        try:
            save_results(run.file, result)
            run.result = result
        except ValueError:
            self._fail([run], InputError("its figures hold NaN or infinity"))

    def _fail(self, runs: Sequence[SweptRun], error: Exception) -> None:
        expected = isinstance(error, AdvmimoError | OSError)
        for run in runs:
            run.result, run.error = None, str(error) if expected else repr(error)
        if self._on_failure is not None and runs[0].error not in self._told:
            self._on_failure(runs[0].failure(self.columns))
        self._told.add(runs[0].error)


def _with_a_map(points: Sequence[Point]) -> list[Point]:
    """Unasked, the first model's last run has one."""
    points, first = list(points), points[0]
    if all(point.map is None for point in points):
        same = (first.settings, first.model)
        last = max(i for i, each in enumerate(points) if (each.settings, each.model) == same)
        points[last] = replace(points[last], map=True)
    return points
