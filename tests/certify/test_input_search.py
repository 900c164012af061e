"""The search that halves the input, and the verdicts of `verify`, against grids."""

import math
import time

import numpy as np
import pytest
import torch
from torch import nn

from advmimo import InputError, Joint, backends, certify
from advmimo.backends import extensions
from advmimo.certify import proofs
from advmimo.certify.goals import margin_goal, sum_goal
from advmimo.certify.input_search import moving_features, split_inputs
from advmimo.certify.networks import relaxed_parts
from advmimo.certify.planes import Planes, outputs_at
from advmimo.objectives import ChoiceCost, Margin, SquaredError, SumAbove
from advmimo.threats import Threat
from advmimo.threats.region import region_around
from tests import acas_xu
from tests.certify.test_random_graphs import seeds
from tests.support import batch_norm, linear, mlp

GRID = torch.cartesian_prod(*[torch.linspace(-1, 1, 81)] * 2).double()
CURVES = [nn.ReLU, nn.ELU, nn.Tanh, nn.SiLU]
GOALS = {
    "sum": sum_goal(torch.tensor([1, 0, 2, 1])),
    "all": margin_goal(torch.tensor([1]), 4, targeted=False),
    "any": margin_goal(torch.tensor([1]), 4, targeted=True),
}


def bumpy(*widths, activation=nn.ReLU):
    model = mlp(*widths, activation=activation)
    for layer in model[:-1:2]:
        layer.weight.data *= 3
    return model.requires_grad_(False)


def moves_within(norm):
    return GRID / GRID.norm(dim=1, keepdim=True).clamp_min(1) if norm == "l2" else GRID


def check_search(seed, goal, norm, backend, rows):
    """A threshold a little above a row's maximum is proven, and one a little below is passed."""
    torch.manual_seed(seed)
    model, x = bumpy(3, 12, 12, 4, activation=CURVES[seed % 4]), torch.randn(rows, 3)
    threat = Threat(eps=1.0, norm=norm, free=torch.tensor([True, False, True]))
    ((graph, box),) = relaxed_parts(model, region_around(x, threat))[0].networks
    points = x[:, None] + moves_within(norm) @ torch.eye(3).double()[[0, 2]]
    scores = goal.score(model(points.flatten(0, 1).float()).double()).view(rows, -1)
    most, planes = scores.amax(1), Planes(graph, box, backend)
    step, first = 0.05 * (most - scores.amin(1)) + 0.01, goal.combine(planes.limits(goal))

    proven = split_inputs(planes, goal, most + step, first, time.monotonic() + 60)
    assert ((most <= proven.limit) & (proven.limit <= most + step)).all()
    for below in (step, 1e-3)[: 1 + (backend == "native")]:
        passed = split_inputs(planes, goal, most - below, first, time.monotonic() + 60)
        assert (most <= passed.limit).all()
        assert (goal.score(outputs_at(graph, passed.point)) > most - below - 1e-5).all()
        assert ((passed.point - x).norm(2 if norm == "l2" else math.inf, 1) < 1 + 1e-5).all()


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("goal", GOALS)
@pytest.mark.parametrize("target", [*backends.instruction_sets(), "torch"])
def test_it_decides_either_side_of_the_true_maximum(target, goal, norm):
    if target == "torch":
        return check_search(0, GOALS[goal], norm, "torch", rows=2)
    with backends.use_instruction_set(target), extensions.use_threads(3):
        return check_search(1, GOALS[goal], norm, "native", rows=6)


