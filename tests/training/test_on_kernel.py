"""`train` on the CPU kernel takes the steps that it takes in torch."""

import multiprocessing
import sys
from dataclasses import replace

import pytest
import torch
from torch import nn

from advmimo import attacks
from advmimo.backends import cores, extensions, training_kernel
from advmimo.defenses import AdversarialTraining
from advmimo.models.joint import Joint
from advmimo.training import Plan, Recipe, Records, train, trainer
from advmimo.training.plan import squared_error

pytestmark = pytest.mark.usefixtures("needs_kernels")


@pytest.fixture
def launches(monkeypatch):
    """The seed of each forward pass of the kernel."""
    seeds, tape = [], training_kernel.Tape

    def noted(chains, x, seed, spare):
        seeds.append(seed)
        return tape(chains, x, seed, spare)

    monkeypatch.setattr(training_kernel, "Tape", noted)
    return seeds


def plan_of(*between, width=24, **recipe):
    torch.manual_seed(0)
    network = Joint(
        nn.Sequential(nn.Linear(6, width), *(make() for make in between), nn.Linear(width, 3))
        for _ in range(2)
    )
    records = Records(torch.randn(200, 6), torch.randn(200, 2, 3))
    return Plan(network=network, records=records, recipe=Recipe(**recipe))


def several(count):
    def views(plan, batch, step):
        return Records(*(torch.stack([part + at for at in range(count)], 1) for part in batch))

    return views


def absolute_error(outputs, targets):
    return (outputs - targets).abs().flatten(1).mean(1)


@pytest.mark.parametrize("views", [1, 2, 4])
@pytest.mark.parametrize(
    "losses", [(squared_error, None), (squared_error, absolute_error), (absolute_error, None)]
)
def test_the_weights_end_as_torch_leaves_them(launches, views, losses):
    def weights(in_torch):
        plan = plan_of(nn.Tanh, steps=4, batch_size=20, optimiser="sgd", learning_rate=0.3)
        if in_torch:
            plan.network.register_forward_hook(lambda *_: None)
        plan = replace(plan, views=several(views), loss=losses[0], attacked_loss=losses[1])
        return train(plan).state_dict()

    expected = weights(in_torch=True)
    assert not launches
    torch.testing.assert_close(weights(in_torch=False), expected)
    assert len(launches) == 4


@pytest.mark.parametrize("norm", [nn.Identity, nn.BatchNorm1d])
@pytest.mark.parametrize("create_graph", [True, False])
def test_a_loss_may_differentiate_the_network(launches, norm, create_graph):
    def state(in_torch):
        plan = plan_of(lambda: norm(24), nn.Tanh, steps=3, optimiser="sgd", learning_rate=0.3)
        if in_torch:
            plan.network.register_forward_hook(lambda *_: None)

        def penalised(outputs, targets):
            errors, weight = squared_error(outputs, targets), plan.network[0][0].weight
            (slope,) = torch.autograd.grad(
                errors.mean(), weight, retain_graph=True, create_graph=create_graph
            )
            return errors * (1 + slope.square().sum())

        return train(replace(plan, loss=penalised)).state_dict()

    torch.testing.assert_close(state(in_torch=False), state(in_torch=True), rtol=0, atol=0)
    assert launches


@pytest.mark.parametrize("norm", [nn.Identity, nn.BatchNorm1d])
@pytest.mark.parametrize("threads", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_run_with_dropout_resumes_exactly(launches, tmp_path, monkeypatch, norm, threads):
    monkeypatch.setattr(trainer, "_SAVE_EVERY_S", 0)
    torch.set_num_threads(threads)

    def weights(**options):
        plan = plan_of(lambda: norm(500), nn.ReLU, nn.Dropout, width=500, steps=13, batch_size=300)
        return train(plan, **options).state_dict()

    def interrupt(label, done, total):
        if done == 10:
            raise KeyboardInterrupt

    unbroken = weights()
    assert len(set(launches)) == 13
    with pytest.raises(KeyboardInterrupt):
        weights(state_file=tmp_path / "state", progress=interrupt)
    torch.testing.assert_close(weights(state_file=tmp_path / "state"), unbroken, rtol=0, atol=0)
    assert launches[13:] == launches[:13]


def test_a_hook_on_a_weight_still_changes_its_gradient(launches):
    plan = plan_of(nn.Tanh, steps=2)
    held, free = (network[0].weight for network in plan.network)
    held.register_hook(torch.zeros_like)
    before = held.clone(), free.clone()
    train(plan)
    assert launches
    assert torch.equal(held, before[0])
    assert not torch.equal(free, before[1])


def test_inputs_that_need_a_gradient_get_it(launches):
    network, x = nn.Sequential(nn.Linear(6, 3), nn.Tanh()), torch.randn(20, 6, requires_grad=True)
    train(Plan(network=network, records=Records(x, torch.randn(20, 3)), recipe=Recipe(steps=2)))
    assert x.grad.any()
    assert not launches


def test_torch_keeps_its_threads_between_a_training_attacks_passes(monkeypatch):
    """Their number can change its rounding, so the clock must not decide it."""
    kernels, changes = [], []
    monkeypatch.setattr(cores, "_torch_thread_setter", lambda: changes.append)

    def attack(model, x, objective):
        result = attacks.pgd(model, x, objective.__call__, eps=0.1, steps=2, backend="native")
        kernels.append(result.kernel)
        return result

    train(AdversarialTraining(attack).apply(plan_of(nn.Tanh, steps=1)))
    assert kernels == ["pass"]
    assert not changes


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_the_kernel_trains_in_a_forked_child():
    network, x = nn.Linear(100, 100), torch.randn(300, 100)

    def outputs():
        with training_kernel.on_kernel(network, x) as kernel, extensions.use_threads(2):
            return kernel.forward(x, 0).outputs.numpy()

    torch.set_num_threads(2)
    expected = outputs()
    fork = multiprocessing.get_context("fork")
    process = fork.Process(target=lambda: sys.exit(int((outputs() != expected).any())), daemon=True)
    process.start()
    process.join(20)
    process.kill()
    assert process.exitcode == 0
