"""The kernels against torch, on random networks."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from advmimo import Joint, attacks
from advmimo.backends import native, reference, search
from advmimo.graph.ops.activations import Sqrt, activations
from advmimo.objectives import CHOICE_SHARPNESS, ChoiceCost, SquaredError, SumAbove
from tests.support import ACTIVATIONS, BOUNDED, batch_norm, linear, mlp, seeded, share_close

widths = st.one_of(st.integers(1, 20), st.integers(1, 140))


@st.composite
def networks(draw, inputs, outputs):
    layers = [batch_norm(inputs)] if draw(st.booleans()) else []
    for width in [*draw(st.lists(widths, max_size=4)), outputs]:
        layers.append(nn.Linear(inputs, width, bias=draw(st.booleans())))
        layers.append(ACTIVATIONS[draw(st.sampled_from(list(ACTIVATIONS)))]())
        place = draw(st.sampled_from([None, None, 0, 1]))
        if place is not None:
            layers.insert(len(layers) - place, batch_norm(width))
        inputs = width
    return nn.Sequential(*layers).eval()


@st.composite
def cases(draw):
    torch.manual_seed(draw(st.integers(0, 2**31)))
    rows, inputs, outputs = draw(st.integers(1, 110)), draw(widths), draw(widths)
    members = [draw(networks(inputs, outputs)) for _ in range(draw(st.sampled_from([1, 1, 2, 3])))]
    model = members[0] if len(members) == 1 else Joint(members)
    x = torch.randn(rows, inputs)
    data = torch.randn(model(x).shape)
    chosen = slice(draw(st.integers(0, outputs - 1)), None)
    makers = [
        lambda threshold: SumAbove(threshold, chosen),
        lambda threshold: SquaredError(data, threshold),
        lambda threshold: SquaredError(data[:1], threshold),
        lambda threshold: ChoiceCost(data, threshold),
    ]
    make = makers[draw(st.integers(0, 3))]
    return model, x, make(make(0.0)(model(x)).max().item() + 1e-3)


@settings(max_examples=40)
@given(case=cases())
def test_value_and_gradient_signs_match_float64(kernel, case):
    model, x, objective = case
    result = kernel(attacks.fgsm, model, x, objective, eps=0.01)
    exact, leaf = copy.deepcopy(model).double(), x.double().requires_grad_()
    (gradient,) = torch.autograd.grad(objective(exact(leaf)).sum(), leaf)
    clear = gradient.abs() > 1e-4 * gradient.abs().amax(1, keepdim=True) + 1e-5
    # A ReLU within rounding of its kink can change a row's gradient.
    wrong_rows = (((result.x_adv - x).sign() != gradient.sign()) & clear).any(1)
    assert wrong_rows.sum() <= len(x) // 50
    expected = objective(exact(result.x_adv.double()))
    assert torch.allclose(result.value.double(), expected, rtol=1e-4, atol=1e-4)


@settings(max_examples=30)
@given(case=cases(), momentum=st.booleans(), early_stop=st.booleans(), per_row=st.booleans())
def test_whole_attack_matches_torch(kernel, case, momentum, early_stop, per_row):
    model, x, objective = case
    if isinstance(objective, ChoiceCost):
        # Where a softmax saturates, its gradient's signs are rounding, and any two paths part.
        for network in model if isinstance(model, Joint) else [model]:
            network.append(linear(torch.eye(network(x).shape[1]) / CHOICE_SHARPNESS))
    attack = attacks.mi_fgsm if momentum else attacks.pgd
    options = {"eps": 0.3, "steps": 6, "early_stop": early_stop}
    options |= {"decay": 0.8} if momentum else {"random_start": True}
    if per_row:
        options |= {"eps": torch.rand(x.shape), "bounds": (x - torch.rand(x.shape), x.max())}
        options |= {"step_size": torch.rand(len(x), 1) / 5}
    result = kernel(attack, [model, model], x, objective, generator=seeded(), **options)
    twin = attack([model, model], x, objective, generator=seeded(), backend="torch", **options)
    differing = ~torch.isclose(result.value, twin.value, rtol=1e-3, atol=1e-3)
    assert differing.sum() <= len(x) // 20
    assert torch.equal(result.success, result.value > objective.threshold)
    assert torch.equal(result.broken, result.success.sum(1))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_are_accurate_at_every_scale(loop, name):
    scales = torch.logspace(-30, 3, 700)
    x = torch.cat([-scales, torch.zeros(1), scales, torch.linspace(-20, 20, 999)])[:, None]
    activation = ACTIVATIONS[name]()
    model = nn.Sequential(linear([[1.0]]), activation)
    result = loop(attacks.pgd, model, x, SumAbove(0.0), eps=0.0, steps=0)
    exact = activation(x.double())
    if isinstance(activation, nn.ELU):
        # torch 2.6 computes exp(x) - 1, which is 0 for a tiny x.
        exact = torch.where(x > 0, exact, activation.alpha * x.double().expm1())
    # A tail that decays as exp(x) keeps its absolute accuracy only.
    slack = 1e-10 * ((x < -10) & (exact != 0))
    slack += {"gelu": 1e-9, "gelu_tanh": 1e-9, "hard_sigmoid": 1e-7}.get(name, 0) * (x < -2)
    assert ((result.value[:, None] - exact).abs() <= 1e-6 * exact.abs() + slack).all()


@pytest.mark.parametrize("op", [kind() for kind in activations() if kind not in BOUNDED], ids=repr)
def test_unbounded_activations_are_accurate_over_all_of_float32(loop, op):
    sizes = torch.cat([torch.logspace(-44, 38.5, 2000), torch.linspace(0, 110, 3000)])
    x = torch.cat([sizes, -sizes, 1 + torch.linspace(-1e-3, 1e-3, 200)])[:, None]
    model = nn.Sequential(linear([[1.0]]), op.module())
    exact = op.forward(x.double())[:, 0]
    x, exact = x[exact.float().isfinite()], exact[exact.float().isfinite()]
    result = loop(attacks.pgd, model, x, SumAbove(0.0), eps=0.0, steps=0)
    torch.testing.assert_close(result.value.double(), exact, rtol=3e-7, atol=3e-45)


def test_infinite_slope_spoils_no_other_input(loop):
    model = nn.Sequential(linear([[1.0, 0], [0, 1]]), Sqrt().module(), linear([[1.0, 1]]))
    result = loop(attacks.fgsm, model, torch.tensor([[0.0, 4]]), SumAbove(9.0), eps=1.0)
    assert result.x_adv.tolist() == [[1, 5]]


@pytest.mark.parametrize("kind", activations(), ids=lambda kind: kind.name)
def test_slopes_are_accurate(loop, kind):
    # The gradient is slope(x) - rival, and a rival just beside the true slope decides its sign.
    ends = (-9, 9) if kind in BOUNDED else (0.3, 2)
    x, activation = (
        torch.linspace(*ends, 40)[:, None],
        kind(*[0.7][: len(kind.field_names)]).module(),
    )
    leaf = x.double().requires_grad_()
    (slope,) = torch.autograd.grad(activation(leaf).sum(), leaf)
    for side in (1, -1):
        rivals = nn.Sequential(linear([[1.0]]), activation), linear([[1.0]])
        target = torch.cat([activation(x) - 1, x + slope.float() - side * 1e-4], 1)
        moved = loop(
            attacks.fgsm, Joint(rivals), x, SquaredError(target[..., None]), eps=0.01
        ).x_adv
        assert ((moved - x).sign() == side).all()


@pytest.mark.parametrize("name", ["relu", "leaky", "wide elu", "selu", "abs"])
def test_slope_at_zero_is_that_of_torch(loop, name):
    # The gradient is slope(0) - 0.5, whose sign tells which side's slope was taken.
    first = linear([[1.0], [1.0]])
    first.bias.data[1] = 5.0
    for rival in (0.1, 0.5, 1.5):
        model = nn.Sequential(first, ACTIVATIONS[name](), linear([[1.0, -rival]]))
        case = attacks.fgsm, model, torch.zeros(1, 1), SumAbove(0.0)
        assert loop(*case, eps=1.0).x_adv == case[0](*case[1:], eps=1.0, backend="torch").x_adv


@pytest.mark.parametrize("widths", [(40, 512, 256, 128, 128, 5), (256, 256, 256, 512)])
def test_wide_networks(loop, widths):
    models, x = [mlp(*widths), mlp(widths[0], 9, widths[-1])], torch.randn(37, widths[0])
    objective = SquaredError(torch.randn(37, widths[-1]))
    result = loop(attacks.pgd, models, x, objective, eps=0.1, steps=2)
    twin = attacks.pgd(models, x, objective, eps=0.1, steps=2, backend="torch")
    assert share_close(result.x_adv, twin.x_adv) > 0.995
    assert share_close(result.value, twin.value) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_step_kernel_shares_a_large_batch_among_threads(kernel, dtype):
    torch.set_num_threads(3)
    x = torch.randn(1501 if kernel.target.threaded else 21, 1003, dtype=dtype)
    case = torch.sin, x, SumAbove(130.0)
    options = {"eps": 0.6, "steps": 3, "decay": 0.7, "early_stop": True}
    result = kernel(attacks.mi_fgsm, *case, lowers=False, **options)
    twin = attacks.mi_fgsm(*case, backend="torch", **options)
    assert share_close(result.x_adv, twin.x_adv, 1e-6) > 0.9999
    assert result.broken == twin.broken > 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("width", [1, 3, 4, 10, 64, 131, 600, 2051])
@pytest.mark.parametrize("offset", [0, 1])
def test_step_matches_its_twin_at_every_width_and_alignment(loop, dtype, width, offset):
    def rows():
        return torch.randn(19 * width + offset, dtype=dtype)[offset:].view(19, width)

    x, gradient, value = rows(), rows(), torch.randn(19, dtype=dtype)
    gradient[0], gradient[1, 0], gradient[2, -1], value[:3] = 0, torch.nan, torch.inf, -1
    ours = reference.Iterate(x, x - 0.5, x + 0.5, rows().abs(), rows() / width, 0.7, 0.5, True)
    twin = copy.deepcopy(ours)
    assert native.sign_step(ours, value, gradient) == reference.sign_step(twin, value, gradient)
    assert torch.allclose(ours.momentum, twin.momentum, atol=1e-6)
    assert torch.equal(ours.x, twin.x)


def test_more_groups_than_one_gpu_launch_holds(loop):
    models, x = [mlp(5, *[4] * (1 + index % 9), 2) for index in range(27)], torch.randn(3, 5)
    options = {"eps": 0.2, "steps": 1, "random_start": True}
    result = loop(attacks.pgd, models, x, SumAbove(0.0), generator=seeded(), **options)
    twin = attacks.pgd(models, x, SumAbove(0.0), generator=seeded(), backend="torch", **options)
    assert share_close(result.x_adv, twin.x_adv) > 0.99
    assert torch.equal(result.broken, twin.broken)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_chunks_of_rows_change_nothing(needs_kernels, monkeypatch, dtype):
    models, x = [mlp(5, 4, 2), mlp(5, 2)], torch.randn(23, 5, dtype=dtype)
    case = models, x, SquaredError(torch.randn(23, 2), threshold=1.0)
    options = {"eps": torch.rand(23, 1), "bounds": (x - torch.rand(23, 5), None)}

    def results():
        yield attacks.pgd(*case, steps=3, random_start=True, generator=seeded(), **options)
        yield attacks.random_sign(*case, generator=seeded(), **options)

    expected = list(results())
    monkeypatch.setattr(search, "_CHUNK_ELEMENTS", 1)
    monkeypatch.setattr(search, "_FEWEST_CHUNK_ROWS", 11)
    for chunked, whole in zip(results(), expected, strict=True):
        for field in ("x_adv", "value", "success", "broken"):
            torch.testing.assert_close(getattr(chunked, field), getattr(whole, field))


@pytest.mark.parametrize("activation", [nn.ELU(), nn.ELU(0.5), nn.SELU()], ids=str)
def test_an_elus_slope_ends_well_above_the_subnormal_numbers(activation):
    network = nn.Sequential(nn.Linear(1, 1, bias=False), activation)
    nn.init.ones_(network[0].weight)
    x = torch.tensor([[-1.0], [-30.0], [-54.0], [-55.0], [-87.5], [-500.0]])
    found = attacks.fgsm(network, x, SumAbove(0.0), eps=0.125, backend="native")
    assert found.stuck.tolist() == [False] * 3 + [True] * 3
    torch.testing.assert_close(found.value, network(found.x_adv)[:, 0])
