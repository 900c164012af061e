"""Models whose gradients are 0, NaN or missing, though their outputs can be moved."""

import math

import pytest
import torch
from torch import nn

from advmimo import InputError, Joint, attacks
from advmimo.backends import autograd_loop, scoring
from advmimo.objectives import ChoiceCost, SumAbove
from advmimo.tasks import power
from tests.support import GRADIENT_ATTACKS, linear

WEIGHTS = [1.0, -2.0, 3.0, -1.0, 2.0, 1.0]
QUANTISERS = {
    "round": lambda x: (x * 8).round() / 8,
    "decimals": lambda x: torch.round(x, decimals=1),
    "floor": lambda x: torch.floor(x * 8) / 8,
    "ceil in place": lambda x: x.mul_(8).ceil_().div_(8),
    "trunc": lambda x: (x * 8).trunc(),
    "//": lambda x: x // 0.125,
    "//=": lambda x: x.__ifloordiv__(0.125),
    "rounding mode": lambda x: torch.div(x, 0.125, rounding_mode="trunc"),
    "wrapped": lambda x: ((x * 8).round() + 100) % 360,
    "int": lambda x: (x * 8).int().float(),
    "int8": lambda x: 0.125 * ((x * 8).round().to(torch.int8).clamp(-99, 99) - 3),
    "one bit": torch.sign,
    "batched": torch.vmap(lambda row: (row * 8).round()),
}


def weighted(front):
    return lambda x: (front(x) * x.new_tensor(WEIGHTS)).sum(1)


def best_corner(x, eps):
    """Just inside it, where it is the best point of any rising `front`."""
    return x + x.new_tensor(WEIGHTS).sign() * (eps - 1e-5)


@pytest.mark.parametrize("name", QUANTISERS)
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_gradients_pass_straight_through_rounding(name, backend):
    model, x = weighted(QUANTISERS[name]), torch.randn(20, 6)
    result = attacks.pgd(model, x, SumAbove(1e9), eps=0.4, steps=4, backend=backend)
    assert torch.equal(result.value, model(best_corner(x, 0.4)))
    assert not result.stuck.any()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*jit.*:DeprecationWarning")
def test_rounding_is_found_in_torchscript():
    model, x = weighted(QUANTISERS["round"]), torch.randn(20, 6)
    traced = torch.jit.trace(QUANTISERS["round"], x)
    result = attacks.pgd(weighted(traced), x, SumAbove(1e9), eps=0.4, steps=6)
    assert torch.equal(result.value, model(best_corner(x, 0.4)))


@pytest.mark.parametrize("attack", [*GRADIENT_ATTACKS, attacks.universal])
def test_rounding_that_wraps_a_phase_keeps_its_true_gradient(attack):
    model, x = weighted(lambda phase: phase - phase.round()), torch.rand(9, 6) / 4 + 3
    result = attack(model, x, SumAbove(1e9), eps=0.2)
    assert torch.allclose(result.value, model(best_corner(x, 0.2)), atol=1e-3)
    assert not result.stuck.any()


def test_whole_metres_do_not_make_a_power_network_robust():
    network, over = power.load_networks("model1", "mr")[0], SumAbove(500.0, slice(0, 5))

    def model(x):
        return network((x * power.INPUT_UNIT_M).round() / power.INPUT_UNIT_M)

    x = power.to_inputs(power.load_test_drops().positions_m[:200], power.System())
    x = x[over(model(x)) <= 500]
    transferred = (over(model(attacks.pgd(network, x, over, eps=0.2).x_adv)) > 500).sum()
    assert attacks.pgd(model, x, over, eps=0.2).broken >= transferred - 1 > 50


STEPS = {
    "comparison": lambda x: (x > 0).float(),
    "beside a slope": lambda x: (x > 0).float() - 1e-3 * x,
    "remainder": lambda x: x - x % 1 + 1 - 1e-3 * x,
    "nearest level": lambda x: torch.stack([x + 1, 1 - x]).abs().min(0).indices - 1e-3 * x,
    "in NumPy": lambda x: torch.from_numpy(x.detach().numpy() > 0).float() - 1e-3 * x,
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name != "comparison")) for name in STEPS],
)
def test_auto_and_the_curves_go_on_to_queries(name):
    # Nearly all 24 bits must flip, as no sampled point has it.
    def model(x):
        return STEPS[name](x).sum(1)

    x, objective = torch.full((2, 24), -0.05), SumAbove(20.5)
    assert attacks.auto(model, x, objective, eps=0.2, restarts=1, samples=20).success.all()
    assert attacks.success_curve(model, x, objective, budgets=[0.2]).rates == 1


def test_min_eps_shrinks_its_budget_past_a_saturated_choice():
    # The costly output wins once the 30 features have risen by 0.5 each.
    model = linear(1000 * torch.stack([torch.zeros(30), torch.ones(30)]))
    model.bias.data[0] = 1000 * 15.0
    result = attacks.min_eps(model, torch.zeros(1, 30), ChoiceCost([0.0, 1.0], 0.5), eps=4)
    assert 0.5 <= result.eps.item() < 0.52


