"""The differentiable bound holds every output, is exact where it can be, and has its gradient."""

import itertools

import pytest
import torch
from torch import nn

from advmimo.graph.core import chain
from advmimo.graph.ops.activations import Log, Reciprocal, Sqrt, activations
from advmimo.graph.ops.base import Unsupported
from advmimo.graph.reading import graphs_of
from advmimo.graph.twin import twin
from advmimo.training.enclosure import Enclosure, OutputBounds
from advmimo.training.propagation import enclose
from tests.backends.random_graphs import random_graph

KINDS = pytest.mark.parametrize("zonotope", [True, False])


def graph_of(network, x):
    return graphs_of(network, x.shape, x.device, x.dtype)[0]


def around(x, eps, zonotope, is_round=False):
    if not zonotope:
        return Enclosure(x, radius=torch.full_like(x, eps), is_round=is_round)
    width = x[0].numel()
    each = (eps * torch.eye(width).to(x)).view(width, *x.shape[1:]).expand(len(x), -1, *x.shape[1:])
    return Enclosure(x, each, round_generators=width * is_round)


def check_random_graphs(seeds):
    bounded = 0
    for seed in seeds:
        graph, zonotope, is_round = random_graph(seed, classes=3), seed % 2 == 0, seed % 3 == 0
        x, eps = torch.randn(2, *graph.input_shape), (0.02, 0.5)[seed % 5 > 2]
        try:
            found = enclose(graph, around(x, eps, zonotope, is_round), zonotope=zonotope)
        except Unsupported:
            continue
        bounded += 1
        network, bounds = twin(graph), OutputBounds([found], is_stacked=False)
        # The steepest way up and down for each output, and corners at random.
        slopes = torch.autograd.functional.jacobian(lambda x: network(x).sum(0), x)  # noqa: B023
        ways = torch.cat([slopes, -slopes, torch.randn(10, *x.shape)]).flatten(2)
        ways = nn.functional.normalize(ways, dim=2) if is_round else ways.sign()
        outputs = network((x + eps * ways.view(-1, *x.shape)).flatten(0, 1)).view(-1, 2, 3)
        (low, high), slack = bounds.ends(), 1e-4 * (1 + outputs.abs().max())
        weights, chosen = torch.tensor([1.0, -2, 0]), torch.tensor([[0], [0]])
        assert ((outputs >= low - slack) & (outputs <= high + slack)).all(), seed
        assert (outputs @ weights <= bounds.most_sum(weights)[:, 0] + slack).all(), seed
        assert (outputs - outputs[..., :1] <= bounds.most_leads(chosen) + slack).all(), seed
    assert bounded > len(seeds) / 3


def test_no_point_leaves_the_bound_of_a_random_graph():
    check_random_graphs(range(60))


@pytest.mark.slow
def test_nor_that_of_many_more():
    check_random_graphs(range(60, 500))


@KINDS
@pytest.mark.parametrize(
    "kind", [each for each in activations() if each not in (Sqrt, Log, Reciprocal)]
)
def test_an_activation_stays_between_its_lines(kind, zonotope):
    x, eps = torch.linspace(-5, 5, 23)[:, None], 1.7
    found = enclose(chain([kind()], (1,)), around(x, eps, zonotope), zonotope=zonotope)
    places = torch.linspace(-1, 1, 801)
    line = found.centre + (found.generators[:, 0] * places if zonotope else 0)
    farthest = (kind().forward(x + eps * places) - line).abs().amax(1, keepdim=True)
    radius = torch.zeros_like(x) if found.radius is None else found.radius
    # Neither too narrow, nor wider than it must be.
    torch.testing.assert_close(farthest, radius, atol=3e-3, rtol=1e-4)
    assert (farthest <= radius * (1 + 1e-5) + 1e-5).all()


@pytest.mark.parametrize("kind", [Sqrt, Log, Reciprocal])
def test_a_function_with_a_limited_domain_is_refused(kind):
    with pytest.raises(Unsupported, match=kind.name):
        enclose(chain([kind()], (1,)), around(torch.ones(1, 1), 2.0, True), zonotope=True)


@pytest.mark.parametrize("is_round", [False, True])
def test_a_linear_network_has_its_closed_form(is_round):
    network, x = nn.Sequential(nn.Linear(4, 7), nn.Linear(7, 3)), torch.randn(5, 4)
    matrix = network[1].weight @ network[0].weight
    found = enclose(graph_of(network, x), around(x, 0.3, True, is_round), zonotope=True)
    reach = 0.3 * torch.linalg.vector_norm(matrix, 2 if is_round else 1, dim=1)
    torch.testing.assert_close(found.ends(), (network(x) - reach, network(x) + reach))
    first = enclose(graph_of(network[0], x), around(x, 0.3, False, is_round), zonotope=False)
    reach = 0.3 * torch.linalg.vector_norm(network[0].weight, 2 if is_round else 1, dim=1)
    torch.testing.assert_close(first.reach(), reach.expand(5, -1))


class Cancelling(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 4), nn.Linear(4, 4)

    def forward(self, x):
        shared = self.second(self.first(x).tanh())
        return 2 * shared - shared - shared


def test_what_branches_share_cancels():
    x = torch.randn(2, 3)
    found = enclose(graph_of(Cancelling(), x), around(x, 1.0, True), zonotope=True)
    assert found.reach().max() < 1e-6


@KINDS
def test_the_gradient_is_that_of_finite_differences(zonotope):
    layers = nn.Linear(3, 4), nn.ELU(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.ReLU()
    network, x = nn.Sequential(*layers, nn.Linear(4, 2)).double(), torch.randn(3, 3).double()

    def most():
        return enclose(graph_of(network, x), around(x, 0.4, zonotope), zonotope=zonotope).ends()[1]

    most().sum().backward()
    for weight, at in itertools.product(network.parameters(), (0, 1)):
        values = []
        for change in 1e-6, -2e-6, 1e-6:
            weight.data.view(-1)[at] += change
            values.append(most().sum().item())
        assert weight.grad.view(-1)[at].item() == pytest.approx(
            (values[0] - values[1]) / 2e-6, abs=1e-6
        )


def test_shrinking_the_weights_before_a_batch_norm_gains_nothing():
    network, x = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4, eps=1e-12)), torch.randn(9, 3)

    def gain(in_training):
        graph, start = graph_of(network, x), around(x, 0.1, False)
        reach = enclose(graph, start, zonotope=False, in_training=in_training).reach().sum()
        (slope,) = torch.autograd.grad(reach, network[0].weight)
        return reach.item(), (slope * network[0].weight).sum().item()

    (fixed, by_fixed), (following, by_following) = gain(False), gain(True)
    assert following == pytest.approx(fixed)
    assert by_fixed == pytest.approx(fixed)
    assert abs(by_following) < 1e-4
