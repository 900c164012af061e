"""What a task is, and the parts that it hands out. Nothing needs to inherit from a protocol."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, Self, runtime_checkable

import torch
from torch import Tensor, nn

from advmimo.attacks.testbed import Aim, Findings, Rehearsal
from advmimo.errors import InputError
from advmimo.io import Checkpoint
from advmimo.objectives import Objective
from advmimo.results.metrics import Measurements
from advmimo.results.reporting import Reporting
from advmimo.results.rows import Row
from advmimo.runtime.progress import Progress, silent
from advmimo.threats.threat import Threat
from advmimo.training import Attacker, Recipe, Records
from advmimo.training.enclosure import BoundedLoss
from advmimo.training.plan import Loss, squared_error, unaugmented

__all__ = ["Aim", "Findings", "ModelSource", "Rehearsal", "Sampling", "TestSet", "Training"]

ModelFiles = Sequence[tuple[Path, Checkpoint]]
Maker = Callable[[], nn.Module]
"""Each call gives a network with new weights."""


def _as_it_is(network: nn.Module) -> nn.Module:
    return network


def _the_one(makers: Sequence[Maker]) -> nn.Module:
    if len(makers) != 1:
        raise InputError(
            f"the task trains one network, so give one --model-class, not {len(makers)}"
        )
    return makers[0]()


@dataclass(frozen=True, kw_only=True)
class Training:
    """How a task trains. A run makes a `Plan` of it, which the defences then change.

    Only the first five fields must be given. Most are functions, so that no data is read and no
    network is built until a training needs them.
    """

    records: Callable[[int | None, torch.device, Progress], tuple[Records, Row]]
    """`records(count, device, progress)` gives that many `Records`, or for None the task's default;
    and a dict that says where they came from, under the key `source`."""
    recipe: Callable[[int, bool], Recipe]
    """`recipe(count, private)` gives the default `Recipe` for that many records."""
    new_network: Callable[[torch.Generator, bool], nn.Module]
    """`new_network(generator, private)` gives the untrained network. A private one must not mix the
    rows of a batch, as batch normalisation does."""
    objective: Callable[[Tensor], Objective]
    """Makes what the attack in adversarial training maximises, from a batch's targets."""
    attack_steps: int
    """The default number of steps of that attack."""
    attacker: Callable[[Records, torch.device, Progress], Attacker] | None = None
    """`attacker(records, device, progress)` gives the `Attacker` of training, where the task's
    `threat_model` and `objective` do not say it all."""
    loss: Loss = squared_error
    """From outputs and targets `[rows, ...]` to each row's loss `[rows]`; by default the mean
    squared error."""
    attacked_loss: Loss = squared_error
    """The same, for the attacked rows in adversarial training."""
    bounded_loss: BoundedLoss | None = None
    """For certified training, where it does not follow from `objective` and `attacked_loss`."""
    augment: Callable[[Records, torch.Generator], Records] = unaugmented
    """Turns a batch of records into the network's inputs and targets, one row for each record."""
    deploy: Callable[[nn.Module], nn.Module] = _as_it_is
    """Makes the model that is stored and attacked, from the trained network."""
    undeploy: Callable[[nn.Module], nn.Module] = _as_it_is
    """The way back, for fine-tuning: a network from which `deploy` makes that model again."""
    from_classes: Callable[[Sequence[Maker]], nn.Module] = _the_one
    """Makes the network to train from the user's `--model-class`, or from one for each network."""
    in_output_units: Callable[[nn.Module], nn.Module] = _as_it_is
    """Gives a user's untrained network any fixed last layer that brings it near the targets."""
    for_network: Callable[[nn.Module], "Training"] | None = None
    """How a network from `undeploy` or `from_classes` trains, if that depends on it."""
    for_privacy: Callable[[], "Training"] | None = None
    """How it trains under privacy, if more than its network and its recipe differ."""
    decide: Callable[[Tensor], Tensor] | None = None
    """Targets from outputs, where they differ in kind, as class numbers do from scores."""
    denoiser: Callable[[], nn.Module] | None = None
    """Makes an untrained denoiser that suits the inputs, in place of a small dense one."""
    input_shape: Callable[[], Sequence[int] | None] = lambda: None
    """Gives the shape of one input, for a model that is stored with no training, and so with no
    records."""
    output_limit: tuple[int, float] | None = None
    """`(count, total)`, if the first `count` outputs must sum to at most `total`. The defences
    `projection` and `back_off` need it."""
    public_facts: Sequence[str] = ("source",)
    """Of what `records` says of their origin, the keys that a private checkpoint may keep."""
    units_depend_on_data: bool = False
    """True if a unit, such as dB, is relative to the records. A budget in it would leak them, so
    private training takes only a bare number."""


@dataclass(frozen=True, kw_only=True)
class ModelSource:
    """Where a task's models come from, other than from training."""

    assemble: Callable[[ModelFiles], nn.Module]
    """Makes the task's model from a user's files, each a path with its `Checkpoint`. It raises an
    `InputError` if they do not fit the task."""
    shipped: Callable[[str | None], nn.Module | None]
    """Gives the model of one of `shipped_names`, or for None the one that the settings choose. If
    it gives None, a model is trained."""
    shipped_names: Sequence[str] = ()
    """The names of the models that come with the task."""
    has_default_beside: Callable[[nn.Module], bool] = lambda model: True
    """Whether a defended model can be set beside the default one. It is False where that is no fair
    match, or would train on this model's test rows."""
    pretrained: Callable[[], Path | None] = lambda: None
    """A checkpoint of what the default training gives with seed 0, to take in its place. Unlike a
    `shipped` model it does not serve a study's other seeds."""


