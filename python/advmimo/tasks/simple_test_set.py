"""Scoring the records that a `SimpleTask` draws."""

from collections.abc import Callable, Mapping
from typing import Protocol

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
from advmimo.results.statistics import clustered_interval, fold_means, mean_interval
from advmimo.runtime.seeding import stream
from advmimo.tasks.expectation import Expectation, parts_of, share_broken
from advmimo.threats.threat import Threat
from advmimo.training import Records

_CHOOSING_DRAWS = 32


class _Scoring(Protocol):
    """What it takes from its task."""

    @property
    def threat_model(self) -> Threat: ...
    @property
    def worst_value(self) -> float | None: ...
    def training_objective(self, targets: Tensor) -> Objective: ...
    def row_metrics(self, outputs: Tensor, targets: Tensor) -> Mapping[Metric, Tensor]: ...


def _means_over_draws(harm: Callable[[Tensor], Tensor], x: Tensor, findings: Findings) -> Tensor:
    """`[candidates, n]`. Not on the draws that they are scored on, or luck would choose."""

    def mean(threat: Threat, variable: Tensor) -> Tensor:
        generator = stream(0, "choosing draws")
        draws = (threat.drawn(x, generator) for _ in range(_CHOOSING_DRAWS))
        return torch.stack([harm(each.inputs(x, variable)).flatten() for each in draws]).mean(0)

    return torch.stack(list(map(mean, findings.threats, findings.variables)))


class SimpleTestSet:
    """Drawn records, on which one model is attacked with the task's one objective."""

    def __init__(self, task: _Scoring, model: nn.Module, records: Records) -> None:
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