@seeds(4, 60)
def test_the_kernel_decides_on_other_networks(needs_kernels, seed):
    for goal in GOALS.values():
        check_search(seed, goal, ("linf", "l2")[seed // 4 % 2], "native", rows=4)


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_a_search_that_is_cut_short_still_gives_a_bound(backend):
    model, x, goal = bumpy(8, 40, 40, 40, 4, activation=nn.Tanh), torch.randn(3, 8), GOALS["sum"]
    ((graph, box),) = relaxed_parts(model, region_around(x, Threat(eps=2.0)))[0].networks
    planes, points = Planes(graph, box, backend), x[:, None] + 4 * torch.rand(3, 500, 8) - 2
    most = goal.score(model(points.flatten(0, 1)).double()).view(3, -1).amax(1)
    first = goal.combine(planes.limits(goal))
    for seconds in (-1, 0.02):
        limit = split_inputs(planes, goal, most + 1, first, time.monotonic() + seconds).limit
        assert ((most <= limit) & (limit <= first)).all()


def test_verify_finds_a_needle_that_no_attack_does(needs_kernels):
    """It is flat but for a spike of height 1 and width 0.002, in five features."""
    place, each = torch.tensor([0.3, -0.7, 0.1, 0.55, -0.2]), torch.eye(5)
    model = nn.Sequential(
        nn.Linear(5, 10), nn.ReLU(), linear(torch.full((1, 10), -1000.0), 1.0), nn.ReLU()
    )
    model[0].weight.data, model[0].bias.data = torch.cat([each, -each]), torch.cat([-place, place])
    x = torch.zeros(2, 5)
    found = certify.verify(model, x, SumAbove(0.5), eps=torch.tensor([[1.0], [0.6]]))
    assert (found.broken.tolist(), found.safe.tolist()) == ([True, False], [False, True])
    assert (found.x_adv[0] - place).abs().max() < 1e-3
    torch.testing.assert_close(found.value, model(found.x_adv)[:, 0], atol=1e-3, rtol=0)
    assert not found.undecided.any()


@pytest.mark.parametrize("is_joint", [False, True])
@pytest.mark.parametrize("kind", [SumAbove, SquaredError, ChoiceCost])
def test_every_objective_is_searched(kind, is_joint):
    # Each network of the joint has a shift of its own.
    soft = linear(torch.eye(3) / 10)
    networks = [nn.Sequential(batch_norm(2), bumpy(2, 10, 10, 3), soft).eval() for _ in range(2)]
    model, x = Joint(networks) if is_joint else networks[0], torch.randn(1, 2)
    outputs = model((x + 0.999999 * GRID).float()).detach()
    data = torch.rand(outputs[:1].shape)

    def objective(threshold):
        return SumAbove(threshold) if kind is SumAbove else kind(data, threshold)

    values = objective(0.0)(outputs)
    most = values.max().item()
    first = certify.upper_bound(model, x, objective(most), eps=1, time_limit_s=0).item()
    level = most + (first - most) / 3
    assert most <= certify.upper_bound(model, x, objective(level), eps=1).item() <= level < first
    found = certify.verify(model, x, objective(most - 1e-3), eps=1)
    assert found.broken
    assert found.bound >= most


def test_a_joint_of_scores_has_its_networks_along_the_last_axis():
    class Score(nn.Sequential):
        def forward(self, x):
            return self[0](x)[:, 0]

    networks = [Score(linear([[weight]])) for weight in (1.0, -1.0, 5.0)]
    model, x = Joint(networks), torch.zeros(2, 1)
    for outputs, most in ((2, 5), ([0, 1], 0), (None, 5)):
        bound = certify.upper_bound(model, x, SumAbove(9, outputs), eps=1)
        assert bound.tolist() == pytest.approx([most] * 2, abs=1e-4)
    with pytest.raises(InputError, match="all classes from one network"):
        certify.upper_bound(model, x, Margin(0), eps=1)


@pytest.mark.parametrize("seconds", [0, 5])
def test_verify_gives_numpy_back_for_a_list_of_models(seconds):
    models, x = [linear([[1.0, -2.0]]), linear([[0.5, 0.5]])], np.float32([[0, 0], [1, 0]])
    found = certify.verify(models, x, SumAbove(1.2), eps=0.1, time_limit_s=seconds)
    np.testing.assert_allclose(found.bound, [[0.3, 1.3], [0.1, 0.6]], atol=1e-4)
    np.testing.assert_allclose(found.value[1], [0.1, 0.6] if seconds else [0, 0.5], atol=1e-4)
    assert found.x_adv.shape == (2, 2, 2)
    assert found.safe.tolist() == [[True, False], [True, True]]
    assert found.broken.tolist() == [[False, bool(seconds)], [False, False]]
    assert found.undecided.sum() == (not seconds)


def test_with_no_threshold_no_row_is_safe_or_broken():
    model, x = linear([[2.0]]), torch.zeros(1, 1)
    found = certify.verify(model, x, SquaredError(torch.ones(1, 1)), eps=0.5)
    assert found.value.item() == pytest.approx(4) == pytest.approx(found.bound.item(), 1e-4)
    assert found.undecided.all()


def test_features_that_only_round_do_not_count_as_moving():
    x, free = torch.randn(3, 40, dtype=torch.float64), torch.arange(40) < 2
    (part,) = relaxed_parts(mlp(40, 1), region_around(x, Threat(eps=0.1, free=free)))
    assert (part.box.radius > 0).sum() > 6
    assert torch.equal(moving_features(part.box), free.expand(3, -1))


def test_rows_in_many_parts_get_the_same_verdicts(monkeypatch):
    model, x = bumpy(2, 10, 10, 3), torch.randn(11, 2)
    objective, eps = Margin(model(x).argmax(1)), 2 * torch.rand(11, 1)
    whole = certify.verify(model, x, objective, eps=eps)
    monkeypatch.setattr(proofs, "_NUMBERS_IN_PART", 100)
    parts = certify.verify(model, x, objective, eps=eps)
    assert 0 < whole.safe.sum() < 11
    assert torch.equal(whole.safe, parts.safe)
    assert torch.equal(~whole.safe, parts.broken)


@pytest.mark.slow
def test_acas_xu_gets_the_published_verdicts(needs_kernels, reference_data):
    folder = reference_data / "networks/acasxu"
    for network, number, verdict in acas_xu.verdicts(folder):
        assert acas_xu.decide(folder, network, number, time_limit_s=60) == verdict
