"""Complex inputs, against closed forms and against a twin that takes their parts."""

import numpy as np
import pytest
import torch
from torch import nn

from advmimo import InputError, attacks, certify
from advmimo.objectives import Margin, SquaredError, SumAbove
from advmimo.threats import Threat
from tests.support import seeded

X = torch.randn(6, 2, 3, dtype=torch.complex64, generator=seeded())
WEIGHT = torch.randn(2, 3, dtype=torch.complex64, generator=seeded(1))


class Correlator(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(WEIGHT.clone())

    def forward(self, x):
        return (x.flatten(1) @ self.weight.conj().flatten()).real[:, None]


def twin(parts):
    return Correlator()(torch.view_as_complex(parts))


@pytest.mark.parametrize(
    ("norm", "gain"), [("linf", torch.view_as_real(WEIGHT).abs().sum()), ("l2", WEIGHT.norm())]
)
def test_pgd_reaches_the_closed_form(norm, gain):
    result = attacks.pgd(Correlator(), X, SumAbove(1e9), eps=0.1, norm=norm)
    assert result.x_adv.dtype == X.dtype
    assert torch.allclose(result.value, Correlator()(X)[:, 0] + 0.1 * gain, atol=1e-4)


@pytest.mark.parametrize(
    ("attack", "options"),
    [
        (attacks.fgsm, {}),
        (attacks.random_sign, {}),
        (attacks.mi_fgsm, {"steps": 3, "step_size": 0.1}),
        (attacks.auto, {"restarts": 1, "steps": 3, "samples": 4}),
        (attacks.spsa, {"steps": 2, "pairs": 2}),
        (attacks.universal, {"steps": 3}),
    ],
)
def test_each_attack_does_what_it_does_to_the_parts(attack, options):
    eps, objective = torch.tensor([0.3, 0.0, 0.1]), SumAbove(1.0)
    ours = attack(Correlator(), X, objective, eps=eps, generator=seeded(), **options)
    parts = torch.view_as_real(X)
    theirs = attack(twin, parts, objective, eps=eps[:, None], generator=seeded(), **options)
    assert torch.equal(torch.view_as_real(ours.x_adv), theirs.x_adv)
    assert torch.equal(ours.x_adv[..., 1], X[..., 1])
    if attack is attacks.universal:
        assert torch.equal(torch.view_as_real(ours.delta), theirs.delta)


def test_a_curve_follows_the_closed_form():
    needed = (2 - Correlator()(X)[:, 0]) / torch.view_as_real(WEIGHT).abs().sum()
    budgets = torch.tensor([0.1, 0.3, 0.6, 2.0])
    curve = attacks.success_curve(Correlator(), X, SumAbove(2.0), budgets=budgets)
    assert torch.equal(curve.rates, (needed < budgets[:, None]).double().mean(1))


def test_numpy_and_conjugated_views_come_back_as_they_came():
    x = X.numpy().astype(np.complex128)
    found = attacks.fgsm(Correlator(), x, SumAbove(0.0), eps=0.1).x_adv
    assert found.dtype == np.complex128
    assert np.allclose(found - x, 0.1 * (WEIGHT.real.sign() + 1j * WEIGHT.imag.sign()).numpy())
    assert torch.equal(attacks.fgsm(Correlator(), X.conj(), SumAbove(0.0), eps=0).x_adv, X.conj())


def test_squared_error_of_complex_outputs():
    result = attacks.pgd(lambda x: 2j * x, X, SquaredError(2j * X), eps=0.5, norm="l2")
    assert torch.allclose(result.value, torch.tensor(4 * 0.5**2 / 6), rtol=1e-4)


@pytest.mark.parametrize(
    ("model", "objective", "message"),
    [
        (nn.Linear(3, 1), SumAbove(0.0), "fails on complex x"),
        (nn.Flatten(), SumAbove(0.0), "real scores"),
        (nn.Flatten(), Margin(0), "Margin needs real outputs"),
        (Correlator(), SquaredError(1j), "the model's outputs are real"),
    ],
)
def test_a_mismatch_is_named(model, objective, message):
    with pytest.raises(InputError, match=message):
        attacks.fgsm(model, X, objective, eps=0.1)


def test_there_is_no_bound():
    with pytest.raises(InputError, match="no bound for complex"):
        certify.upper_bound(Correlator(), X, SumAbove(0.0), eps=0.1)


SCALES = torch.tensor([0.5, 1, 2, 4, 8, 16]).view(6, 1, 1)


def test_the_smallest_budget_is_in_units_of_each_rows_scale():
    gain = torch.view_as_real(WEIGHT).abs().sum() * SCALES.flatten()
    found = attacks.MinEps(eps=5.0, threat=Threat(free=SCALES), restarts=0, samples=0)
    smallest = found(Correlator(), X, SumAbove(6.0)).eps
    excess = smallest / ((6 - Correlator()(X)[:, 0]) / gain)
    assert ((excess > 0.9999) & (excess < 1.02)).all()  # The bisection comes from above.


def test_a_universal_perturbation_takes_each_rows_scale():
    options = {"eps": 0.1, "threat": Threat(free=SCALES), "steps": 20}
    result = attacks.universal(Correlator(), X, lambda out: out[:, 0], **options)
    assert torch.allclose(result.delta, 0.1 * (WEIGHT.real.sign() + 1j * WEIGHT.imag.sign()))
    assert torch.allclose(result.x_adv, X + SCALES * result.delta, atol=1e-5)
    with pytest.raises(InputError, match="fit_on="):
        attacks.universal(Correlator(), X, SumAbove(0.0), fit_on=(X, SumAbove(0.0)), **options)
