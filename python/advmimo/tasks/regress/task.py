"""Regression as a `Task`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from torch import nn

from advmimo.errors import InputError
from advmimo.results.reporting import Reporting, Screen
from advmimo.results.runs import Run
from advmimo.tasks.protocol import Sampling
from advmimo.tasks.regress.measures import CAPPED_MSE, MSE, MSE_CEILING, NMSE, POOLED_NMSE
from advmimo.tasks.regress.settings import Settings
from advmimo.tasks.regress.targets import RegressionData
from advmimo.tasks.regress.test_set import RegressTestSet
from advmimo.tasks.regress.training import RegressTrainer
from advmimo.tasks.supervised.base import SupervisedTask
from advmimo.tasks.supervised.outputs import outputs_of
from advmimo.tasks.supervised.reporting import reporting_for
from advmimo.tasks.supervised.screen import screen_of


def _screen(task: "RegressTask", runs: Sequence[Run]) -> Screen:
    has_nmse = all(NMSE in run for run in runs)
    metrics = [*[NMSE] * has_nmse, MSE, MSE_CEILING]
    screen = screen_of(task.settings, runs, metrics, ", each its own target" * task.is_autoencoder)
    if not has_nmse:
        note = "A target or an error is 0, so there is no NMSE; JSON has the pooled one."
    else:
        about = f" about {offset:g}" if (offset := task.dataset.target_offset) else ""
        note = f"NMSE is the mean of each sample's error over its target's power{about}."
    return screen._replace(below=[note, *screen.below])


@dataclass(frozen=True, kw_only=True)
class RegressTask(SupervisedTask, Settings):
    """Regression on your own samples: the attacker wants each estimate far from its target.

    `data` is the inputs `[n, ...]` and then the targets `[n, ...]`, as files or as arrays. With the
    inputs alone, the model is an autoencoder. Results have the mean squared error, and the
    normalised one in dB, from each sample's target t and output y:

        NMSE = 10 log10(mean over the samples of ‖y - t‖² / ‖t‖²)

    Both are taken about `target_offset`, if there is one. The settings are keywords, and a budget
    is as for `ClassifyTask`.

    Example:
        >>> import torch
        >>> from advmimo.experiments import AttackRun, run_attacks
        >>> x = torch.randn(20, 8, generator=torch.Generator().manual_seed(0))
        >>> model, data = torch.nn.Identity(), (x, x + 0.1)  # off by 0.1 with no attack
        >>> run = AttackRun(task="regress", model=model, data=data, attacks="pgd", eps=0.2)
        >>> (row,) = run_attacks(run).rows
        >>> round(row["clean_mse"], 3), round(row["mse"], 3)
        (0.01, 0.09)
    """

    name: ClassVar[str] = "regress"
    """What `--task` calls it."""
    settings_type: ClassVar[type[Any]] = Settings
    """The dataclass of its settings."""
    trainer: ClassVar[type[RegressTrainer]] = RegressTrainer
    """What makes its `training_setup`."""
    reporting: ClassVar[Reporting] = reporting_for(
        [NMSE, MSE, POOLED_NMSE, MSE_CEILING, CAPPED_MSE], _screen
    )
    """Its metrics: the NMSE, the MSE and the proven ceiling on that."""

    @cached_property
    def dataset(self) -> RegressionData:
        """The inputs and their targets, opened on first use."""
        if len(self.data or ()) not in (1, 2):
            raise InputError(
                "the regress task needs --data INPUTS --data TARGETS, or for an autoencoder "
                "the inputs alone"
            )
        return RegressionData(self.settings, self._stored)

    def _output_settings(self, model: nn.Module) -> dict[str, Any]:
        data = self.dataset
        outputs = outputs_of(model, data.inputs(data.probe[:3]), data.fixed_inputs(data.probe[:3]))
        return {"target_iq": data.target_layout(outputs)}

    def test_set(self, model: nn.Module, sampling: Sampling) -> RegressTestSet:
        """Chooses the samples on which a model is tested.

        Args:
            model: A model that the task is fitted to.
            sampling: How many samples are wanted, from which seed and on which device.

        Returns:
            A `TestSet` of the rows that `split` and `take` choose.
        """
        return RegressTestSet(self.dataset, model, self.threat_model, sampling)
