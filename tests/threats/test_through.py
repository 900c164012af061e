"""A linear model behind a channel, where the best attack has a closed form."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
import torch

from advmimo import InputError, Joint, attacks, certify
from advmimo.objectives import SumAbove
from advmimo.threats import Threat, Through
from tests.support import linear, mlp, seeded

ROWS, EPS = 12, 0.5
WEIGHT = torch.tensor([1.0, -2.0, 0.5, 3.0, -1.0, 2.0])
MODEL, BROKEN = linear([WEIGHT.tolist()]), SumAbove(0.0)
NORMS = pytest.mark.parametrize("norm", ["linf", "l2"])
BACKENDS = pytest.mark.parametrize("backend", ["torch", "auto"])
KINDS = pytest.mark.parametrize("kind", ["real", "complex"])


def real_front(x, u, h):
    return x + (h @ u[..., None])[..., 0]


def complex_front(x, u, h):
    received = real_front(x, torch.complex(*u.unbind(-1)), h)
    return torch.cat([received.real, received.imag], 1)


class Case:
    """Row i breaks at the budget `smallest[i]`, and half of them do within `EPS`."""

    def __init__(self, kind="real", norm="linf", rows=ROWS):
        self.order = math.inf if norm == "linf" else 2
        if kind == "real":
            h = torch.randn(rows, 6, 3, generator=seeded())
            self.threat, weight = Through(real_front, (3,), h, norm=norm), WEIGHT
            self.gradient = WEIGHT @ h
        else:
            h = torch.randn(rows, 3, 2, generator=seeded(), dtype=torch.complex64)
            self.threat = Through(complex_front, (2, 2), h, norm=norm)
            # The output is Re(wᴴ(x + Hu)), whose gradient in u is Hᴴw.
            weight = torch.complex(*WEIGHT.chunk(2))
            self.gradient = torch.view_as_real(h.mH @ weight).flatten(1)
        self.slope = self.gradient.norm(1 if norm == "linf" else 2, dim=1)
        self.smallest = (torch.randperm(rows, generator=seeded()) + 0.5) * 2 * EPS / rows
        self.clean = -self.smallest * self.slope
        self.x = self.clean[:, None] * weight / WEIGHT.square().sum()

    def run(self, attack, **options):
        result = attack(MODEL, self.x, BROKEN, threat=self.threat, **options)
        assert self.sizes(result).max() <= options.get("eps", EPS)
        assert torch.equal(result.x_adv, self.threat.inputs(self.x, result.variable))
        gain = (self.gradient * result.variable.flatten(1)).sum(1)
        assert torch.allclose(result.value, self.clean + gain, atol=1e-4)
        return result

    def sizes(self, result):
        return result.variable.double().flatten(1).norm(self.order, dim=1)


@KINDS
@NORMS
@BACKENDS
def test_sign_attacks_reach_the_closed_form(kind, norm, backend):
    case = Case(kind, norm)
    for attack in (attacks.fgsm, attacks.pgd, attacks.mi_fgsm):
        result = case.run(attack, eps=EPS, backend=backend)
        assert result.kernel == (None if backend == "torch" else "pass")
        assert torch.allclose(result.value - case.clean, EPS * case.slope, rtol=1e-4)


@KINDS
@NORMS
@BACKENDS
def test_early_stop_ends_within_a_step_of_the_smallest_budget(kind, norm, backend):
    case = Case(kind, norm)
    result = case.run(attacks.pgd, eps=EPS, early_stop=True, backend=backend)
    assert torch.equal(result.success, case.smallest < EPS)
    excess = (case.sizes(result) - case.smallest)[result.success]
    assert excess.min() > -1e-6
    assert excess.max() <= 2 * EPS / 40 + 1e-5


@pytest.mark.parametrize(
    ("kind", "norm", "backend"),
    [
        ("complex", "l2", "auto"),
        ("real", "linf", "torch"),
        pytest.param("complex", "linf", "auto", marks=pytest.mark.slow),
        pytest.param("real", "l2", "torch", marks=pytest.mark.slow),
    ],
)
def test_smallest_budgets_and_the_curve_match_the_closed_form(kind, norm, backend):
    case = Case(kind, norm)

    def min_eps(*arguments, **options):
        return attacks.MinEps(samples=4, restarts=1, **options)(*arguments)

    expected = case.smallest.where(case.smallest < EPS, math.inf).double()
    # Of its ten bisections, the first few are made again.
    found = case.run(min_eps, eps=EPS, backend=backend).eps
    assert torch.allclose(found, expected, atol=EPS / 2**7)
    curve = case.run(attacks.success_curve, budgets=[EPS / 2, 0, EPS], backend=backend)
    assert curve.rates.tolist() == [0.25, 0, 0.5]


@NORMS
def test_queries_noise_and_a_universal_move_keep_to_the_variable(norm):
    case = Case("complex", norm)
    found = case.run(attacks.spsa, eps=EPS, steps=12, pairs=4, generator=seeded())
    assert found.success[case.smallest < 0.8 * EPS].all()
    assert case.sizes(case.run(attacks.random_sign, eps=EPS)) == pytest.approx(EPS)
    one = attacks.universal(MODEL, case.x, lambda y: y[:, 0], eps=EPS, threat=case.threat)
    best = EPS * case.gradient.mean(0).norm(1 if norm == "linf" else 2)
    assert float((one.value - case.clean).mean()) == pytest.approx(float(best), rel=1e-3)
    assert torch.equal(one.variable, one.delta.expand_as(one.variable))
    with pytest.raises(InputError, match="the threat's data is of x"):
        case.run(attacks.universal, eps=EPS, fit_on=(case.x.flip(0), BROKEN))


@pytest.mark.parametrize("rows", [1, 3, 6])
def test_data_follows_its_rows_where_another_axis_is_as_long(rows):
    case = Case(rows=rows)
    case.threat = replace(case.threat, free=[1.0, 1.0, 1.0])
    result = case.run(attacks.pgd, eps=1.1 * EPS, early_stop=True)
    assert torch.equal(result.success, case.smallest < 1.1 * EPS)


class Link(NamedTuple):
    channel: object
    more: dict


def test_numpy_arrays_nested_data_limits_and_separate_networks():
    case = Case()
    data = Link(case.threat.data.double().numpy(), {"sign": np.full((ROWS, 1), -1)})
    threat = Through(
        lambda x, u, link: real_front(x, u * link.more["sign"], link.channel),
        size=3,
        data=data,
        free=[True, False, True],
        bounds=(0, None),
        per_network=True,
    )
    joint = Joint([MODEL, linear([(-WEIGHT).tolist()])])
    result = attacks.fgsm(joint, case.x.numpy(), BROKEN, eps=EPS, threat=threat)
    expected = EPS * torch.stack([case.gradient < 0, case.gradient > 0]) * torch.tensor([1, 0, 1])
    assert result.x_adv.shape == (2, ROWS, 6)
    assert np.array_equal(result.variable, expected.numpy())


def test_float32_data_serves_float64_rows():
    case = Case("complex", "l2")
    result = attacks.fgsm(
        MODEL, case.x.numpy().astype(complex), BROKEN, eps=EPS, threat=case.threat
    )
    assert np.allclose(result.value, case.clean + EPS * case.slope, atol=1e-4)


def test_a_joint_runs_on_the_pass_kernel_and_in_inference_mode():
    joint = Joint([mlp(6, 8, 2), mlp(6, 8, 2)])
    with torch.inference_mode():
        case = Case("complex", "l2")
        native, plain = (
            attacks.pgd(joint, case.x, BROKEN, eps=EPS, steps=5, threat=case.threat, backend=each)
            for each in ("native", "torch")
        )
    assert native.kernel == "pass"
    assert torch.allclose(native.variable, plain.variable, atol=1e-4)


def test_auto_is_no_weaker_than_pgd_under_a_budget_of_power():
    case, model = Case("complex", "l2"), mlp(6, 16, 1, activation=torch.nn.Tanh)
    options = {"eps": 3.0, "threat": replace(case.threat, fixed_norm=True)}
    pgd = attacks.pgd(model, case.x, SumAbove(1e3), **options)
    auto = attacks.auto(model, case.x, SumAbove(1e3), restarts=0, samples=0, **options)
    assert (auto.value >= pgd.value).all()


def test_pgd_in_l2_travels_around_the_sphere():
    # The gradient at 0 points along the second axis, and the peak lies along the first.
    threat = Through(lambda x, u, _: x + u, size=2)

    def model(x):
        return 0.3 * x[:, :1].square() + 1e-3 * x[:, :1] + 0.05 * x[:, 1:]

    result = attacks.pgd(model, torch.zeros(1, 2), SumAbove(9.0), eps=1, norm="l2", threat=threat)
    angles = torch.linspace(0, 2 * torch.pi, 10_000)
    best = model(torch.stack([angles.cos(), angles.sin()], 1)).max()
    assert float(result.value) == pytest.approx(float(best), abs=1e-4)


def test_a_model_may_take_complex_inputs():
    case, weight = Case("complex", "l2"), torch.complex(*WEIGHT.chunk(2))

    def front(x, u, h):
        return real_front(x, torch.view_as_complex(u), h)

    threat = replace(case.threat, front=front)
    result = attacks.fgsm(
        lambda y: (y @ weight.conj()).real, case.x, BROKEN, eps=EPS, threat=threat
    )
    assert torch.allclose(result.value - case.clean, EPS * case.slope, rtol=1e-4)


def test_the_plain_threats_variable_is_x_adv():
    result = attacks.fgsm(MODEL, Case().x, BROKEN, eps=EPS)
    assert result.variable is result.x_adv


def in_place(x, u, h):
    x += real_front(0, u, h)
    return x


@BACKENDS
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": torch.ones(ROWS - 1, 6, 3)}, r"row for each of x's 12, but has shape \[11, 6"),
        ({"data": 2.0}, "what all rows share belongs in the front"),
        ({"front": lambda x, u, h: x[0] + u.sum()}, r"row for each of x's 12, not \[6\]"),
        ({"front": lambda x, u, h: (x, u)}, "not tuple"),
        ({"front": lambda x, u, h: u}, r"fails on what the threat's front gives, .* \[12, 3\]"),
        ({"front": lambda x, u, h: x + u.detach().sum()}, "front has no gradient"),
        ({"front": lambda x, u, h: x}, "front has no gradient"),
        ({"front": in_place}, "front wrote to x"),
        ({"data": torch.full((ROWS, 6, 3), math.nan)}, "of its data and u holds NaN"),
        ({"front": lambda x, u, h: x + (-u.square().sum(1, True) - 1).log()}, "holds NaN"),
        ({"front": lambda x, u, h: real_front(x, u, h) + torch.rand_like(x)}, "as draw="),
        ({"bounds": (0.1, 1)}, "the variable's start lies outside"),
        ({"front": None}, "front must be callable"),
        ({"size": (3, 0)}, "each length in size"),
        ({"size": ()}, "each length in size"),
        ({"draw": lambda x, generator: torch.ones(3)}, "the draw must have a row for each"),
        ({"free": [1, 0]}, r"does not broadcast to the variable's, \[12, 3\]"),
    ],
)
def test_a_threat_that_does_not_fit_gets_one_line(change, message, backend):
    case = Case()
    with pytest.raises(InputError, match=message) as caught:
        attacks.fgsm(
            MODEL, case.x, BROKEN, eps=EPS, threat=replace(case.threat, **change), backend=backend
        )
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("kind", ["real", "complex"])
def test_certificate_meets_the_closed_form(kind, norm):
    case = Case(kind, norm, rows=6)
    bound = certify.upper_bound(MODEL, case.x, BROKEN, eps=EPS, threat=case.threat)
    slack = bound - (case.clean + EPS * case.slope)
    assert 0 < slack.min() <= slack.max() < 2e-3


def test_a_fixed_norm_is_the_default_and_refuses_another():
    power = Threat(norm="l2", fixed_norm=True)
    assert attacks.PGD(eps=1).threat_model.within(power).norm == "l2"
    with pytest.raises(InputError, match="in the norm l2, not linf"):
        power.norm_for("linf")
    with pytest.raises(InputError, match="in the norm linf, not l2"):
        attacks.PGD(eps=1, norm="l2", threat=Threat(fixed_norm=True))
