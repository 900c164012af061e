"""Small private plans, and the sum of gradients that their steps take."""

import torch
from torch import nn

from advmimo import attacks
from advmimo.defenses import DifferentialPrivacy
from advmimo.training import Plan, Recipe, Records, Step
from tests.support import seeded

WIDTH = 4
SEQUENCE = (3, WIDTH)
PGD = attacks.PGD(eps=0.2, steps=2)


class Net(nn.Module):
    """`forward(self, x)` with these parts, and a dense layer `fc`."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.fc, self._forward = nn.Linear(WIDTH, WIDTH), forward
        for name, part in parts.items():
            is_buffer = type(part) is torch.Tensor
            (self.register_buffer if is_buffer else self.__setattr__)(name, part)

    def forward(self, x):
        return self._forward(self, x)


def bare(*shape, dtype=None):
    return nn.Parameter(torch.randn(shape, dtype=dtype))


def private_plan(network, shape=(WIDTH,), *defenses, count=10, clip_norm=0.01, **changes):
    inputs = torch.randn(count, *shape, generator=seeded(1))
    records = Records(inputs, torch.randn(count, WIDTH, generator=seeded(2)))
    recipe = Recipe(steps=2, batch_size=count, clip_norm=clip_norm)
    plan = Plan(**{"network": network, "records": records, "recipe": recipe} | changes)
    for defense in (DifferentialPrivacy(1), *defenses):
        plan = defense.apply(plan)
    return plan


def views_of(plan, rows):
    return plan.privacy.views(plan, plan.records.select(rows), Step(0, rows, seeded()))


def noiseless_sum(plan, rows):
    plan.privacy.gradient(plan, views_of(plan, rows))
    gradients = [p.grad.flatten() for p in plan.network.parameters() if p.requires_grad]
    return len(plan.records.inputs) * torch.cat(gradients)


def moved_by_each(plan, missing):
    """In clip norms."""
    rows = torch.arange(len(plan.records.inputs))
    whole = noiseless_sum(plan, rows)
    gaps = [(whole - noiseless_sum(plan, rows[rows != row])).norm() for row in missing]
    return torch.stack(gaps) / plan.recipe.clip_norm