@pytest.mark.slow
def test_min_eps_shrinks_its_budget_past_a_comparison():
    attack = attacks.MinEps(eps=0.8, restarts=0, samples=0, bisections=8)
    result = attack(STEPS["comparison"], torch.full((1, 12), -0.05), SumAbove(9.5))
    assert 0.05 <= result.eps.item() < 0.06


@pytest.mark.slow
def test_queries_depend_on_no_other_row():
    model, x = weighted(STEPS["comparison"]), torch.randn(7, 6) / 2
    options = {"eps": 0.5, "restarts": 0, "samples": 2, "steps": 2}
    whole, part = (attacks.auto(model, rows, SumAbove(5.5), **options) for rows in (x, x[[5, 2]]))
    assert torch.equal(whole.x_adv[[5, 2]], part.x_adv)


def test_a_missing_gradient_is_named():
    x = torch.zeros(2, 6)
    with pytest.raises(InputError, match=r"discrete step.*auto or spsa"):
        attacks.pgd(weighted(STEPS["comparison"]), x, SumAbove(9.0), eps=1)
    with pytest.raises(InputError, match="detaches"):
        attacks.auto(weighted(torch.detach), x, SumAbove(9.0), eps=1)


NOT_FINITE = {
    "after a step": lambda x: x + torch.where(x < 0.02, 0.01 * (0.02 - x).sqrt(), 0),
    "everywhere": lambda x: x + torch.where(x > 5, (x - 5).sqrt(), 0),
    "norm at 0": lambda x: x + 0.01 * x.square().sum(1, keepdim=True).sqrt(),
    "infinite": lambda x: x + 0.01 * x.clamp_min(0).sqrt(),
}


@pytest.mark.parametrize("name", NOT_FINITE)
@pytest.mark.parametrize("attack", GRADIENT_ATTACKS)
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_attacks_go_on_past_a_gradient_that_is_not_finite(name, attack, norm):
    x, eps = torch.zeros(2, 4), 1.0 if norm == "linf" else 2.0
    result = attack(NOT_FINITE[name], x, SumAbove(3.9), eps=eps, norm=norm)
    assert torch.allclose(result.x_adv, torch.tensor(1.0), atol=0.02)
    assert result.success.all()


@pytest.mark.slow
def test_without_looking_such_rows_are_counted_apart(monkeypatch):
    """As on a GPU, where the host must not wait."""
    for module in (scoring, autograd_loop):
        monkeypatch.setattr(module, "may_look", lambda values: False)
    x = torch.tensor([[0.0, 0.0], [-9.0, -9.0]])
    result = attacks.pgd(NOT_FINITE["after a step"], x, SumAbove(1.5), eps=1.0)
    assert result.stuck.tolist() == [True, False]
    assert attacks.auto(NOT_FINITE["after a step"], x, SumAbove(1.9), eps=1.0).success[0]
    assert attacks.fgsm(torch.square, x, SumAbove(math.inf), eps=1.0).value.tolist() == [2, 200]


class Wrapped(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.layer, self.wrap = linear([[1.0, 1.0]]), wrap

    def forward(self, x):
        return self.wrap(self.layer(x))


@pytest.mark.parametrize("attack", [attacks.pgd, attacks.spsa, attacks.universal])
@pytest.mark.parametrize(
    ("wrap", "key", "message"),
    [(lambda y: (y, y), 0, r"tuple.*\[0\]"), (lambda y: {"power": y}, "power", r"dict.*'power'")],
)
def test_several_outputs_are_named_unless_the_objective_takes_them(attack, wrap, key, message):
    model, x = Wrapped(wrap), torch.zeros(2, 2)
    for case in [(model, SumAbove(1)), (model, lambda y: y.sum(1)), (Joint([model]), SumAbove(1))]:
        with pytest.raises(InputError, match=message):
            attack(case[0], x, case[1], eps=1.0)
    assert (attack(model, x, lambda outputs: outputs[key], eps=1.0).value > 1.9).all()


@pytest.mark.parametrize("form", [lambda m: m, lambda m: Joint([m]), lambda m: m.forward])
@pytest.mark.parametrize("scale", [1, 1000])
def test_auto_changes_a_choice_at_any_scale_of_the_logits(form, scale):
    # Only the corner where all 30 features are at their highest picks the costly output.
    model = linear(scale * torch.stack([torch.zeros(30), torch.ones(30)]))
    model.bias.data[0] = scale * 29.0
    objective = ChoiceCost([0.0, 1.0], threshold=0.5)
    result = attacks.auto(form(model), torch.zeros(2, 30), objective, eps=1, restarts=0, samples=0)
    assert result.success.all()
    assert torch.allclose(result.value, objective(model(result.x_adv)))


def test_a_module_in_a_lambda_is_not_taken_for_one_that_detaches():
    network, calls = linear(torch.tensor([WEIGHTS])), []
    network.requires_grad_().register_forward_hook(lambda *_: calls.append(None))

    def calls_for(model):
        calls.clear()
        attacks.auto(model, torch.zeros(2, 6), SumAbove(9.0), eps=0.1, restarts=0, samples=0)
        return len(calls)

    assert calls_for(lambda x: network(x)) == calls_for(network)
