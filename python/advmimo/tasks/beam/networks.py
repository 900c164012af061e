"""The second paper's network, one for each base station."""

import math
from itertools import pairwise

import torch
from torch import nn

from advmimo.graph.weights import random_linear
from advmimo.models.joint import Joint

HIDDEN_WIDTHS = (256, 256, 256, 256)
DROPOUT = 0.05
# Inputs have an RMS of about a fifth at the link budget's scale.
_INPUT_GAIN = 5.0


def new_networks(
    stations: int, inputs: int, beams: int, batch_norm: bool, generator: torch.Generator
) -> Joint:
    """Each hears every base station's pilots, and scores its own beams: `[n, stations, beams]`."""
    networks = []
    for _ in range(stations):
        layers: list[nn.Module] = []
        for before, after in pairwise((inputs, *HIDDEN_WIDTHS)):
            spread = math.sqrt(2 / before) * (1 if layers else _INPUT_GAIN)
            layers.append(random_linear(before, after, spread, generator).module())
            layers += [nn.BatchNorm1d(after, dtype=torch.float32)] if batch_norm else []
            layers += [nn.ReLU(), nn.Dropout(DROPOUT)]
        head = random_linear(HIDDEN_WIDTHS[-1], beams, 1e-3, generator)
        networks.append(nn.Sequential(*layers, head.module()).eval())
    return Joint(networks)
