"""Affine bounds are functions of the attacker's own variable, for each network of a model."""

import numpy as np
import pytest
import torch
from torch import nn

from advmimo import Joint, attacks, certify
from advmimo.io import load_model
from advmimo.models.layers import Affine
from advmimo.objectives import Margin, SumAbove
from tests.support import linear, mlp


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_linear_networks_get_their_own_weights_whatever_shift_they_start_with(backend):
    shifted = nn.Sequential(Affine(2), linear([[1.0, -3.0]], 0.5))
    shifted[0].centre += torch.tensor([10.0, 20.0])
    model, x = Joint([shifted, linear([[2.0, 4.0]])]), torch.randn(3, 2)
    lower, upper, _ = certify.affine_bounds(model, x, eps=0.5, backend=backend)
    weights, offsets = torch.tensor([[1.0, -3], [2, 4]]).double(), torch.tensor([50.5, 0]).double()
    for function in lower, upper:
        torch.testing.assert_close(function.weights, weights.expand(3, 2, 2))
        torch.testing.assert_close(function.offset, offsets.expand(3, 2), rtol=0, atol=1e-3)
    assert (lower.offset < offsets).all()
    assert (upper.offset > offsets).all()


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_ball_meets_its_closed_form_and_the_box_cuts_it(backend):
    model, x = linear([[3.0, 4.0, 12.0]]), torch.ones(1, 3)

    def rise(eps, **options):
        bound = certify.upper_bound(model, x, SumAbove(1e9), eps=eps, backend=backend, **options)
        return bound.item() - 19

    assert 26 < rise(2.0, norm="l2") < 26.001
    assert 10 < rise([2.0, 2.0, 0.0], norm="l2") < 10.001
    assert 9.5 < rise(2.0, norm="l2", bounds=(None, 1.5)) < 9.501


def test_ball_holds_its_points_as_float32_rounds_them():
    x = torch.full((1, 2), 1000.0)
    box = certify.affine_bounds(mlp(2, 1), x, eps=5e-5, norm="l2").box
    # Both features of a point on the sphere round up to the next number, 6.1e-5 away.
    rounded = (x.double() + 5e-5 / 2**0.5).float().double()
    assert (rounded - x).norm() > 8e-5
    assert rounded.sum() <= box.most(torch.ones(1, 2).double())


def test_no_rows():
    bounds = certify.affine_bounds(mlp(2, 5, 3), torch.empty(0, 2), eps=0.1)
    assert bounds.lower.weights.shape == (0, 3, 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "eps"),
    [
        ("modulation/vt_cnn2.h5", 1e-4),
        ("onnx/Convnet_avgpool.onnx", 0.005),
        ("onnx/cifar_base_kw.onnx", 0.02),
    ],
)
def test_published_network_is_bounded_close_to_its_attack(reference_data, name, eps):
    model = load_model(reference_data / "networks" / name)
    x = torch.from_numpy(np.load(reference_data / "networks/expected.npz")[f"{name}:x"]).float()
    margin = Margin(model(x).argmax(1))
    clean, found = (attacks.pgd(model, x, margin, eps=each, steps=5).value for each in (0, eps))
    bound = certify.upper_bound(model, x, margin, eps=eps, time_limit_s=0)
    assert (found <= bound).all()
    assert (bound - found).sum() < 0.5 * (found - clean).sum()
