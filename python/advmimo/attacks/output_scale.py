"""A model with its outputs at another scale, where a choice among them has a gradient again."""

from typing import Any

import torch
from torch import Tensor, nn

from advmimo.models.isolation import Model
from advmimo.models.joint import map_networks, wrapped
from advmimo.models.layers import Affine
from advmimo.threats.region import Region

SOFTENINGS = (1e-1, 1e-2, 1e-3, 1e-6)
"""Factors on the outputs, for logits on which `ChoiceCost`'s softmax saturates."""


class _Scaled(nn.Module):
    """For a module with further inputs, which a `Sequential` would not pass on."""

    def __init__(self, network: nn.Module, factor: float) -> None:
        super().__init__()
        self.network, self.factor, self.training = network, factor, network.training

    def forward(self, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        return self.factor * self.network(x, *args, **kwargs)


def scaled(model: Model, factor: float, region: Region) -> Model:
    if not isinstance(model, nn.Module):
        return lambda x, /, *args, **kwargs: factor * model(x, *args, **kwargs)
    if region.fixed_inputs:
        return map_networks(model, lambda network: _Scaled(network, factor))
    return scaled_module(model, factor, region.centre.device)


def scaled_module(module: nn.Module, factor: float, device: torch.device) -> nn.Module:
    """It shares the module's weights, and runs on the whole-loop kernel if the module does."""
    layer = Affine(1).to(device, torch.float32)
    layer.scale.fill_(factor)
    return wrapped(module, after=layer)
