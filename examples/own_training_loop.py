"""An attack inside your own training loop. It always sees the current weights."""

import torch
from torch import nn

from advmimo import attacks
from advmimo.objectives import SquaredError

torch.manual_seed(0)
attack = attacks.PGD(eps=0.1, steps=5, random_start=True)


def readings(count):
    """A gain that two sensors measure: one loud and noisy, one faint and exact."""
    gain = torch.randn(count, 1)
    return torch.cat([gain + 0.3 * torch.randn(count, 1), 0.1 * gain], 1), gain


for name in ("plain", "adversarial"):
    model = nn.Sequential(nn.Linear(2, 32), nn.ELU(), nn.Linear(32, 1))
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(400):
        x, gain = readings(128)
        if name == "adversarial":
            x = attack(model, x, SquaredError(gain)).x_adv
        optimiser.zero_grad()
        (model(x) - gain).square().mean().backward()
        optimiser.step()
    x, gain = readings(2000)
    print(f"{name}: error under attack {attack(model, x, SquaredError(gain)).value.mean():.3f}")
