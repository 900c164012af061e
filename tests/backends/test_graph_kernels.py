"""The whole-loop and pass kernels on graphs, against the torch twin."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from advmimo import InputError, Joint, attacks, io
from advmimo.backends import pass_kernel
from advmimo.backends.pass_kernel import PassModel
from advmimo.backends.program import compiled
from advmimo.backends.program.compiled import Program
from advmimo.graph.reading import graphs_of
from advmimo.graph.twin import twin
from advmimo.objectives import ChoiceCost, CrossEntropy, Margin, SquaredError, SumAbove
from advmimo.threats import Threat
from tests.backends.random_graphs import random_graph
from tests.support import mlp, seeded, share_close
from tests.targets import TARGETS

pytestmark = [
    pytest.mark.usefixtures("needs_kernels"),
    pytest.mark.filterwarnings("ignore:Using padding='same'"),
]
CPUS = [target for target in TARGETS if target.threaded]
SUM = SumAbove(0.0)


def seed_ranges(quick, slow):
    return [range(quick), pytest.param(range(quick, slow), marks=pytest.mark.slow)]


def value_and_gradient(model, x, behind):
    x = x.clone().requires_grad_()
    value = model(x)
    return value.detach(), *torch.autograd.grad(value, x, behind.to(value))


def small_network():
    layers = nn.Conv1d(2, 5, 3, padding=1), nn.ReLU(), nn.MaxPool1d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(20, 4))


@pytest.fixture
def threads():
    previous = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(previous)


@pytest.mark.parametrize("seeds", seed_ranges(150, 1200))
def test_values_and_gradients_are_the_twins(seeds):
    for seed in seeds:
        graph, generator, rows = random_graph(seed), seeded(seed), 1 + seed * 7 % 53
        x = torch.randn(rows, *graph.input_shape, generator=generator)
        behind = torch.randn(rows, *graph.shape(), generator=generator)
        exact = value_and_gradient(copy.deepcopy(twin(graph)).double(), x.double(), behind)
        for target in CPUS:
            with target.active():
                found = value_and_gradient(PassModel([Program(graph)], False), x, behind)
            for ours, theirs in zip(found, exact, strict=True):
                error = (ours - theirs).abs().max() / (1 + theirs.abs().max())
                assert error < 2e-5, (seed, target, graph.ops)


@pytest.mark.parametrize("seeds", seed_ranges(30, 300))
def test_whole_loop_ends_where_torch_does(seeds):
    agreeing = []
    for seed in seeds:
        graph, generator = random_graph(seed, classes=5), seeded(seed)
        model, x = twin(graph), torch.randn(37, *graph.input_shape, generator=generator)
        labels, data = torch.arange(37) % 5, torch.rand(37, 5, generator=generator)
        objectives = SUM, SquaredError(data), ChoiceCost(data), Margin(labels), CrossEntropy(labels)
        objective = objectives[seed % 5]
        options = {"eps": 0.05, "steps": 3, "norm": ("linf", "l2")[seed % 2]}
        expected = attacks.pgd(model, x, objective, backend="torch", **options)
        for target in CPUS:
            with target.active():
                result = attacks.pgd(model, x, objective, backend="native", **options)
            assert result.kernel == "loop", result.reason
            torch.testing.assert_close(
                result.value, objective(model(result.x_adv)), rtol=1e-3, atol=1e-3
            )
            agreeing.append(share_close(result.value, expected.value, 1e-3))
    # Where a gradient is 0 but for rounding, as behind a softmax, the steps' signs may differ.
    assert np.mean(agreeing) > 0.98


@pytest.mark.parametrize("target", CPUS, ids=lambda target: target.name)
@pytest.mark.parametrize("kernel", ["loop", "pass"])
def test_a_row_depends_on_no_other_and_on_no_thread_count(target, kernel, threads):
    objective = SUM if kernel == "loop" else lambda outputs: outputs[:, 0]
    # The last has enough work for several threads.
    wide = nn.Sequential(nn.Conv1d(4, 24, 5), nn.GELU(), nn.Conv1d(24, 24, 5), nn.Flatten())
    cases = [(twin(g), g.input_shape) for g in (random_graph(seed, 3) for seed in range(4))]
    for model, shape in [*cases, (wide, (4, 100))]:
        x, attack = torch.randn(131, *shape), attacks.MIFGSM(eps=0.1, steps=2, backend="native")
        with target.active():
            threads(1)
            whole = attack(model, x, objective)
            threads(3)
            for rows in torch.randperm(131), torch.tensor([77]), torch.arange(5, 40):
                part = attack(model, x[rows], objective)
                assert part.kernel == kernel
                assert torch.equal(part.x_adv, whole.x_adv[rows])
                assert torch.equal(part.value, whole.value[rows])


@pytest.mark.parametrize("budget", [0, 30_000, 100_000])
def test_rows_past_the_tape_go_forward_again(budget):
    model, x, behind = (
        small_network().append(nn.Tanh()),
        torch.randn(6000, 2, 8),
        torch.randn(6000, 4),
    )
    through = PassModel([Program(*graphs_of(model, x.shape, x.device, x.dtype))], False)
    expected = value_and_gradient(through, x, behind)
    with mock.patch.object(pass_kernel, "TAPE_BYTES", budget):
        assert all(map(torch.equal, value_and_gradient(through, x, behind), expected))


@pytest.mark.parametrize(
    "arrange",
    [
        lambda conv, dense: Joint([conv, dense]),
        lambda conv, dense: [dense, conv],
        lambda conv, dense: Joint([conv[:2], conv[:1]]),
    ],
    ids=["joint", "list", "outputs of two axes"],
)
@pytest.mark.parametrize("attack", [attacks.pgd, attacks.auto])
def test_several_networks(arrange, attack):
    model = arrange(small_network(), nn.Sequential(nn.Flatten(), *mlp(16, 9, 4)))
    case = model, torch.randn(70, 2, 8), SumAbove(3.0, outputs=[0, 2])
    result, expected = (
        attack(*case, eps=0.2, backend=backend, generator=seeded())
        for backend in ("native", "torch")
    )
    assert result.kernel == "loop"
    assert share_close(result.value, expected.value, 1e-3) > 0.95


def test_a_threat_that_maps_its_variable_takes_the_pass_kernel():
    class Offset(Threat):
        def variable(self, x):
            return x.new_zeros(len(x), 2)

        def inputs(self, x, variable):
            return x + variable[:, :, None]

    case = small_network().append(nn.Softmax(1)), torch.randn(40, 2, 8), Margin(1)
    result, expected = (
        attacks.pgd(*case, eps=0.3, threat=Offset(), backend=b) for b in ("native", "torch")
    )
    assert result.kernel == "pass"
    assert share_close(result.value, expected.value) > 0.95


@pytest.mark.parametrize("objective", [SUM, lambda outputs: outputs.sum(1)], ids=["loop", "pass"])
def test_changed_weights_are_seen_and_bad_ones_named(objective):
    model, x = small_network().insert(1, nn.BatchNorm1d(5)).eval(), torch.randn(9, 2, 8)
    attacks.fgsm(model, x, objective, eps=0.1)
    model[1].running_mean += 1
    result = attacks.fgsm(model, x, objective, eps=0.1)
    torch.testing.assert_close(result.value, model(result.x_adv).sum(1))
    model[0].weight.data[1, 1, 1] = torch.nan
    with pytest.raises(InputError, match=r"0\.weight holds NaN"):
        attacks.fgsm(model, x, objective, eps=0.1)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (small_network().double(), "it computes in torch.float64"),
        (nn.Sequential(nn.Tanh(), nn.Flatten()), "it computes in torch.float64"),
        (nn.BatchNorm1d(2, affine=False, track_running_stats=False), "it computes in"),
    ],
)
def test_float64_stays_float64(model, reason):
    x = torch.randn(9, 2, 8, dtype=torch.float64)
    result = attacks.fgsm(model, x, SUM, eps=0.1)
    assert result.kernel == "step"
    assert reason in result.reason
    torch.testing.assert_close(result.value, SUM(model(result.x_adv)), rtol=1e-12, atol=1e-12)


def test_torch_has_its_threads_again_after_the_pass_kernel(threads):
    def failing(outputs):
        raise ZeroDivisionError

    threads(3)
    case = small_network(), torch.randn(9, 2, 8)
    attacks.pgd(*case, lambda outputs: outputs[:, 0], eps=0.1, steps=0)
    assert torch.get_num_threads() == 3
    with pytest.raises(ZeroDivisionError):
        attacks.pgd(*case, failing, eps=0.1)
    assert torch.get_num_threads() == 3


def test_a_relu_stops_infinity_in_both_directions():
    model, x = nn.Sequential(nn.ReLU()), torch.tensor([[-torch.inf, -1.0, 2.0]])
    through = PassModel([Program(*graphs_of(model, x.shape, x.device, x.dtype))])
    value, gradient = value_and_gradient(through, x, torch.tensor([[1.0, torch.inf, 3.0]]))
    assert (value.tolist(), gradient.tolist()) == ([[0, 0, 2]], [[0, 0, 3]])


@pytest.mark.parametrize("hide", [lambda model: model, lambda model: model.forward])
def test_kernels_read_arrays_that_were_made_in_inference_mode(hide):
    def attack():
        x, eps = torch.randn(9, 2, 8, generator=seeded()), torch.linspace(0.1, 0.2, 8)
        return attacks.pgd(model, x, lambda y: y[:, 0], eps=eps, bounds=(x - 0.15, None)).x_adv

    model = hide(small_network())
    expected = attack()
    with torch.inference_mode():
        assert torch.equal(attack(), expected)


def test_auto_leaves_the_widest_convolutions_to_torch():
    case = nn.Conv1d(1024, 1024, 4), torch.randn(1, 1024, 5), SUM
    auto, native = (attacks.fgsm(*case, eps=0.1, backend=b) for b in ("auto", "native"))
    assert (auto.kernel, native.kernel) == ("step", "loop")
    assert "torch is faster" in auto.reason


def test_what_has_no_program_says_why():
    x, joins_rows = torch.randn(9, 2, 8), nn.BatchNorm1d(2, track_running_stats=False)
    assert "statistics from the batch" in attacks.fgsm(joins_rows, x, SUM, eps=0.1).reason
    with mock.patch.object(compiled, "MOST_LIVE_NUMBERS", 50):
        assert "over 50 numbers" in attacks.fgsm(small_network(), x, SUM, eps=0.1).reason


@pytest.mark.parametrize("objective", [SUM, lambda outputs: outputs.sum(1)], ids=["loop", "pass"])
def test_no_rows_and_numpy_rows(objective):
    model, x = small_network(), np.random.default_rng(0).normal(size=(5, 2, 8))
    assert attacks.pgd(model, x[:0], objective, eps=0.1).x_adv.shape == (0, 2, 8)
    result = attacks.pgd(model, x, objective, eps=0.1)
    assert result.kernel != "step"
    assert np.abs(result.x_adv - x).max() == pytest.approx(0.1, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("objective", [SUM, lambda outputs: outputs.sum(1)], ids=["loop", "pass"])
def test_inside_torch_compile(objective):
    model, x = small_network(), torch.randn(9, 2, 8)

    def attack(x):
        return attacks.pgd(model, x, objective, eps=0.1).x_adv

    assert torch.equal(torch.compile(attack, backend="aot_eager")(x), attack(x))


@pytest.mark.parametrize(
    "name",
    [
        *("modulation/vt_cnn2.h5", "modulation/resnet.h5"),
        *("csinet/channels_first.h5", "csinet/channels_last.h5"),
        *("onnx/cifar_base_kw.onnx", "onnx/Convnet_avgpool.onnx"),
    ],
)
def test_published_networks(reference_data, name):
    expected = np.load(reference_data / "networks/expected.npz")
    x, y = (torch.from_numpy(expected[f"{name}:{part}"]).float() for part in "xy")
    model = io.load_model(reference_data / "networks" / name)
    through = PassModel([Program(*graphs_of(model, x.shape, x.device, x.dtype))], False)
    assert (through(x) - y).abs().max() < 5e-5
    objective = SquaredError(y + 0.1) if y.ndim > 2 else CrossEntropy(y.argmax(1))
    result, twins = (
        attacks.fgsm(model, x, objective, eps=1e-3, backend=b) for b in ("auto", "torch")
    )
    assert result.kernel == "loop"
    torch.testing.assert_close(result.value, twins.value, rtol=1e-3, atol=1e-5)


def test_a_cross_entropy_lambda_agrees_with_the_built_in():
    model, x, labels = small_network(), torch.randn(60, 2, 8), torch.arange(60) % 4
    own = attacks.pgd(model, x, lambda y: F.cross_entropy(y, labels, reduction="none"), eps=0.1)
    assert (own.kernel, own.reason) == ("pass", "the objective is not a built-in one")
    assert share_close(own.value, attacks.pgd(model, x, CrossEntropy(labels), eps=0.1).value) > 0.95


class Written(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.token = nn.Linear(4, 4), nn.Parameter(torch.randn(4))


def quotient(unit):
    return lambda self, x: self.dense(x) * unit / ((x * x + 1).sum(1, keepdim=True) * unit)


FORWARDS = {
    "a quotient of tiny powers": quotient(1e-22),
    "a quotient of huge ones": quotient(1e24),
    "exp overflows": lambda self, x: 1 / (1 + torch.exp(-200 * self.dense(x))),
    "log of 0": lambda self, x: torch.tanh(torch.log(F.relu(self.dense(x)))),
    "root of 0": lambda self, x: F.relu(self.dense(x)).sqrt() + x,
    "token": lambda self, x: torch.stack([x, self.token.expand(len(x), -1)], 1).tanh().mean(1),
    "ones": lambda self, x: self.dense(torch.cat([x[:, :3], torch.ones(len(x), 1)], 1)),
    "floor": lambda self, x: torch.maximum(self.dense(x), self.token) + x,
}


@pytest.mark.parametrize("name", FORWARDS)
def test_extreme_numbers_and_constants_keep_the_kernel_and_the_models_value(name):
    torch.manual_seed(0)
    model, x = type("Own", (Written,), {"forward": FORWARDS[name]})(), torch.randn(16, 4)
    result = attacks.fgsm(model, x, SUM, eps=0.1)
    assert result.kernel == "loop"
    torch.testing.assert_close(result.value, SUM(model(result.x_adv)), rtol=1e-4, atol=1e-4)
    expected = attacks.fgsm(model, x, SUM, eps=0.1, backend="torch")
    torch.testing.assert_close(result.value, expected.value, rtol=1e-4, atol=1e-4)
