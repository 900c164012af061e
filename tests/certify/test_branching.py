"""The search that cuts neurons and features: sound, closing in on the truth, and like its twin."""

import math
import signal
import time
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

from advmimo import attacks, backends, certify
from advmimo.backends import extensions
from advmimo.certify import branching
from advmimo.certify.branching import search_cases, split_neurons
from advmimo.certify.goals import margin_goal, sum_goal
from advmimo.certify.networks import bounded_problem, relaxed_parts
from advmimo.certify.planes import Planes
from advmimo.graph.twin import twin
from advmimo.io import load_model
from advmimo.objectives import Margin, SumAbove
from advmimo.tasks.power import INPUT_UNIT_M
from advmimo.threats.threat import as_threat
from tests.certify.test_random_graphs import small_graph
from tests.support import linear, mlp

CLASSES, GROUP = 3, 16
GOALS = ("sum", "margin", "targeted")
CURVES = {
    "relu": nn.ReLU,
    "elu": nn.ELU,
    "bent back": lambda: nn.LeakyReLU(-0.5),
    "tanh": nn.Tanh,
    "silu": nn.SiLU,
}


@pytest.fixture(params=["torch", *backends.instruction_sets()])
def backend(request):
    is_torch = request.param == "torch"
    with nullcontext() if is_torch else backends.use_instruction_set(request.param):
        yield "torch" if is_torch else "native"


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def planes_of(model, x, backend, eps, norm="linf", bounds=None):
    threat = as_threat(None, eps, norm, bounds)
    (part,) = relaxed_parts(model, bounded_problem(model, x, SumAbove(0.0), threat).region)
    return Planes(*part.networks[0], backend)


def goal_of(kind, rows):
    if kind == "sum":
        return sum_goal(torch.ones(CLASSES))
    return margin_goal(torch.arange(rows) % CLASSES, CLASSES, targeted=kind == "targeted")


def searched(planes, goal, thresholds, most_open):
    return search_cases(planes, goal, thresholds, most_open, math.inf)


