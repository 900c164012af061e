"""The convolutions and pools of a network that trains in torch."""

import torch
from torch import nn

from advmimo.backends.image_layers import image_layers


def layers(numbers):
    """A weight's gradient is added up along the lanes, so only whole numbers give the same bits."""
    first, last = nn.Conv2d(2, 5, (2, 3), padding=1), nn.Conv2d(5, 2, 3, padding=2, dilation=2)
    network = nn.Sequential(first, nn.MaxPool2d(2), last, nn.MaxPool2d((1, 3)))
    x, behind = torch.randn(9, 2, 5, 39), torch.randn(9, 2, 3, 6)
    if numbers == "whole":
        x, behind = x.round(), behind.round()
        for parameter in network.parameters():
            parameter.data = torch.randn_like(parameter).round()
    with image_layers(network):
        outputs = network.requires_grad_(numbers == "whole")(x.requires_grad_())
    outputs.backward(behind)
