"""What a task is, and the parts that it hands out. Nothing needs to inherit from a protocol."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, Self, runtime_checkable

import torch
from torch import Tensor, nn

from advmimo.attacks.testbed import Aim, Findings
from advmimo.attacks.testbed import Rehearsal as Rehearsal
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
    """How a task trains. A run makes a `Plan` of it, which the defences then change."""

    records: Callable[[int | None, torch.device, Progress], tuple[Records, Row]]
    """That many, or the task's default; and where they came from, under the key `source`."""
    recipe: Callable[[int, bool], Recipe]
    """The default, from the number of records and whether the training is private."""
    new_network: Callable[[torch.Generator, bool], nn.Module]
    """The network to train. A private one must not mix the rows of a batch."""
    objective: Callable[[Tensor], Objective]
    """What the attack in adversarial training maximises, from a batch's targets."""
    attack_steps: int
    """That attack's default."""
    attacker: Callable[[Records, torch.device, Progress], Attacker] | None = None
    """From all the records, where the task's `threat_model` and `objective` do not say it all."""
    loss: Loss = squared_error
    attacked_loss: Loss = squared_error
    """For the attacked rows in adversarial training."""
    bounded_loss: BoundedLoss | None = None
    """For certified training, where it does not follow from `objective` and `attacked_loss`."""
    augment: Callable[[Records, torch.Generator], Records] = unaugmented
    """Inputs and targets for the network, one row for each record."""
    deploy: Callable[[nn.Module], nn.Module] = _as_it_is
    """The model that is stored and attacked, from the trained network."""
    undeploy: Callable[[nn.Module], nn.Module] = _as_it_is
    """A network from which `deploy` makes that model again."""
    from_classes: Callable[[Sequence[Maker]], nn.Module] = _the_one
    """The network to train, from the user's `--model-class`, or from one for each network."""
    in_output_units: Callable[[nn.Module], nn.Module] = _as_it_is
    """A user's network with new weights, and any fixed layer that brings it near the targets."""
    for_network: Callable[[nn.Module], "Training"] | None = None
    """How a network from `undeploy` or `from_classes` trains, if that depends on it."""
    for_privacy: Callable[[], "Training"] | None = None
    """How it trains under privacy, if more than its network and its recipe differ."""
    decide: Callable[[Tensor], Tensor] | None = None
    """Targets from outputs, where they differ in kind, as class numbers do from scores."""
    denoiser: Callable[[], nn.Module] | None = None
    """An untrained one that suits the inputs, in place of a small dense autoencoder."""
    input_shape: Callable[[], Sequence[int] | None] = lambda: None
    """That of a row, for a model that is stored with no training, and so with no records."""
    output_limit: tuple[int, float] | None = None
    """How many leading outputs must sum to at most what, if the task has such a limit."""
    public_facts: Sequence[str] = ("source",)
    """Of what `records` says of their origin, the keys that a private checkpoint may keep."""
    units_depend_on_data: bool = False
    """A budget with a unit would leak the records, so private training takes a bare number."""


@dataclass(frozen=True, kw_only=True)
class ModelSource:
    """Where a task's models come from, other than from training."""

    assemble: Callable[[ModelFiles], nn.Module]
    """The model that a user's files make, if it fits the task."""
    shipped: Callable[[str | None], nn.Module | None]
    """One of `shipped_names`, by default the settings'. For None, one is trained."""
    shipped_names: Sequence[str] = ()
    has_default_beside: Callable[[nn.Module], bool] = lambda model: True
    """False where the default model is no fair match, or would train on this one's test rows."""
    pretrained: Callable[[], Path | None] = lambda: None
    """A checkpoint of what the default training gives with seed 0, to take in its place. Unlike a
    `shipped` model it does not serve a study's other seeds."""


class Sampling(NamedTuple):
    """Which test inputs are wanted."""

    samples: int | None = None
    """None leaves the number to the task."""
    seed: int = 0
    device: torch.device = torch.device("cpu")
    second_model: nn.Module | None = None
    """A task that tests only inputs which the model gets right asks the same of this one."""
    progress: Progress = silent
    withholds: bool = False
    """A model is private, so no measurement may be of a single record, such as its place."""


class TestSet(Protocol):
    """The test inputs that were chosen for a model, and how it is scored on them.

    If the attacker does not know these inputs, it also has `rehearsal(model) -> Rehearsal | None`.
    It may have `survey(model, eps) -> Row`: what further attacks on `model` add to a report's map.

    For a smoothed model it may have `expectation(network) -> Expectation`, which `certify` bounds
    in place of the share broken; `harm(x_adv) -> [n]`, to choose among the aims' candidates in
    place of the last aim's objective; and `has_front`, if its aims put layers before the networks.

    For `certify` it may have:
        limits(model, threat, seconds, backend, progress): The `Measurements` of a proof of its
            own, for an objective with no threshold.
        enclosure(network, x, threat): The same three, in a form that can be bounded and that
            reaches every output which they reach. With another network, its points are no attacks.
        joint_aim(model): The `Aim`, if any, by which one perturbation meets all the networks that
            `aims` takes apart. What it breaks is then what is measured.
        makes_a_choice: False, to skip `certify.possible_choices`.
    """

    @property
    def x(self) -> Tensor:
        """`[n, ...]`, in the model's input units."""

    @property
    def threat(self) -> Threat:
        """The task's `threat_model`, as it applies to these inputs and this model."""

    def aims(self, model: nn.Module, /) -> Sequence[Aim]:
        """The harms that can be done to `model`. A certificate must hold for each."""

    def search_aims(self, model: nn.Module, /) -> Sequence[Aim]:
        """What is attacked in turn: the `aims`, or forms of them that have better gradients."""

    def measure(self, findings: Findings, /) -> tuple[Measurements, Tensor]:
        """From what an attack found: the harm and the baselines; and the worst inputs."""

    def utility(self, model: nn.Module, /) -> Measurements:
        """What any model achieves on the clean inputs."""

    def certified(self, evidence: Tensor, /) -> Measurements:
        """From bool `[networks, n]`, the rows proven safe; or, where the objective has no
        threshold, from `certify.possible_choices`. A task that makes no choice then gives nothing,
        and gets a bound on its objective."""

    def export(self, x_adv: Tensor, /) -> Mapping[str, Tensor]:
        """Further arrays to save with `x_adv`, such as the same in physical units."""


@runtime_checkable
class Task(Protocol):
    """A wireless problem. Its class takes the settings as keywords.

    It may have `further_attacks`: names that join the default four, where those fall short.
    """

    name: ClassVar[str]
    settings_type: ClassVar[type[Any]]
    """A dataclass, whose fields are the task's options on the command line and in a study."""
    reporting: ClassVar[Reporting]
    """Its metrics, and its words, figures and paper."""

    @property
    def settings(self) -> Any:
        """A `settings_type`."""

    @property
    def default_eps(self) -> float | str:
        """A number or text with a unit. It is on the class, unless it depends on the settings."""

    @property
    def training_setup(self) -> Training: ...

    @property
    def model_source(self) -> ModelSource: ...

    @property
    def threat_model(self) -> Threat:
        """What the attacker may do, and in which unit. A run gives the budget."""

    def fitted_to(self, model: nn.Module, given: Collection[str], /) -> Self:
        """The task with the settings that `model` implies; `given` names those the user set."""

    def test_set(self, model: nn.Module, sampling: Sampling, /) -> TestSet:
        """For a model that the task is fitted to, with no input that it was trained on."""
