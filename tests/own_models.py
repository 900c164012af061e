"""Modules as people write them, for rows of 8 numbers and 2 outputs, and a task that has them."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F

from advmimo.objectives import SquaredError
from advmimo.tasks import SimpleTask
from advmimo.training import Records


class Convolutional(nn.Module):
    def __init__(self, norm=nn.BatchNorm1d):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(2, 4, 3, padding=1), norm(4)
        self.drop, self.head = nn.Dropout(0.3), nn.Linear(8, 2)

    def forward(self, x):
        x = F.max_pool1d(F.relu(self.norm(self.conv(x.view(-1, 2, 4)))), 2)
        return self.head(self.drop(x.flatten(1)))


def grouped():
    return Convolutional(lambda channels: nn.GroupNorm(2, channels))


class Repeated(nn.Module):
    """One block, used three times."""

    def __init__(self):
        super().__init__()
        self.block, self.head = nn.Linear(8, 8), nn.Linear(8, 2)
        self.register_buffer("mixing", torch.randn(8, 8))
        self.gain = nn.Parameter(torch.ones(8))

    def forward(self, x):
        x = x @ self.mixing
        for _ in range(3):
            x = torch.tanh(self.block(x)) * self.gain
        return self.head(x)


class Tied(nn.Module):
    """Its graph has two weights where it has one."""

    def __init__(self):
        super().__init__()
        self.encoder, self.head = nn.Linear(8, 5), nn.Linear(8, 2)

    def forward(self, x):
        return self.head(F.linear(self.encoder(x).tanh(), self.encoder.weight.t()))


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        return self.head(x + torch.randn_like(x) if self.training else x)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(2, 4, batch_first=True), nn.Linear(4, 2)

    def forward(self, x):
        out, _ = self.lstm(x.reshape(-1, 4, 2))
        return self.head(out[:, -1])


class Spectral(nn.Module):
    """No graph. It has a complex weight, and state that is not in its `state_dict`."""

    def __init__(self, inputs=8, outputs=2):
        super().__init__()
        self.filter = nn.Parameter(torch.randn(inputs, dtype=torch.complex64))
        self.head = nn.Linear(inputs, outputs)
        self.window, self.steps = torch.rand(inputs), 0

    def forward(self, x):
        self.steps += self.training
        spectrum = torch.fft.fft(x * self.window) * self.filter
        return self.head(spectrum.abs()) * (1 + self.steps / 50)


class Edited(Spectral):
    def forward(self, x):
        return super().forward(x.flip(1))


def lazy():
    return nn.Sequential(nn.LazyLinear(8), Spectral())


def normalised():
    return nn.Sequential(nn.utils.spectral_norm(nn.Linear(8, 4)), nn.ReLU(), nn.Linear(4, 2))


@dataclass(frozen=True, kw_only=True)
class Sums(SimpleTask):
    name = "sums"
    output_limit = (2, 1.0)
    kind: str = "Spectral"

    def draw(self, count, generator):
        x = torch.randn(count, 8, generator=generator)
        return Records(x, x.view(-1, 2, 4).mean(2))

    def new_network(self, generator, private):
        return globals()[self.kind]()

    def training_objective(self, targets):
        return SquaredError(targets)
