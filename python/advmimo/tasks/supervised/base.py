"""The part of a `Task` that classify and regress share."""

from collections.abc import Collection
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar, Self

from torch import nn

from advmimo.errors import InputError
from advmimo.io.datasets import Stored
from advmimo.models.origin import origin_of
from advmimo.runtime.seeding import stream
from advmimo.tasks.protocol import ModelFiles, ModelSource, Training
from advmimo.tasks.supervised.dataset import Dataset, open_sources
from advmimo.tasks.supervised.fitting import check_order, input_layout
from advmimo.tasks.supervised.held_out import split_for
from advmimo.tasks.supervised.settings import DIGITAL, DataSettings
from advmimo.tasks.supervised.threats import threat_for
from advmimo.tasks.supervised.training import Trainer, check_trainable
from advmimo.threats.threat import Threat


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
        return self.settings_type(**self.__getstate__())

    @property
    def dataset(self) -> Dataset:
        raise NotImplementedError

    @property
    def default_eps(self) -> str:
        """-30 dB on the input itself, and -10 dB for a transmitter."""
        return "-30dB" if self.threat == DIGITAL else "-10dB"

    @property
    def training_setup(self) -> Training:
        return self.trainer(lambda: self.dataset).training()

    @property
    def model_source(self) -> ModelSource:
        return ModelSource(
            assemble=self._the_one,
            shipped=lambda name: check_trainable(self.settings),
            has_default_beside=self._has_default_beside,
        )

    @cached_property
    def threat_model(self) -> Threat:
        return threat_for(self.settings, lambda: self.dataset)

    def fitted_to(self, model: nn.Module, given: Collection[str]) -> Self:
        """With the layout in which `model` takes the inputs, and what its outputs stand for."""
        task = self._changed(**input_layout(self.dataset, model))
        task = task._changed(**task._output_settings(model))
        if self.shape is None and task.shape is not None:
            check_order(task.dataset, model)
        return task

    def _output_settings(self, model: nn.Module) -> dict[str, Any]:
        raise NotImplementedError

    def _has_default_beside(self, model: nn.Module) -> bool:
        """Another architecture than the default one would show nothing of a defence's cost."""
        if self.iq == "complex" or split_for(self.dataset, model) == "all":
            return False
        trainer = self.trainer(lambda: self.dataset, bool(origin_of(model).get("privacy")))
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
