"""Skipping the zeros of ReLUs changes no row's result, whichever product its tile takes."""

import copy
from itertools import pairwise

import pytest
import torch
from torch import nn

from advmimo import attacks
from advmimo.objectives import SquaredError
from tests.support import Foreign, share_close

ROWS = 176
# Whole panels and bands, ragged ones, and layers that are too narrow to have any.
WIDTHS = [(128, 128, 256, 128), (119, 250, 113, 127, 245), (9, 130, 40, 125, 120)]


class Residual(nn.Sequential):
    def forward(self, x):
        first = self[1](self[0](x))
        return self[4](self[3](self[2](first) + first))


def network(widths, kind=nn.Sequential):
    """Few of its ReLUs fire on small inputs, and all on large positive ones."""
    layers = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
        weight = nn.init.normal_(layers[-2].weight, 0, 2 / inputs**0.5)
        weight.data += 3 / inputs - weight.data.mean(1, keepdim=True)
        layers[-2].bias.data = -(torch.rand(outputs) + 1) * (2.0 if len(layers) == 2 else 1.4)
    return kind(*layers[:-1]).eval()


def firing(model, x):
    """The share of its first ReLUs, and of its last, that fire."""
    layers = list(model)
    return [(nn.Sequential(*layers[:end])(x) > 0).float().mean() for end in (2, -1)]


def pgd(model, x, targets, kernel):
    objective = SquaredError(targets) if kernel == "loop" else Foreign(SquaredError(targets))
    result = attacks.pgd(model, x, objective, eps=0.05, steps=2, backend="native")
    assert result.kernel == kernel
    return result


@pytest.mark.parametrize("kernel", ["loop", "pass"])
@pytest.mark.parametrize("widths", [*WIDTHS, "residual"], ids=str)
def test_a_row_fares_the_same_among_rows_that_fire_little_or_much(cpu_target, widths, kernel):
    model = network((70, 128, 128, 125), Residual) if widths == "residual" else network(widths)
    x, targets = torch.randn(ROWS, model[0].in_features), torch.randn(ROWS, model[-1].out_features)
    crowded = torch.full_like(x, 100.0)
    assert max(firing(model, x)) < 0.25 < 0.99 < min(firing(model, crowded))
    crowded[::8] = x[::8]
    sparse, plain = (pgd(model, rows, targets, kernel) for rows in (x, crowded))
    assert torch.equal(sparse.x_adv[::8], plain.x_adv[::8])
    assert torch.equal(sparse.value[::8], plain.value[::8])

    exact = attacks.pgd(
        copy.deepcopy(model).double(),
        x.double(),
        SquaredError(targets),
        eps=0.05,
        steps=2,
        backend="torch",
    )
    assert share_close(sparse.x_adv.double(), exact.x_adv) > 0.99
    assert share_close(sparse.value.double(), exact.value, 1e-3) > 0.97


def test_a_gradient_that_overflows_fares_the_same_too(cpu_target):
    model = network(WIDTHS[0])
    model[-1].weight.data *= 1e6
    x, targets = torch.randn(ROWS, 128), torch.randn(ROWS, 128)
    targets[::16] = 3e38
    among_many = pgd(model, x, targets, "loop")
    # Too few rows for the weights to be packed for those products.
    among_few = pgd(model, x[::8], targets[::8], "loop")
    assert torch.equal(among_many.x_adv[::8], among_few.x_adv)