class Plane(nn.Module):
    """It sees only the means of two groups of features, so a grid finds its true worst case.

    With large groups, no one feature is worth a cut. It has a residual connection.
    """

    def __init__(self, curve, group, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.group = group
        self.means = linear(torch.eye(2).repeat_interleave(group, 1).div(group).tolist())
        self.first, self.second = (nn.Sequential(nn.Linear(n, 7), curve()) for n in (2, 7))
        self.last = nn.Linear(7, CLASSES)
        for layer in (self.first[0], self.second[0]):
            layer.weight.data *= 3

    def forward(self, x):
        hidden = self.first(self.means(x))
        return self.last(hidden + self.second(hidden))

    def worst(self, x, goal, norm):
        """The goal's most on a grid, for a budget that moves the means by 1."""
        steps = torch.cartesian_prod(*[torch.linspace(-1, 1, 101)] * 2) * (1 - 1e-6)
        if norm == "l2":
            steps /= steps.norm(dim=1, keepdim=True).clamp_min(1) + 1e-6
        outputs = self(x + steps.repeat_interleave(self.group, 1)[:, None]).double()
        functions = torch.einsum("nfo,pno->pnf", goal.weights.expand(len(x), -1, -1), outputs)
        return (functions.amax(2) if goal.needs_all else functions.amin(2)).amax(0)


def plane_problem(curve, group, kind, norm, backend, rows=3, seed=0):
    model = Plane(CURVES[curve], group, seed)
    x, goal = torch.randn(rows, 2 * group), goal_of(kind, rows)
    planes = planes_of(model, x, backend, math.sqrt(group) if norm == "l2" else 1.0, norm)
    return model, planes, goal, model.worst(x, goal, norm)


def check_closes_in(curve, group, kind, norm, backend, seed=0):
    _, planes, goal, worst = plane_problem(curve, group, kind, norm, backend, seed=seed)
    loose = goal.combine(planes.limits(goal))
    # With the threshold just above the truth, the cases crowd round the worst point.
    limit = searched(planes, goal, worst + 1e-3, 24 if backend == "torch" else 200).limit
    assert (worst <= limit).all()
    assert (limit - worst).sum() < (loose - worst).sum() / 2


@pytest.mark.parametrize(
    ("curve", "group", "kind", "norm"),
    [
        ("tanh", GROUP, "sum", "linf"),
        ("relu", 1, "margin", "l2"),
        ("bent back", GROUP, "targeted", "l2"),
    ],
)
def test_limits_close_in_on_the_true_worst_case(curve, group, kind, norm, backend):
    check_closes_in(curve, group, kind, norm, backend)


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("kind", GOALS)
@pytest.mark.parametrize("group", [1, GROUP])
@pytest.mark.parametrize("curve", CURVES)
def test_the_kernel_closes_in_on_every_kind_of_problem(curve, group, kind, norm, needs_kernels):
    check_closes_in(curve, group, kind, norm, "native", seed=1)


def test_rounds_go_on_until_every_row_is_proven(backend):
    _, planes, goal, worst = plane_problem("elu", 1, "margin", "linf", backend)
    thresholds = worst + torch.tensor([0.2, 0.02, 0.05])
    limit = split_neurons(planes, goal, thresholds, time.monotonic() + 60).limit
    assert ((worst <= limit) & (limit <= thresholds)).all()


def test_a_row_within_rounding_of_its_threshold_is_given_up(needs_kernels, monkeypatch):
    model, x = nn.Sequential(linear([[1.0] * 12]), nn.Tanh()), torch.zeros(1, 12)
    threshold = torch.tensor([math.tanh(12 / 16) + 3e-7], dtype=torch.float64)
    rounds = mock.Mock(wraps=search_cases)
    monkeypatch.setattr(branching, "search_cases", rounds)
    planes = planes_of(model, x, "native", 1 / 16)
    assert split_neurons(planes, sum_goal(torch.ones(1)), threshold, math.inf).limit > threshold
    assert 512 <= rounds.call_args.args[3] <= 2048


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_a_worst_point_breaks_a_row_and_ends_its_search(norm, backend):
    model, planes, goal, worst = plane_problem("relu", 1, "margin", norm, backend)
    found = split_neurons(planes, goal, worst - 0.02, time.monotonic() + 10)
    assert (goal.score(model(found.point.float()).double()) > worst - 0.0201).all()
    distance = (found.point - planes.box.centre).norm(2 if norm == "l2" else math.inf, dim=1)
    assert (distance <= 1 + 1e-5).all()
    assert (found.limit >= worst).all()


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("kind", ["sum", "targeted"])
def test_the_kernel_tunes_a_root_as_its_twin_does(kind, norm, needs_kernels):
    torch.manual_seed(0)
    model, x = mlp(12, 16, 16, CLASSES, activation=nn.ELU), torch.randn(1, 12)
    goal, no_need = goal_of(kind, 1), torch.tensor([math.inf]).double()
    twin, native = (
        planes_of(model, x, backend, 1.0, norm, bounds=(x - 0.5, None))
        for backend in ("torch", "native")
    )
    native._intervals = twin.intervals
    limit = searched(twin, goal, no_need, 1).limit
    assert limit < goal.combine(twin.limits(goal)) - 0.003
    torch.testing.assert_close(searched(native, goal, no_need, 1).limit, limit, atol=1e-3, rtol=0)


def test_a_linear_model_in_a_ball_with_bounds_has_its_closed_form(backend):
    """The bound holds the first feature at 0.6, and leaves 0.8 of the ball to the second."""
    model, x = linear([[4.0, 3.0, 9.0]]), torch.zeros(1, 3)
    bounds = (torch.tensor([-1.0, -1, 0]), torch.tensor([0.6, 1, 0]))
    planes = planes_of(model, x, backend, 1.0, "l2", bounds)
    found = searched(planes, sum_goal(torch.ones(1)), torch.tensor([9.0]).double(), 1)
    assert 4.8 <= found.limit.item() <= 4.8001
    assert found.point[0].tolist() == pytest.approx([0.6, 0.8, 0], abs=1e-4)


def test_rounding_that_cancels_is_allowed_for(backend):
    """Large weights whose exact sum is small, so that float32's result is mostly error."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(10, 40), nn.ReLU(), nn.Linear(40, 1))
    model[0].weight[20:], model[0].bias[20:] = model[0].weight[:20], model[0].bias[:20]
    model[2].weight[0] = torch.cat([big := 1e6 * torch.randn(20), -big])
    x = torch.randn(2, 10)
    seen = model(x + 1e-6 * torch.rand(2000, 2, 10).sub(0.5))[..., 0].amax(0).double()
    found = searched(planes_of(model, x, backend, 1e-6), sum_goal(torch.ones(1)), seen, 8)
    assert (found.limit >= seen).all()
    assert found.limit.isfinite().all()


def test_a_row_that_may_overflow_has_no_limit_and_spoils_no_other(backend):
    model, planes, goal, worst = plane_problem("relu", 1, "sum", "linf", backend, rows=2)
    x = torch.stack([planes.box.centre[0].float(), torch.full((2,), 3e38)])
    found = split_neurons(planes_of(model, x, backend, 1.0), goal, worst + 0.1, math.inf)
    assert worst[0] <= found.limit[0] <= worst[0] + 0.1
    assert found.limit[1] == math.inf


def test_no_row_is_reached_after_the_deadline(backend):
    _, planes, goal, worst = plane_problem("relu", 1, "sum", "linf", backend)
    found = search_cases(planes, goal, worst + 1, 8, time.monotonic())
    assert found.limit.isposinf().all()
    assert not found.cases.any()


@pytest.mark.parametrize("rows", [1, 7])
def test_threads_share_rows_and_the_cases_of_one(rows, needs_kernels):
    _, planes, goal, worst = plane_problem("elu", GROUP, "margin", "linf", "native", rows)
    with extensions.use_threads(4):
        found = searched(planes, goal, worst + 0.02, 10**5)
        assert (searched(planes, goal, worst, 100).limit >= worst).all()
    assert ((worst <= found.limit) & (found.limit <= worst + 0.02)).all()


def test_a_convolutional_classifier_is_proven_further(backend):
    torch.manual_seed(0)
    layers = nn.Conv1d(2, 4, 3), nn.ReLU(), nn.MaxPool1d(2), nn.Conv1d(4, 4, 3), nn.ReLU()
    model, x = nn.Sequential(*layers, nn.Flatten(), nn.Linear(36, CLASSES)), torch.randn(2, 2, 24)
    labels = model(x).argmax(1)
    worst = attacks.auto(model, x, Margin(labels), eps=0.2).value.double()
    planes, goal = planes_of(model, x, backend, 0.2), margin_goal(labels, CLASSES, targeted=False)
    loose = goal.combine(planes.limits(goal))
    limit = searched(planes, goal, worst, 16).limit
    assert ((worst <= limit) & (limit < worst + 0.9 * (loose - worst))).all()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_no_attack_passes_the_limit_of_a_random_graph(seed):
    torch.manual_seed(seed)
    graph = small_graph(seed, CLASSES)
    model, x = twin(graph), torch.randn(2, *graph.input_shape)
    kind, norm = GOALS[seed % 3], ("linf", "l2")[seed % 2]
    eps, labels = (1e-6, 0.05, 0.5, 20.0)[seed // 6 % 4], torch.arange(2)
    objective = SumAbove(1e30) if kind == "sum" else Margin(labels, targeted=kind == "targeted")
    worst = attacks.auto(model, x, objective, eps=eps, norm=norm, restarts=1).value.double()
    for backend in ("auto", "torch"):
        planes = planes_of(model, x, backend, eps, norm)
        most_open = 4 if planes.kernel is None else 64
        limit = searched(planes, goal_of(kind, 2), worst + 1e-3, most_open).limit
        assert ((worst <= limit) | limit.isposinf()).all()


@pytest.mark.slow
def test_ctrl_c_ends_the_kernels_search(needs_kernels):
    torch.manual_seed(0)
    model, x = mlp(50, 100, 100, 100, 1, activation=nn.ReLU), torch.randn(1, 50)
    planes, goal = planes_of(model, x, "native", 1.0), sum_goal(torch.ones(1))
    threshold = attacks.auto(model, x, SumAbove(1e9), eps=1.0).value.double() + 0.1
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        with pytest.raises(KeyboardInterrupt), extensions.use_threads(2):
            searched(planes, goal, threshold, 10**9)
    finally:
        signal.signal(signal.SIGALRM, previous)


@pytest.mark.slow
def test_model_2_is_proven_at_10_m_where_its_linear_bound_is_far_off(reference_data, needs_kernels):
    network = load_model(reference_data / "power/keras/ORIG_NN_MR_maxprod_cell_1.h5")
    x = torch.from_numpy(np.load(reference_data / "power/drops.npz")["x"][:45])
    objective, eps = SumAbove(500.0, outputs=slice(0, 5)), 10 / INPUT_UNIT_M
    worst = attacks.auto(network, x, objective, eps=eps).value
    loose = certify.upper_bound(network, x, objective, eps=eps, time_limit_s=0)
    rows = (worst < 488) & (loose > 520) & (loose < 600)
    bound = certify.upper_bound(network, x[rows], objective, eps=eps, time_limit_s=120)
    assert rows.sum() >= 4
    assert ((worst[rows] <= bound) & (bound <= 500)).all()
