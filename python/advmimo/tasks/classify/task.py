"""Classification as a `Task`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from torch import nn

from advmimo.errors import InputError
from advmimo.io.datasets import array_names
from advmimo.io.sources import parse_source
from advmimo.live import Live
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


def _where_labels_may_be(source: str) -> str:
    if isinstance(source, Live) or parse_source(source).part:
        return ""
    if names := array_names(source):
        return f", each as {source}:NAME; it has {listed(names)}"
    return "; for a table with a column of labels, --data FILE --data FILE:COLUMN"


@dataclass(frozen=True, kw_only=True)
class ClassifyTask(SupervisedTask, Settings):
    """Classification of your own samples: the attacker wants each to get a wrong class.

    `data` is the inputs `[n, ...]` and then the labels, as files or as arrays. The model gives a
    score for each class, `[n, classes]`. A budget is in input units, or in dB over the signal's
    power, such as "-20dB".

    The settings are keywords, as in `ClassifyTask(data=["set.h5:X", "set.h5:Y"], by="Z")`.

    Example:
        >>> import torch
        >>> from advmimo.experiments import AttackRun, run_attacks
        >>> x = torch.tensor([[1.0, 0.0], [0.0, 1.0], [0.6, 0.4], [0.4, 0.6]])
        >>> model, labels = torch.nn.Identity(), x.argmax(1)  # the larger number wins
        >>> run = AttackRun(task="classify", model=model, data=(x, labels), attacks="pgd", eps=0.2)
        >>> (row,) = run_attacks(run).rows
        >>> row["clean_accuracy"], row["accuracy"]  # the two close samples are turned
        (1.0, 0.5)
    """

    name: ClassVar[str] = "classify"
    """What `--task` calls it."""
    settings_type: ClassVar[type[Any]] = Settings
    """The dataclass of its settings."""
    trainer: ClassVar[type[ClassifyTrainer]] = ClassifyTrainer
    """What makes its `training_setup`."""
    reporting: ClassVar[Reporting] = reporting_for(
        [
            measures.ACCURACY,
            *map(measures.top, range(2, MOST_K + 1)),
            measures.PROVEN,
            measures.COMMONEST,
        ],
        _screen,
    )
    """Its metrics: the accuracy, the top-k accuracy and the share proven right."""

    @cached_property
    def dataset(self) -> LabelledData:
        """The inputs and their labels, opened on first use."""
        if len(self.data or ()) != 2:
            hint = _where_labels_may_be(self.data[0]) if self.data and len(self.data) == 1 else ""
            raise InputError(f"the classify task needs --data INPUTS --data LABELS{hint}")
        return LabelledData(self.settings, self._stored)

    def _output_settings(self, model: nn.Module) -> dict[str, Any]:
        return label_settings(self.dataset, model)

    def test_set(self, model: nn.Module, sampling: Sampling) -> ClassifyTestSet:
        """Chooses the samples on which a model is tested.

        Args:
            model: A model that the task is fitted to.
            sampling: How many samples are wanted, from which seed and on which device.

        Returns:
            A `TestSet` of the rows that `split` and `take` choose.
        """
        return ClassifyTestSet(self.dataset, model, self.threat_model, sampling)
