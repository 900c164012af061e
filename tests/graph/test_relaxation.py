"""Every elementwise op's lines enclose it, and lie close."""

import pytest
import torch
from torch import nn

from advmimo import InputError, attacks
from advmimo.graph.ops.activations import ELU, GELU, Softplus
from advmimo.graph.ops.dense import Linear
from advmimo.objectives import SumAbove
from tests.support import BOUNDED


class SearchedELU(ELU):
    breakpoints = (0.0,)

    def turning_points(self, slope):
        return None


REGISTERED = [
    kind(*parameter)
    for kind in BOUNDED
    for parameter in ([(), (0.0,), (0.4,), (1.7,), (-0.5,)] if kind.field_names else [()])
    if (kind, parameter) != (Softplus, (0.0,))
]
EVERY = [*REGISTERED, SearchedELU(1.7)]


@pytest.mark.parametrize("op", EVERY, ids=repr)
def test_lines_enclose_dense_samples(op):
    low = 4 * torch.randn(300).double() * torch.logspace(-3, 3, 3).repeat(100)
    width = torch.rand(300).double() * torch.tensor([0, 1e-6, 0.1, 6, 30]).repeat(60)
    high = low + width
    x = torch.lerp(low, high, torch.linspace(0, 1, 1000).double()[:, None])
    slopes = [torch.randn(300).double() / 2, torch.ones_like(low), *op.first_slopes(low, high)]
    lines = [(slope, *op.intercepts(low, high, slope)) for slope in slopes]
    for slope, least, most in [*lines, (0, *op.interval(low, high))]:
        gaps = op.forward(x) - slope * x
        for slack in (gaps.amin(0) - least, most - gaps.amax(0)):
            assert (slack > -1e-14 * (1 + low.abs() + width)).all()
            # A kink can lie half a sample's step from the nearest one.
            assert (slack < 1e-6 + 2e-3 * width).all()


@pytest.mark.parametrize("op", EVERY, ids=repr)
def test_interval_holds_over_all_that_float32_can_reach(op):
    sizes = torch.logspace(-5, 29, 3000, dtype=torch.float64)
    values = op.forward(torch.cat([-sizes, sizes]))
    least, most = op.interval(-sizes[-1:], sizes[-1:])
    assert least <= values.min() <= least + 1e-3
    assert most >= values.max() >= most - 1e-3


@pytest.mark.parametrize("op", EVERY, ids=repr)
def test_derivative_is_autograds(op):
    x = (5 * torch.randn(500).double()).requires_grad_()
    (expected,) = torch.autograd.grad(op.forward(x).sum(), x)
    assert torch.allclose(op.derivative(x), expected, rtol=0, atol=1e-12)


def test_each_activation_is_computed_well_within_its_allowance(path):
    sizes = torch.cat([torch.logspace(-30, 3, 500), torch.linspace(0, 4, 2000)])
    x = torch.cat([sizes, -sizes])[:, None]
    for op in REGISTERED:
        model = nn.Sequential(Linear(torch.ones(1, 1)).module(), op.module())
        computed = path(attacks.pgd, model, x, SumAbove(1e30), eps=0.0, steps=0).value[:, None]
        exact = x.double()
        assert ((computed - op.forward(exact)).abs() <= op.rounding_error(exact, exact) / 2).all()


def test_missing_inflection_point_is_noticed():
    class Careless(GELU):
        breakpoints = GELU.breakpoints[1:]

    with pytest.raises(InputError, match="breakpoints of Careless miss"):
        Careless().interval(*torch.tensor([[-1.0], [1.0]]).double())
