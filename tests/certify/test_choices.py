"""The outputs that can be the largest, where the region is halved, against a grid."""

import pytest
import torch
from torch.nn.functional import one_hot

from advmimo import Joint, certify
from tests.support import mlp


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_halving_leaves_the_choices_that_a_grid_finds(norm):
    torch.manual_seed(0)
    model = Joint(mlp(2, 24, 24, 12) for _ in range(2)).requires_grad_(False)
    x, grid = 3 * torch.randn(10, 2), torch.cartesian_prod(*[torch.linspace(-2, 2, 61)] * 2)
    if norm == "l2":
        grid = grid / (grid.norm(dim=1, keepdim=True) / 2).clamp_min(1)
    choices = model((x + grid[:, None]).flatten(0, 1)).argmax(2).unflatten(0, (-1, 10))
    made = one_hot(choices, 12).any(0).bool()
    plain, halved = (
        certify.possible_choices(model, x, eps=2.0, norm=norm, time_limit_s=s) for s in (0, 30)
    )
    assert (made <= halved).all()
    assert (halved <= plain).all()
    assert halved.sum() <= made.sum() + 2
    assert plain.sum() > made.sum() + 20
