"""Faults that users meet in other attack libraries, on every backend."""

import copy
import math

import numpy as np
import pytest
import torch
from torch import nn

from advmimo import InputError, Joint, attacks
from advmimo.objectives import ChoiceCost, SquaredError, SumAbove
from tests.support import ALL_ATTACKS, GRADIENT_ATTACKS, linear, mlp, seeded, share_close

SUM = SumAbove(0.0)
every_attack = pytest.mark.parametrize("attack", ALL_ATTACKS)


@every_attack
def test_nothing_is_clamped_unless_bounds_are_given(path, attack):
    x = torch.tensor([[500.0, -500.0]])
    result = path(attack, linear([[1.0, -1.0]]), x, SUM, eps=0.25)
    assert torch.allclose((result.x_adv - x).abs(), torch.tensor(0.25), atol=1e-3)


@every_attack
def test_bounds_hold_in_float64(path, attack):
    x, high = torch.rand(40, 6) * 0.1, torch.linspace(0.1, 0.3, 6, dtype=torch.float64)
    result = path(attack, mlp(6, 9, 2), x, SUM, eps=0.5, bounds=(-0.1, high))
    assert result.x_adv.double().min().item() == pytest.approx(-0.1)
    assert (result.x_adv.double() >= -0.1).all()
    assert (result.x_adv.double() <= high).all()


@every_attack
@pytest.mark.parametrize("centre", [0.0, 1e-3, 1.0, 500.0, -500.0, 3e6])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_budget_holds_in_float64(path, attack, centre, dtype):
    x = centre * (1 + torch.randn(64, 8, dtype=dtype) / 10)
    result = path(attack, mlp(8, 2), x, SUM, eps=0.2)
    assert (result.x_adv.double() - x.double()).abs().max() <= 0.2


def test_box_gives_up_no_more_than_one_rounding(path):
    x = 500 + torch.randn(200, 3)
    x_adv = path(attacks.pgd, linear([[1.0, 1.0, 1.0]]), x, SUM, eps=0.2).x_adv
    beyond = x_adv.nextafter(torch.tensor(math.inf))
    assert (beyond.double() - x.double() > 0.2).all()


@every_attack
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_zero_eps_is_the_identity(path, attack, dtype):
    x = torch.randn(30, 5, dtype=dtype) * 300
    assert torch.equal(path(attack, mlp(5, 7, 2), x, SUM, eps=0).x_adv, x)


@every_attack
@pytest.mark.parametrize("form", [list, np.array, torch.tensor])
def test_eps_can_differ_by_feature(path, attack, form):
    x = torch.zeros(3, 3)
    result = path(attack, linear([[1.0, 1.0, -1.0]]), x, SUM, eps=form([0.0, 0.25, 0.5]))
    assert torch.allclose(result.x_adv.abs(), torch.tensor([0.0, 0.25, 0.5]).expand(3, 3))


@every_attack
@pytest.mark.parametrize("shape", [(50, 1), (50, 19)])
def test_eps_can_differ_by_row(path, attack, shape):
    x, eps = torch.randn(50, 19), torch.rand(shape)
    result = path(attack, linear(torch.ones(1, 19)), x, SUM, eps=eps)
    assert torch.allclose((result.x_adv - x).abs(), eps.expand(50, 19), atol=1e-5)


@pytest.mark.parametrize("attack", GRADIENT_ATTACKS)
@pytest.mark.parametrize("activation", [nn.ReLU, nn.ELU])
def test_zero_gradient_leaves_the_row_where_it_is(path, attack, activation):
    x = torch.tensor([[-500.0, -500.0], [1.0, 1.0]])
    result = path(attack, nn.Sequential(linear([[1.0, 1.0]]), activation()), x, SUM, eps=0.5)
    assert torch.equal(result.x_adv[0], x[0])
    assert torch.allclose(result.x_adv[1], x[1] + 0.5)


def test_momentum_adds_gradients_normalised_row_by_row(path):
    model, x = mlp(6, 16, 1, activation=nn.Tanh), torch.randn(60, 6) * 2
    expected = []
    for row in x:
        momentum = torch.zeros(6)
        for _ in range(10):
            gradient = torch.autograd.functional.jacobian(model, row)[0]
            momentum = 0.9 * momentum + gradient / gradient.abs().sum()
            row = row + 0.4 * momentum.sign()
        expected.append(row)
    result = path(attacks.mi_fgsm, model, x, SUM, eps=4.0, decay=0.9)
    assert share_close(result.x_adv, torch.stack(expected)) > 0.99
    plain = path(attacks.mi_fgsm, model, x, SUM, eps=4.0, decay=0.0)
    assert share_close(plain.x_adv, torch.stack(expected)) < 0.9


