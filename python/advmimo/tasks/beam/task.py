"""Beam prediction as a `Task`."""

import math
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor, nn

from advmimo.errors import InputError, choose
from advmimo.io.checkpoints import Checkpoint
from advmimo.io.layers import output_width
from advmimo.models.joint import Joint, gather_networks
from advmimo.models.origin import keep_origin, network_names, origin_of, was_trained_here
from advmimo.objectives import SquaredError
from advmimo.results.rows import Row, Summary
from advmimo.runtime.progress import Progress
from advmimo.tasks.beam import held_out
from advmimo.tasks.beam.array_data import check_learnable
from advmimo.tasks.beam.fit import check_fit
from advmimo.tasks.beam.networks import new_networks
from advmimo.tasks.beam.scenario import Scenario
from advmimo.tasks.beam.settings import SHIPPED, Settings
from advmimo.tasks.beam.summary import summarise, summarise_arrays
from advmimo.tasks.beam.trial import BeamTrial
from advmimo.tasks.beam.users import ArrayUsers, Users, array_users, read_source, scenario_users
from advmimo.training import Recipe, Records
from advmimo.training.plan import squared_error

_NO_TRAINING_USERS = "--split all leaves no users to train on; give --model"
_PAPER_BATCH = 100
_RECIPE = Recipe(steps=1200, batch_size=512, learning_rate=3e-3, warm_up_steps=20)
_PRIVATE_RECIPE = Recipe(steps=250, batch_size=2048, learning_rate=3e-3, clip_norm=1e-3)


