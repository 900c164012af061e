"""The kernel's convolutions and pools for training, against torch's in float64."""

import copy
import math
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from advmimo.backends import image_layers as module
from advmimo.backends.image_layers import image_layers
from advmimo.backends.pass_kernel import PassModel
from advmimo.backends.program.compiled import Program
from advmimo.backends.training_kernel import KernelNetwork
from advmimo.graph.reading import graphs_of
from advmimo.training import Plan, Recipe, Records, train

pytestmark = pytest.mark.usefixtures("needs_kernels")


def gradients(network, x, context=image_layers, call=None):
    x = x.clone().requires_grad_()
    with context(network):
        y = (call or network)(x)
    behind = torch.linspace(-1, 1, y.numel()).mul(997).sin().view(y.shape).to(y)
    wanted = [x, *(each for each in network.parameters() if each.requires_grad)]
    return y, *torch.autograd.grad(y, wanted, behind)


def launches(network, x, call=None):
    """The kernels that ran, if their results are torch's."""
    exact = gradients(copy.deepcopy(network).double(), x.double())
    with mock.patch.object(module, "_launch", wraps=module._launch) as spy:
        found = gradients(network, x, call=call)
    for ours, theirs in zip(found, exact, strict=True):
        torch.testing.assert_close(ours, theirs.float(), rtol=1e-4, atol=2e-4)
    return {each.args[0] for each in spy.call_args_list}


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv1d(4, 16, 5, padding=2), (27, 4, 64)),
        (lambda: nn.Conv1d(1, 1, 1, bias=False), (1, 1, 16)),
        (lambda: nn.Conv1d(3, 7, 4, padding=9, dilation=3), (700, 3, 14)),
        (lambda: nn.Conv1d(5, 2, 3, padding="same", padding_mode="circular"), (3, 5, 33)),
        (lambda: nn.Conv2d(2, 3, 3, padding="same", dilation=(2, 1)), (5, 2, 6, 19)),
        (lambda: nn.Conv2d(9, 2, (2, 5), padding=(1, 0)), (4, 9, 1, 41)),
        (lambda: nn.Conv2d(2, 5, (3, 2), padding="valid"), (35, 2, 34, 25)),
    ],
)
def test_a_convolution_has_the_gradients_of_torch(cpu_target, layer, shape):
    ran = launches(layer(), torch.randn(shape))
    assert ran == {"convolve", "convolve_backward", "convolution_gradients"}


def test_a_frozen_convolution_takes_no_weights_gradient():
    layer = nn.Conv1d(2, 3, 3).requires_grad_(False)
    assert launches(layer, torch.randn(2, 2, 20)) == {"convolve", "convolve_backward"}
    layer.bias.requires_grad_()
    assert "convolution_gradients" in launches(layer, torch.randn(2, 2, 20))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv1d(2, 4, 3, stride=2), (3, 2, 64)),
        (lambda: nn.Conv1d(2, 4, 3, groups=2), (3, 2, 64)),
        (lambda: nn.Conv1d(2, 4, 3, padding=3), (3, 2, 64)),
        (lambda: nn.Conv1d(2, 4, 3), (2, 64)),
        (lambda: nn.Conv1d(2, 4, 3), (0, 2, 64)),
        (lambda: nn.Conv1d(32, 32, 3), (3, 32, 64)),
        (lambda: nn.Conv2d(2, 4, 3).to(memory_format=torch.channels_last), (3, 2, 20, 20)),
        (lambda: nn.Sequential(nn.Conv1d(2, 2, 1, 2), nn.MaxPool1d(3, 2)), (3, 2, 64)),
        (lambda: nn.Sequential(nn.Conv1d(2, 2, 1, 2), nn.MaxPool1d(3, ceil_mode=True)), (3, 2, 64)),
    ],
)
def test_other_layers_stay_with_torch(layer, shape):
    assert not launches(layer(), torch.randn(shape))


def test_torch_names_a_fault():
    layer = nn.Conv1d(2, 4, 3)
    with pytest.raises(RuntimeError, match="to have 2 channels"), image_layers(layer):
        layer(torch.randn(3, 5, 64))


