"""A model with its outputs at another scale, where a choice among them has a gradient again."""

import torch
from torch import nn

from advmimo.models.fixed_inputs import Followed
from advmimo.models.isolation import Model
from advmimo.models.joint import map_networks, wrapped
from advmimo.models.layers import Affine
from advmimo.threats.region import Region

SOFTENINGS = (1e-1, 1e-2, 1e-3, 1e-6)
"""Factors on the outputs, for logits on which `ChoiceCost`'s softmax saturates."""


def scaled(model: Model, factor: float, region: Region) -> Model:
    if not isinstance(model, nn.Module):
        return lambda x, /, *args, **kwargs: factor * model(x, *args, **kwargs)
    device = region.centre.device
    if region.fixed_inputs:
        return map_networks(model, lambda network: Followed(network, _scale(factor, device)))
    return scaled_module(model, factor, device)


def scaled_module(module: nn.Module, factor: float, device: torch.device) -> nn.Module:
    """It shares the module's weights, and runs on the whole-loop kernel if the module does."""
    return wrapped(module, after=_scale(factor, device))


def _scale(factor: float, device: torch.device) -> nn.Module:
    with device:  # A copy from the host would make it wait.
        layer = Affine(1).float()
    layer.scale.fill_(factor)
    return layer