@dataclass(frozen=True, kw_only=True)
class BeamTask(Settings):
    """A network for each base station scores its beams, from the pilots that all of them hear."""

    name: ClassVar[str] = "beam"
    default_eps: ClassVar[float] = 0.01
    training_attack_steps: ClassVar[int] = 3
    output_limit: ClassVar[None] = None
    units_depend_on_data: ClassVar[bool] = True
    shipped_models: ClassVar[Sequence[str]] = ()

    @cached_property
    def users(self) -> Users | ArrayUsers:
        if isinstance(self._source, Scenario):
            return scenario_users(self, self._source)
        return array_users(self, *self._source)

    @cached_property
    def _source(self) -> Scenario | tuple[Tensor, Tensor]:
        return read_source(self)

    def __getstate__(self) -> Row:
        """A pickled task carries the user's files, since a worker may not see this disk."""
        return asdict(self) | ({} if self.is_shipped else {"_source": self._source})

    def records(
        self, count: int | None, device: torch.device, progress: Progress
    ) -> tuple[Records, Row]:
        """A record is a user's location: inputs `[n, d]` and targets `[n, bs, beam]`."""
        if self.split == "all":
            raise InputError(_NO_TRAINING_USERS)
        users = self.users
        if count is not None and count > len(users.train):
            raise InputError(f"the scenario has {len(users.train):,} training users, not {count:,}")
        records = Records(users.inputs[users.train[:count]], users.train_targets[:count])
        if isinstance(users, ArrayUsers):
            check_learnable(records.inputs)
            return records, {"source": "arrays", **held_out.record_of(users)}
        source = {"source": users.scenario.name, "input_scale": users.scale}
        return records, source | held_out.record_of(users)

    def training_recipe(self, records: int, private: bool = False) -> Recipe:
        if self.recipe == "default":
            return _PRIVATE_RECIPE if private else _RECIPE
        return Recipe(
            steps=(15 if private else 10) * math.ceil(records / _PAPER_BATCH),
            batch_size=_PAPER_BATCH,
            optimiser="sgd" if private else "rmsprop",
            learning_rate=5e-4 if private else 0.25,
            final_share=1.0,
        )

    def new_network(self, generator: torch.Generator, private: bool = False) -> Joint:
        if private and self.split in ("numbered", "area") and not self.is_shipped:
            raise InputError(
                f"with --split {self.split} one user can move others in or out of the training, "
                "which voids privacy; leave it out"
            )
        stations, width = self.users.stations, self.users.inputs.shape[1]
        batch_norm = self.recipe == "paper" and not private
        return new_networks(stations, width, self.beams, batch_norm, generator)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return squared_error(outputs, targets)

    attacked_loss = loss

    def training_objective(self, targets: Tensor) -> SquaredError:
        return SquaredError(targets)

    def augment(self, batch: Records, generator: torch.Generator) -> Records:
        return batch

    def deploy(self, network: nn.Module) -> nn.Module:
        return network

    undeploy = deploy

    def shipped_model(self, name: str | None = None) -> None:
        if self.split == "all":
            raise InputError(_NO_TRAINING_USERS)

    def assemble(self, files: Sequence[tuple[Path, Checkpoint]]) -> Joint:
        def prepare(network: nn.Module, path: Path) -> nn.Module:
            outputs = output_width(network, self.users.inputs.shape[1], "the pilots")
            if outputs != self.beams:
                raise InputError(
                    f"the network's output width is {outputs}, but there are {self.beams} beams"
                )
            return network

        models = [(path, file.model) for path, file in files]
        joint = gather_networks(models, self.users.stations, "base stations", prepare)
        path, first = files[0]
        info = first.info if all(was_trained_here(file.info) for _, file in files) else {}
        keep_origin(joint, info | {"files": network_names(models), "written": path.stat().st_mtime})
        return joint

    def fitted_to(self, model: nn.Module, given: Collection[str]) -> "BeamTask":
        """With the split that `model` was trained under, if that can be known."""
        info = origin_of(model)
        if not was_trained_here(info):
            return self
        trained = info["settings"].get("split", "random")
        if self.split != "all" and (self.split == "area") != (trained == "area"):
            raise InputError(f"the model was trained with split {trained}, not {self.split}")
        trainings = [info, *info.get("earlier", ())]
        if self.split == "all" and any(map(self._is_own_shipped, trainings)):
            raise InputError("the model was trained on this scenario; leave out --split all")
        if "split" in info["data"] or self._both_shipped(info) or self.split == "numbered":
            return self
        task = self
        if self.split == "random":
            task = replace(self, split="numbered")
            vars(task)["_source"] = self._source
        held_out.check_numbered_split(task.users, model, info)
        return task

    def to_input_units(self, amount: float, unit: str, norm: str = "linf") -> float:
        """dB are the perturbation's power over the inputs' mean power."""
        if not unit:
            return amount
        choose("unit", unit, ["dB"])
        return float(self.users.input_rms * self._gain(norm) * 10 ** (min(amount, 1000) / 20))

    def physical_eps(self, eps: float, norm: str = "linf") -> Row:
        eps /= self._gain(norm)
        noise = self.users.noise_rms if isinstance(self.users, Users) else 0
        levels = {"eps_db": self.users.input_rms, "eps_noise_db": noise}
        return {
            key: 20 * math.log10(eps / rms) if eps and rms else None for key, rms in levels.items()
        }

    def trial(
        self,
        model: nn.Module,
        surrogate: nn.Module | None,
        samples: int | None,
        seed: int,
        device: torch.device,
        progress: Progress,
    ) -> BeamTrial:
        info, users = origin_of(model), self.fitted_to(model, ()).users
        if "split" in info.get("data", ()) and not self._both_shipped(info):
            users = held_out.unseen(users, info["data"])
        for base in info.get("earlier", ()):
            if not self._both_shipped(base):
                users = held_out.unseen_by_base(users, base)
        # A weak model is an honest result on its own data; on other data, it is a mistake.
        if "files" in info and not (was_trained_here(info) and self._suits(info)):
            check_fit(users, model, info["files"])
        return BeamTrial(users, model, samples, seed, device)

    def summary(self, rows: Sequence[Row]) -> Summary:
        return (
            summarise(self.users, rows) if isinstance(self.users, Users) else summarise_arrays(rows)
        )

    def _both_shipped(self, info: Row) -> bool:
        """This scenario, and the one that `info` describes training on. Those never change."""
        trained = info["settings"]
        return self.is_shipped and not trained.get("data") and trained.get("scenario") in SHIPPED

    def _is_own_shipped(self, info: Row) -> bool:
        return self._both_shipped(info) and info["settings"]["scenario"] == self.scenario

    def _suits(self, info: Row) -> bool:
        """False where the model is known to be for another scenario."""
        if self._both_shipped(info):
            return self._is_own_shipped(info)
        return isinstance(self.users, ArrayUsers) or held_out.may_share_rows(
            self.users, info["data"]
        )

    def _gain(self, norm: str) -> float:
        """A perturbation's norm over its RMS."""
        return math.sqrt(self.users.inputs.shape[1]) if norm.lower() == "l2" else 1.0
