"""The attacks as training calls them: with no score, and perhaps in 16 bits."""

from unittest import mock

import pytest
import torch
from torch import nn

from advmimo import attacks
from advmimo.attacks.gradient_sign import examples
from advmimo.backends import native
from advmimo.defenses import AdversarialTraining
from advmimo.models.joint import Joint
from advmimo.objectives import SquaredError, SumAbove
from advmimo.threats import Through
from advmimo.training import Plan, Recipe, Records, train
from tests.support import mlp, seeded

ATTACKS = [
    (attacks.FGSM, {}),
    (attacks.PGD, {"steps": 0, "random_start": True}),
    (attacks.PGD, {"steps": 3, "random_start": True}),
    (attacks.PGD, {"steps": 3, "norm": "l2"}),
    (attacks.PGD, {"steps": 5, "early_stop": True}),
    (attacks.MIFGSM, {"steps": 3}),
]


def assert_same_points(kind, options, model, x):
    first, second = (kind(eps=0.3, generator=seeded(), **options) for _ in range(2))
    whole = first(model, x, SumAbove(0.1)).x_adv
    assert torch.equal(examples(second, model, x, SumAbove(0.1)), whole)


@pytest.mark.parametrize(("kind", "options"), ATTACKS)
def test_the_points_are_those_of_the_whole_attack(cpu_target, kind, options):
    convolutional = nn.Sequential(nn.Unflatten(1, (1, 6)), nn.Conv1d(1, 2, 3), nn.Flatten())
    for model in mlp(6, 40, 40, 3), convolutional, [mlp(6, 3), mlp(6, 5, 3)]:
        assert_same_points(kind, options, model, torch.randn(29, 6))


@pytest.mark.parametrize(("kind", "options"), ATTACKS)
def test_the_same_through_autograd(kind, options):
    network, x = mlp(6, 9, 3), torch.randn(7, 6)
    for model in network, lambda x: network(x - x.round()):
        assert_same_points(kind, options | {"backend": "torch"}, model, x)


def test_a_random_threat_gives_a_new_draw():
    def draw(x, generator):
        return torch.rand(x.shape, generator=generator)

    x = torch.randn(7, 6)
    threat = Through(lambda x, u, data, gain: x + gain * u, size=(6,), draw=draw)
    assert_same_points(attacks.PGD, {"steps": 2, "threat": threat}, mlp(6, 9, 3), x)


def test_the_last_point_is_not_scored():
    model, calls = mlp(6, 3), []
    model.register_forward_hook(lambda *_: calls.append(1))
    arguments = model, torch.randn(7, 6), SumAbove(9.0)
    attacks.PGD(eps=0.1, steps=3)(*arguments)
    whole = len(calls)
    examples(attacks.PGD(eps=0.1, steps=3), *arguments)
    assert len(calls) - whole == whole - 1


def test_a_subclass_is_called_as_it_is():
    class Halved(attacks.FGSM):
        def __call__(self, model, x, objective):
            return super().__call__(model, x / 2, objective)

    x = torch.randn(7, 6)
    assert torch.equal(examples(Halved(eps=0.0), mlp(6, 3), x, SumAbove(0.0), True), x / 2)


@pytest.mark.parametrize("size", [1e-12, 1.0, 1e12])
def test_coarse_steps_follow_the_float32_gradient(cpu_target, size):
    # Odd widths, like-signed terms that would overflow 32 bits, inputs of unlike sizes, a layer too
    # narrow for 16 bits, and two networks to be added.
    model = Joint([mlp(33, 301, 67, 35, activation=nn.Softplus), mlp(33, 41, 9, 32, 35)])
    scales = torch.logspace(-4, 4, 33)
    x, targets = torch.randn(29, 33) * scales, torch.randn(29, 2, 35) * size
    with torch.no_grad():
        model[0][0].weight.mul_(0.1)
        model[0][2].weight.abs_()
        for network in model:
            network[0].weight.div_(scales)
            network[-1].weight.mul_(size)
            network[-1].bias.mul_(size * 30)
    objective, leaf = SquaredError(targets), x.clone().requires_grad_()
    found = examples(attacks.FGSM(eps=0.01 * scales), model, x, objective, coarse=True)
    gradient = torch.autograd.grad(objective(model(leaf)).sum(), leaf)[0] * scales
    clear = gradient.abs() > 0.01 * gradient.abs().amax(1, keepdim=True)
    assert clear.float().mean() > 0.9
    assert torch.equal((found - x).sign()[clear], gradient.sign()[clear])


def test_coarse_steps_keep_rows_apart_and_need_the_backend_auto(cpu_target):
    model, x = mlp(64, 128, 128, 64, activation=nn.ReLU), torch.randn(200, 64)
    targets = torch.randn(200, 64)

    def found(x, targets, coarse=True, backend="auto"):
        attack = attacks.PGD(eps=0.3, steps=3, backend=backend)
        return examples(attack, model, x, SquaredError(targets), coarse)

    coarse, exact = found(x, targets), found(x, targets, coarse=False)
    assert torch.equal(coarse, exact) == (cpu_target.name != "avx2")
    gains = [
        SquaredError(targets)(model(each)) - SquaredError(targets)(model(x))
        for each in (coarse, exact)
    ]
    assert gains[0].mean() > 0.995 * gains[1].mean()
    assert torch.equal(found(x, targets, backend="native"), exact)
    x[0], targets[1] = 1e38, 1e38
    assert torch.equal(found(x[:11], targets[:11])[2:], coarse[2:11])


@pytest.mark.usefixtures("needs_kernels")
@pytest.mark.parametrize("clean_target", [False, True])
def test_training_toward_the_clean_outputs_stays_in_float32(clean_target):
    records = Records(torch.randn(9, 6), torch.randn(9, 3))
    plan = Plan(network=mlp(6, 3), records=records, recipe=Recipe(steps=1))
    with mock.patch.object(native, "attack_loop", wraps=native.attack_loop) as spy:
        train(AdversarialTraining(attacks.FGSM(eps=0.1), clean_target).apply(plan))
    search = spy.call_args.args[1]
    assert (search.points_only, search.coarse) == (True, not clean_target)


def test_a_random_start_is_the_same_on_the_kernel(cpu_target):
    x = torch.rand(29, 6)
    options = {"eps": torch.rand(29, 1), "bounds": (0, 1), "steps": 0, "random_start": True}
    starts = [
        attacks.pgd(mlp(6, 3), x, SumAbove(0.0), generator=seeded(), backend=each, **options).x_adv
        for each in ("native", "torch")
    ]
    assert torch.equal(*starts)
