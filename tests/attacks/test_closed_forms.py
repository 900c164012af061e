"""The attacks' public behaviour, against closed forms."""

import dataclasses
import math

import pytest
import torch

import advmimo
from advmimo import BackendError, InputError, Joint, attacks
from advmimo.backends import extensions
from advmimo.objectives import ChoiceCost, SquaredError, SumAbove
from tests.support import GRADIENT_ATTACKS, linear, mlp, seeded

SUM = SumAbove(0.0)


@pytest.mark.parametrize("attack", GRADIENT_ATTACKS)
def test_reaches_the_optimum_of_a_linear_model(path, attack):
    model, x = linear(torch.randn(4, 7)), torch.randn(33, 7)
    result = path(attack, model, x, SumAbove(1.0, outputs=slice(0, 3)), eps=0.2)
    best = model(x)[:, :3].sum(1) + 0.2 * model.weight[:3].sum(0).abs().sum()
    assert torch.allclose(result.value, best, atol=1e-4)
    assert torch.equal(result.success, best > 1)
    assert result.broken.shape == ()
    assert result.broken == (best > 1).sum()


def test_pgd_takes_its_steps_from_x_and_returns_the_last(path):
    # -|x| peaks at 0, so the steps hop to and fro over it.
    model = torch.nn.Sequential(linear([[1.0], [-1.0]]), torch.nn.ReLU(), linear([[-1.0, -1.0]]))
    x = torch.tensor([[-0.21]])
    for steps, expected in [(0, -0.21), (2, -0.01), (3, 0.09), (4, -0.01)]:
        result = path(attacks.pgd, model, x, SUM, eps=1.0, step_size=0.1, steps=steps)
        assert result.x_adv.item() == pytest.approx(expected, abs=1e-6)


def test_default_steps_are_the_papers(path):
    model, x = mlp(5, 30, 1, activation=torch.nn.Tanh), torch.randn(20, 5)
    for attack, options in [
        (attacks.pgd, {"steps": 40, "step_size": 0.1}),
        (attacks.mi_fgsm, {"steps": 10, "step_size": 0.2, "decay": 0.1}),
    ]:
        explicit = path(attack, model, x, SUM, eps=2.0, **options)
        assert torch.equal(path(attack, model, x, SUM, eps=2.0).x_adv, explicit.x_adv)


def test_early_stop_keeps_the_first_broken_point(path):
    x = torch.linspace(-1.05, 0.15, 97)[:, None] + 0.003
    result = path(attacks.pgd, linear([[1.0]]), x, SUM, eps=0.85, step_size=0.1, early_stop=True)
    travel = ((-x / 0.1).ceil().clamp_min(0) * 0.1).clamp_max(0.85)
    assert torch.allclose(result.x_adv, x + travel, atol=1e-5)
    assert result.broken == (x + travel > 0).sum()


def test_list_gives_each_model_its_own_perturbation(path):
    models, x = [linear([[1.0, 1.0]]), linear([[-3.0, 1.0]])], torch.zeros(5, 2)
    result = path(attacks.pgd, models, x, [SumAbove(1.5), SumAbove(1.5)], eps=0.5)
    assert torch.allclose(result.x_adv[:, 0], torch.tensor([[0.5, 0.5], [-0.5, 0.5]]))
    assert result.broken.tolist() == [0, 5]


def test_joint_adds_the_gradients(path):
    joint, x = Joint([linear([[1.0, 1.0]]), linear([[-3.0, 1.0]])]), torch.zeros(5, 2)
    assert joint(x).shape == (5, 2, 1)
    result = path(attacks.pgd, joint, x, SUM, eps=0.5)
    assert torch.allclose(result.x_adv, torch.tensor([-0.5, 0.5]).expand(5, 2))
    assert torch.allclose(result.value, torch.tensor(2.0))


def test_random_draws_follow_the_generator(path):
    models, x = [mlp(50, 2)] * 2, torch.zeros(40, 50)
    first, again, other = (
        path(attacks.random_sign, models, x, SUM, eps=1.0, generator=seeded(seed)).x_adv
        for seed in (1, 1, 2)
    )
    assert torch.equal(first, again)
    assert abs((first * other).mean()) < 0.06
    assert abs((first[0] * first[1]).mean()) < 0.08
    assert abs(first.mean()) < 0.06
    unseeded = [path(attacks.random_sign, models, x, SUM, eps=1.0).x_adv for _ in range(2)]
    assert not torch.equal(*unseeded)


def test_random_start_is_uniform_in_the_box(path):
    options = {"eps": 1.0, "bounds": (0, None), "steps": 0, "random_start": True}
    start = path(attacks.pgd, mlp(50, 2), torch.zeros(80, 50), SUM, generator=seeded(), **options)
    assert torch.histc(start.x_adv, 4, 0, 1).tolist() == pytest.approx([1000] * 4, abs=110)


def test_plain_callable_sees_the_whole_batch(path):
    weights = torch.randn(9, 1)
    result = path(
        attacks.pgd, linear([[1.0]]), torch.zeros(9, 1), lambda y: y * weights, eps=1, lowers=False
    )
    assert torch.allclose(result.x_adv, weights.sign())
    assert result.success is None
    assert result.broken is None


