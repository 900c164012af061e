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
    def apply(self, plan: Plan) -> Plan:
        return replace(plan, wrap=lambda network: self.wrap(plan.wrap(network)))

    def wrap(self, model: nn.Module) -> nn.Module:
        """Any trained module, or each network of a `Joint`, followed by the layer."""
        bare = without_noise(model)
        ended = map_networks(bare, lambda each: wrapped(each, after=self._layer(each).eval()))
        return with_noise_of(model, ended)

    def _layer(self, network: nn.Module) -> nn.Module:
        raise NotImplementedError


@dataclass(frozen=True)
class Projection(OutputDefense):
    """No negative output among the first `count`, and their sum scaled down to `total`."""

    count: int
    total: float

    def _layer(self, network: nn.Module) -> nn.Module:
        return SumLimit(self.count, self.total)


@dataclass(frozen=True)
class BackOff(OutputDefense):
    """Every output times `factor`: the baseline that any other defence must beat."""

    factor: float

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
