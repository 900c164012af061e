"""How a regression trains: on the squared error, in units of the targets' own spread."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from advmimo.objectives import Objective, SquaredError
from advmimo.results.rows import Row
from advmimo.runtime.progress import Progress
from advmimo.tasks.protocol import Training
from advmimo.tasks.regress.targets import RegressionData, shaped_like
from advmimo.tasks.supervised import networks
from advmimo.tasks.supervised.training import Trainer
from advmimo.training import Records
from advmimo.training.plan import squared_error


class RegressTrainer(Trainer):
    data: RegressionData

    def new_network(self, generator: torch.Generator) -> nn.Module:
        settings, row, inputs = self.data.settings, self.sample_shape, self.input_scaling()
        if settings.is_autoencoder:
            return networks.autoencoder(row, settings.network, inputs, generator)
        targets = self.some.targets
        outputs = self.scaling(targets, settings.target_offset, settings.target_scale, "target")
        return networks.regressor(
            row, targets.shape[1:], settings.network, (inputs, outputs), self.private, generator
        )

    def objective(self, targets: Tensor) -> Objective:
        return SquaredError(targets)

    def suited_to(self, network: nn.Module, training: Training) -> Training:
        outputs, power = self.trial_outputs(network).detach(), self._power()
        shaped_like(self.data.targets(self.data.probe[:1]), outputs)

        def records(
            count: int | None, device: torch.device, progress: Progress
        ) -> tuple[Records, Row]:
            (inputs, targets), source = training.records(count, device, progress)
            return Records(inputs, shaped_like(targets, outputs)), source

        def loss(outputs: Tensor, targets: Tensor) -> Tensor:
            return squared_error(outputs, targets) / power

        return replace(training, records=records, loss=loss, attacked_loss=loss)

    def _power(self) -> float:
        """Raw channels' squared errors are so small that Adam would take them for 0."""
        settings = self.data.settings
        if self.private:
            scale = settings.input_scale if settings.is_autoencoder else settings.target_scale
            return (scale or 1.0) ** 2
        targets = self.some.targets
        return float((targets - targets.mean(0)).abs().double().square().mean()) or 1.0
