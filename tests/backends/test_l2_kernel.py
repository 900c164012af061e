"""The whole-loop kernel under the L2 norm."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from advmimo import attacks
from advmimo.objectives import Margin, SquaredError, SumAbove
from tests.support import linear, mlp, seeded

DTYPES = [torch.float32, torch.float64]
ATTACKS = [
    (attacks.fgsm, {}),
    (attacks.random_sign, {}),
    (attacks.pgd, {"steps": 5}),
    (attacks.pgd, {"steps": 5, "random_start": True, "early_stop": True}),
    (attacks.mi_fgsm, {"steps": 5, "decay": 0.8, "early_stop": True}),
    (attacks.auto, {"restarts": 2, "steps": 3, "samples": 4, "coarse_restarts": False}),
]


def share_of_budget(result, x, eps):
    return ((result.x_adv.double() - x.double()) / eps).nan_to_num(0).norm(dim=-1)


@settings(max_examples=14)
@given(seed=st.integers(0, 2**31), case=st.sampled_from(ATTACKS), dtype=st.sampled_from(DTYPES))
def test_it_matches_torch(loop, seed, case, dtype):
    torch.manual_seed(seed)
    (attack, options), (rows, width) = case, torch.randint(1, 80, (2,)).tolist()
    models = [mlp(width, 9, 3, activation=nn.Tanh), mlp(width, 3)]
    x = torch.randn(rows, width, dtype=dtype)
    eps, low, high = 0.7, x - 9, x + 9
    if seed % 3:
        eps = torch.rand(x.shape, dtype=torch.float64) * (torch.rand(x.shape) < 0.8)
        low, high = x - torch.rand(x.shape) / 5, x.max()
    objective = SquaredError(torch.randn(rows, 3), threshold=1.5)
    options = {**options, "eps": eps, "bounds": (low, high), "norm": "l2"}
    result = loop(attack, models, x, objective, generator=seeded(), **options)
    twin = attack(models, x, objective, generator=seeded(), backend="torch", **options)
    assert (result.x_adv.dtype, result.value.dtype) == (twin.x_adv.dtype, twin.value.dtype)
    # Which of two nearly equal points is the best is a matter of rounding.
    assert torch.allclose(result.x_adv, twin.x_adv, atol=1e-2 if attack is attacks.auto else 1e-4)
    assert torch.allclose(result.value, twin.value, atol=1e-4)
    for field in ("success", "broken", "stuck"):
        assert torch.equal(getattr(result, field), getattr(twin, field))
    assert share_of_budget(result, x, eps).max() <= 1
    assert ((low <= result.x_adv) & (result.x_adv <= high)).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("size", "eps"), [(1, 0.3), (0, 1e-20), (-4096, 0.5), (5e6, 200.0)])
def test_it_reaches_a_linear_optimum_from_inside(loop, dtype, size, eps):
    weight = torch.randn(1, 3000)
    x = size * (1 + torch.randn(5, 3000, dtype=dtype) / 1e3)
    result = loop(attacks.pgd, linear(weight), x, SumAbove(1e30), eps=eps, norm="l2")
    moved, best = result.x_adv.double() - x.double(), eps * weight.double() / weight.double().norm()
    spacing = torch.finfo(dtype).eps * result.x_adv.abs()
    assert ((moved - best).abs() <= spacing + 1e-6 * best.abs()).all()
    assert moved.norm(dim=1).max() <= eps


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_bound_far_smaller_than_x_holds(loop, dtype):
    x, options = torch.ones(1, 2, dtype=dtype), {"eps": 3.0, "bounds": (1e-20, None), "norm": "l2"}
    case = linear([[-1.0, -2.0]]), x, SumAbove(0.0)
    twin = attacks.pgd(*case, backend="torch", **options)
    for result in (loop(attacks.pgd, *case, **options), twin):
        assert ((result.x_adv.double() >= 1e-20) & (result.x_adv < 1e-12)).all()


@pytest.mark.parametrize("gain", [1e-30, 1e30])
def test_the_gradients_scale_does_not_matter(loop, gain):
    case = linear([[3 * gain, -4 * gain]]), torch.zeros(1, 2), SumAbove(1e38)
    x_adv = loop(attacks.fgsm, *case, eps=1.0, norm="l2").x_adv
    assert torch.allclose(x_adv, torch.tensor([[0.6, -0.8]]))


@pytest.mark.parametrize("dtype", DTYPES)
def test_flat_rows_take_the_spare_start_or_are_stuck(loop, dtype):
    model = nn.Sequential(linear([[1.0, 0.0], [-1.0, 0.0]], -1.0), nn.ReLU(), linear([[1.0, 1.0]]))
    x = torch.tensor([[0.0, 0.0], [0.99, 0.0], [-0.99, 0.0], [2.0, 0.0]], dtype=dtype)
    case, options = (model, x, SumAbove(9.0)), {"eps": 0.5, "norm": "l2", "steps": 2}
    result = loop(attacks.pgd, *case, **options)
    assert result.stuck[0]
    assert result.stuck.sum() == 2
    assert torch.equal(result.x_adv[result.stuck], x[result.stuck])
    assert torch.allclose(result.x_adv, attacks.pgd(*case, backend="torch", **options).x_adv)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_row_depends_on_no_other_and_no_thread_count(loop, dtype):
    count = 150 if loop.target.threaded else 25
    model, x = mlp(70, 2, 40, 4, activation=nn.ReLU), torch.randn(count, 70, dtype=dtype)
    labels, eps = model(x.float()).argmax(1), 5 * torch.rand(count, 1)
    model[2].weight.data *= 3

    def attack(rows, threads):
        torch.set_num_threads(threads)
        options = {"eps": eps[rows], "norm": "l2", "restarts": 2, "steps": 4, "samples": 5}
        return loop(attacks.auto, model, x[rows], Margin(labels[rows]), **options)

    whole = attack(slice(None), 1)
    assert 0 < whole.broken < len(x)
    for rows in (torch.randperm(count), slice(7, 8), slice(20, 43)):
        part = attack(rows, 3)
        assert torch.equal(part.x_adv, whole.x_adv[rows])
        assert torch.equal(part.value, whole.value[rows])


def test_a_model_that_is_no_graph_takes_torchs_step(needs_kernels):
    case = torch.sin, torch.zeros(3, 4), SumAbove(9.0)
    result = attacks.pgd(*case, eps=1.0, norm="l2", backend="native")
    assert result.kernel is None
    assert torch.allclose(result.x_adv, torch.full((3, 4), 0.5))
