"""Beam prediction as a `Task`."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

from torch import nn

from advmimo.errors import InputError
from advmimo.models.joint import Joint
from advmimo.models.origin import origin_of, was_trained_here
from advmimo.results.reporting import Reporting
from advmimo.results.rows import Row
from advmimo.tasks.beam import held_out
from advmimo.tasks.beam.air_test_set import AirTestSet
from advmimo.tasks.beam.array_data import Arrays
from advmimo.tasks.beam.models import area_of, assemble, on_flat_rows
from advmimo.tasks.beam.numbered import check_numbered_split
from advmimo.tasks.beam.pretrained import pretrained_file
from advmimo.tasks.beam.reporting import REPORTING
from advmimo.tasks.beam.scenario import Scenario
from advmimo.tasks.beam.settings import Settings
from advmimo.tasks.beam.test_set import BeamTestSet
from advmimo.tasks.beam.threats import added_to_inputs, over_the_air
from advmimo.tasks.beam.training import beam_training, check_trainable
from advmimo.tasks.beam.transmitter import Transmitter
from advmimo.tasks.beam.users import ArrayUsers, Users, array_users, read_source, scenario_users
from advmimo.tasks.protocol import ModelSource, Sampling, Training
from advmimo.threats.threat import Threat

_MOST_COORDINATES = 3


@dataclass(frozen=True, kw_only=True)
class BeamTask(Settings):
    """Beam prediction: a network for each base station scores its beams, and the best is used.

    The model takes `[user, features]`, which are `pilots`, other features or a position, and gives
    `[user, bs, beam]`. The attacker wants weak beams chosen. It changes the input directly, or with
    `threat="over_the_air"` it is a transmitter in the scenario. A budget is in input units, in dB
    such as "-20dB", or for positions a distance.

    The settings are keywords, as in `BeamTask(scenario="room", split="area")`. No file is read
    until its data is needed.

    Example:
        >>> from advmimo.tasks.beam import BeamTask
        >>> task = BeamTask(scenario="room", rows="1-2")
        >>> task.users.inputs.shape, task.users.beams
        (torch.Size([194, 128]), 512)
    """

    name: ClassVar[str] = "beam"
    """What `--task` calls it."""
    settings_type: ClassVar[type[Any]] = Settings
    """The dataclass of its settings."""
    reporting: ClassVar[Reporting] = REPORTING
    """Its metrics, its figures and its paper."""

    def __getstate__(self) -> Row:
        """A pickled task carries the user's files, since a worker may not see this disk."""
        return asdict(self) | ({} if self.is_shipped else {"_source": self._source})

    @cached_property
    def settings(self) -> Settings:
        """The settings alone, as a copy: a circle through `users` would keep their memory alive."""
        return Settings(**asdict(self))

    @cached_property
    def users(self) -> Users | ArrayUsers:
        """The users that are served: their `inputs`, and which rows are to `train` and `test`."""
        if isinstance(self._source, Scenario):
            return scenario_users(self.settings, self._source)
        return array_users(self.settings, self._source)

    @cached_property
    def transmitter(self) -> Transmitter:
        """The attacker over the air: at `attacker_at`, or at a typical served place."""
        assert isinstance(self.users, Users)
        return Transmitter.near(self.users, self.attacker_place_m)

    @property
    def default_eps(self) -> float:
        """The budget of a run that gives none: 0.01, a metre for positions, -10 dB over the air."""
        if self.takes_positions:
            return 1.0
        return 10 ** (-10 / 20) if self.is_over_the_air else 0.01

    @property
    def further_attacks(self) -> tuple[str, ...]:
        """`auto` for positions or up to three features, where PGD stops at a local peak."""
        is_narrow = self.data and self.users.inputs.shape[1] <= _MOST_COORDINATES
        return ("auto",) if self.takes_positions or is_narrow else ()

    @property
    def training_setup(self) -> Training:
        """How its networks learn the `targets` of the training users."""
        return beam_training(self.settings, lambda: self.users, lambda: self.transmitter)

    @property
    def model_source(self) -> ModelSource:
        """The networks that ship for the default settings, and how a user's files make a model."""
        return ModelSource(
            assemble=lambda files: assemble(
                self._with_codebook_of(file.model for _, file in files).users, files
            ),
            shipped=lambda name: check_trainable(self.settings),
            # A subclass may train in another way.
            pretrained=lambda: pretrained_file(self.settings) if type(self) is BeamTask else None,
        )

    @property
    def threat_model(self) -> Threat:
        """What the attacker may do, with no budget.

        Over the air it has no rows: a test set's threat has the phases that its attacker knows.
        """
        if self.is_over_the_air:
            return over_the_air(self.settings, self.transmitter)
        return added_to_inputs(self.settings, lambda: self.users)

    def fitted_to(self, model: nn.Module, given: Collection[str]) -> Self:
        """Adapts the task to a model.

        Args:
            model: The base stations' networks.
            given: The names of the settings that the user set.

        Returns:
            The task with the codebook of `model`, and the area and the split that it was trained
            under, if those are known.
        """
        info, task = origin_of(model), self._with_codebook_of([model])
        if not was_trained_here(info):
            return task
        positions, area = task.takes_positions and task.users.positions, area_of(info)
        if positions and area not in (None, positions.area.text):
            task = task._changed(area=area)
        held_out.check_split(self.settings, info)
        if held_out.is_split_in_doubt(self.settings, info):
            if self.settings.split == "random":
                task = task._changed(split="numbered")
            check_numbered_split(task.users, model, info)
        return task

    def test_set(self, model: nn.Module, sampling: Sampling) -> BeamTestSet:
        """Chooses the users on which a model is tested.

        Args:
            model: A model that the task is fitted to.
            sampling: How many users are wanted, from which seed and on which device.

        Returns:
            A `TestSet` of users that were held out of its training.
        """
        users = held_out.users_to_test(self.users, model)
        if self.knowledge is not None:
            assert isinstance(users, Users)
            return AirTestSet(users, model, self.transmitter, self.knowledge, sampling)
        return BeamTestSet(users, model, self.threat_model, sampling)

    def _with_codebook_of(self, models: Iterable[nn.Module]) -> Self:
        """Labels need not reach the last beam, and a row of powers does not show whose they are."""
        if self.beams or not self.data or not isinstance(arrays := self._source, Arrays):
            return self
        networks = [part for each in models for part in (each if type(each) is Joint else [each])]
        with suppress(InputError):  # `assemble` says what is wrong, and with which file.
            _, beams = on_flat_rows(networks[0].float(), arrays.row_shape)
            if arrays.targets.are_labels or arrays.targets.values.shape[1] == beams * len(networks):
                return self._changed(beams=beams)
        return self

    def _changed(self, **settings: Any) -> Self:
        """Without reading the files again."""
        task = replace(self, **settings)
        vars(task)["_source"] = self._source
        return task

    @cached_property
    def _source(self) -> Scenario | Arrays:
        return read_source(self.settings)
