"""Jobs for the bounds and their searches."""

import math

import torch
from torch import nn

from advmimo.backends.bound_kernel import Functions
from advmimo.certify.branching import search_cases
from advmimo.certify.planes import functions_of, regions_of
from advmimo.graph.twin import twin
from tests.certify.test_branching import GROUP, plane_problem, planes_of
from tests.certify.test_input_search import GOALS, bumpy, moves_within
from tests.certify.test_random_graphs import small_graph
from tests.support import mlp

CURVES = (nn.ReLU, nn.ELU, nn.Tanh)
# Of graphs whose activations all have a table or a closed form.
GRAPH_SEEDS = (1, 2, 3, 5)
CASE_SEARCHES = (
    ("tanh", GROUP, "sum", "linf"),
    ("relu", 1, "margin", "l2"),
    ("elu", 3, "sum", "linf"),
    ("bent back", GROUP, "targeted", "l2"),
)
# No float32 above 1e-24 can change by so little.
UNDERFLOW = 1e-32
# An emulator is slow, and a search must end by its verdicts.
SECONDS = 1e6


def planes(curve, inputs, norm):
    """With few inputs the kernel also follows them forward. In row 0 all the slack is rounding."""
    eps = torch.tensor([[0.0], [0.01], [0.3]])
    model, x = mlp(inputs, 53, 19, 4, activation=curve), torch.randn(3, inputs)
    return _bound(planes_of(model, x, "native", eps, norm), functions=50 if inputs == 3 else 5)


def graph_planes(seed):
    graph = small_graph(seed, classes=3, most_numbers=300)
    return _bound(planes_of(twin(graph), torch.randn(2, *graph.input_shape), "native", 0.05), 3)


def _bound(planes, functions):
    """The allowance for underflow counts the lanes of padding too, which shows in a dead neuron."""
    kernel, regions = planes.kernel, regions_of(planes.box)
    weights = torch.randn(len(regions.centre), functions, kernel.widths[-1], dtype=torch.float64)
    found = [intervals := kernel.intervals(regions)]
    for known in (None, intervals):
        found += kernel.planes(regions, Functions(weights), known)
    expected = [each.clone() for each in found]

    def check():
        for own, other in zip(found, expected, strict=True):
            assert (own - other).abs().max() < UNDERFLOW, "a bound is off by more than underflow"

    return check


def input_search(kind, norm):
    model, x, goal = bumpy(2, 12, 12, 4, activation=nn.ELU), torch.randn(4, 2), GOALS[kind]
    planes = planes_of(model, x, "native", 1.0, norm)
    points = (x[:, None] + moves_within(norm)).flatten(0, 1).float()
    most = goal.score(model(points).double()).view(len(x), -1).amax(1)
    aim = functions_of(goal), _either_side(most, 0.01), torch.full_like(most, math.inf)
    *_, cases = planes.kernel.search_inputs(regions_of(planes.box), *aim, SECONDS)
    assert cases.max() > 2


def case_search(curve, group, kind, norm):
    """It takes as many cases at once as a tile holds, so only its verdicts are the same."""
    with torch.no_grad():
        _, planes, goal, most = plane_problem(curve, group, kind, norm, "native", rows=2)
        thresholds = _either_side(most, 0.12 * (goal.combine(planes.limits(goal)) - most))
        found = search_cases(planes, goal, thresholds, 2000, math.inf)
    assert found.cases.max() > 2

    def check():
        assert (most <= found.limit).all(), "a limit is below a point of the grid"
        assert (found.limit <= thresholds)[::2].all(), "a safe row is not proven"
        assert (found.score > thresholds)[1::2].all(), "a row that can be broken is not"

    return check


def _either_side(most, gap):
    """Even rows are safe, and odd ones can be broken."""
    return most + gap * (-1) ** torch.arange(len(most))
