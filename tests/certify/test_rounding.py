"""No order of summation, no backend and no attack passes a bound."""

import copy
import operator
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch import nn

from advmimo import InputError, Joint, attacks, certify
from advmimo.models.layers import Affine
from advmimo.objectives import ChoiceCost, SquaredError, SumAbove
from tests.support import ACTIVATIONS, batch_norm, linear, mlp

NEVER = SumAbove(1e30)
ROUNDOFF = 2.0**-24


def bound_of(model, x, objective=NEVER, eps=0.0, **options):
    return certify.upper_bound(model, x, objective, eps=eps, time_limit_s=0, **options)


def added_in_turn(terms):
    return float(np.cumsum(np.asarray(terms, np.float32))[-1])


def always_rounded_up(count):
    """1, then terms just over half a step of the sum: each addition makes the worst error."""
    return torch.tensor([1.0] + [ROUNDOFF * 1.001] * (count - 1))


def normalised(widths, activation):
    layers = []
    for layer in mlp(*widths, activation=activation):
        if isinstance(layer, nn.Linear):
            nn.init.kaiming_normal_(layer.weight)
            layers += [layer, batch_norm(layer.out_features)]
        else:
            layers.append(layer)
    return nn.Sequential(batch_norm(widths[0]), *layers).eval()


def averaging(widths, activation):
    """Equal weights, so that the errors of a sum do not cancel."""
    model = mlp(*widths, activation=activation)
    for layer in model[::2]:
        nn.init.constant_(layer.weight, 1 / layer.in_features)
    return model


def check_against_auto(path, model, x, budgets, seconds=0.0):
    outputs = model(x).detach()
    for objective in (NEVER, SquaredError(outputs - 1), ChoiceCost(torch.randn_like(outputs))):
        for eps in budgets:
            found = path(attacks.auto, model, x, objective, eps=eps, restarts=1, steps=8)
            if objective is NEVER:
                # Just within reach of the attack, so that the tighter bounds work on every row.
                tight = SumAbove(found.value.min().item())
                bound = certify.upper_bound(model, x, tight, eps=eps, time_limit_s=seconds)
            else:
                bound = bound_of(model, x, objective, eps)
            assert bound.isfinite().all()
            assert (found.value <= bound).all()
            assert (objective(model(found.x_adv)) <= bound).all()


@pytest.mark.parametrize(
    ("make", "widths"), [(averaging, (2048, 4, 3)), (normalised, (4, 128, *[6] * 8, 3))]
)
def test_auto_stays_below_the_bound_of_a_wide_or_deep_network(path, make, widths):
    x = torch.tensor([[0.1], [0.7], [-0.9]]).expand(-1, widths[0])
    check_against_auto(path, make(widths, nn.ELU), x, [0.01])


@pytest.mark.slow
@pytest.mark.parametrize("make", [averaging, normalised])
@pytest.mark.parametrize(
    ("widths", "activation"),
    [
        ((4096, 8, 3), "relu"),
        ((8, 1024, 3), "sigmoid"),
        ((16, 200, 200, 100), "wide elu"),
        ((6, *[12] * 14, 3), "tanh"),
        ((6, *[24] * 8, 3), "leaky"),
    ],
)
def test_auto_stays_below_the_bounds_of_many_wide_and_deep_networks(path, make, widths, activation):
    x = torch.cat([torch.full((1, widths[0]), 0.3), torch.randn(2, widths[0])])
    check_against_auto(path, make(widths, ACTIVATIONS[activation]), x, [1e-6, 0.02], seconds=0.02)


@pytest.mark.parametrize("sign", [1, -1])
def test_mean_of_many_equal_terms(path, sign):
    model = linear(torch.full((1, 4096), sign / 4096))
    x = torch.tensor([[0.1], [0.3], [0.7], [0.9], [1.1]]).expand(-1, 4096)
    found = path(attacks.pgd, model, x, NEVER, eps=0.01, steps=4)
    assert (found.value <= bound_of(model, x, eps=0.01)).all()


