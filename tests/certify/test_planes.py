"""The linear bound's kernel, against exact values and against its twin in torch."""

import math
import signal
import sys
from functools import partial
from itertools import pairwise

import pytest
import torch
from torch import nn

from advmimo import InputError, attacks, backends, certify
from advmimo.backends import extensions
from advmimo.backends.curves import curve_of
from advmimo.certify.goals import Goal
from advmimo.certify.linear import Box
from advmimo.certify.lowering.node import AffineMap
from advmimo.certify.planes import Planes, functions_of, outputs_at, regions_of
from advmimo.errors import BackendError
from advmimo.graph.core import Graph
from advmimo.graph.ops import activations as ops
from advmimo.graph.rounding import RoundingModel
from advmimo.graph.twin import twin
from advmimo.objectives import Margin, SumAbove
from advmimo.threats import Threat
from tests.certify.test_random_graphs import seeds, small_graph
from tests.support import mlp

pytestmark = pytest.mark.usefixtures("needs_kernels")
NEVER = SumAbove(1e30)
SINGULAR = (ops.Sqrt, ops.Log, ops.Reciprocal)
CURVES = [kind() for kind in ops.activations() if kind not in SINGULAR]
CURVES += [ops.ELU(0.3), ops.ELU(4.0), ops.ELU(-1.0), ops.LeakyReLU(-0.5), ops.LeakyReLU(3.0)]


@pytest.fixture(params=backends.instruction_sets())
def instruction_set(request):
    with backends.use_instruction_set(request.param):
        yield


def exact_graph(weights, biases, activation):
    """A chain that claims to round nothing, so that only the kernel's own allowance is left."""
    graph = Graph((weights[0].shape[1],), [])
    for weight, bias in zip(weights, biases, strict=True):
        shares = (
            weight * 0
            if weight.layout is torch.strided
            else torch.sparse_csr_tensor(
                weight.crow_indices(), weight.col_indices(), weight.values() * 0, weight.shape
            )
        )
        errors = RoundingModel([shares], 0 * bias, 0 * bias, [bias.new_ones(weight.shape[1])], 1.0)
        graph.add(AffineMap([weight], bias, activation, errors))
    return graph


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


@pytest.mark.parametrize("activation", CURVES, ids=repr)
def test_lines_hold_the_true_curve_and_are_as_close_as_torchs(activation):
    graph = exact_graph([torch.ones(1, 1).double()], [torch.zeros(1).double()], activation)
    centre = normal(150, 1) * 10 ** (3 * torch.rand(150, 1) - 2)
    box = Box(centre, 10 ** (8 * torch.rand(150, 1).double() - 7))
    both = torch.tensor([[1.0], [-1.0]]).double()
    points = centre + box.radius * torch.linspace(-1, 1, 401).double()
    values = both * activation.forward(points)[:, None]

    def slack(backend):
        slopes, constant = Planes(graph, box, backend).above(both)
        return slopes * points[:, None] + constant[..., None] - values

    twins = slack("torch").mean(2).sum(1)
    for name in backends.instruction_sets():
        with backends.use_instruction_set(name):
            own = slack("native")
        assert (own >= 0).all()
        sizes = 1 + points.abs().amax(1) + values.abs().amax((1, 2))
        assert (own.mean(2).sum(1) <= 1.001 * twins + 3e-4 * sizes).all()


