"""Small jobs that between them reach every CPU kernel.

A job that returns nothing must give AVX2's bits on every processor. The others return a check of
the tensors that the kernel wrote, which runs with the other processor's results in them.
"""

from functools import partial
from itertools import product
from unittest import mock

import torch
from torch import nn

from advmimo import Joint, attacks
from advmimo.backends import extensions, native, pass_kernel
from advmimo.backends.pass_kernel import PassModel
from advmimo.backends.program.compiled import Program
from advmimo.backends.reference import Iterate
from advmimo.backends.search import Schedule
from advmimo.graph.core import Graph
from advmimo.graph.ops.activations import Clamp, activations
from advmimo.graph.reading import graphs_of
from advmimo.graph.twin import twin
from advmimo.objectives import ChoiceCost, CrossEntropy, Margin, SquaredError, SumAbove
from tests.backends.random_graphs import random_graph
from tests.backends.test_sparse_products import network as quiet_network
from tests.processors import bound_jobs, image_jobs, training_jobs
from tests.support import AttackPath, batch_norm, linear, mlp
from tests.targets import Cpu

# A whole tile of the widest vectors, and a part of a vector of any width.
ROWS, INPUTS, CLASSES = 53, 11, 5
NORMS = ("linf", "l2")
OBJECTIVES = {
    "sum": lambda outputs: SumAbove(outputs.sum(1).quantile(0.9).item()),
    "squared error": lambda outputs: SquaredError(outputs + 0.05, 0.05),
    "choice cost": lambda outputs: ChoiceCost(torch.rand(outputs.shape), 0.7),
    "cross entropy": lambda outputs: CrossEntropy(outputs.argmax(1)),
    "margin": lambda outputs: Margin(outputs.argmax(1)),
    "targeted margin": lambda outputs: Margin(outputs.argmin(1), targeted=True),
}
SEARCHES = {
    "random start": (attacks.pgd, {"steps": 4, "random_start": True}),
    "early stop": (attacks.pgd, {"steps": 6, "early_stop": True}),
    "momentum": (attacks.mi_fgsm, {"steps": 3, "decay": 0.8}),
    "restarts": (attacks.auto, {"steps": 2, "restarts": 2, "samples": 0, "coarse_restarts": False}),
}
LOOP, PASS, STEP = (AttackPath(kernel, Cpu("avx2")) for kernel in ("loop", "pass", "step"))


def dense():
    first, last = mlp(INPUTS, 19, 13), mlp(13, CLASSES)
    model = nn.Sequential(batch_norm(INPUTS), *first, nn.ReLU(), *last)
    return model.eval(), torch.randn(ROWS, INPUTS)


def convolutional():
    layers = nn.Conv1d(2, 9, 3, padding=1), nn.ReLU(), nn.MaxPool1d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(27, CLASSES)), torch.randn(ROWS, 2, 6)


def attack(path, network, norm, objective, search, dtype=torch.float32):
    (model, x), (function, options) = network(), SEARCHES[search]
    if path is STEP:
        model, x = model.to(dtype), x.to(dtype)
    aim = OBJECTIVES[objective](model(x).detach())
    path(function, model, x.to(dtype), aim, eps=0.3, norm=norm, **options)


def limits_for_each_feature(path, norm):
    model, x = dense()
    eps = torch.rand(x.shape) if norm == "linf" else torch.rand(ROWS, 1)
    limits = {"bounds": (x - torch.rand(x.shape), x.max()), "step_size": torch.rand(ROWS, 1) / 5}
    path(attacks.pgd, model, x, SumAbove(1.0), eps=eps, norm=norm, steps=3, **limits)


def on_threads(path):
    """A list with a `Joint` in it, and enough work for the threads to start."""
    first, second = mlp(INPUTS, 150, 150, CLASSES), mlp(INPUTS, 7, CLASSES)
    models, x = [Joint([first, second]), first], torch.randn(2 * ROWS, INPUTS)
    with extensions.use_threads(3), mock.patch.object(torch, "get_num_threads", return_value=3):
        path(attacks.pgd, models, x, SumAbove(1e9), eps=0.1, steps=2)


def activation(kind):
    """Its value and slope over all of float32, subnormal numbers and NaN results included."""
    sizes = torch.cat([torch.logspace(-44, 38.5, 150), torch.linspace(0, 12, 100)])
    x, model = torch.cat([sizes, -sizes])[:, None], nn.Sequential(linear([[1.0]]), kind().module())
    LOOP(attacks.pgd, model, x, SumAbove(0.0), eps=0.0, steps=0)
    (graph,) = graphs_of(model, x.shape, x.device, x.dtype)
    PassModel([Program(graph)])(x.requires_grad_()).sum().backward()


def clamp(variant):
    """Its two kinds differ in their slope at the ends."""
    graph, x = Graph((CLASSES,), []), torch.randint(-4, 8, (ROWS, CLASSES)) / 4
    graph.add(Clamp(0.0, 0.75, variant))
    PassModel([Program(graph)])(x.requires_grad_()).sum().backward()


def graph_pass(seed):
    """Every other graph has no tape, and so goes forward again."""
    graph = random_graph(seed)
    x = torch.randn(1 + seed * 7 % ROWS, *graph.input_shape, requires_grad=True)
    with mock.patch.object(pass_kernel, "TAPE_BYTES", seed % 2 * pass_kernel.TAPE_BYTES):
        outputs = PassModel([Program(graph)])(x)
    outputs.backward(torch.randn(outputs.shape))


