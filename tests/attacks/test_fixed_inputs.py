"""Models with further inputs, against a twin that has them among its frozen features."""

import numpy as np
import pytest
import torch
from torch import nn

from advmimo import FixedInputs, InputError, Joint, Shared, attacks, certify
from advmimo.backends.extensions import has_cpu_kernels
from advmimo.objectives import ChoiceCost, Margin, SumAbove
from advmimo.threats import Threat, Through
from tests.support import seeded

ROWS = 24


X, SNR = torch.randn(ROWS, 2, 3, generator=seeded()), torch.randn(ROWS, generator=seeded(1))
GAINS, PILOTS = torch.rand(ROWS, 2, 3, generator=seeded(2)) - 0.5, torch.linspace(1, 2, 6)
FIXED = FixedInputs(SNR, Shared(PILOTS), gains=GAINS, mode="scaled")


class Receiver(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(7, 1)
        self.layer.weight.data, self.layer.bias.data = torch.linspace(-1, 2, 7)[None], torch.ones(1)

    def forward(self, x, snr, pilots, *, gains, mode):
        received = (x * gains if mode == "scaled" else x).flatten(1) * pilots
        return self.layer(torch.cat([received, snr[:, None]], 1))


MODEL = Receiver()
CLEAN = FIXED.call(MODEL, X)[:, 0].detach()
SLOPES = GAINS.flatten(1) * PILOTS * MODEL.layer.weight[:, :6].detach()


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize(("norm", "dual"), [("linf", 1), ("l2", 2)])
@pytest.mark.parametrize("attack", [attacks.fgsm, attacks.pgd, attacks.mi_fgsm, attacks.auto])
def test_the_closed_form_is_reached(attack, norm, dual, backend):
    options = {"restarts": 1, "samples": 4} if attack is attacks.auto else {}
    options |= {"eps": 0.5, "norm": norm, "backend": backend, "fixed_inputs": FIXED}
    result = attack(MODEL, X, SumAbove(1e9), **options)
    assert torch.allclose(result.value, CLEAN + 0.5 * SLOPES.norm(dual, 1), atol=2e-3)
    assert torch.allclose(FIXED.call(MODEL, result.x_adv)[:, 0], result.value, atol=1e-5)
    if backend == "auto" and has_cpu_kernels(X.device):
        assert result.kernel == ("pass" if attack is attacks.mi_fgsm else "loop"), result.reason


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_they_follow_rows_that_are_dropped(backend):
    needed, budgets = (2 - CLEAN) / SLOPES.abs().sum(1), torch.tensor([0.1, 0.4, 1, 2])
    options = {"fixed_inputs": FIXED, "backend": backend}
    curve = attacks.success_curve(MODEL, X, SumAbove(2.0), budgets=budgets, **options)
    assert torch.equal(curve.eps[:, None] <= budgets, needed[:, None] < budgets)
    assert len(curve.rates.unique()) == 4
    found = attacks.spsa(MODEL, X, SumAbove(2.0), eps=1.0, steps=4, generator=seeded(), **options)
    assert torch.allclose(FIXED.call(MODEL, found.x_adv)[:, 0], found.value)


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_they_follow_the_draws_of_a_random_threat(backend):
    threat = Through(
        lambda x, u, _, fade: x + fade * u,
        size=(2, 3),
        draw=lambda x, generator: torch.rand(len(x), 1, 1, generator=generator),
    )
    options = {"threat": threat, "fixed_inputs": FIXED, "backend": backend, "generator": seeded()}
    result = attacks.fgsm(MODEL, X, SumAbove(0.0), eps=0.5, **options)
    assert torch.equal(result.variable.flatten(1), 0.5 * SLOPES.sign())


class Embedded(nn.Module):
    """It takes whole numbers, ends in a softmax, and writes to an input."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(torch.randn(4, 6, generator=seeded()))

    def forward(self, x, cell, bias):
        return (x.flatten(1) * self.table(cell) + bias.mul_(2)).softmax(1)


def test_numpy_arrays_of_any_type_are_taken_and_left_alone():
    model, cells, bias = Embedded(), np.arange(ROWS) % 4, np.ones((ROWS, 6))
    x, objective = X.double().numpy(), Margin(0)
    result = attacks.pgd(model, x, objective, eps=0.1, fixed_inputs=(cells, bias))
    logits = torch.from_numpy(result.x_adv).flatten(1) * model.table.weight[cells]
    assert np.allclose(result.value, objective(logits), atol=1e-5)
    assert (bias == 1).all()


def test_a_joint_passes_them_on_also_at_other_scales():
    joint, cost = Joint([Embedded(), Embedded()]), ChoiceCost(torch.arange(6.0))
    fixed = {"cell": torch.arange(ROWS) % 4, "bias": torch.zeros(ROWS, 6)}
    result = attacks.auto(joint, X, cost, eps=0.1, restarts=0, samples=0, fixed_inputs=fixed)
    assert torch.allclose(result.value, cost(joint(result.x_adv, **fixed)))


def test_a_universal_perturbation_needs_those_of_the_rows_it_is_fitted_on():
    options, objective = {"eps": 0.1, "fixed_inputs": FIXED, "steps": 20}, lambda out: out[:, 0]
    with pytest.raises(InputError, match="fit_on="):
        attacks.universal(MODEL, X, objective, fit_on=(X, objective), **options)
    first = Threat(fixed_inputs=FIXED.select(slice(5)))
    result = attacks.universal(MODEL, X, objective, fit_on=(X[:5], objective, first), **options)
    assert torch.allclose(result.delta.flatten(), 0.1 * SLOPES[:5].sum(0).sign())


@pytest.mark.parametrize(
    ("fixed", "message"),
    [
        ((SNR, PILOTS), r"fixed input 2 must have a row for each of x's 24.*Shared"),
        ({"snr": SNR * torch.nan}, "fixed input 'snr' holds NaN"),
    ],
)
def test_a_bad_one_is_named(fixed, message):
    with pytest.raises(InputError, match=message):
        attacks.fgsm(MODEL, X, SumAbove(0.0), eps=0.1, fixed_inputs=fixed)


def test_a_certificate_does_not_overlook_them():
    with pytest.raises(InputError, match="further inputs"):
        certify.upper_bound(MODEL, X, SumAbove(0.0), eps=0.1, threat=Threat(fixed_inputs=FIXED))