@every_attack
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("objective", [SquaredError, ChoiceCost])
def test_works_with_gradients_off(path, attack, mode, objective):
    model, x, data = mlp(4, 8, 3), torch.randn(9, 4), torch.randn(9, 3)
    expected = path(attack, model, x, objective(data), eps=0.1, generator=seeded())
    with mode():
        # Copies made here are inference tensors, which autograd refuses to save.
        inner = copy.deepcopy(model), x.clone(), objective(data.clone())
        result = path(attack, *inner, eps=0.1, generator=seeded())
    assert torch.equal(result.x_adv, expected.x_adv)
    assert torch.equal(path(attack, *inner, eps=0.1, generator=seeded()).x_adv, expected.x_adv)


def noisy_model():
    return nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout(0.5), nn.Linear(16, 2))


@pytest.mark.parametrize("options", [{}, {"random_start": True}, {"early_stop": True}])
@pytest.mark.parametrize("wrapped", [False, True])
def test_leaves_model_input_and_global_generator_alone(path, options, wrapped):
    model, x = noisy_model(), torch.randn(20, 4, requires_grad=True)
    model[0].weight.grad = torch.ones(16, 4)
    before, x_before, random_state = (
        copy.deepcopy(model.state_dict()),
        x.clone(),
        torch.get_rng_state(),
    )
    target = (lambda rows: model(rows)) if wrapped else model
    result = path(attacks.pgd, target, x, SUM, eps=0.1, lowers=not wrapped, **options)
    path(attacks.random_sign, target, x, SUM, eps=0.1, lowers=not wrapped)
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert torch.equal(model[0].weight.grad, torch.ones(16, 4))
    assert model[3].weight.grad is None
    assert torch.equal(x, x_before)
    assert x.grad is None
    assert not result.x_adv.requires_grad
    assert not result.value.requires_grad
    assert torch.equal(torch.get_rng_state(), random_state)


def test_model_that_writes_to_its_input_cannot_change_x(path):
    model, x = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 2)), torch.randn(20, 4)
    before = x.clone()
    result = path(attacks.pgd, model, x, SUM, eps=0.1)
    assert torch.equal(x, before)
    assert (result.x_adv - x).abs().max() <= 0.1


@pytest.mark.parametrize("wrapped", [False, True])
def test_runs_in_eval_mode_and_restores_each_mode(path, wrapped):
    model, x = noisy_model(), torch.randn(20, 4)
    model[1].eval()
    modes = [module.training for module in model.modules()]
    target = (lambda rows: model(rows)) if wrapped else model
    result = path(attacks.pgd, target, x, SUM, eps=0.1, lowers=not wrapped)
    assert [module.training for module in model.modules()] == modes
    assert torch.allclose(result.value, model.eval()(result.x_adv).sum(1), atol=1e-5)


def test_restores_modes_after_an_exception(path):
    model = noisy_model()
    model[1].eval()
    modes = [module.training for module in model.modules()]
    with pytest.raises(ZeroDivisionError):
        path(attacks.pgd, model, torch.randn(3, 4), lambda outputs: 1 // 0, eps=0.1)
    assert [module.training for module in model.modules()] == modes


@pytest.mark.parametrize("attack", GRADIENT_ATTACKS)
def test_every_objective_is_maximised(path, attack):
    model, x = mlp(5, 12, 4), torch.randn(30, 5)
    for objective in (SUM, SquaredError(torch.randn(30, 4)), ChoiceCost(torch.randn(30, 4))):
        result = path(attack, model, x, objective, eps=0.01)
        assert (result.value > objective(model(x))).all()


@every_attack
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_values_that_are_not_finite_are_named(path, attack, bad):
    model, x = mlp(3, 4, 2), torch.randn(5, 3)
    spoiled = x.clone()
    spoiled[2, 1] = bad
    with pytest.raises(InputError, match=r"x holds NaN or infinity, first at \[2, 1\]"):
        path(attack, model, spoiled, SUM, eps=0.1)
    for eps in (bad, [0.1, bad, 0.1]):
        with pytest.raises(InputError, match="eps must be finite"):
            path(attack, model, x, SUM, eps=eps)
    for name in ("0.weight", "2.bias"):
        broken = copy.deepcopy(model)
        broken.get_parameter(name).data.view(-1)[-1] = bad
        for target in (broken, [model, broken], Joint([model, broken]), broken.forward):
            with pytest.raises(InputError, match=f"{name} holds NaN or infinity"):
                path(attack, target, x, SUM, eps=0.1)


@every_attack
@pytest.mark.parametrize("activation", [nn.ELU, nn.ReLU, nn.LeakyReLU, nn.Tanh, nn.Sigmoid])
def test_nan_output_counts_as_broken(path, attack, activation):
    # The first row overflows to infinity in two places, whose difference is NaN.
    model = nn.Sequential(linear([[1e30], [1e30]]), linear([[1.0, -1.0]]), activation())
    x = torch.tensor([[1e30], [0.0]])
    result = path(attack, model, x, SumAbove(500.0), eps=1e-30)
    assert result.value[0].isnan()
    assert result.success.tolist() == [True, False]
    assert result.broken == 1
    assert result.x_adv.isfinite().all()


@every_attack
def test_empty_batch(path, attack):
    result = path(attack, [mlp(4, 3), mlp(4, 5, 3)], torch.empty(0, 4), SUM, eps=0.1)
    assert result.x_adv.shape == (2, 0, 4)
    assert result.value.shape == result.success.shape == (2, 0)
    assert result.broken.tolist() == [0, 0]
    empty = path(attack, mlp(4, 3), torch.empty(0, 4), SquaredError(torch.empty(0, 3)), eps=0.1)
    assert empty.x_adv.shape == (0, 4)


def test_one_row(path):
    model, x = noisy_model(), torch.randn(7, 4)
    alone, among = (path(attacks.pgd, model, rows, SUM, eps=0.1) for rows in (x[:1], x))
    assert torch.allclose(alone.x_adv, among.x_adv[:1])


def test_float64_model(path):
    model, x = mlp(4, 8, 2).double(), torch.randn(20, 4, dtype=torch.float64)
    result = path(attacks.mi_fgsm, model, x, SUM, eps=1e-10, lowers=False)
    assert result.x_adv.dtype == result.value.dtype == torch.float64
    assert (result.value > model(x).sum(1)).all()


def test_strided_input(path):
    model, wide = mlp(4, 8, 2), torch.randn(8, 30)
    x = wide.T[::2, ::2]
    results = [path(attacks.pgd, model, rows, SUM, eps=0.1) for rows in (x, x.contiguous())]
    assert torch.equal(results[0].x_adv, results[1].x_adv)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, ">f8"])