@pytest.mark.parametrize("count", [100, 10_000])
def test_allowance_is_the_worst_case_and_little_more(count):
    x = always_rounded_up(count)
    exact, worst = x.double().sum().item(), added_in_turn(x)
    model = linear(torch.ones(1, count))
    # The kernel allows for its own float32 too.
    for backend, most in (("torch", 1.1), ("auto", 1.25)):
        bound = certify.upper_bound(model, x[None], NEVER, eps=0, backend=backend).item()
        assert worst <= bound < exact + most * (worst - exact)


def test_sums_in_the_objectives_are_allowed_for():
    terms, x = always_rounded_up(4000), torch.ones(1, 1)
    assert added_in_turn(terms) <= bound_of(linear(terms[:, None]), x).item()
    halves = Joint(linear(half[:, None]) for half in terms.chunk(2))
    assert added_in_turn(terms) <= bound_of(halves, x).item()
    errors = bound_of(linear(terms.sqrt()[:, None]), x, SquaredError(0.0))
    assert added_in_turn(terms) / 4000 <= errors.item()
    # Equal shares, and a sum of costs that always rounds up.
    costs = 1 + torch.arange(1, 4097).log2().floor().exp2() * ROUNDOFF * 1.001
    cost = bound_of(linear(torch.zeros(4096, 1)), x, ChoiceCost(costs))
    assert costs.double().mean() + 1e-5 < added_in_turn(costs) / 4096 <= cost.item()


class Scaled(nn.Module):
    def __init__(self, before=(), after=()):
        super().__init__()
        self.before, self.after, self.layer = before, after, linear([[1.0]])

    def forward(self, x):
        for factor in self.before:
            x = x * factor
        x = self.layer(x)
        for factor in self.after:
            x = x * factor
        return x


@pytest.mark.parametrize("place", ["before", "after"])
@pytest.mark.parametrize(
    "factors",
    [[1 + 0.5001 * 2**-23] * 300, [1e-25, 1e-19, 1e25, 1e19], [1e30, 1e30, 1e-30, 1e-30]],
    ids=["many", "underflow", "overflow"],
)
def test_each_folded_scale_is_allowed_for(place, factors):
    model, x = Scaled(**{place: factors}), torch.linspace(-1.9, 1.9, 50)[:, None]
    assert (model(x)[:, 0] <= bound_of(model, x)).all()


class Chain(nn.Module):
    """Layers, scales and shifts in any order, whose sizes differ by orders of magnitude."""

    def __init__(self, rng, width):
        super().__init__()
        self.layers, self.steps = nn.ModuleList(), []
        for kind in rng.choice(["linear", "norm", "curve", "mul", "truediv", "add", "sub"], 8):
            size = float(rng.normal() * 10 ** rng.uniform(-3, 4))
            if kind == "linear":
                self.layers.append(nn.Linear(width, width))
            elif kind == "norm":
                self.layers.append(batch_norm(width))
                self.layers[-1].running_mean.fill_(size)
            else:
                curve = ACTIVATIONS[rng.choice(list(ACTIVATIONS))]
                self.layers.append(curve() if kind == "curve" else nn.Identity())
            self.steps.append((getattr(operator, kind, None), size))
        self.last = nn.Linear(width, 2)

    def forward(self, x):
        for layer, (operation, size) in zip(self.layers, self.steps, strict=True):
            x = layer(x) if operation is None else operation(x, size)
        return self.last(x)


