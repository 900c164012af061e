"""Attacking a convolutional modulation classifier from plain Python."""

import torch
from torch import nn
from torch.nn import functional as F

from advmimo import attacks


def bursts(count):
    """BPSK or QPSK at 10 dB, as `[count, I and Q, 32]`, with their labels."""
    labels = torch.randint(2, (count,))
    symbols = (
        torch.randn(count, 2, 32).sign() * torch.tensor([[1, 0], [0.707, 0.707]])[labels, :, None]
    )
    return symbols + 0.22 * torch.randn_like(symbols), labels


torch.manual_seed(0)
model = nn.Sequential(
    nn.Conv1d(2, 16, 3), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(16, 2)
)
optimiser = torch.optim.Adam(model.parameters(), 0.02)
for _ in range(150):
    x, labels = bursts(64)
    optimiser.zero_grad()
    F.cross_entropy(model(x), labels).backward()
    optimiser.step()

x, labels = bursts(500)
for eps in (0.0, 0.15, 0.3):
    # Any callable that gives one score a row is an objective.
    result = attacks.pgd(model, x, lambda y: F.cross_entropy(y, labels, reduction="none"), eps=eps)
    print(f"eps {eps}: accuracy {(model(result.x_adv).argmax(1) == labels).float().mean():.3f}")