def test_numpy_input(path, dtype):
    if torch.get_default_device().type != "cpu":
        pytest.skip("NumPy arrays are on the CPU")
    model = mlp(4, 8, 2)
    x = np.random.default_rng(0).normal(size=(20, 4)).astype(dtype)[::-1]
    x.flags.writeable = False
    result = path(attacks.pgd, model, x, SUM, eps=0.1)
    assert isinstance(result.x_adv, np.ndarray)
    assert result.x_adv.dtype.itemsize == x.dtype.itemsize
    assert np.abs(result.x_adv - x.astype(float)).max() == pytest.approx(0.1, rel=1e-5)
    outputs = model(torch.from_numpy(result.x_adv).float()).detach()
    np.testing.assert_allclose(result.value, outputs.sum(1), atol=1e-5)


@every_attack
def test_more_than_two_axes(path, attack):
    on_cpu = path.target is None or path.target.threaded
    x, eps = torch.randn(6, 2, 5), torch.tensor([[0.1], [0.0]])
    dense = nn.Sequential(nn.Flatten(), nn.Linear(10, 3))
    convolutional = nn.Sequential(nn.Conv1d(2, 3, 2), nn.Tanh())
    for model in (dense, convolutional, nn.Linear(5, 2)):
        result = path(attack, model, x, SUM, eps=eps, lowers=model is dense or on_cpu)
        assert result.x_adv.shape == x.shape
        assert torch.equal(result.x_adv[:, 1], x[:, 1])
        assert torch.allclose(result.value, model(result.x_adv).flatten(1).sum(1), atol=1e-5)


@pytest.mark.parametrize(
    ("attack", "options"),
    [(attacks.pgd, {}), (attacks.pgd, {"early_stop": True}), (attacks.mi_fgsm, {})],
)
def test_a_row_does_not_depend_on_threads_or_other_rows(loop, attack, options):
    models, x = [mlp(13, 70, 33, 5), Joint([mlp(13, 40, 5), mlp(13, 5)])], torch.randn(203, 13)
    costs = [torch.rand(203, 5), torch.rand(203, 2, 5) / 2]

    def run(rows, threads):
        torch.set_num_threads(threads)
        objectives = [ChoiceCost(cost[rows], threshold=0.6) for cost in costs]
        return loop(attack, models, x[rows], objectives, eps=0.3, **options)

    whole = run(slice(None), 1)
    assert 0.1 < whole.success.double().mean() < 0.9
    for rows, threads in [
        (slice(None), 5),
        (torch.randperm(203), 2),
        (slice(7, 8), 2),
        (slice(21), 3),
    ]:
        part = run(rows, threads)
        assert torch.equal(part.x_adv, whole.x_adv[:, rows])
        assert torch.equal(part.value, whole.value[:, rows])
        assert torch.equal(part.broken, part.success.sum(1))
