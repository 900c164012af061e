"""Over random graphs of every op that has a bound, no attack, grid or twin passes a bound."""

import copy
import math
from functools import partial

import pytest
import torch
from torch.nn import functional as F

from advmimo import attacks, certify
from advmimo.certify.lowering.graphs import relaxed
from advmimo.certify.lowering.rules import has_rule
from advmimo.graph.twin import twin
from advmimo.objectives import Margin, SquaredError, SumAbove
from advmimo.threats import Threat
from tests.backends.random_graphs import random_graph

ROWS, CLASSES = 3, 3
BACKENDS = ("auto", "torch")
GRID = torch.cartesian_prod(*[torch.linspace(-1, 1, 15)] * 2)


def small_graph(seed, classes=None, most_numbers=600):
    """The first from this seed's own run of seeds that has a bound, and is small enough."""
    graphs = (random_graph(1000 * seed + attempt, classes) for attempt in range(1000))
    return next(g for g in graphs if all(map(has_rule, g.ops)) and g.activations <= most_numbers)


def seeds(quick, slow):
    later = (pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, quick + slow))
    return pytest.mark.parametrize("seed", [*range(quick), *later])


@seeds(15, 60)
def test_relaxed_graph_is_the_same_function(seed):
    graph = small_graph(seed, most_numbers=5000)
    values = [torch.randn(ROWS, *graph.input_shape, dtype=torch.float64)]
    for node in relaxed(graph, values[0]).nodes:
        values.append(node.op.forward(*(values[at] for at in node.inputs)))
    expected = copy.deepcopy(twin(graph)).double().eval()(values[0]).reshape(ROWS, -1)
    torch.testing.assert_close(values[-1], expected, rtol=1e-9, atol=1e-9)


def threat_and_points(seed, x):
    """Two free features and a grid, or all features and random corners: `[points, *x.shape]`."""
    norm, eps = ("linf", "l2")[seed % 2], (0.0, 1e-6, 0.02, 0.3, 3.0)[seed % 5]
    features = math.prod(x.shape[1:])
    moves, free = torch.randn(len(GRID), features).sign(), torch.ones(features)
    if seed % 3 == 0 and features > 2:
        chosen = torch.randperm(features)[:2]
        moves, free = (0 * moves).index_copy(1, chosen, GRID), (0 * free).index_fill(0, chosen, 1)
    if norm == "l2":
        moves = F.normalize(moves) * moves.norm(dim=1, keepdim=True).clamp_max(1)
    bounds = (x.min().item(), x.max().item()) if seed % 4 == 0 else (-math.inf, math.inf)
    exact = x.double() + eps * (1 - 1e-6) * moves.view(-1, 1, *x.shape[1:]).double()
    threat = Threat(eps=eps, norm=norm, free=free.view(x.shape[1:]), bounds=bounds)
    return threat, exact.clamp(*bounds)


def outputs_at(model, points):
    """Of float32 at the rounded points, and of float64 at the exact ones."""
    rows = points.flatten(0, 1)
    both = torch.cat([model(rows.float()).double(), copy.deepcopy(model).double()(rows)])
    return both.detach().unflatten(0, (-1, ROWS)), torch.cat([points.float().double(), points])


@seeds(6, 30)
def test_outputs_lie_between_their_affine_bounds(seed):
    graph = small_graph(seed)
    model, x = twin(graph).eval(), torch.randn(ROWS, *graph.input_shape)
    threat, points = threat_and_points(seed, x)
    outputs, points = (each.reshape(len(each), ROWS, -1) for each in outputs_at(model, points))
    for backend in BACKENDS:
        bounds = certify.affine_bounds(model, x, threat=threat, backend=backend)
        least, most = bounds.interval()
        assert ((bounds.lower.at(points) <= outputs) & (outputs <= bounds.upper.at(points))).all()
        assert ((least <= outputs) & (outputs <= most)).all()
        assert threat.eps > 1e-3 or (most - least <= 0.01 * (1 + outputs.abs().max())).all()


@seeds(3, 27)
def test_no_attack_and_no_point_passes_an_objectives_bound(monkeypatch, seed):
    # With no attack of its own to spare it, the search must bound the rows that can be broken too.
    monkeypatch.setattr("advmimo.certify.bounds.Auto", partial(attacks.PGD, steps=0))
    graph = small_graph(seed, CLASSES)
    model, x = twin(graph).eval(), torch.randn(ROWS, *graph.input_shape)
    threat, points = threat_and_points(seed, x)
    outputs, labels = outputs_at(model, points)[0], model(x).argmax(1)
    # Just above what was seen of the first row, so that the search over cases has work to do.
    close = SumAbove(outputs[:, 0].sum(1).max().item() + 1e-3)
    margins = Margin(labels), Margin((labels + 1) % CLASSES, targeted=True)
    for objective in (close, *margins, SquaredError(torch.randn(ROWS, CLASSES))):
        seen = torch.stack(list(map(objective, outputs[::7]))).amax(0)
        found = attacks.pgd(model, x, objective, threat=threat).value
        for backend in BACKENDS:
            options = {"threat": threat, "time_limit_s": 0.02, "backend": backend}
            bound = certify.upper_bound(model, x, objective, **options)
            assert (torch.maximum(seen, found) <= bound).all()
            assert threat.eps > 0.1 or bound.isfinite().all()
