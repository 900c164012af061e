"""What the two tasks' trainings share: their records, recipes and scaling."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from advmimo.errors import InputError
from advmimo.graph.ops.base import Shape
from advmimo.models.isolation import evaluating
from advmimo.models.widths import outputs_on
from advmimo.objectives import Objective
from advmimo.results.rows import Row
from advmimo.runtime.progress import Progress
from advmimo.runtime.seeding import stream
from advmimo.tasks.protocol import Training
from advmimo.tasks.supervised import networks
from advmimo.tasks.supervised.dataset import Dataset
from advmimo.tasks.supervised.levels import warn_of_coordinates
from advmimo.tasks.supervised.networks import Scaling
from advmimo.tasks.supervised.seen import Seen
from advmimo.tasks.supervised.settings import DataSettings
from advmimo.tasks.supervised.sides import Sides
from advmimo.training import Recipe, Records

_ATTACK_STEPS = 5
_EPOCHS, _PRIVATE_EPOCHS = 40, 30
_STEPS = (300, 3000)
_PRIVATE_STEPS = (100, 1000)
_LEARNABLE_SIZES = (0.05, 20.0)


@dataclass(frozen=True)
class Trainer:
    """Makes a task's `Training`. Under privacy nothing but the records depends on their values."""

    open: Callable[[], Dataset]
    private: bool = False

    def new_network(self, generator: torch.Generator) -> nn.Module:
        raise NotImplementedError

    def objective(self, targets: Tensor) -> Objective:
        raise NotImplementedError

    def suited_to(self, network: nn.Module, training: Training) -> Training:
        """With the loss and the objective for that network's kind of outputs."""
        raise NotImplementedError

    def facts(self, records: Records) -> Row:
        """What else the checkpoint says of the data."""
        return {}

    def training(self) -> Training:
        def for_network(network: nn.Module) -> Training:
            return self.suited_to(network, replace(plain, recipe=partial(_recipe, network)))

        plain = Training(
            records=self._records,
            recipe=partial(_recipe, nn.Identity()),
            new_network=lambda generator, private: self._as(private).new_network(generator),
            objective=self.objective,
            attack_steps=_ATTACK_STEPS,
            denoiser=self._denoiser,
            input_shape=lambda: self.sample_shape,
            public_facts=("source", "split", "classes"),
            for_privacy=lambda: self._as(True).training(),
        )
        return replace(plain, for_network=for_network)

    @cached_property
    def data(self) -> Dataset:
        data = self.open()
        if data.settings.fixed_input:
            raise InputError("a model with a --fixed-input can be attacked, but not trained here")
        return data

    @cached_property
    def sample_shape(self) -> Shape:
        return tuple(self.data.inputs(self.data.probe[:1]).shape[1:])

    @cached_property
    def some(self) -> Records:
        """Training rows, from which to take the scales."""
        return self._read(self._sides.for_training(self._sides.rows_at_once))

    def input_scaling(self) -> Scaling:
        settings = self.data.settings
        return self.scaling(self.some.inputs, settings.offset, settings.input_scale, "input")

    def scaling(self, rows: Tensor, offset: float | None, scale: float | None, of: str) -> Scaling:
        """From `rows`, unless the user gives a `scale` or they are private."""
        if rows.is_complex():
            raise InputError(
                "advmimo's own networks take I and Q as real numbers; leave out --iq complex, or "
                "give a complex network as --model-class"
            )
        if scale is None and not self.private:
            return Scaling.of(rows)
        size = float((rows - (offset or 0)).double().square().mean().sqrt())
        if self.private and not _LEARNABLE_SIZES[0] < size / (scale or 1) < _LEARNABLE_SIZES[1]:
            raise InputError(
                f"the {of}s are far from {scale or 1:g} in size, and a private model may not take "
                f"its scale from the records; from public knowledge, give their spread as "
                f"--{of}-scale, and any level that they lie about as "
                + ("--offset" if of == "input" else "--target-offset")
            )
        return Scaling.fixed(offset or 0.0, scale or 1.0)

    def trial_inputs(self) -> Tensor:
        """Like the inputs, and no record: a private run keeps those from the user's code."""
        like = self.data.inputs(self.data.probe[:1])
        return torch.randn(3, *like.shape[1:], dtype=like.dtype, generator=stream(0, "trial"))

    def trial_outputs(self, network: nn.Module) -> Tensor:
        """With their history for autograd."""
        outputs_on(network, x := self.trial_inputs())  # Names what does not fit.
        with torch.enable_grad(), evaluating(network):
            x = x.to(next(network.parameters(), x).device).requires_grad_()
            outputs: Tensor = network(x.clone())
        return outputs

    @cached_property
    def _sides(self) -> Sides:
        return Sides(self.data)

    def _as(self, private: bool) -> "Trainer":
        return self if private == self.private else replace(self, private=private)

    def _denoiser(self) -> nn.Module:
        kind, generator = self.data.settings.network, stream(0, "denoiser")
        return networks.denoiser(self.sample_shape, kind, self.input_scaling(), generator)

    def _records(
        self, count: int | None, device: torch.device, progress: Progress
    ) -> tuple[Records, Row]:
        sides = self._sides
        if self.private and self.data.settings.split == "all":
            raise InputError(
                "a private model keeps no record of its rows, so after --split all nothing could "
                "stop a test on them; leave it out"
            )
        rows = sides.for_training(count, self.private)
        if count is not None and count > len(rows):
            raise InputError(
                f"the data has {len(rows):,} training rows, not {count:,}; lower --samples"
            )
        warn_of_coordinates(self.data)
        records = self._read(rows, progress)
        source: Row = {"source": "arrays"} | self.facts(records)
        if self.private:
            return records, source | {"split": sides.counts(len(self.data))}
        source["columns"] = [each.header and list(each.header) for each in self.data.stored]
        return records, source | {"seen": Seen.of(records.inputs, sides.training_groups()).stored()}

    def _read(self, rows: Tensor, progress: Progress | None = None) -> Records:
        """In the file's order and in parts, which is quickest and takes no second copy."""
        first = self.data.inputs(rows[:1]), self.data.targets(rows[:1])
        records = Records(*(each.new_empty(len(rows), *each.shape[1:]) for each in first))
        done = 0
        for places in self._sides.parts(rows.argsort()):
            records.inputs[places] = self.data.inputs(rows[places])
            records.targets[places] = self.data.targets(rows[places])
            if progress is not None:
                progress("Reading", done := done + len(places), len(rows))
        return records


def check_trainable(settings: DataSettings) -> None:
    """That a default model can be trained on this data, and then be tested on it."""
    if settings.split == "all":
        raise InputError("--split all leaves no rows to train a model on; give --model")


def _recipe(network: nn.Module, records: int, private: bool) -> Recipe:
    def has(*kinds: type[nn.Module]) -> bool:
        return any(isinstance(layer, kinds) for layer in network.modules())

    batch = (64 if has(nn.Conv1d, nn.Conv2d) else 128) * (4 if private else 1)
    least, most = _PRIVATE_STEPS if private else _STEPS
    steps = math.ceil((_PRIVATE_EPOCHS if private else _EPOCHS) * records / batch)
    return Recipe(
        steps=min(max(steps, least), most),
        batch_size=batch,
        # Normalised layers bear a higher rate.
        learning_rate=1e-2 if has(nn.BatchNorm1d, nn.BatchNorm2d, nn.GroupNorm) else 3e-3,
        warm_up_steps=20,
        weight_decay=0.0 if private else 0.01,
        clip_norm=0.1,
    )