class Sampling(NamedTuple):
    """Which test inputs are wanted."""

    samples: int | None = None
    """How many; None leaves the number to the task."""
    seed: int = 0
    """Decides which inputs are drawn."""
    device: torch.device = torch.device("cpu")
    """Where the test set's tensors must lie."""
    second_model: nn.Module | None = None
    """A task that tests only inputs which the model gets right asks the same of this one."""
    progress: Progress = silent
    """To call as `progress(label, done, total)`, if choosing or measuring them takes long."""
    withholds: bool = False
    """A model is private, so no measurement may be of a single record, such as its place."""


class TestSet(Protocol):
    """The test inputs that were chosen for a model, and how the model is scored on them.

    An evaluation runs each attack on `x` under `threat`, once for each of the `search_aims`, and
    hands what it found to `measure`. Measurements are a dict from `Metric` to `Measurement`.

    A test set may also have any of these members:

    - `rehearsal(model)` gives a `Rehearsal` or None, if the attacker does not know these inputs.
    - `survey(model, eps)` gives a dict of what further attacks on `model` add to a report's map.

    For a smoothed model:

    - `expectation(network)` gives the `Expectation` that `certify` bounds in place of the share
      broken.
    - `harm(x_adv)` gives `[n]`, to choose among the aims' candidates in place of the last aim's
      objective.
    - `has_front` is True if its aims put layers before the networks.

    For `certify`:

    - `limits(model, threat, seconds, backend, progress)` gives the measurements of a proof of its
      own, for an objective with no threshold.
    - `enclosure(network, x, threat)` gives the same three, in a form that can be bounded and that
      reaches every output which they reach. With another network, its points are no attacks.
    - `joint_aim(model)` gives the `Aim`, if any, by which one perturbation meets all the networks
      that `aims` takes apart. What it breaks is then what is measured.
    - `makes_a_choice` is False to skip `certify.possible_choices`.
    """

    @property
    def x(self) -> Tensor:
        """`[n, ...]`: the clean test inputs, in the model's input units."""

    @property
    def threat(self) -> Threat:
        """The task's `threat_model`, as it applies to these inputs and this model."""

    def aims(self, model: nn.Module, /) -> Sequence[Aim]:
        """Lists the harms that can be done to a model. A certificate must hold for each.

        Args:
            model: The model that is tested, or the surrogate that the attacker knows.

        Returns:
            An `Aim` for each harm.
        """

    def search_aims(self, model: nn.Module, /) -> Sequence[Aim]:
        """Lists what an attack tries in turn.

        Args:
            model: The model that the attacker knows.

        Returns:
            The `aims`, or forms of them that have better gradients.
        """

    def measure(self, findings: Findings, /) -> tuple[Measurements, Tensor]:
        """Scores the tested model on what an attack found.

        Args:
            findings: The attacked inputs, for each aim.

        Returns:
            The measurements of the harm and of the baselines; and the worst inputs among the
            candidates.
        """

    def utility(self, model: nn.Module, /) -> Measurements:
        """Scores a model with no attack.

        Args:
            model: Any model for the task, such as an undefended one.

        Returns:
            What it achieves on `x`.
        """

    def certified(self, evidence: Tensor, /) -> Measurements:
        """Turns what the bounds proved into the task's own metrics.

        Args:
            evidence: Bool `[networks, n]`, the rows proven safe; or, where the objective has no
                threshold, what `certify.possible_choices` gave.

        Returns:
            The measurements. With no threshold, a task that makes no choice gives none, and gets a
            bound on its objective instead.
        """

    def export(self, x_adv: Tensor, /) -> Mapping[str, Tensor]:
        """Gives further arrays to save with some inputs, such as the same in physical units.

        Args:
            x_adv: The worst inputs from `measure`, or the clean `x`.

        Returns:
            The arrays by name, which may be none.
        """


@runtime_checkable
class Task(Protocol):
    """A wireless problem: its data, its models, its attacker and its metrics.

    Every command works on any class with these members, which takes its settings as keywords.
    `advmimo.tasks.SimpleTask` supplies them from three methods, and is the easier start.

    A task may also have `further_attacks`: names that join the default four, where those fall
    short.
    """

    name: ClassVar[str]
    """What results and checkpoints call the task."""
    settings_type: ClassVar[type[Any]]
    """A dataclass, whose fields are the task's options on the command line and in a study."""
    reporting: ClassVar[Reporting]
    """Its metrics, and its words, figures and paper."""

    @property
    def settings(self) -> Any:
        """This task's settings, as an instance of `settings_type`."""

    @property
    def default_eps(self) -> float | str:
        """The budget of a run that gives none: a number in input units, or text such as "-30dB".

        It is on the class, unless it depends on the settings.
        """

    @property
    def training_setup(self) -> Training:
        """How the task trains a network."""

    @property
    def model_source(self) -> ModelSource:
        """The models that come with the task, and how a user's files make one."""

    @property
    def threat_model(self) -> Threat:
        """What the attacker may do, and in which unit. A run gives the budget."""

    def fitted_to(self, model: nn.Module, given: Collection[str], /) -> Self:
        """Adapts the task to a model, such as to the layout in which that takes its inputs.

        Args:
            model: The model that is to be tested.
            given: The names of the settings that the user set.

        Returns:
            The task with the settings that `model` implies, which may be this one.
        """

    def test_set(self, model: nn.Module, sampling: Sampling, /) -> TestSet:
        """Chooses the inputs on which a model is tested.

        Args:
            model: A model that the task is fitted to.
            sampling: How many inputs are wanted, from which seed and on which device.

        Returns:
            A test set with no input that `model` was trained on.
        """
