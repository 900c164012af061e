"""A model with its outputs at another scale, where a choice among them has a gradient again."""

import torch
from torch import nn

from advmimo.models.isolation import Model
from advmimo.models.joint import wrapped
from advmimo.models.layers import Affine

SOFTENINGS = (1e-1, 1e-2, 1e-3, 1e-6)
"""Factors on the outputs, for logits on which `ChoiceCost`'s softmax saturates."""


def scaled(model: Model, factor: float, device: torch.device) -> Model:
    if isinstance(model, nn.Module):
        return scaled_module(model, factor, device)
    return lambda x: factor * model(x)


def scaled_module(module: nn.Module, factor: float, device: torch.device) -> nn.Module:
    """It shares the module's weights, and runs on the whole-loop kernel if the module does."""
    layer = Affine(1).to(device, torch.float32)
    layer.scale.fill_(factor)
    return wrapped(module, after=layer)