@pytest.mark.parametrize("count", [15, pytest.param(400, marks=pytest.mark.slow)])
def test_random_chains_stay_below_their_bounds_as_written_folded_and_exact(count):
    rng = np.random.default_rng(0)
    for _ in range(count):
        model = Chain(rng, 3).eval()
        x, eps = torch.randn(40, 3) * 10 ** rng.uniform(-3, 4), rng.choice([0, 1e-6, 1e-2])
        found = attacks.pgd(model, x, NEVER, eps=eps, steps=2)
        exact = copy.deepcopy(model).double()(found.x_adv.double())
        bound = bound_of(model, x, eps=eps)
        assert bound.isfinite().all()
        for value in (found.value, NEVER(model(found.x_adv)), NEVER(exact)):
            assert (value <= bound).all()


def test_overflow_inside_a_network_proves_nothing():
    model = nn.Sequential(linear([[1e30, -1e30]]), nn.Tanh(), linear([[1.0], [0.0]]))
    x = torch.full((1, 2), 1e10)
    assert bound_of(model, x).isinf().all()
    assert certify.possible_choices(model, x, eps=0.0).all()


def centred(centre):
    layer = Affine(1)
    layer.centre.fill_(centre)
    return nn.Sequential(layer, linear([[1.0]]))


def test_edges_of_the_box_are_taken_as_float32_rounds_them():
    model, x = centred(5e6), torch.full((1, 1), 5e6)
    assert model(x + 0.3).item() == 0.5 <= bound_of(model, x, eps=0.3).item() < 0.501
    clamped = (x + 1).clamp(max=5e6 + 0.3)
    assert model(clamped) <= bound_of(model, x, eps=1.0, bounds=(None, 5e6 + 0.3)) < 0.501
    assert model((x.double() + 0.3).float()) <= bound_of(model, x.double() + 0.3)


def test_float64_model_is_bounded_at_its_own_edges():
    model, x = centred(5e6).double(), torch.full((1, 1), 5e6 + 0.1, dtype=torch.float64)
    assert model(x + 0.2).item() <= bound_of(model, x, eps=0.2).item() < 0.30001
    network, rows = normalised((4, 8, 8, 2), nn.Tanh), torch.randn(20, 4)
    single, double = (
        bound_of(m, rows, eps=0.1) for m in (network, copy.deepcopy(network).double())
    )
    assert torch.allclose(single, double, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_refused(dtype):
    x = torch.randn(3, 4)
    cases = [(mlp(4, 2).to(dtype), x), (nn.Tanh(), x.to(dtype))]
    cases.append((nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2).to(dtype)), x))
    for model, rows in cases:
        with pytest.raises(InputError, match=f"computes in {dtype}"):
            bound_of(model, rows)
    with torch.autocast("cpu", dtype), pytest.raises(InputError, match="autocast"):
        bound_of(mlp(4, 2), x)


@contextmanager
def matmul_precision(precision):
    torch.set_float32_matmul_precision(precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(("precision", "bits"), [("high", 10), ("medium", 7)])
def test_bound_widens_for_tf32_and_bfloat16_products(precision, bits):
    almost = 1 + 0.99 * 2.0**-bits
    model, x = linear([[-almost] * 8]), torch.full((1, 8), almost)
    with matmul_precision(precision):
        bound = bound_of(model, x)
    # Cut to that many bits, every operand is 1.
    assert bound_of(model, x) < -8 <= bound < -7.98


@pytest.mark.parametrize("size", [1e9, 1e12, 1e15, 1e20, -1e15])
def test_large_logits_do_not_swallow_the_costs(size):
    model, x = linear([[size], [size / 2], [size / 3]]), torch.ones(50, 1)
    objective = ChoiceCost(torch.rand(50, 3, generator=torch.Generator().manual_seed(0)))
    bound = bound_of(model, x, objective)
    assert (objective(model(x)) <= bound).all()
    assert (bound <= 1.001).all()


def test_a_masked_logit_leaves_the_cost_tight():
    model, x = linear([[0.1], [0.2], [-1e12]]), torch.ones(1, 1)
    objective = ChoiceCost(torch.tensor([[0.3, 0.1, 1.0]]))
    assert 0 <= bound_of(model, x, objective) - objective(model(x)) < 1e-4