@pytest.mark.parametrize(
    ("pool", "window", "shape"),
    [
        (F.max_pool1d, 2, (3, 4, 33)),
        (F.max_pool1d, (3,), (3, 4, 32)),
        (F.max_pool2d, 2, (3, 4, 7, 9)),
        (F.max_pool2d, (3, 1), (3, 4, 7, 9)),
    ],
)
def test_a_pool_breaks_ties_as_torch_does(pool, window, shape):
    values = torch.tensor([0.0, 0.0, 1.0, 1.0, -1.0, -math.inf, math.nan])
    x = values[torch.randint(len(values), shape)].requires_grad_()
    with (
        image_layers(nn.Conv1d(1, 1, 1)),
        mock.patch.object(module, "_launch", wraps=module._launch) as spy,
    ):
        ours = pool(x, window)
    spy.assert_called_once()
    theirs = pool(x, window)
    behind = torch.randn_like(theirs)
    both = [(y, *torch.autograd.grad(y, x, behind)) for y in (ours, theirs)]
    torch.testing.assert_close(*both, rtol=0, atol=0, equal_nan=True)


def pooled():
    return nn.Sequential(
        *(nn.Conv1d(2, 6, 3, padding=1), nn.BatchNorm1d(6), nn.Tanh(), nn.MaxPool1d(2)),
        *(nn.Conv1d(6, 3, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool1d(2), nn.ReLU(True)),
        *(nn.Flatten(), nn.Linear(24, 1)),
    )


def test_a_checkpoint_may_run_the_layers_again_in_torch():
    network = pooled()
    ran = launches(
        network, torch.randn(5, 2, 32), lambda x: checkpoint(network, x, use_reentrant=False)
    )
    assert {"convolve", "max_pool"} <= ran


def test_a_gradient_can_be_differentiated_again():
    def penalty_gradients(network, x):
        with image_layers(network):
            y = network(x.requires_grad_())
        (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return [each.float() for each in torch.autograd.grad(slope.norm(), network.parameters())]

    network, x = pooled(), torch.randn(5, 2, 32)
    exact = penalty_gradients(copy.deepcopy(network).double(), x.double())
    torch.testing.assert_close(penalty_gradients(network, x), exact, rtol=1e-3, atol=1e-5)


def test_vmap_stays_with_torch():
    layer, x = nn.Conv1d(2, 3, 3), torch.randn(4, 5, 2, 32)
    with image_layers(layer):
        found = torch.vmap(layer)(x)
    torch.testing.assert_close(found[1], layer(x[1]))


def test_no_result_depends_on_the_thread_count():
    layer, x, found = nn.Conv2d(4, 8, 3), torch.randn(120, 4, 34, 34), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        found.append(gradients(layer, x))
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_training_takes_the_steps_of_a_torch_loop():
    network, x, y = pooled(), torch.randn(1, 2, 32), torch.ones(1, 1)
    twin = copy.deepcopy(network)
    recipe = Recipe(steps=3, batch_size=4, optimiser="sgd", learning_rate=0.01, final_share=1)
    with mock.patch.object(module, "_launch", wraps=module._launch) as spy:
        train(Plan(network=network, records=Records(x, y), recipe=recipe))
    assert spy.called
    optimiser = torch.optim.SGD(twin.parameters(), lr=0.01)
    for _ in range(3):
        optimiser.zero_grad()
        (twin(x.expand(4, -1, -1)) - y).square().mean().backward()
        optimiser.step()
    torch.testing.assert_close(network.state_dict(), twin.state_dict())


def test_every_kernel_takes_a_gradient_of_zeros_that_have_no_memory():
    convolution, dense = nn.Conv1d(2, 3, 3), nn.Sequential(nn.Linear(20, 3))
    x = torch.randn(4, 2, 20, requires_grad=True)
    with image_layers(convolution):
        convolution(x).sgn().sum().backward()
    (graph,) = graphs_of(convolution, x.shape, x.device, x.dtype)
    PassModel([Program(graph)])(x).sgn().sum().backward()
    rows = torch.randn(4, 20)
    KernelNetwork.of(dense, rows)(rows).sgn().sum().backward()
    assert not any(each.grad.any() for each in (x, convolution.weight, dense[0].weight))