def test_objectives_have_their_formulas():
    outputs, data = torch.tensor([[0.1, 0.3], [0.0, 0.0]]), torch.tensor([[1.0, 3.0], [2.0, 0.0]])
    assert SumAbove(0, outputs=[-1])(outputs).tolist() == pytest.approx([0.3, 0])
    assert SquaredError(data)(outputs).tolist() == pytest.approx([(0.81 + 7.29) / 2, 2])
    share = 1 / (1 + math.exp(-2))
    assert ChoiceCost(data)(outputs).tolist() == pytest.approx([1 + 2 * share, 1])
    for objective in (SquaredError(data), ChoiceCost(data), ChoiceCost(data[0]), SUM):
        assert isinstance(objective, advmimo.Objective)
        for rows in (slice(1, 2), torch.tensor([1, 0]), torch.tensor([False, True])):
            assert torch.equal(objective.select(rows)(outputs[rows]), objective(outputs)[rows])


@pytest.mark.parametrize("kind", [attacks.FGSM, attacks.PGD, attacks.MIFGSM, attacks.RandomSign])
def test_attacks_are_frozen_values(kind):
    attack = kind(eps=0.2)
    assert isinstance(attack, advmimo.Attack)
    assert attack == kind(eps=0.2)
    assert attack(linear([[1.0]]), torch.zeros(1, 1), SUM).x_adv.abs() == pytest.approx(0.2)
    with pytest.raises(dataclasses.FrozenInstanceError):
        attack.eps = 0.3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"eps": -0.1}, "eps must be finite and not negative"),
        ({"eps": [0.1, -0.1, 0.1]}, "eps must be finite and not negative"),
        ({"eps": [0.1] * 4}, r"eps has shape \[4\].*\[4, 1\]"),
        ({"eps": "5m"}, "eps must be"),
        ({"step_size": -1}, "step_size must be"),
        ({"steps": 2.5}, "steps must be a whole number"),
        ({"norm": "l3"}, "unknown norm"),
        ({"bounds": 1.0}, "bounds must be a pair"),
        ({"bounds": (0.5, 1)}, "x lies outside the bounds"),
        ({"bounds": (math.nan, 1)}, "bounds hold NaN"),
        ({"x": torch.zeros(3)}, r"x must be \[n, features"),
        ({"x": torch.zeros(4, 3, dtype=torch.int64)}, "floating-point"),
        ({"model": []}, "a list of one or more"),
        ({"model": lambda x: x.detach()}, "no gradient"),
        ({"objective": [SUM, SUM]}, "2 objectives for 1 models"),
        ({"objective": SumAbove(0, slice(0, 5))}, "does not fit a model with 2 outputs"),
        ({"objective": SquaredError(torch.zeros(5, 2))}, r"target has shape \[5, 2\]"),
        ({"objective": torch.sum}, "one score a row"),
        ({"objective": SquaredError(0.0), "early_stop": True}, "needs an objective with a thresh"),
    ],
)
def test_bad_arguments_are_named(path, change, message):
    arguments = {"model": mlp(3, 2), "x": torch.zeros(4, 3), "objective": SUM, "eps": 0.1} | change
    with pytest.raises(InputError, match=message):
        path(attacks.pgd, **arguments)


def test_input_on_a_bound_is_inside_it(path):
    x = torch.tensor([[0.1, -0.1]])
    result = path(attacks.pgd, linear([[1.0, -1.0]]), x, SUM, eps=0.5, bounds=(-0.1, 0.1))
    assert torch.equal(result.x_adv, x)


def test_without_the_extension_auto_is_torch_and_native_raises(monkeypatch):
    monkeypatch.setattr(extensions, "load", lambda device: "not built: no compiler")
    case = mlp(3, 2), torch.zeros(4, 3), SUM
    assert attacks.fgsm(*case, eps=0.1).backend == "torch"
    with pytest.raises(BackendError, match="no compiler"):
        attacks.fgsm(*case, eps=0.1, backend="native")


def test_half_precision_runs_on_torch():
    x = torch.randn(9, 3).bfloat16()
    result = attacks.pgd(mlp(3, 2).bfloat16(), x, SUM, eps=0.1, steps=3)
    assert result.backend == "torch"
    assert 0.09 < (result.x_adv.double() - x.double()).abs().max() <= 0.1


def test_float64_into_a_callables_float32_module_is_named(path):
    model = mlp(3, 2)
    with pytest.raises(InputError, match="passes float64 to a float32 module"):
        path(attacks.pgd, lambda rows: model(rows), torch.zeros(4, 3).double(), SUM, eps=0.1)


def test_squeezed_output_survives_early_stop(path):
    model, x = linear([[1.0]]), torch.tensor([[-0.05], [-9.0]])
    result = path(
        attacks.pgd, lambda r: model(r).squeeze(), x, SUM, eps=1, early_stop=True, lowers=False
    )
    assert result.success.tolist() == [True, False]


def test_recurrent_model(path):
    class Recurrent(torch.nn.GRU):
        def forward(self, x):
            return super().forward(x)[0][:, -1]

    model, x = Recurrent(3, 4, batch_first=True), torch.randn(5, 6, 3)
    result = path(attacks.fgsm, model, x, SUM, eps=0.01, lowers=False)
    assert (result.value > model(x).sum(1)).all()
