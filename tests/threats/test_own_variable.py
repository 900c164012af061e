"""A threat whose variable is not the model's input, against a linear model's closed forms."""

import math
from dataclasses import dataclass, replace

import pytest
import torch
from torch import Tensor

from advmimo import InputError, attacks
from advmimo.attacks import testbed
from advmimo.defenses.private_attacks import is_built_in
from advmimo.experiments.labelled_attacks import labelled
from advmimo.objectives import SumAbove
from advmimo.threats import Threat
from tests.support import linear, seeded

ROWS, EPS = 24, 0.5
WEIGHT = torch.tensor([1.0, -2.0, 0.5, 1.5, -1.0, 0.25])
BROKEN = SumAbove(0.0)
NORMS = pytest.mark.parametrize("norm", ["linf", "l2"])


@dataclass(frozen=True, kw_only=True)
class Channel(Threat):
    """The attacker sends `[1, 3]` numbers through each row's own matrix."""

    matrices: Tensor

    def variable(self, x):
        return x.new_zeros(len(x), 1, 3)

    def inputs(self, x, variable):
        return x + (self.matrices * variable).sum(-1)

    def select(self, x, rows):
        return replace(super().select(x, rows), matrices=self.matrices[rows])


class Case:
    """Row i breaks at the budget `smallest[i]`, and half of them do within `EPS`."""

    def __init__(self, norm):
        self.model, self.order = linear([WEIGHT.tolist()]), math.inf if norm == "linf" else 2
        self.threat = Channel(matrices=torch.randn(ROWS, 6, 3, generator=seeded()))
        self.slope = (WEIGHT @ self.threat.matrices).norm(1 if norm == "linf" else 2, dim=1)
        self.smallest = (torch.randperm(ROWS, generator=seeded()) + 0.5) * 2 * EPS / ROWS
        self.x = -(self.smallest * self.slope)[:, None] * WEIGHT / WEIGHT.square().sum()
        self.arguments = self.model, self.x, BROKEN

    def sent(self, x_adv):
        """The variable that explains `x_adv`, which must lie where the row's own matrix reaches."""
        moved = (x_adv - self.x)[..., None]
        sent = self.threat.matrices.pinverse() @ moved
        assert torch.allclose(self.threat.matrices @ sent, moved, atol=1e-4)
        return sent[..., 0]

    def check(self, result):
        assert self.sent(result.x_adv).norm(self.order, dim=1).max() <= EPS + 1e-4
        assert torch.allclose(result.value, result.x_adv @ WEIGHT, atol=1e-4)


@NORMS
@pytest.mark.parametrize("attack", [attacks.fgsm, attacks.pgd, attacks.mi_fgsm])
def test_sign_attacks_reach_the_closed_form(attack, norm):
    case = Case(norm)
    result = attack(*case.arguments, eps=EPS, norm=norm, threat=case.threat)
    case.check(result)
    gain = result.value - case.x @ WEIGHT
    assert torch.allclose(gain, EPS * case.slope, rtol=1e-4)


def test_the_threats_rows_follow_when_broken_rows_are_dropped(path):
    case = Case("linf")
    backend = "torch" if path.kernel is None else "native"
    with_budget = replace(case.threat, eps=EPS)
    result = attacks.pgd(*case.arguments, threat=with_budget, early_stop=True, backend=backend)
    case.check(result)
    assert result.kernel != "loop"
    assert torch.equal(result.success, case.smallest < EPS)
    sizes = case.sent(result.x_adv).abs().amax(1)
    assert (sizes <= case.smallest + 2 * EPS / 40 + 1e-4).all()


@NORMS
@pytest.mark.parametrize("kind", [attacks.Auto, attacks.SPSA])
def test_searches_break_the_rows_that_can_be_broken(kind, norm):
    case = Case(norm)
    options = {"samples": 8, "restarts": 1} if kind is attacks.Auto else {}
    attack = kind(eps=EPS, norm=norm, threat=case.threat, generator=seeded(), **options)
    result = attack(*case.arguments)
    case.check(result)
    assert torch.equal(result.success, case.smallest < EPS)


@NORMS
def test_smallest_budgets_are_of_the_variable(norm):
    case, budgets = Case(norm), torch.tensor([0.25, 0.5, 1.0]) * EPS
    attack = attacks.MinEps(eps=EPS, norm=norm, threat=case.threat, samples=0, restarts=0)
    result = attack(*case.arguments)
    case.check(result)
    expected = torch.where(case.smallest < EPS, case.smallest, math.inf)
    assert torch.allclose(result.eps, expected.double(), rtol=0.02)
    curve = attacks.success_curve(*case.arguments, budgets=budgets, norm=norm, threat=case.threat)
    case.check(curve)
    assert curve.rates.tolist() == [0.125, 0.25, 0.5]


@NORMS
def test_noise_has_the_budgets_size_in_the_variable(norm):
    case = Case(norm)
    result = attacks.random_sign(*case.arguments, eps=EPS, norm=norm, threat=case.threat)
    assert case.sent(result.x_adv).norm(case.order, dim=1) == pytest.approx(EPS, abs=1e-4)


def test_a_universal_perturbation_is_one_value_of_the_variable():
    case, half = Case("linf"), slice(5)
    fit_on = case.x[half], SumAbove(1e3), case.threat.select(case.x, half)
    result = attacks.universal(*case.arguments, eps=EPS, threat=case.threat, fit_on=fit_on)
    case.check(result)
    assert result.delta.shape == (1, 3)
    assert result.delta.abs().max() == EPS
    assert torch.allclose(case.sent(result.x_adv), result.delta, atol=1e-4)


def test_limits_and_lists_of_models_apply_to_the_variable():
    case = Case("linf")
    threat = replace(case.threat, free=[True, False, True], bounds=(0, None))
    found = attacks.fgsm([case.model] * 2, case.x.numpy(), BROKEN, eps=EPS, threat=threat).x_adv
    expected = EPS * (WEIGHT @ threat.matrices > 0) * torch.tensor([1, 0, 1])
    assert torch.allclose(case.sent(torch.from_numpy(found)), expected, atol=1e-4)


@pytest.mark.parametrize(
    "attack",
    [
        attacks.FGSM(eps=EPS),
        attacks.MinEps(eps=EPS, samples=0, restarts=0, bisections=2),
        attacks.Universal(eps=EPS, steps=12),
    ],
    ids=lambda attack: type(attack).__name__,
)
def test_the_threats_rows_follow_the_parts_of_a_test_set(attack, monkeypatch):
    monkeypatch.setattr(testbed, "_CPU_ROWS_AT_ONCE", 10)
    case = Case("linf")
    tests = testbed.Testbed(case.x, case.threat, [(case.model, BROKEN)])
    (x_adv,) = labelled(("attack", attack)).run(tests).candidates
    assert 0.9 * EPS < case.sent(x_adv).abs().max() <= EPS + 1e-4
    with pytest.raises(InputError, match="need a built-in attack"):
        labelled(("own", EPS, lambda *arguments: attack(*arguments))).run(tests)


def test_nan_in_x_is_named_though_the_variable_has_none():
    case = Case("linf")
    case.x[3, 1] = math.nan
    with pytest.raises(InputError, match=r"x holds NaN or infinity, first at \[3, 1\]"):
        attacks.fgsm(*case.arguments, eps=EPS, threat=case.threat)


def test_private_training_does_not_trust_the_map_to_keep_rows_apart():
    assert is_built_in(attacks.PGD(threat=Threat(eps=EPS, free=[1, 0])))
    assert not is_built_in(attacks.PGD(eps=EPS, threat=Case("linf").threat))
