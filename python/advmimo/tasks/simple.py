"""A base for a task of one network, so that a new problem takes three methods."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from advmimo.attacks.output_scale import SOFTENINGS, scaled_module
from advmimo.attacks.testbed import Aim, Findings
from advmimo.backends.logits import Logits
from advmimo.backends.scoring import as_scored
from advmimo.errors import InputError
from advmimo.models.widths import outputs_on
from advmimo.objectives import ChoiceCost, Objective, is_broken, takes_logits
from advmimo.results import metrics
from advmimo.results.metrics import Measurement, Measurements, Metric, plain
from advmimo.results.reporting import DEFAULT_REPORTING, Reporting
from advmimo.results.rows import Row
from advmimo.results.statistics import clustered_interval, fold_means, mean_interval
from advmimo.runtime.progress import Progress
from advmimo.runtime.seeding import stream
from advmimo.tasks.expectation import Expectation, parts_of, share_broken
from advmimo.tasks.protocol import ModelFiles, ModelSource, Sampling, Training
from advmimo.threats.threat import Threat
from advmimo.training import Recipe, Records
from advmimo.training.plan import squared_error

_CHOOSING_DRAWS = 32


@dataclass(frozen=True, kw_only=True)
class SimpleTask:
    """A `Task` from `draw`, `new_network` and `training_objective`; the rest can be overridden.

    A subclass's dataclass fields are its settings. The methods that it may override are the fields
    of `Training` and `ModelSource`, which describe them.
    """

    name: ClassVar[str]
    settings_type: ClassVar[type[Any]]
    default_eps: ClassVar[float] = 0.1
    reporting: ClassVar[Reporting] = DEFAULT_REPORTING
    training_attack_steps: ClassVar[int] = 5
    units_depend_on_data: ClassVar[bool] = False
    shipped_models: ClassVar[Sequence[str]] = ()
    output_limit: ClassVar[tuple[int, float] | None] = None
    worst_value: ClassVar[float | None] = None
    """The most that an objective with no threshold can be, for a smoothed model's certificate."""
    bounded_loss: ClassVar[Callable[..., Tensor] | None] = None
    """A method of `(bounds, targets)`, for certified training on an objective of one's own."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.settings_type = cls

    def draw(self, count: int, generator: torch.Generator) -> Records:
        """`count` inputs with their targets."""
        raise NotImplementedError

    def new_network(self, generator: torch.Generator, private: bool) -> nn.Module:
        raise InputError(f"the {self.name} task has no new_network; give --model or --model-class")

    def training_objective(self, targets: Tensor) -> Objective:
        """What every attack maximises, for rows with these targets."""
        raise NotImplementedError

    def row_metrics(self, outputs: Tensor, targets: Tensor) -> Mapping[Metric, Tensor]:
        """The metrics of its `reporting`, `[rows]` each. Results hold their means."""
        return {}

    def records(
        self, count: int | None, device: torch.device, progress: Progress
    ) -> tuple[Records, Row]:
        return self.draw(count or 10_000, stream(0, "training records")), {"source": self.name}

    def training_recipe(self, records: int, private: bool) -> Recipe:
        return Recipe(steps=1000, learning_rate=3e-3)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return squared_error(outputs, targets)

    def attacked_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.loss(outputs, targets)

    def augment(self, batch: Records, generator: torch.Generator) -> Records:
        return batch

    def deploy(self, network: nn.Module) -> nn.Module:
        return network

    undeploy = deploy

    def shipped_model(self, name: str | None) -> nn.Module | None:
        return None

    def assemble(self, files: ModelFiles) -> nn.Module:
        if len(files) != 1:
            raise InputError(f"the {self.name} task takes one model, not {len(files)}")
        if (rows := self._some_inputs()) is not None:
            outputs_on(files[0][1].model, rows)
        return files[0][1].model

    def _some_inputs(self) -> Tensor | None:
        """None if the test inputs come from elsewhere than `draw`."""
        is_drawn = type(self).test_set is SimpleTask.test_set
        return self.draw(2, stream(0, "test records")).inputs[:2] if is_drawn else None

    def _input_shape(self) -> Sequence[int] | None:
        return None if (rows := self._some_inputs()) is None else rows.shape[1:]

    def to_input_units(self, amount: float, unit: str, norm: str) -> float:
        if unit:
            raise InputError(f"unknown unit {unit!r}; the {self.name} task takes bare numbers")
        return amount

    def physical_eps(self, eps: float, norm: str) -> dict[str, float | None]:
        return {}

    @property
    def settings(self) -> Self:
        return self

    @property
    def training_setup(self) -> Training:
        return Training(
            records=self.records,
            recipe=self.training_recipe,
            new_network=self.new_network,
            objective=self.training_objective,
            attack_steps=self.training_attack_steps,
            loss=self.loss,
            attacked_loss=self.attacked_loss,
            bounded_loss=self.bounded_loss,
            augment=self.augment,
            deploy=self.deploy,
            undeploy=self.undeploy,
            input_shape=self._input_shape,
            output_limit=self.output_limit,
            units_depend_on_data=self.units_depend_on_data,
        )

    @property
    def model_source(self) -> ModelSource:
        return ModelSource(
            assemble=self.assemble, shipped=self.shipped_model, shipped_names=self.shipped_models
        )

    @property
    def threat_model(self) -> Threat:
        return Threat(unit=self)

    def fitted_to(self, model: nn.Module, given: Collection[str]) -> Self:
        return self

    def test_set(self, model: nn.Module, sampling: Sampling) -> "SimpleTestSet":
        generator = stream(sampling.seed, "test records")
        records = self.draw(sampling.samples or 500, generator).to(sampling.device)
        return SimpleTestSet(self, model, records)


def _means_over_draws(harm: Callable[[Tensor], Tensor], x: Tensor, findings: Findings) -> Tensor:
    """`[candidates, n]`. Not on the draws that they are scored on, or luck would choose."""

    def mean(threat: Threat, variable: Tensor) -> Tensor:
        generator = stream(0, "choosing draws")
        draws = (threat.drawn(x, generator) for _ in range(_CHOOSING_DRAWS))
        return torch.stack([harm(each.inputs(x, variable)).flatten() for each in draws]).mean(0)

    return torch.stack(list(map(mean, findings.threats, findings.variables)))


class SimpleTestSet:
    """Drawn records, on which one model is attacked with the task's one objective."""

    def __init__(self, task: SimpleTask, model: nn.Module, records: Records) -> None:
        self._task, self._model = task, model
        self.x, self._targets = records
        self._objective, self.threat = task.training_objective(records.targets), task.threat_model

    def aims(self, model: nn.Module) -> list[Aim]:
        return [Aim(model, self._objective)]

    def search_aims(self, model: nn.Module) -> list[Aim]:
        factors = SOFTENINGS if isinstance(self._objective, ChoiceCost) else ()
        softened = (scaled_module(model, factor, self.x.device) for factor in factors)
        return [Aim(each, self._objective) for each in (model, *softened)]

    @torch.no_grad()
    def measure(self, findings: Findings) -> tuple[Measurements, Tensor]:
        """Each row is scored by its worst candidate."""
        candidates = findings.candidates
        scored = as_scored(self._model, self._objective)
        if any(each.is_random for each in findings.threats):
            values = _means_over_draws(lambda x: self._objective(scored(x)), self.x, findings)
        else:
            values = torch.stack([self._objective(scored(x)).flatten() for x in candidates])
        rows = torch.arange(len(self.x), device=self.x.device)
        x_adv = torch.stack(list(candidates))[values.argmax(0), rows]
        found = self._scores(self._model, x_adv) | metrics.CLEAN.of_all(self.utility(self._model))
        return found | plain({metrics.SAMPLES: len(self.x)}), x_adv

    def utility(self, model: nn.Module) -> Measurements:
        return self._scores(model, self.x)

    def certified(self, evidence: Tensor) -> Measurements:
        if self._objective.threshold is None:
            if not isinstance(self._objective, ChoiceCost):
                # Which output is the largest says nothing of a regression's error.
                return {}
            evidence = (evidence.sum(-1) == 1).reshape(len(evidence), -1).all(1)
        return plain({metrics.CERTIFIED: float(evidence.double().mean())})

    def expectation(self, model: nn.Module) -> Expectation:
        aims, worst, objective = self.aims(model), self._task.worst_value, self._objective
        if worst is None and isinstance(objective, ChoiceCost):
            outputs = outputs_on(model, self.x)
            costs = objective.data_for(outputs.shape, outputs)
            worst = float(costs.amax(-1).reshape(len(costs), -1).sum(1).max())
        if objective.threshold is not None or worst is None:
            return share_broken(aims, self.threat, self.x)
        return Expectation(metrics.VALUE, parts_of(aims[0], self.threat), worst, False, self.x)

    def export(self, x_adv: Tensor) -> dict[str, Tensor]:
        return {}

    @torch.no_grad()
    def _scores(self, model: nn.Module, x: Tensor) -> Measurements:
        outputs, threshold = model(x), self._objective.threshold
        value = self._objective(Logits(model)(x) if takes_logits(self._objective) else outputs)
        found = plain({metrics.VALUE: float(value.double().mean())})
        if threshold is not None:
            found |= plain({metrics.BROKEN: float(is_broken(value, threshold).double().mean())})
        for metric, values in self._task.row_metrics(outputs, self._targets).items():
            if not (isinstance(metric, Metric) and getattr(values, "shape", None) == (len(x),)):
                raise InputError(
                    f"row_metrics must map each Metric to a tensor of shape [{len(x)}], "
                    f"but does not for {getattr(metric, 'key', metric)!r}"
                )
            # Of booleans, or of the same as numbers.
            is_share = ((values == 0) | (values == 1)).all()
            interval = clustered_interval(values[None]) if is_share else mean_interval(values)
            mean = float(values.double().mean())
            found[metric] = Measurement(mean, interval, by_fold=fold_means(values))
        return found
