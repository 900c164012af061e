"""A norm that is asked for is the one that a bound holds in, whatever the threat's default."""

import pytest
import torch
from torch.special import ndtr

from advmimo import InputError, certify
from advmimo.objectives import SumAbove
from advmimo.threats import Threat
from tests.support import linear

X = torch.zeros(1, 4)


def proven(**budget):
    return certify.upper_bound(linear([[1.0] * 4]), X, SumAbove(9.0), **budget)


def verified(**budget):
    return certify.verify(linear([[1.0] * 4]), X, SumAbove(9.0), **budget).bound


def affine(**budget):
    return certify.affine_bounds(linear([[1.0] * 4]), X, **budget).interval()[1]


def smoothed(**budget):
    return certify.smoothed_bound(
        lambda x: x.sum(1),
        X,
        lambda total: (total > 0).float(),
        noise=1.0,
        limits=(0, 1),
        generator=torch.Generator().manual_seed(0),
        **budget,
    )


@pytest.mark.parametrize(
    ("own", "asked", "most"),
    [("l2", "linf", 2.0), ("linf", "l2", 1.0), ("l2", None, 1.0), ("linf", None, 2.0)],
)
def test_the_norm_is_the_one_asked_for_or_else_the_threats(own, asked, most):
    budget = {"eps": 0.5, "norm": asked, "threat": Threat(norm=own)}
    for bound in (proven, verified, affine):
        assert most <= bound(**budget).item() < most + 1e-4
    assert 0 <= smoothed(**budget).item() - ndtr(torch.tensor(most / 2)) < 0.05


@pytest.mark.parametrize("bound", [proven, verified, affine, smoothed])
def test_another_norm_beside_a_whole_budget_is_refused(bound):
    with pytest.raises(InputError, match="its own eps and norm"):
        bound(threat=Threat(eps=0.5, norm="l2"), norm="linf")