def graph_loop(seed):
    graph = random_graph(seed, CLASSES)
    x, labels = torch.randn(19, *graph.input_shape), torch.arange(19) % CLASSES
    LOOP(attacks.pgd, twin(graph), x, CrossEntropy(labels), eps=0.05, steps=2, norm=NORMS[seed % 2])


def sparse(path):
    """Few ReLUs fire, and the layers and the steps are enough for the products that skip zeros."""
    model, x = quiet_network((9, 125, 128, 120)), torch.randn(ROWS, 9)
    aim = SquaredError(torch.randn(ROWS, 120))
    path(attacks.pgd, model, x, aim, eps=0.05, steps=9 if path is LOOP else 1)


def _wide_launch():
    """The groups and the search with which an attack on wide layers reaches the kernel."""
    model, x = mlp(33, 45, 40, 37), torch.randn(ROWS, 33)
    with mock.patch.object(native, "attack_loop", wraps=native.attack_loop) as launch:
        attacks.pgd(model, x, SumAbove(1e9), eps=1.0, steps=8)
    return launch.call_args_list[0].args


def _in_float32_elsewhere(groups, fine, coarse):
    """Only AVX2 has the 16-bit products, so the others must give the bits of its float32 ones."""
    expected = native.attack_loop(groups, fine).points.clone()
    found = native.attack_loop(groups, coarse).points
    assert not torch.equal(found, expected), "AVX2 took no 16-bit product"

    def check():
        assert torch.equal(found, expected), "the points are not those of float32"

    return check


def coarse_restarts():
    groups, search = _wide_launch()
    # So short a first step leaves the best point to the restart.
    scales, restarts = torch.tensor([0.01, -1, *[1] * 6]), torch.rand(1, 33)
    fine, coarse = (
        search._replace(schedule=Schedule(scales, restarts, on)) for on in (False, True)
    )
    return _in_float32_elsewhere(groups, fine, coarse)


def coarse_training_attack():
    groups, search = _wide_launch()
    fine = search._replace(points_only=True)
    return _in_float32_elsewhere(groups, fine, fine._replace(coarse=True))


def step_with_momentum(dtype):
    """Here features lie along the lanes, so the gradient's L1 norm is added up in another order."""
    x, momentum, gradient = torch.randn(3, 7, 37, dtype=dtype)
    x, momentum = x.clone(), momentum / 37
    iterate = Iterate(x, x - 0.1, x + 0.1, 0.05, momentum, 0.8, 0.0, early_stop=True)
    native.sign_step(iterate, torch.randn(7, dtype=dtype), gradient)
    expected = x.clone(), momentum.clone()

    def check():
        assert torch.equal(x, expected[0]), "the step is another"
        torch.testing.assert_close(momentum, expected[1], rtol=0, atol=torch.finfo(dtype).eps)

    return check


def _named(job, *cases):
    def word(value):
        return getattr(value, "__name__", None) or getattr(value, "kernel", None) or str(value)

    return {", ".join(map(word, (job, *case))): partial(job, *case) for case in cases}


NETWORKS, DTYPES = (dense, convolutional), (torch.float32, torch.float64)
SIGN_SEARCHES = [name for name in SEARCHES if name != "momentum"]
JOBS = {
    **_named(attack, *product([LOOP], NETWORKS, NORMS, OBJECTIVES, ["random start"])),
    **_named(attack, *product([LOOP], NETWORKS, NORMS, ["sum", "margin"], SEARCHES)),
    **_named(attack, *product([LOOP], NETWORKS, ["l2"], ["sum"], ["early stop"], [torch.float64])),
    **_named(attack, *product([PASS], NETWORKS, ["linf"], ["margin"], ["early stop"])),
    **_named(attack, *product([STEP], [dense], ["linf"], ["sum"], SIGN_SEARCHES, DTYPES)),
    **_named(step_with_momentum, *product(DTYPES)),
    **_named(sparse, [LOOP], [PASS]),
    **_named(limits_for_each_feature, (LOOP, "linf"), (LOOP, "l2"), (STEP, "linf")),
    **_named(on_threads, [LOOP], [PASS]),
    **_named(activation, *product(activations())),
    **_named(clamp, [False], [True]),
    **_named(graph_pass, *product(range(60))),
    **_named(graph_loop, *product(range(10))),
    **_named(coarse_restarts, []),
    **_named(coarse_training_attack, []),
    **_named(bound_jobs.planes, *product(bound_jobs.CURVES, [3, 70], NORMS)),
    **_named(bound_jobs.graph_planes, *product(bound_jobs.GRAPH_SEEDS)),
    **_named(bound_jobs.input_search, *product(bound_jobs.GOALS, NORMS)),
    **_named(bound_jobs.case_search, *bound_jobs.CASE_SEARCHES),
    **_named(training_jobs.step, *product(training_jobs.NETWORKS | training_jobs.NORMED)),
    **_named(training_jobs.step, ("dropout", 530), ("batch norm", 530), ("wide", 60, 3)),
    **_named(training_jobs.dropped_record, []),
    **_named(image_jobs.layers, ["real"], ["whole"]),
}
