"""Power allocation as a `Task`."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor, nn

from advmimo.backends.isolation import evaluating
from advmimo.errors import InputError, choose
from advmimo.io.checkpoints import Checkpoint
from advmimo.io.files import SUFFIX
from advmimo.io.layers import output_width
from advmimo.models.joint import Joint, gather_networks, members
from advmimo.models.origin import keep_origin, network_names, origin_of, was_trained_here
from advmimo.objectives import SumAbove
from advmimo.results.rows import Row, Summary
from advmimo.runtime.cache import cached_file
from advmimo.runtime.progress import Progress
from advmimo.tasks.power import fit, networks
from advmimo.tasks.power.dataset import Dataset, load_dataset
from advmimo.tasks.power.foreign import check_networks, input_adapter, with_adapter
from advmimo.tasks.power.generation import simulate
from advmimo.tasks.power.geometry import to_inputs
from advmimo.tasks.power.held_out import record_of, without_training_drops
from advmimo.tasks.power.metrics import over_budget
from advmimo.tasks.power.settings import (
    HIDDEN_WIDTHS,
    INPUT_UNIT_M,
    MAX_POWER_MW,
    TRAINING_DROPS,
    Settings,
    System,
)
from advmimo.tasks.power.shipped import load_networks
from advmimo.tasks.power.simulation import optimal_powers
from advmimo.tasks.power.summary import summarise
from advmimo.tasks.power.symmetry import Symmetries
from advmimo.tasks.power.trial import PowerTrial, new_trial
from advmimo.tasks.power.user_data import Drops, from_dataset, read_drops
from advmimo.training import Recipe, Records
from advmimo.version import __version__

_METRES = {"m": 1.0, "cm": 0.01, "mm": 0.001, "km": 1000.0}
_RECIPE = Recipe(
    steps=14_000,
    batch_size=1024,
    optimiser="muon",
    learning_rate=4e-3,
    warm_up_steps=100,
    weight_decay=0.05,
)
_PRIVATE_RECIPE = Recipe(steps=4000, batch_size=2048, learning_rate=3e-3, clip_norm=0.1)
_RECIPES = {
    "model1": replace(_RECIPE, steps=40_000, learning_rate=6e-3, weight_decay=0.01),
    "model2": _RECIPE,
}


@dataclass(frozen=True, kw_only=True)
class PowerTask(Settings):
    """A network for each cell maps all users' positions to the powers of its own users."""

    name: ClassVar[str] = "power"
    default_eps: ClassVar[float] = 0.2
    training_attack_steps: ClassVar[int] = 5
    units_depend_on_data: ClassVar[bool] = False
    shipped_models: ClassVar[Sequence[str]] = tuple(HIDDEN_WIDTHS)

    @property
    def output_limit(self) -> tuple[int, float]:
        return self.users, MAX_POWER_MW

    def records(
        self, count: int | None, device: torch.device, progress: Progress
    ) -> tuple[Records, Row]:
        """A record is a drop: inputs `[n, 2 L K]`, and every cell's powers `[n, L, K]`."""
        drops = self._own_drops
        if drops is None:
            count = count or TRAINING_DROPS
            drops = from_dataset(self._cached_dataset(count, device, progress), self.precoder)
        if count is not None and count > len(drops.positions_m):
            raise InputError(f"the data holds {len(drops.positions_m):,} drops, not {count:,}")
        positions = drops.positions_m[:count]
        source = drops.source | (record_of(positions, self) if self.data else {})
        if drops.powers_mw is not None:
            if not drops.names_precoder:
                self._check_precoder_of(drops)
            return Records(to_inputs(positions, self), drops.powers_mw[:count].float()), source
        # Positions alone, as a test set has them, get their optimum from the simulator.
        powers = optimal_powers(
            positions.to(device), self.precoder, antennas=self.antennas, progress=progress
        )
        return Records(to_inputs(positions, self), powers.float().cpu()), source

    def training_recipe(self, records: int, private: bool = False) -> Recipe:
        return _PRIVATE_RECIPE if private else _RECIPES[self.arch]

    def new_network(self, generator: torch.Generator, private: bool = False) -> nn.Module:
        self._check_own_scaling()
        return networks.new_network(self.system, self.arch, generator)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return networks.relative_squared_error(outputs, targets)

    def attacked_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return networks.excess_penalty(outputs)

    def training_objective(self, targets: Tensor) -> SumAbove:
        return over_budget(self.users)

    def augment(self, batch: Records, generator: torch.Generator) -> Records:
        """A random symmetry of each drop, which also brings a random cell to place 0."""
        inputs, powers = self._symmetries(batch.inputs, batch.targets, generator)
        return Records(inputs, networks.with_sum(powers[:, 0]))

    def deploy(self, network: nn.Module) -> Joint:
        return networks.for_every_cell(network, self.system)

    def undeploy(self, model: nn.Module) -> nn.Module:
        first = members(model)[0]
        moved, own = (each.state_dict().values() for each in (self.deploy(first), model))
        pairs = zip(moved, own, strict=False)
        if not all(torch.equal(*pair) for pair in pairs):
            raise InputError(
                "the cells' networks must be one network moved to each cell, as advmimo trains"
            )
        keep_origin(first, origin_of(model))
        return first

    def shipped_model(self, name: str | None = None) -> Joint:
        self._check_own_scaling()
        if self.system != System():
            raise InputError(
                f"the shipped networks are for {System()}; for another system, "
                "train one with `advmimo train` and pass it with --model"
            )
        return load_networks(name or self.arch, self.precoder)

    def assemble(self, files: Sequence[tuple[Path, Checkpoint]]) -> Joint:
        adapter, foreign = input_adapter(self), {path for path, file in files if not file.info}
        bare: list[nn.Module] = []

        def prepare(network: nn.Module, path: Path) -> nn.Module:
            source = f"{self.cells} cells of {self.users} users"
            outputs = output_width(network, self.input_width, source)
            if outputs not in (self.users, self.users + 1):
                raise InputError(
                    f"the network's output width is {outputs}, but a cell has {self.users} "
                    "powers, with or without their sum"
                )
            bare.append(network)
            return with_adapter(network, adapter) if path in foreign else network

        models = [(path, file.model) for path, file in files]
        joint, info = gather_networks(models, self.cells, "cells", prepare), files[0][1].info
        with evaluating(joint):
            if foreign:
                check_networks(members(joint), bare, network_names(models), self)
            elif was_trained_here(info):
                keep_origin(joint, info)
        return joint

    def fitted_to(self, model: nn.Module, given: Collection[str]) -> "PowerTask":
        """With the precoder that `model` was trained for, unless another is among those `given`."""
        info, figures = origin_of(model), ""
        if was_trained_here(info):
            precoder = info["settings"]["precoder"]
        else:
            probe = fit.probe_of(self.system)
            inputs = probe.inputs.to(next(model.parameters(), probe.inputs).device)
            with evaluating(model):
                powers = fit.powers_of(members(model), inputs, self)
            fit.check_order(powers, probe, [f"network {cell + 1}" for cell in range(self.cells)])
            verdict = fit.precoder_of(powers, probe)
            precoder, figures = verdict.likelier or self.precoder, f": {verdict.figures}"
            if precoder != self.precoder and not verdict.is_sure:
                if "precoder" in given:
                    return self
                raise InputError(f"give --precoder, which these networks do not settle{figures}")
        if precoder != self.precoder and "precoder" in given:
            raise InputError(
                f"the networks were trained with precoder {precoder}, not {self.precoder}{figures}"
            )
        if precoder != self.precoder and figures:
            logging.getLogger(__name__).warning("Taking --precoder %s%s.", precoder, figures)
        return self if precoder == self.precoder else replace(self, precoder=precoder)

    def to_input_units(self, amount: float, unit: str, norm: str = "linf") -> float:
        if not unit and self.scaling == "zscore" and not self.statistics:
            return amount
        if not unit:
            raise InputError(
                "with --scaling or --statistics a bare number is ambiguous; give a unit, as in 5m"
            )
        return amount * _METRES[choose("unit", unit, _METRES)] / INPUT_UNIT_M

    def physical_eps(self, eps: float, norm: str = "linf") -> Row:
        # Rounded, so that 10m comes back as 10 and not as 9.999999999999998.
        return {"eps_metres": float(f"{eps * INPUT_UNIT_M:.14g}")}

    def trial(
        self,
        model: nn.Module,
        surrogate: nn.Module | None,
        samples: int | None,
        seed: int,
        device: torch.device,
        progress: Progress,
    ) -> PowerTrial:
        self.fitted_to(model, ["precoder"])
        drops = self._own_drops
        drops = drops and without_training_drops(drops, origin_of(model), self.system)
        return new_trial(self, drops, model, surrogate, samples, seed, device, progress)

    def summary(self, rows: Sequence[Row]) -> Summary:
        return summarise(self, rows)

    def __getstate__(self) -> Row:
        """A pickled task carries the user's drops, since a worker may not see this disk."""
        return asdict(self) | {"_own_drops": self._own_drops}

    @cached_property
    def _own_drops(self) -> Drops | None:
        return read_drops(Path(self.data[0]), self) if self.data else None

    @cached_property
    def _symmetries(self) -> Symmetries:
        return Symmetries(self.system)

    def _check_precoder_of(self, drops: Drops) -> None:
        assert drops.powers_mw is not None
        first = slice(fit.SIMULATED_DROPS)
        probe = fit.probe_at(drops.positions_m[first], self.system)
        fit.check_order(drops.powers_mw[first], probe, ["a part of powers_mw"] * self.cells)
        verdict = fit.precoder_of(drops.powers_mw[first], probe)
        if verdict.is_sure and verdict.likelier != self.precoder:
            raise InputError(f"in the data {verdict.figures}; give --precoder {verdict.likelier}")

    def _check_own_scaling(self) -> None:
        if self.scaling != "zscore" or self.statistics:
            raise InputError("--scaling and --statistics describe your own networks; give --model")

    def _cached_dataset(self, drops: int, device: torch.device, progress: Progress) -> Dataset:
        """At least `drops` drops."""
        name = f"power-{__version__}-L{self.cells}-K{self.users}-M{self.antennas}{SUFFIX}"
        with cached_file(name) as path:
            stored = len(load_dataset(path)) if path.exists() else 0
            return simulate(
                max(drops, stored), path, system=self.system, device=device, progress=progress
            )
