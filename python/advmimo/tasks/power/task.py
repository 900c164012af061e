"""Power allocation as a `Task`."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar, Self

from torch import nn

from advmimo.models.origin import origin_of
from advmimo.results.reporting import Reporting
from advmimo.results.rows import Row
from advmimo.tasks.power import models
from advmimo.tasks.power.held_out import without_training_drops
from advmimo.tasks.power.reporting import REPORTING
from advmimo.tasks.power.settings import HIDDEN_WIDTHS, Settings
from advmimo.tasks.power.test_set import PowerTestSet, choose_drops
from advmimo.tasks.power.threats import false_reports
from advmimo.tasks.power.training import power_training
from advmimo.tasks.power.user_data import Drops, read_drops
from advmimo.tasks.protocol import ModelSource, Sampling, Training
from advmimo.threats.threat import Threat


@dataclass(frozen=True, kw_only=True)
class PowerTask(Settings):
    """A network for each cell, or a central one, maps positions or gains to the users' powers.

    It takes the fields of `Settings`, as in `PowerTask(precoder="mmmse", arch="model1")`.
    """

    name: ClassVar[str] = "power"
    settings_type: ClassVar[type[Any]] = Settings
    default_eps: ClassVar[float] = 0.2
    reporting: ClassVar[Reporting] = REPORTING

    def __getstate__(self) -> Row:
        """A pickled task carries the user's drops, since a worker may not see this disk."""
        return vars(self) | {"_own_drops": self._own_drops}

    @property
    def settings(self) -> Settings:
        return self

    @property
    def training_setup(self) -> Training:
        return power_training(self, lambda: self._own_drops)

    @property
    def model_source(self) -> ModelSource:
        return ModelSource(
            assemble=partial(models.assemble, self),
            shipped=partial(models.shipped_model, self),
            shipped_names=tuple(HIDDEN_WIDTHS),
        )

    @property
    def threat_model(self) -> Threat:
        return false_reports(self, self.aim)

    def fitted_to(self, model: nn.Module, given: Collection[str]) -> Self:
        """With the precoder that `model` was trained for, and central if it is."""
        central = models.fitted_central(self, model, given)
        precoder = models.fitted_precoder(self, model, given)
        if (precoder, central) == (self.precoder, self.central):
            return self
        return replace(self, precoder=precoder, central=central)

    def test_set(self, model: nn.Module, sampling: Sampling) -> PowerTestSet:
        drops = self._own_drops
        drops = drops and without_training_drops(drops, origin_of(model), self)
        return choose_drops(self, drops, model, sampling)

    @cached_property
    def _own_drops(self) -> Drops | None:
        return read_drops(self.data[0], self) if self.data else None