@pytest.mark.parametrize("activation", [ops.ReLU(), ops.Abs(), ops.LeakyReLU(-2.0), ops.ELU(3.0)])
def test_closed_forms_state_the_ops_own_rounding_error(activation):
    low = torch.tensor([0.0, -1e-3, -7.0, -1e9]).double()
    _, _, at_zero, per_unit = curve_of(activation).fields
    stated = activation.rounding_error(low, torch.full_like(low, 1e9))
    assert (stated <= (at_zero - per_unit * low) * (1 + 1e-9) + 2.0**-126 * -low).all()


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("scale", [1e-25, 1e-6, 1.0, 1e7])
@pytest.mark.parametrize("activation", [ops.Identity(), ops.ReLU(), ops.ELU(), ops.Tanh()])
def test_the_kernels_own_rounding_is_allowed_for(instruction_set, activation, scale, is_sparse):
    """In boxes so small that all of the slack is rounding, with float64 weights."""
    widths = [5, 150, 70, 3]
    weights = [scale * normal(after, before) for before, after in pairwise(widths)]
    biases = [scale * normal(width) for width in widths[1:]]
    graph = exact_graph(
        [w.to_sparse_csr() if is_sparse else w for w in weights], biases, activation
    )
    box = Box(normal(20, 5), 1e-9 * normal(20, 5).clamp_min(0))
    planes, functions = Planes(graph, box, "native"), normal(20, 30, 3)
    point = box.centre + box.radius
    values = (functions @ outputs_at(graph, point)[..., None])[..., 0]
    assert (values <= planes.limits(Goal(functions, roundings=0))).all()
    slopes, constant = planes.above(functions)
    assert constant.isfinite().all()
    assert (values <= (slopes @ point[..., None])[..., 0] + constant).all()
    for weight, bias, (low, high, _) in zip(weights, biases, planes.intervals, strict=True):
        before = point @ weight.T + bias
        assert ((low <= before) & (before <= high)).all()
        point = activation.forward(before)


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("inputs", [3, 70])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.ELU, nn.Tanh])
def test_it_is_as_tight_as_torch(instruction_set, activation, inputs, norm):
    model, x = mlp(inputs, 67, 25, 49, 30, activation=activation), torch.randn(4, inputs)
    objective = Margin(model(x).argmax(1))
    threat = Threat(eps=torch.tensor([[0.0], [0.01], [0.1], [1.0]]), norm=norm)
    own, twins = (
        certify.upper_bound(model, x, objective, threat=threat, time_limit_s=0, backend=backend)
        for backend in ("native", "torch")
    )
    slack = twins - objective(model(x))
    assert (own <= twins + 0.01 * slack + 3e-4).all()
    assert (attacks.pgd(model, x, objective, threat=threat).value <= own).all()


@seeds(3, 40)
def test_it_is_as_tight_as_torch_on_random_graphs(seed):
    graph = small_graph(500 + seed, classes=4)
    model, x = twin(graph).eval(), torch.randn(3, *graph.input_shape)
    own, twins = (
        certify.upper_bound(model, x, NEVER, eps=0.02, backend=backend)
        for backend in ("auto", "torch")
    )
    value = NEVER(model(x))
    assert (value <= own).all()
    assert (own - value <= 1.1 * (twins - value) + 1e-3 * (1 + value.abs())).all()


def test_a_rows_bound_does_not_depend_on_threads_or_on_other_rows():
    model, x = mlp(10, 200, 100, 3, activation=nn.ReLU), torch.randn(24, 10)
    eps = torch.rand(24, 10).round() / 10
    with extensions.use_threads(3):
        together = certify.upper_bound(model, x, NEVER, eps=eps, backend="native")
    with extensions.use_threads(1):
        some = certify.upper_bound(model, x[5::6], NEVER, eps=eps[5::6], backend="native")
    assert torch.equal(together[5::6], some)


def test_a_row_that_may_overflow_leaves_the_others_their_bounds():
    model, x = mlp(2, 8, 8, 1, activation=nn.ReLU), torch.randn(3, 2)
    eps = torch.tensor([[0.1], [1e35], [0.1]])
    bound = certify.upper_bound(model, x, NEVER, eps=eps, backend="native")
    assert bound.isfinite().tolist() == [True, False, True]


def test_an_activation_with_no_table_runs_in_torch_unless_the_kernel_is_asked_for():
    graph = Graph((1,), [])
    graph.add(ops.Log())
    model, x = twin(graph), torch.full((1, 1), 3.0)
    assert certify.upper_bound(model, x, NEVER, eps=1).item() == pytest.approx(math.log(4), 1e-4)
    with pytest.raises(BackendError, match="no table for Log"):
        certify.upper_bound(model, x, NEVER, eps=1, backend="native")
    with pytest.raises(InputError, match="backend"):
        certify.upper_bound(model, x, NEVER, eps=1, backend="fast")


@pytest.mark.skipif(sys.platform == "win32", reason="needs setitimer")
@pytest.mark.parametrize("searches", [False, True])
def test_ctrl_c_ends_a_call_that_would_take_minutes(searches):
    widths = [8, 300, 300, 300, 1]
    weights = [normal(after, before) for before, after in pairwise(widths)]
    graph = exact_graph(weights, [normal(width) for width in widths[1:]], ops.Tanh())
    rows = 1 if searches else 100_000
    planes = Planes(graph, Box(normal(rows, 8), torch.ones(rows, 8).double()), "native")
    regions, functions = regions_of(planes.box), functions_of(Goal(torch.ones(1, 1, 1).double()))
    # Nothing passes 1, and the bound's rounding keeps it from being proven.
    level, unknown = torch.ones(rows).double(), torch.full((rows,), math.inf)
    call = partial(planes.kernel.planes, regions, functions, None)
    if searches:
        call = partial(planes.kernel.search_inputs, regions, functions, level, unknown, 600)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        with pytest.raises(KeyboardInterrupt), extensions.use_threads(2):
            call()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
