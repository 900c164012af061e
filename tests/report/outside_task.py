"""A task as a user writes it, with names that the built-in tasks and the runs have too."""

from dataclasses import dataclass

import torch
from matplotlib.figure import Figure
from torch import nn

from advmimo.objectives import SquaredError
from advmimo.results import Metric, Picture, Reporting
from advmimo.settings import setting
from advmimo.tasks import SimpleTask
from advmimo.training import Recipe, Records

TOP1 = Metric("top1", "Right sign", "% of bursts", scale=100, digits=1, higher_is_better=True)
ERROR = Metric("mse", "Offset error", "Hz", scale=1000, digits=0, shown_as="column")


def figures(results):
    figure = Figure((3, 2))
    figure.subplots().plot(
        [run[ERROR] for run in results.runs], [run[TOP1] for run in results.runs]
    )
    yield Picture("trade_off", f"Sign against error, in {len(results.runs)} runs.", figure)


@dataclass(frozen=True, kw_only=True)
class Offset(SimpleTask):
    name = "offset"
    reporting = Reporting(metrics=[TOP1, ERROR], figures=figures)
    samples: int = setting(4, "Samples in a burst.")

    def draw(self, count, generator):
        x = torch.randn(count, self.samples, generator=generator)
        return Records(x, x.mean(1, keepdim=True))

    def new_network(self, generator, private):
        return nn.Sequential(nn.Linear(self.samples, 1))

    def training_recipe(self, records, private):
        return Recipe(steps=20, batch_size=32, learning_rate=0.1)

    def training_objective(self, targets):
        return SquaredError(targets)

    def row_metrics(self, outputs, targets):
        return {TOP1: (outputs * targets > 0)[:, 0], ERROR: (outputs - targets).abs()[:, 0]}
