"""What a task is. Anything with these methods fits; nothing needs to inherit."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from advmimo.attacks.base import Models
from advmimo.io import Checkpoint
from advmimo.objectives import Objective
from advmimo.results.rows import Row, Summary
from advmimo.runtime.progress import Progress
from advmimo.training import Recipe, Records


class AimedModel(NamedTuple):
    """What one run of an attack meets, and what it maximises."""

    target: Models
    objective: Objective | Sequence[Objective]


@runtime_checkable
class ChoosesAims(Protocol):
    """A trial that fits its attacks to the model that they meet."""

    def aims(self, model: nn.Module, /) -> Sequence[AimedModel]:
        """Attacked in turn, in place of each of the `objectives` on `target(model)`."""


class Trial(Protocol):
    """A model with the test inputs chosen for it."""

    @property
    def x(self) -> Tensor:
        """`[n, ...]`, in the model's input units."""

    @property
    def objectives(self) -> Sequence[Objective | Sequence[Objective]]:
        """Each is attacked in turn. A list has one for each model of `target`."""

    @property
    def movable(self) -> Tensor | None:
        """1 for each feature that the attacker may change and 0 for the rest; None for all."""

    @property
    def bounds(self) -> tuple[float, float] | None:
        """What no input may pass."""

    def target(self, model: nn.Module, /) -> Models:
        """How an attack meets `model`: as a list for a perturbation each, or whole for one."""

    def metrics(self, candidates: Sequence[Tensor], /) -> tuple[Row, Tensor]:
        """From an `x_adv` for each objective: the harm and the baselines; the worst inputs."""

    def certified(self, evidence: Tensor, /) -> Row:
        """Metrics from bool `[networks, n]`, the rows proven safe; or, where the objective has no
        threshold, from `certify.possible_choices`. A task that makes no choice then gives `{}`, and
        gets a bound on its objective."""

    def utility(self, model: nn.Module, /) -> Row:
        """What any model achieves on the clean inputs."""

    def export(self, x_adv: Tensor, /) -> Mapping[str, Tensor]:
        """Further arrays to save with `x_adv`, such as the same in physical units."""


@runtime_checkable
class Task(Protocol):
    """A wireless problem. It is a dataclass whose fields are its settings and CLI options."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    name: ClassVar[str]
    default_eps: ClassVar[float]
    training_attack_steps: ClassVar[int]
    units_depend_on_data: ClassVar[bool]
    shipped_models: ClassVar[Sequence[str]]

    @property
    def output_limit(self) -> tuple[int, float] | None:
        """How many leading outputs must sum to at most what, if the task has such a limit."""

    def records(
        self, count: int | None, device: torch.device, progress: Progress, /
    ) -> tuple[Records, Row]:
        """The training records, and where they came from under the key `source`."""

    def training_recipe(self, records: int, private: bool, /) -> Recipe:
        """The default way to train on that many records."""

    def new_network(self, generator: torch.Generator, private: bool, /) -> nn.Module:
        """The network to train. A private one must not mix the rows of a batch."""

    def loss(self, outputs: Tensor, targets: Tensor, /) -> Tensor:
        """`[rows]`."""

    def attacked_loss(self, outputs: Tensor, targets: Tensor, /) -> Tensor:
        """`[rows]`, for attacked rows in adversarial training."""

    def training_objective(self, targets: Tensor, /) -> Objective:
        """What the attack in adversarial training maximises."""

    def augment(self, batch: Records, generator: torch.Generator, /) -> Records:
        """Inputs and targets for the network, one row for each record."""

    def deploy(self, network: nn.Module, /) -> nn.Module:
        """The model that is stored and attacked, from the trained network."""

    def undeploy(self, model: nn.Module, /) -> nn.Module:
        """A network from which `deploy` makes `model` again."""

    def shipped_model(self, name: str | None, /) -> nn.Module | None:
        """One of `shipped_models`, by default the settings'. None has one trained and cached."""

    def assemble(self, files: Sequence[tuple[Path, Checkpoint]], /) -> nn.Module:
        """The model that a user's files make, if it fits the task."""

    def to_input_units(self, amount: float, unit: str, norm: str, /) -> float:
        """An `eps` that was typed with a physical unit, or with none."""

    def physical_eps(self, eps: float, norm: str, /) -> Row:
        """What `eps` means, under keys such as `eps_metres`."""

    def trial(
        self,
        model: nn.Module,
        surrogate: nn.Module | None,
        samples: int | None,
        seed: int,
        device: torch.device,
        progress: Progress,
        /,
    ) -> Trial: ...

    def summary(self, rows: Sequence[Row], /) -> Summary:
        """The rows of an evaluation, for people."""
