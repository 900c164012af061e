"""The test rows of a user's data, and a model's scores on them beside noise and no attack."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from advmimo.attacks.testbed import Aim, Findings
from advmimo.io.sources import is_bare_name, parse_source
from advmimo.live import value_of
from advmimo.results.metrics import CLEAN, SAMPLES, Measurement, Measurements, Metric
from advmimo.results.statistics import (
    clustered_interval,
    fold_means,
    grouped_interval,
    mean_interval,
)
from advmimo.runtime.seeding import stream
from advmimo.tasks.protocol import Sampling
from advmimo.tasks.supervised import measures
from advmimo.tasks.supervised.dataset import Dataset
from advmimo.tasks.supervised.groups import Groups
from advmimo.tasks.supervised.held_out import rows_to_test
from advmimo.tasks.supervised.levels import warn_of_coordinates
from advmimo.tasks.supervised.outputs import outputs_of
from advmimo.tasks.supervised.sides import Sides
from advmimo.tasks.supervised.threats import check_applies, with_noise
from advmimo.threats.threat import Threat


class RowValues(NamedTuple):
    """A metric is `shown` of the mean of `values` `[n]`."""

    values: Tensor
    shown: Callable[[float], float | None] | None = None


class ArrayTestSet:
    """A subclass gives the one aim, and each row's scores."""

    def __init__(self, data: Dataset, model: nn.Module, threat: Threat, how: Sampling) -> None:
        warn_of_coordinates(data)
        self.data, self.model, self._seed = data, model, how.seed
        self.rows = rows_to_test(data, model, how.samples, how.seed, data.settings.take == "first")
        self.x, self.targets = data.inputs(self.rows).to(how.device), data.targets(self.rows)
        self.fixed = data.fixed_inputs(self.rows)
        self.threat = replace(threat, fixed_inputs=self.fixed)
        check_applies(self.threat, self.x, data.settings.threat)
        by = data.settings.by
        self._groups = None if by is None else self.groups(by)
        self.withholds = how.withholds
        if how.withholds and self._groups is not None:
            self._groups.check_none_stands_out()

    def aims(self, model: nn.Module) -> list[Aim]:
        raise NotImplementedError

    def scores(self, model: nn.Module, x: Tensor) -> Mapping[Metric, RowValues]:
        raise NotImplementedError

    def groups(self, by: str) -> Groups:
        column = self.data.column(by)
        return Groups.of(np.ravel(column.take(self.rows.numpy())), column.name)

    def search_aims(self, model: nn.Module) -> list[Aim]:
        return self.aims(model)

    def measure(self, findings: Findings) -> tuple[Measurements, Tensor]:
        (x_adv,) = findings.candidates
        noisy = with_noise(self.x, findings.threat, stream(self._seed, "noise control"))
        found = self._measured(self.model, x_adv) | self._unattacked
        return found | measures.NOISE.of_all(self._measured(self.model, noisy)), x_adv

    def utility(self, model: nn.Module) -> Measurements:
        return self._measured(model, self.x)

    def certified(self, evidence: Tensor) -> Measurements:
        return {}

    def export(self, x_adv: Tensor) -> dict[str, Tensor]:
        own = {"row": self.rows, "target": self.targets} if x_adv is self.x else {}
        return {"output": outputs_of(self.model, x_adv, self.fixed)} | own

    def summary(self, of_rows: RowValues) -> Measurement:
        values, shown = of_rows.values.cpu(), of_rows.shown
        interval = self._interval(values)
        parts = [] if self._groups is None else self._groups.split(values)
        mean, *means = (float(each.double().mean()) for each in (values, *parts))
        if shown is None:
            by_group = {measures.GROUP: means} if parts else {}
            return Measurement(mean, interval, by_group, fold_means(values))
        # As a factor on the mean, which to first order is the same, and stays above 0.
        factor = np.exp(min((interval[1] - mean) / mean, 50)) if interval and mean > 0 else 1.0
        low, high = shown(mean / factor), shown(mean * factor)
        ends = None if interval is None or low is None or high is None else (low, high)
        return Measurement(
            shown(mean), ends, {measures.GROUP: [*map(shown, means)]} if parts else {}
        )

    def _interval(self, values: Tensor) -> tuple[float, float] | None:
        is_share = values.dtype == torch.bool
        if self._held_out_groups is not None:
            return grouped_interval(values if is_share else values.double(), self._held_out_groups)
        return clustered_interval(values[None]) if is_share else mean_interval(values)

    @cached_property
    def _held_out_groups(self) -> Tensor | None:
        """Each test row's, under `split_by`."""
        groups = None if self.data.settings.split == "all" else Sides(self.data).groups
        return None if groups is None else groups[self.rows]

    def _measured(self, model: nn.Module, x: Tensor) -> Measurements:
        return {metric: self.summary(each) for metric, each in self.scores(model, x).items()}

    @cached_property
    def _unattacked(self) -> Measurements:
        found = CLEAN.of_all(self.utility(self.model)) | {SAMPLES: Measurement(len(self.x))}
        if self._groups is None:
            return found
        counts = {measures.GROUP: list(map(len, self._groups.split(self.rows)))}
        name = self._group_heading()
        return found | {
            SAMPLES: Measurement(len(self.x), by_group=counts),
            measures.GROUPED_BY: Measurement(name, by_group={measures.GROUP: self._groups.values}),
        }

    def _group_heading(self) -> str:
        """The column's own name; a file's only where the data's paths may be told."""
        by = value_of(self.data.settings.by)
        if not isinstance(by, str):
            return str(getattr(by, "name", None) or measures.GROUP)
        if is_bare_name(by):
            return by
        path, part = parse_source(by)
        return part or (measures.GROUP if self.withholds else path.stem)
