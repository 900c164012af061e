"""Randomised smoothing: a network that is trained, and then always run, on noisy inputs."""

from dataclasses import dataclass, replace

import torch
from torch import nn

from advmimo.errors import InputError, check_positive
from advmimo.models.noise import Smoothed, standard_noise
from advmimo.training.plan import Plan, Records, Step, Views


@dataclass(frozen=True)
class NoisyViews:
    """A plan's `views`: the earlier ones, each with noise of its own."""

    earlier: Views
    noise: float

    def __call__(self, plan: Plan, batch: Records, step: Step) -> Records:
        return self.added_to(self.earlier(plan, batch, step), step.generator)

    def added_to(self, views: Records, generator: torch.Generator) -> Records:
        noise = self.noise * standard_noise(views.inputs, generator)
        return Records(views.inputs + noise, views.targets)


@dataclass(frozen=True)
class Smoothing:
    """Trains a network on noisy inputs, and keeps that noise in front of it afterwards.

    The result is a `Smoothed` model, f(x + n) with n ~ N(0, noise² I). A small change of x can move
    its mean harm only so far, whatever the network is, and `certify.smoothed_bound` proves how far.
    Apply it after any other defence, so that attacked views get the noise too.
    """

    noise: float
    """The standard deviation on each real number of the input, in input units."""

    def __post_init__(self) -> None:
        check_positive("noise", self.noise)

    def apply(self, plan: Plan) -> Plan:
        """Adds the noise to a training plan.

        Args:
            plan: The plan so far, which must not be smoothed already.

        Returns:
            A new plan, in which each view has noise of its own, and which gives a `Smoothed` model.
        """
        if isinstance(plan.views, NoisyViews):
            raise InputError("the plan is smoothed already; give Smoothing once")
        return replace(
            plan,
            views=NoisyViews(plan.views, self.noise),
            wrap=lambda network: self.wrap(plan.wrap(network)),
        )

    def wrap(self, model: nn.Module) -> nn.Module:
        """Puts the noise before a trained model, which suffers more than one that trained under it.

        Args:
            model: Any module that is not smoothed already.

        Returns:
            The `Smoothed` model.
        """
        if isinstance(model, Smoothed):
            raise InputError("the model is smoothed already; for another noise, give --fine-tune")
        return Smoothed(model, self.noise)
