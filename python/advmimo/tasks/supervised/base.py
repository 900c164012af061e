"""The part of a `Task` that classify and regress share."""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import Any, ClassVar, Self, TypeVar

from torch import nn

from advmimo.errors import InputError
from advmimo.io.datasets import Stored
from advmimo.models.origin import is_private
from advmimo.results.rows import Row
from advmimo.runtime.seeding import stream
from advmimo.tasks.protocol import ModelFiles, ModelSource, Training
from advmimo.tasks.supervised.dataset import Dataset, OpenAxisError, open_sources
from advmimo.tasks.supervised.fitting import input_layouts
from advmimo.tasks.supervised.held_out import split_for
from advmimo.tasks.supervised.orders import check_order, clearly_best
from advmimo.tasks.supervised.settings import DIGITAL, DataSettings
from advmimo.tasks.supervised.threats import threat_for
from advmimo.tasks.supervised.training import Trainer, check_trainable
from advmimo.threats.threat import Threat

Made = TypeVar("Made")


@dataclass(frozen=True, kw_only=True)
class SupervisedTask(DataSettings):
    name: ClassVar[str]
    settings_type: ClassVar[type[Any]]
    trainer: ClassVar[type[Trainer]]

    def __getstate__(self) -> dict[str, Any]:
        """Without its open files."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @cached_property
    def settings(self) -> Any:
        """The settings alone, as a `settings_type`."""
        return self.settings_type(**self.__getstate__())

    @property
    def dataset(self) -> Dataset:
        raise NotImplementedError

    @property
    def default_eps(self) -> str:
        """The budget of a run that gives none: -30 dB on the input, or -10 dB for a transmitter."""
        return "-30dB" if self.threat == DIGITAL else "-10dB"

    @property
    def training_setup(self) -> Training:
        """How the task's own network trains on the data."""
        return self.trainer(lambda: self.dataset).training()

    @property
    def model_source(self) -> ModelSource:
        """The task takes one model file. None ships, so without one a network is trained."""
        return ModelSource(
            assemble=self._the_one,
            shipped=lambda name: check_trainable(self.settings),
            has_default_beside=self._has_default_beside,
        )

    @cached_property
    def threat_model(self) -> Threat:
        """The attacker that `threat` names, with no budget."""
        return threat_for(self.settings, lambda: self.dataset)

    def fitted_to(self, model: nn.Module, given: Collection[str]) -> Self:
        """Adapts the task to a model.

        Args:
            model: The model that is to be tested.
            given: The names of the settings that the user set.

        Returns:
            The task with the layout in which `model` takes the inputs, and with what its outputs
            stand for.

        Raises:
            InputError: No layout fits the model, or several do and none is clearly best.
        """
        try:
            data = self.dataset
        except OpenAxisError:
            ways = [replace(self, samples_in=axis) for axis in ("rows", "columns")]
            fitted = _unrefused(partial(way.fitted_to, model, given) for way in ways)
            if len(fitted) != 1:
                raise
            return fitted[0]
        layouts = input_layouts(data, model)
        task = (
            self._laid_out(model, layouts[0]) if len(layouts) == 1 else self._best(model, layouts)
        )
        if self.shape is None and task.shape is not None:
            check_order(task.dataset, model)
        return task

    def _laid_out(self, model: nn.Module, layout: Row) -> Self:
        task = self._changed(**layout)
        return task._changed(**task._output_settings(model))

    def _best(self, model: nn.Module, layouts: Sequence[Row]) -> Self:
        """Of several for complex samples, the one on which `model` does clearly best."""
        tasks = _unrefused(partial(self._laid_out, model, layout) for layout in layouts)
        if (best := clearly_best([each.dataset for each in tasks], model)) is None:
            ways = " or ".join(f"--iq {each['iq']}" for each in layouts)
            raise InputError(f"the inputs are complex, and the model could take {ways}; give one")
        return tasks[best]

    def _output_settings(self, model: nn.Module) -> dict[str, Any]:
        raise NotImplementedError

    def _has_default_beside(self, model: nn.Module) -> bool:
        """Another architecture than the default one would show nothing of a defence's cost."""
        if self.iq == "complex" or split_for(self.dataset, model) == "all":
            return False
        trainer = self.trainer(lambda: self.dataset, is_private(model))
        try:
            default = trainer.new_network(stream(0, "weights"))
        except InputError:
            return False
        return _weight_shapes(default) == _weight_shapes(model)

    @cached_property
    def _stored(self) -> list[Stored]:
        return open_sources(self.settings)

    def _changed(self, **settings: Any) -> Self:
        """The same files stay open."""
        task = replace(self, **settings)
        vars(task)["_stored"] = self._stored
        return task

    def _the_one(self, files: ModelFiles) -> nn.Module:
        if len(files) != 1:
            raise InputError(f"the {self.name} task takes one model, not {len(files)}")
        return files[0][1].model


def _weight_shapes(model: nn.Module) -> list[tuple[int, ...]]:
    return [tuple(each.shape) for each in model.parameters()]


def _unrefused(attempts: Iterable[Callable[[], Made]]) -> list[Made]:
    found = []
    for attempt in attempts:
        with suppress(InputError):
            found.append(attempt())
    return found
