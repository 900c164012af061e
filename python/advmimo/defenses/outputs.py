"""Defences that add a last layer, and so need no training."""

from dataclasses import dataclass, replace

import torch
from torch import nn

from advmimo.errors import InputError
from advmimo.graph.ops.base import Unsupported
from advmimo.graph.storing import graph_of_layers
from advmimo.graph.twin import twin
from advmimo.graph.weights import affine, linear
from advmimo.models.joint import map_networks, wrapped, wrapping_of
from advmimo.models.layers import SumLimit
from advmimo.models.noise import with_noise_of, without_noise
from advmimo.training.plan import Plan


class OutputDefense:
    """The base of the defences that only add a last layer: `Projection` and `BackOff`."""

    def apply(self, plan: Plan) -> Plan:
        """Adds the layer to the model that a training plan gives.

        Args:
            plan: The plan so far.

        Returns:
            A new plan that trains as before. The layer has no part in the training.
        """
        return replace(plan, wrap=lambda network: self.wrap(plan.wrap(network)))

    def wrap(self, model: nn.Module) -> nn.Module:
        """Adds the layer to a model that is trained already.

        Args:
            model: Any module. Of a `Joint`, each network gets the layer.

        Returns:
            A model that takes the same inputs, and ends in the layer.
        """
        bare = without_noise(model)
        ended = map_networks(bare, lambda each: wrapped(each, after=self._layer(each).eval()))
        return with_noise_of(model, ended)

    def _layer(self, network: nn.Module) -> nn.Module:
        raise NotImplementedError


@dataclass(frozen=True)
class Projection(OutputDefense):
    """Keeps the outputs within a limit on their sum, such as a base station's power budget.

    Negative outputs become 0, and all are then scaled down if their sum is too large:

        y_k ← max(y_k, 0) · min(1, total / Σ_i max(y_i, 0))

    No input can then break the limit, though an attack can still shift the outputs within it.

    Example:
        >>> import torch
        >>> from advmimo.defenses import Projection
        >>> model = Projection(count=3, total=500).wrap(torch.nn.Identity())
        >>> model(torch.tensor([[600.0, 400.0, -50.0]])).round()
        tensor([[300., 200.,   0.]])
    """

    count: int
    """How many outputs, from the first along the last axis, are limited. One further output is
    taken to be their sum, and is worked out again."""
    total: float
    """The most that they may sum to, in the outputs' unit."""

    def _layer(self, network: nn.Module) -> nn.Module:
        return SumLimit(self.count, self.total)


@dataclass(frozen=True)
class BackOff(OutputDefense):
    """Scales every output down, to leave a margin: the baseline that other defences must beat.

    Example:
        >>> import torch
        >>> from advmimo.defenses import BackOff
        >>> BackOff(0.5).wrap(torch.nn.Identity())(torch.tensor([[100.0, 40.0]]))
        tensor([[50., 20.]])
    """

    factor: float
    """What each output is multiplied by: above 0 and at most 1, such as 0.97."""

    def __post_init__(self) -> None:
        if not 0 < self.factor <= 1:
            raise InputError(
                f"the back-off factor must be above 0 and at most 1, not {self.factor}"
            )

    def _layer(self, network: nn.Module) -> nn.Module:
        like = next(network.parameters(), torch.empty(0))
        try:
            width = graph_of_layers(network).shape()[-1]
        except Unsupported:
            return affine(scale=self.factor).module().to(like.device)
        # The kernel would fold a plain scale into the weights before it, and round otherwise.
        return linear(self.factor * torch.eye(width), trainable=False).module().to(like)


def unwrapped(model: nn.Module, count: int) -> nn.Module:
    """A checkpoint's model as it was before any noise and its last `count` output defences."""

    def without(network: nn.Module) -> nn.Module:
        left = count
        while left and (parts := wrapping_of(network)):
            network, left = parts.network, left - 1
        if not left:
            return network
        graph = graph_of_layers(network)
        return twin(graph._replace(nodes=graph.nodes[:-left]))

    return map_networks(without_noise(model), without)
