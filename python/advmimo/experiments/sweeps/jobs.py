"""What a worker does for a sweep. Everything comes in its arguments, and goes in its result."""

import functools
import os
import pickle
import platform
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from torch import nn

from advmimo.errors import BackendError
from advmimo.experiments.attack_run import attack_model, budgets_of
from advmimo.experiments.certify_run import certify_model
from advmimo.experiments.defense_run import train_defended
from advmimo.experiments.digests import OwnCode, source_digest
from advmimo.experiments.evaluation import Evaluation
from advmimo.experiments.planning import TrainingRun
from advmimo.experiments.results import as_results
from advmimo.experiments.specification import CertifyRun, ModelRun
from advmimo.experiments.subjects import TaskAndModel
from advmimo.experiments.sweeps.point import ModelSpec, Point
from advmimo.experiments.sweeps.sources import code_named
from advmimo.io.files import SUFFIX, write_atomically
from advmimo.results import metrics
from advmimo.results.rows import Row
from advmimo.runtime.cache import cached_file
from advmimo.runtime.devices import resolve_device
from advmimo.runtime.progress import silent
from advmimo.runtime.workers import Job, UnfitWorkerError, one_thread
from advmimo.tasks.protocol import Task

LIMITED = ("norm", "attacker_variable")
"""The settings of an evaluation that say what its budget limits."""
# A process imports a module once, so what counts is what its first job found.
_imported_source, _imported_code = functools.cache(source_digest), functools.cache(code_named)


@functools.lru_cache(maxsize=2)
def unpack_task(packed: bytes) -> Task:
    """Kept for the next job, with the inputs and targets that it has worked out."""
    task: Task = pickle.loads(packed)
    return task


@dataclass(frozen=True)
class WithSameCode:
    """A worker imports the user's code for itself, and may find other code than the sweep has."""

    job: Job
    code: Mapping[str, OwnCode]
    on_cluster: bool
    sender: tuple[str, int] = field(default_factory=lambda: _this_process())

    def __call__(self) -> object:
        if self.sender != _this_process():
            for name, code in self.code.items():
                self._check(name, code)
        return self.job()

    def _check(self, name: str, code: OwnCode) -> None:
        # What a script or a notebook defines travels with the job.
        for module in code.sources.keys() - {"__main__"}:
            if _imported_source(module) not in (None, code.sources[module]):
                if self.on_cluster:
                    raise BackendError(f"a worker has another {module}; update and restart it")
                raise UnfitWorkerError(f"{module} was edited after the sweep began")
        imported = not self.on_cluster and not name.startswith("__main__:")
        if imported and _imported_code(name).loaded != code.loaded:
            raise UnfitWorkerError(f"a new import of {name} differs from the one in memory")


def _this_process() -> tuple[str, int]:
    return platform.node(), os.getpid()


@dataclass(frozen=True)
class TrainingJob:
    key: str
    task: bytes
    base: nn.Module | None
    base_info: Row
    spec: ModelSpec
    device: str
    out: Path | None
    """Where the checkpoint belongs, if the worker sees that disk."""

    def __call__(self) -> bytes | None:
        """Without `out`, the checkpoint's file, which is made in the worker's own cache."""
        if self.out is not None:
            self._train(self.out, overwrite=False)
            return None
        with cached_file(f"sweep-{self.key}{SUFFIX}") as out:
            self._train(out, overwrite=True)
            content = out.read_bytes()
            out.unlink()
        return content

    def _train(self, out: Path, overwrite: bool) -> None:
        spec = self.spec
        with one_thread():
            task, count = unpack_task(self.task), spec.count
            is_default = not (spec.asks_for_training or spec.seed)
            if is_default and (file := task.model_source.pretrained()) is not None:
                write_atomically(out, file.read_bytes())
                return
            if spec.share is not None:
                records, _ = task.training_setup.records(None, resolve_device(self.device), silent)
                count = max(round(spec.share * len(records.inputs)), 1)
            recipe, fine_tune = spec.recipe.changes(), spec.start.fine_tune
            run = TrainingRun(samples=count, recipe=recipe, seed=spec.seed, device=self.device)
            run = replace(run, **spec.start.architecture)
            base = TaskAndModel(task, self.base, self.base_info)
            train_defended(base, run, spec.defenses, out, fine_tune=fine_tune, overwrite=overwrite)


@dataclass(frozen=True)
class AttackJob:
    """`points` differ in their budgets alone."""

    points: Sequence[Point]
    task: bytes
    model: nn.Module
    info: Row
    others: Mapping[str, nn.Module | None]
    """The models that its points' `other_models` name."""
    where: ModelRun
    """The device and the backend."""

    def __call__(self) -> list[Row]:
        """Results of one row, for each point."""
        with one_thread():
            began, task = time.monotonic(), unpack_task(self.task)
            budgets = [budgets_of(point.run, task)[0] for point in self.points]
            evaluation = self._evaluate(task, budgets)
            index = {run.eps: place for place, run in enumerate(evaluation.runs)}
            places = [index[eps] for eps in budgets]
            facts = self._facts((time.monotonic() - began) / len(budgets))
            results = []
            settings = {key: value for key, value in evaluation.settings.items() if key in LIMITED}
            settings["device"] = self.where.device
            for point, place in zip(self.points, places, strict=True):
                row = evaluation.runs[place].as_row() | {"attack": point.value("attack")} | facts
                more = {"map": evaluation.map_of(place)} if point.map else {}
                results.append(as_results(settings, [row], None, **more))
            return results

    def _evaluate(self, task: Task, budgets: list[float]) -> Evaluation:
        # As typed, since a number alone does not say that it is relative to each row.
        typed = dict(zip(budgets, (point.run.eps[0] for point in self.points), strict=True))
        run = replace(self.points[0].run, eps=list(typed.values()), **self.where.changes())
        mapped = {eps for eps, point in zip(budgets, self.points, strict=True) if point.map}
        if isinstance(run, CertifyRun):
            return certify_model(run, task, self.model, bool(mapped))
        return attack_model(
            run, task, self.model, keep_inputs=bool(mapped), survey_at=mapped, **self.others
        )

    def _facts(self, seconds: float) -> Row:
        account = self.info.get("privacy") or {}
        facts = {
            metrics.TRAINING_RECORDS: self.info.get("data", {}).get("records"),
            metrics.PRIVACY_EPS_SPENT: account.get("epsilon"),
            metrics.PRIVACY_DELTA_SPENT: account.get("delta"),
            metrics.SECONDS: seconds,
        }
        return metrics.flattened(metrics.plain(facts))
