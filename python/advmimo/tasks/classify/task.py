"""Classification as a `Task`."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

from torch import nn

from advmimo.errors import InputError
from advmimo.results.metrics import CLEAN
from advmimo.results.reporting import Reporting, Screen
from advmimo.results.runs import Run
from advmimo.tasks.classify import measures
from advmimo.tasks.classify.fitting import label_settings
from advmimo.tasks.classify.labels import LabelledData, listed
from advmimo.tasks.classify.settings import MOST_K, Settings
from advmimo.tasks.classify.test_set import ClassifyTestSet
from advmimo.tasks.classify.training import ClassifyTrainer
from advmimo.tasks.protocol import Sampling
from advmimo.tasks.supervised.base import SupervisedTask
from advmimo.tasks.supervised.reporting import reporting_for
from advmimo.tasks.supervised.screen import screen_of


def _screen(task: "ClassifyTask", runs: Sequence[Run]) -> Screen:
    names = task.dataset.class_names
    metrics = [measures.ACCURACY, measures.top(task.top_k), measures.PROVEN]
    screen = screen_of(task.settings, runs, metrics, f" of {len(names)} classes: {listed(names)}")
    if runs[0][CLEAN.of(measures.ACCURACY)] > (runs[0].get(measures.COMMONEST) or 1 / len(names)):
        return screen
    doubt = (
        "With no attack the model is no better than always choosing one class. Check the order "
        "of the classes (--classes), and the inputs' layout (--iq, --shape) and scale."
    )
    return screen._replace(above=[*screen.above, doubt])


@dataclass(frozen=True, kw_only=True)
class ClassifyTask(SupervisedTask, Settings):
    """A model gives each of the user's samples a class, and the attacker wants it wrong.

    It takes the fields of `Settings`, as in `ClassifyTask(data=["set.h5:X", "set.h5:Y"], by="Z")`.
    """

    name: ClassVar[str] = "classify"
    settings_type: ClassVar[type[Any]] = Settings
    trainer: ClassVar[type[ClassifyTrainer]] = ClassifyTrainer
    reporting: ClassVar[Reporting] = reporting_for(
        [
            measures.ACCURACY,
            *map(measures.top, range(2, MOST_K + 1)),
            measures.PROVEN,
            measures.COMMONEST,
        ],
        _screen,
    )

    @cached_property
    def dataset(self) -> LabelledData:
        if len(self.data or ()) != 2:
            raise InputError("the classify task needs --data INPUTS --data LABELS")
        return LabelledData(self.settings, self._stored)

    def fitted_to(self, model: nn.Module, given: Collection[str]) -> Self:
        """With the layout in which `model` takes the inputs, and the label of each output."""
        task = super().fitted_to(model, given)
        return task._changed(**label_settings(task.dataset, model))

    def test_set(self, model: nn.Module, sampling: Sampling) -> ClassifyTestSet:
        return ClassifyTestSet(self.dataset, model, self.threat_model, sampling)
