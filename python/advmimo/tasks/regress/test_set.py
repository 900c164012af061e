"""Scoring a regression's errors."""

import math

from torch import Tensor, nn

from advmimo.attacks.testbed import Aim
from advmimo.errors import InputError
from advmimo.objectives import SquaredError
from advmimo.results.metrics import Metric
from advmimo.tasks.expectation import Expectation
from advmimo.tasks.regress import measures
from advmimo.tasks.regress.capped import Capped
from advmimo.tasks.regress.targets import RegressionData, shaped_like
from advmimo.tasks.supervised.outputs import outputs_of
from advmimo.tasks.supervised.test_set import ArrayTestSet, RowValues
from advmimo.threats.relative import real_numbers


class RegressTestSet(ArrayTestSet):
    data: RegressionData
    makes_a_choice = False

    def aims(self, model: nn.Module) -> list[Aim]:
        outputs = outputs_of(model, self.x[:2], self.fixed)
        return [Aim(model, SquaredError(shaped_like(self.targets, outputs)))]

    def expectation(self, model: nn.Module) -> Expectation:
        """A sample counts for at most the MSE of always answering with the mean target."""
        if not (cap := float(self.targets.var(0, correction=0).mean())):
            raise InputError("the test targets are all the same, so they give no cap on the error")
        targets = shaped_like(self.targets, outputs_of(model, self.x[:2], self.fixed))
        parts = [(model, Capped(SquaredError(targets), cap))]
        return Expectation(measures.CAPPED_MSE, parts, cap, False, self.x)

    def scores(self, model: nn.Module, x: Tensor) -> dict[Metric, RowValues]:
        outputs = outputs_of(model, x, self.fixed)
        if not outputs.isfinite().all():
            raise InputError("the model's outputs hold NaN or infinity")
        targets = shaped_like(self.targets, outputs)
        errors = real_numbers(outputs.reshape(targets.shape) - targets).double().square().sum(1)
        found = {measures.MSE: RowValues(errors / targets[0].numel())}
        powers = (real_numbers(targets).double() - self.data.target_offset).square().sum(1)
        if powers.all():
            found[measures.NMSE] = RowValues(errors / powers, _decibels)
        if powers.any():
            found[measures.POOLED_NMSE] = RowValues(errors / powers.mean(), _decibels)
        return found


def _decibels(ratio: float) -> float | None:
    return 10 * math.log10(ratio) if ratio else None
