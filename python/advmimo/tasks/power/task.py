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
from advmimo.tasks.power.choosing import choose_drops
from advmimo.tasks.power.drops import Drops
from advmimo.tasks.power.held_out import without_training_drops
from advmimo.tasks.power.reporting import REPORTING
from advmimo.tasks.power.settings import HIDDEN_WIDTHS, Settings
from advmimo.tasks.power.test_set import PowerTestSet
from advmimo.tasks.power.threats import false_reports
from advmimo.tasks.power.training import power_training
from advmimo.tasks.power.user_data import read_drops
from advmimo.tasks.protocol import ModelSource, Sampling, Training
from advmimo.threats.threat import Threat


@dataclass(frozen=True, kw_only=True)
class PowerTask(Settings):
    """Power allocation: networks map the users' positions, or their gains, to downlink powers.

    There is a network for each cell, or a central one. The model takes `[n, 2 L K]` from
    `to_inputs`, and gives `[n, cell, K + 1]`: each cell's K powers in mW, and their sum. The
    attacker reports false positions, by default until a cell's powers pass `MAX_POWER_MW`. A budget
    is in input units, or a distance such as "5m".

    The settings are keywords, as in `PowerTask(precoder="mmmse", arch="model1")`.

    Example:
        >>> from advmimo.attacks import PGD
        >>> from advmimo.experiments import default_model, evaluate
        >>> from advmimo.tasks.power import PowerTask
        >>> task = PowerTask(arch="model1")
        >>> attack = PGD(eps=task.threat_model.parse("30m"))
        >>> (row,) = evaluate(task, default_model(task), [("pgd", attack)], samples=10).rows
        >>> row["worst_sum_se"] < row["clean_sum_se"] < row["optimal_sum_se"]  # in bit/s/Hz
        True
    """

    name: ClassVar[str] = "power"
    """What `--task` calls it."""
    settings_type: ClassVar[type[Any]] = Settings
    """The dataclass of its settings."""
    default_eps: ClassVar[float] = 0.2
    """The budget of a run that gives none, in input units: 29 m on a coordinate, or 2 dB on a
    gain."""
    reporting: ClassVar[Reporting] = REPORTING
    """Its metrics, its figures and its paper."""

    def __getstate__(self) -> Row:
        """A pickled task carries the user's drops, since a worker may not see this disk."""
        return vars(self) | {"_own_drops": self._own_drops}

    @property
    def settings(self) -> Settings:
        """The task itself, whose fields are its settings."""
        return self

    @property
    def training_setup(self) -> Training:
        """How its networks learn the optimal powers, on the drops of `data` or simulated ones."""
        return power_training(self, lambda: self._own_drops)

    @property
    def model_source(self) -> ModelSource:
        """The shipped `model1` and `model2`, and how a user's files make a model."""
        return ModelSource(
            assemble=partial(models.assemble, self),
            shipped=partial(models.shipped_model, self),
            shipped_names=tuple(HIDDEN_WIDTHS),
        )

    @property
    def threat_model(self) -> Threat:
        """The false reports that the settings allow, with no budget."""
        return false_reports(self, self.aim)

    def fitted_to(self, model: nn.Module, given: Collection[str]) -> Self:
        """Adapts the task to a model.

        Args:
            model: The cells' networks as a `Joint`, or a central one.
            given: The names of the settings that the user set.

        Returns:
            The task with the precoder that `model` was trained for, and central if that is.
        """
        central = models.fitted_central(self, model, given)
        precoder = models.fitted_precoder(self, model, given)
        if (precoder, central) == (self.precoder, self.central):
            return self
        return replace(self, precoder=precoder, central=central)

    def test_set(self, model: nn.Module, sampling: Sampling) -> PowerTestSet:
        """Chooses the drops on which a model is tested.

        Args:
            model: A model that the task is fitted to.
            sampling: How many drops are wanted, from which seed and on which device.

        Returns:
            A `TestSet` of drops that `model` was not trained on, and on which it keeps to every
            cell's budget with no attack.
        """
        drops = self._own_drops
        drops = drops and without_training_drops(drops, origin_of(model), self)
        return choose_drops(self, drops, model, sampling)

    @cached_property
    def _own_drops(self) -> Drops | None:
        return read_drops(self.data[0], self) if self.data else None
