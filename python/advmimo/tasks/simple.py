"""A base for a task of one network, so that a new problem takes three methods."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from advmimo.errors import InputError
from advmimo.models.widths import outputs_on
from advmimo.objectives import Objective
from advmimo.results.metrics import Metric
from advmimo.results.reporting import DEFAULT_REPORTING, Reporting
from advmimo.results.rows import Row
from advmimo.runtime.progress import Progress
from advmimo.runtime.seeding import stream
from advmimo.tasks.protocol import ModelFiles, ModelSource, Sampling, Training
from advmimo.tasks.simple_test_set import SimpleTestSet
from advmimo.threats.threat import Threat
from advmimo.training import Recipe, Records
from advmimo.training.plan import squared_error


@dataclass(frozen=True, kw_only=True)
class SimpleTask:
    """A base for a task of your own, with one network.

    A subclass gives a `name` and three methods: `draw`, `new_network` and `training_objective`. It
    can then be attacked, certified, trained and audited. Its dataclass fields are its settings, and
    every other member has a default that it may override.

    Example:
        >>> import torch
        >>> from advmimo.attacks import PGD
        >>> from advmimo.experiments import TrainingRun, evaluate, train_model
        >>> from advmimo.objectives import SquaredError
        >>> from advmimo.tasks import SimpleTask
        >>> from advmimo.training import Records
        >>> class Adding(SimpleTask):
        ...     name = "adding"
        ...
        ...     def draw(self, count, generator):
        ...         x = torch.randn(count, 4, generator=generator)
        ...         return Records(x, x.sum(1, keepdim=True))
        ...
        ...     def new_network(self, generator, private):
        ...         return torch.nn.Linear(4, 1)
        ...
        ...     def training_objective(self, targets):
        ...         return SquaredError(targets)
        >>> run = TrainingRun(recipe={"steps": 100, "optimiser": "sgd", "learning_rate": 0.1})
        >>> model = train_model(Adding(), run).model
        >>> (row,) = evaluate(Adding(), model, [("pgd", PGD(eps=0.25))]).rows
        >>> round(row["clean_value"], 1), round(row["value"], 1)  # four errors of 0.25 add up to 1
        (0.0, 1.0)
    """

    name: ClassVar[str]
    """What results and checkpoints call the task. A subclass must set it."""
    settings_type: ClassVar[type[Any]]
    """The dataclass of the settings, which is the subclass itself."""
    default_eps: ClassVar[float] = 0.1
    """The budget of a run that gives none, in input units."""
    reporting: ClassVar[Reporting] = DEFAULT_REPORTING
    """The task's own metrics and figures. By default results show the objective's mean and, if it
    has a threshold, the share broken."""
    training_attack_steps: ClassVar[int] = 5
    """The default number of steps of the attack in adversarial training."""
    units_depend_on_data: ClassVar[bool] = False
    """True if `to_input_units` reads the records, so that private training must refuse a unit."""
    shipped_models: ClassVar[Sequence[str]] = ()
    """The names that `shipped_model` takes."""
    output_limit: ClassVar[tuple[int, float] | None] = None
    """`(count, total)`, if the first `count` outputs must sum to at most `total`."""
    worst_value: ClassVar[float | None] = None
    """The most that an objective with no threshold can be, for a smoothed model's certificate."""
    bounded_loss: ClassVar[Callable[..., Tensor] | None] = None
    """A method of `(bounds, targets)`, for certified training on an objective of one's own."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.settings_type = cls

    def draw(self, count: int, generator: torch.Generator) -> Records:
        """Draws examples, for training and for the test. A subclass must define it.

        Args:
            count: How many.
            generator: The CPU generator to draw from, so that a seed repeats them.

        Returns:
            Inputs `[count, ...]` with their targets `[count, ...]`.
        """
        raise NotImplementedError

    def new_network(self, generator: torch.Generator, private: bool) -> nn.Module:
        """Builds the network to train. A subclass needs it unless a model is always given.

        Args:
            generator: For the first weights. Torch's global generator is seeded too.
            private: The training is private, so the network must not mix the rows of a batch.

        Returns:
            Any untrained module that takes the inputs of `draw`.
        """
        raise InputError(f"the {self.name} task has no new_network; give --model or --model-class")

    def training_objective(self, targets: Tensor) -> Objective:
        """Says what every attack maximises, in training and in the test. A subclass must define it.

        Args:
            targets: `[rows, ...]`, as `draw` gives them.

        Returns:
            The objective for those rows, such as `SquaredError(targets)` or `Margin(targets)`.
        """
        raise NotImplementedError

    def row_metrics(self, outputs: Tensor, targets: Tensor) -> Mapping[Metric, Tensor]:
        """Measures the task's own metrics. Results hold their means, with 95% intervals.

        Args:
            outputs: `[rows, ...]`, the model's on clean or attacked inputs.
            targets: `[rows, ...]`.

        Returns:
            `[rows]` for each metric of its `reporting`; by default there are none.
        """
        return {}

    def records(
        self, count: int | None, device: torch.device, progress: Progress
    ) -> tuple[Records, Row]:
        """Gives the training records, by default from `draw` with a fixed seed.

        Args:
            count: How many; None for the default of 10,000.
            device: Where the training will run, for records that are costly to make.
            progress: To call as `progress(label, done, total)`, if making them takes long.

        Returns:
            The records, and a dict that says where they came from, under the key `source`.
        """
        return self.draw(count or 10_000, stream(0, "training records")), {"source": self.name}

    def training_recipe(self, records: int, private: bool) -> Recipe:
        """Says how to train, where a run does not.

        Args:
            records: The number of training records.
            private: Whether the training is differentially private.

        Returns:
            By default 1,000 steps of Adam, from a learning rate of 0.003.
        """
        return Recipe(steps=1000, learning_rate=3e-3)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The training loss, by default the mean squared error.

        Args:
            outputs: `[rows, ...]`, the network's.
            targets: `[rows, ...]`.

        Returns:
            `[rows]`: each row's loss, and not their mean.
        """
        return squared_error(outputs, targets)

    def attacked_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The loss of the attacked rows in adversarial training, by default `loss`.

        Args:
            outputs: `[rows, ...]`, the network's on attacked inputs.
            targets: `[rows, ...]`.

        Returns:
            `[rows]`: each row's loss.
        """
        return self.loss(outputs, targets)

    def augment(self, batch: Records, generator: torch.Generator) -> Records:
        """Changes a training batch at random. By default it stays as it is.

        Args:
            batch: Inputs and targets, `[rows, ...]` each.
            generator: The source of any randomness.

        Returns:
            The network's inputs and targets, with one row for each record of the batch.
        """
        return batch

    def deploy(self, network: nn.Module) -> nn.Module:
        """Turns a trained network into the model that is stored and attacked.

        `undeploy` is the way back, for fine-tuning. Override both or neither.

        Args:
            network: The module to turn.

        Returns:
            By default the same module.
        """
        return network

    undeploy = deploy
    """The way back from `deploy`'s model to a network that can be trained."""

    def shipped_model(self, name: str | None) -> nn.Module | None:
        """Loads a trained model that comes with the task.

        Args:
            name: One of `shipped_models`, or None for the default one.

        Returns:
            The model; or None, as by default, to have one trained.
        """
        return None

    def assemble(self, files: ModelFiles) -> nn.Module:
        """Makes the task's model from a user's files, and checks that it takes the task's inputs.

        Args:
            files: Each path with its `Checkpoint`. By default there must be exactly one.

        Returns:
            The model to test.
        """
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
        """Converts a budget as a user typed it. Override it to take physical units.

        Args:
            amount: The number, such as 5 of "5m".
            unit: The text after it. By default it must be empty.
            norm: linf or l2, the norm that the budget limits.

        Returns:
            The budget in the model's input units.
        """
        if unit:
            raise InputError(f"unknown unit {unit!r}; the {self.name} task takes bare numbers")
        return amount

    def physical_eps(self, eps: float, norm: str) -> dict[str, float | None]:
        """States a budget in physical units, for the results.

        Args:
            eps: The budget in input units.
            norm: linf or l2, the norm that it limits.

        Returns:
            Its values by key, such as `{"eps_metres": 5.0}`; by default none.
        """
        return {}

    @property
    def settings(self) -> Self:
        """The task itself, whose fields are its settings."""
        return self

    @property
    def training_setup(self) -> Training:
        """How the task trains, put together from the methods above."""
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
        """Where its models come from: `shipped_model` and `assemble`."""
        return ModelSource(
            assemble=self.assemble, shipped=self.shipped_model, shipped_names=self.shipped_models
        )

    @property
    def threat_model(self) -> Threat:
        """What the attacker may do. By default it may change every number of the input."""
        return Threat(unit=self)

    def fitted_to(self, model: nn.Module, given: Collection[str]) -> Self:
        """Adapts the task to a model.

        Args:
            model: The model that is to be tested.
            given: The names of the settings that the user set.

        Returns:
            The task with the settings that `model` implies; by default this one.
        """
        return self

    def test_set(self, model: nn.Module, sampling: Sampling) -> SimpleTestSet:
        """Draws the test inputs with `draw`, from another stream than the training records.

        Args:
            model: The model that is tested.
            sampling: How many inputs (by default 500), from which seed and on which device.

        Returns:
            A `TestSet` that is attacked with `training_objective`.
        """
        generator = stream(sampling.seed, "test records")
        records = self.draw(sampling.samples or 500, generator).to(sampling.device)
        return SimpleTestSet(self, model, records)
