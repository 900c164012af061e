"""Networks of the kinds that users bring, as they would write them."""

from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F


class Case(NamedTuple):
    model: nn.Module
    x: torch.Tensor
    aim: str


def pooled_classifier():
    model = nn.Sequential(
        *(nn.Conv1d(4, 16, 5, padding=2), nn.ReLU(), nn.MaxPool1d(2)),
        *(nn.Conv1d(16, 32, 5, padding=2), nn.ReLU(), nn.MaxPool1d(2)),
        *(nn.Flatten(), nn.Linear(32 * 16, 10)),
    )
    return Case(model, torch.randn(1000, 4, 64), "2.5x")


def _normalised(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs))


class CsiNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = _normalised(2, 2), nn.Conv2d(2, 2, 3, padding=1)
        self.encode, self.decode = nn.Linear(2048, 128), nn.Linear(128, 2048)
        self.refinements = nn.ModuleList(
            nn.Sequential(
                *(_normalised(2, 8), nn.LeakyReLU(0.3), _normalised(8, 16), nn.LeakyReLU(0.3)),
                _normalised(16, 2),
            )
            for _ in range(2)
        )

    def forward(self, x):
        code = self.encode(F.leaky_relu(self.first(x), 0.3).flatten(1))
        x = self.decode(code).view(-1, 2, 32, 32)
        for refine in self.refinements:
            x = F.leaky_relu(x + refine(x), 0.3)
        return torch.sigmoid(self.last(x)).flatten(1)


def csinet():
    return Case(CsiNet(), torch.rand(128, 2, 32, 32), "2.5x")


class ResNet(nn.Module):
    def __init__(self, channels=32):
        super().__init__()
        self.first, self.head = nn.Conv1d(2, channels, 3, padding=1), nn.Linear(channels, 11)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                *(nn.Conv1d(channels, channels, 3, padding=1), nn.BatchNorm1d(channels), nn.ReLU()),
                *(nn.Conv1d(channels, channels, 3, padding=1), nn.BatchNorm1d(channels)),
            )
            for _ in range(3)
        )

    def forward(self, x):
        x = F.relu(self.first(x))
        for block in self.blocks:
            x = F.relu(x + block(x))
        return self.head(x.mean(-1))


def resnet():
    return Case(ResNet(), torch.randn(256, 2, 128), "1.5x")


class ResidualMlp(nn.Module):
    def __init__(self, width=128):
        super().__init__()
        self.first, self.head = nn.Linear(64, width), nn.Linear(width, 16)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, width)
            )
            for _ in range(3)
        )

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x).softmax(-1)


def residual_mlp():
    return Case(ResidualMlp(), torch.randn(2000, 64), "1.4x")


def _twice(channels, side, rows, **options):
    layers = [nn.Conv2d(1, channels, 1)]
    for _ in range(2):
        layers += [nn.ReLU(), nn.Conv2d(channels, channels, padding="same", **options)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1)), torch.randn(rows, 1, side, side)


LAYERS = {
    "3 x 3, 64 channels": lambda: _twice(64, 32, 32, kernel_size=3),
    "3 x 3, 256 channels": lambda: _twice(256, 8, 32, kernel_size=3),
    "3 x 3, 512 channels": lambda: _twice(512, 8, 32, kernel_size=3),
    "3 x 3, 1,024 channels": lambda: _twice(1024, 4, 32, kernel_size=3),
    "1 x 1, 256 channels": lambda: _twice(256, 16, 32, kernel_size=1),
    "3 x 3 in groups of 4": lambda: _twice(128, 16, 32, kernel_size=3, groups=32),
    "7 x 7, depthwise": lambda: _twice(256, 14, 32, kernel_size=7, groups=256),
    "dense, 2,048 wide": lambda: (ResidualMlp(2048), torch.randn(96, 64)),
}
CASES = {
    "pooled Conv1d": pooled_classifier,
    "CsiNet": csinet,
    "1-D ResNet": resnet,
    "residual MLP": residual_mlp,
}
