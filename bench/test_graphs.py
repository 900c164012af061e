"""PGD-40 on convolutional and residual networks, beside eager and compiled torch."""

import copy
import sys
from functools import partial

import pytest
import torch
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from advmimo import attacks, io
from advmimo.graph.logits import without_softmax
from advmimo.graph.reading import graphs_of
from advmimo.graph.twin import twin
from advmimo.objectives import CrossEntropy, SumAbove
from memory import run_apart
from networks import CASES, LAYERS, Case
from tests.io.test_state_dicts import Drone
from tests.outside import reference_data
from timing import fastest

EPS, STEPS = 0.05, 40
PUBLISHED = {"vt_cnn2.h5": (500, 2, 128), "resnet.h5": (64, 1024, 2)}

MEMORY = """
import sys, torch, memory, networks
from advmimo import attacks, objectives
model, x = networks.ResNet().eval(), torch.randn(int(sys.argv[1]), 2, 128)
objective = objectives.Margin(0) if sys.argv[2] == "loop" else lambda outputs: outputs[:, 0]
attacks.fgsm(model, x[:2], objective, eps=0.1)
before = memory.start_measuring()
assert attacks.fgsm(model, x, objective, eps=0.1).kernel == sys.argv[2]
print((memory.peak() - before) / 2**20)
"""


def case_named(name):
    torch.manual_seed(0)
    if name in CASES:
        return CASES[name]()
    path = reference_data(f"networks/modulation/{name}")
    return Case(io.load_model(path), torch.randn(PUBLISHED[name]), "1x")


def torch_pgd(logits, x, labels, compiled, memory_format):
    """With forward, gradient and step in one function, which is compiled whole."""
    logits = copy.deepcopy(logits).to(memory_format=memory_format)
    x = x.contiguous(memory_format=memory_format) if x.ndim == 4 else x
    low, high = x - EPS, x + EPS

    def loss(rows):
        return F.cross_entropy(logits(rows), labels, reduction="sum")

    def gradient(rows):
        if compiled:
            return torch.func.grad(loss)(rows)
        rows = rows.detach().requires_grad_()
        return torch.autograd.grad(loss(rows), rows)[0]

    def step(rows):
        return rows.add(gradient(rows).sign(), alpha=2 * EPS / STEPS).clamp(low, high)

    step = torch.compile(step, fullgraph=True, dynamic=False) if compiled else step

    def attack():
        x_adv = x
        for _ in range(STEPS):
            x_adv = step(x_adv)
        return x_adv

    return attack


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", [*CASES, *PUBLISHED])
def test_pgd(record, name):
    model, x, aim = case_named(name)
    model.eval().requires_grad_(False)
    torch.compiler.reset()
    # The peers, and the objective in torch, get the logits too.
    (graph,) = graphs_of(model, x.shape, x.device, x.dtype)
    logits = model if without_softmax(graph) is graph else twin(without_softmax(graph))
    with FlopCounterMode(display=False) as counter:
        # The least likely, since torch's gradient vanishes for a confident row's own class.
        labels = logits(x).argmin(1)

    def loss(outputs):
        return F.cross_entropy(outputs, labels, reduction="none")

    has_planes = any(weight.ndim == 4 for weight in model.parameters())
    formats = [torch.contiguous_format, *[torch.channels_last] * has_planes]
    attack = attacks.PGD(eps=EPS, steps=STEPS)
    # Not in turn with the peers, whose idle threads go on spinning for a while.
    (ours, loop_s), (own, pass_s) = fastest(
        partial(attack, model, x, CrossEntropy(labels)), partial(attack, logits, x, loss), rounds=7
    )
    assert (ours.kernel, own.kernel) == ("loop", "pass")
    eager, compiled = (
        fastest(*(torch_pgd(logits, x, labels, mode, each) for each in formats), rounds=3)
        for mode in (False, True)
    )

    # A contender that does less work must not win.
    clean = loss(logits(x)).mean()
    for x_adv in own.x_adv, *(x_adv for x_adv, _ in eager + compiled):
        gain = loss(logits(x_adv)).mean() - clean
        assert gain.item() == pytest.approx((ours.value.mean() - clean).item(), rel=0.02)
    eager_s, compiled_s = (min(seconds for _, seconds in runs) for runs in (eager, compiled))
    gigaflops = counter.get_total_flops() * (2 * STEPS + 1) / loop_s / 1e9
    record(f"{name}: PGD-40, GFLOP/s", f"{loop_s * 1e3:.0f} ms, {gigaflops:.0f}", "")
    record(f"{name}: against eager torch", f"{eager_s / loop_s:.2f}x", f"aim: {aim}")
    record(f"{name}: against torch.compile", f"{compiled_s / loop_s:.2f}x", f"aim: {aim}")
    share_aim = "" if name == "residual MLP" else "aim: 80%"
    record(f"{name}: the speed that a lambda keeps", f"{loop_s / pass_s:.0%}", share_aim)


@pytest.mark.parametrize("name", LAYERS)
def test_kinds_of_layer(record, name):
    torch.manual_seed(0)
    model, x = LAYERS[name]()
    case = model.requires_grad_(False), x, SumAbove(0.0, 0)
    our_s, their_s = (
        fastest(partial(attacks.PGD(eps=EPS, steps=10, backend=backend), *case), rounds=3)[0][1]
        for backend in ("native", "torch")
    )
    taken = "kernel" if attacks.fgsm(*case, eps=EPS).kernel == "loop" else "torch"
    record(f"{name}: the kernel against torch; auto takes", f"{their_s / our_s:.2f}x; {taken}", "")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("kernel", ["loop", "pass"])
def test_memory(record, kernel):
    def megabytes(rows):
        return f"{float(run_apart(MEMORY, rows, kernel).stdout):.0f}"

    measured = f"{megabytes(10_000)} and {megabytes(100_000)} MB"
    record(
        f"1-D ResNet, {kernel} kernel: memory at 10,000 and 100,000 rows",
        measured,
        "x itself: 10 and 98",
    )


def test_subnormal_weights(record):
    """Weight decay has left four in ten of this published network's weights subnormal."""
    model = io.load_model(reference_data("networks/drone/2-layer_nn_beam_pred"), Drone).eval()
    x = torch.rand(500, 2, generator=torch.Generator().manual_seed(0))
    objective = CrossEntropy(model(x).argmax(1))
    attack = partial(attacks.pgd, model, x, objective, eps=0.01, steps=STEPS)
    (ours, our_s), (theirs, their_s) = fastest(attack, partial(attack, backend="torch"), rounds=3)
    assert ours.value.mean().item() == pytest.approx(theirs.value.mean().item(), rel=1e-3)
    record("subnormal weights: against eager torch", f"{their_s / our_s:.2f}x", "")
