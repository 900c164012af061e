"""The kernels among threads, processes, signals and torch's compiler."""

import multiprocessing
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch

from advmimo import BackendError, InputError, Joint, attacks, backends
from advmimo.backends import cores
from advmimo.backends.image_layers import image_layers
from advmimo.objectives import SquaredError, SumAbove
from tests.support import batch_norm, mlp

pytestmark = pytest.mark.usefixtures("needs_kernels")
SUM = SumAbove(0.0)


def test_calls_from_several_threads():
    model, batches = mlp(10, 64, 3), torch.randn(8, 200, 10)

    def attack(x):
        return attacks.pgd(model, x, SUM, eps=0.2).x_adv

    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(attack, batches), map(attack, batches)))


class Gate(torch.nn.Module):
    """Holds up the attack of another thread until it is opened."""

    def __init__(self):
        super().__init__()
        self.reached, self.opened = threading.Event(), threading.Event()

    def forward(self, x):
        self.reached.set()
        assert self.opened.wait(30)
        return x


@pytest.mark.parametrize("sharing", ["model", "part", "callable"])
def test_modes_return_when_the_last_of_two_threads_is_done(sharing):
    part = torch.nn.Sequential(mlp(3, 4, 2), torch.nn.Dropout(0.5))
    part[0].eval()
    model, x = torch.nn.Sequential(part, torch.nn.Dropout(0.5)), torch.randn(9, 3)
    modes = [module.training for module in model.modules()]
    second = {"model": model, "part": part, "callable": lambda rows: model(rows)}[sharing]
    expected = attacks.pgd(second, x, SUM.__call__, eps=0.2, steps=3).x_adv

    def attack(target, gate):
        return attacks.pgd(target, x, lambda out: SUM(gate.forward(out)), eps=0.2, steps=3).x_adv

    gates, calls = [Gate(), Gate()], []
    with ThreadPoolExecutor(2) as pool:
        for target, gate in zip((model, second), gates, strict=True):
            calls.append(pool.submit(attack, target, gate))
            assert gate.reached.wait(30)
        for call, gate in zip(calls, gates, strict=True):
            gate.opened.set()
            x_adv = call.result()
    assert torch.equal(x_adv, expected)
    assert [module.training for module in model.modules()] == modes


def test_attack_on_a_callable_leaves_other_threads_their_kernel():
    model, x, gate = mlp(3, 4, 2), torch.randn(9, 3), Gate()
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(attacks.fgsm, lambda rows: gate(rows), x, SUM, eps=0.2)
        assert gate.reached.wait(30)
        kernel = attacks.fgsm(model, x, SUM, eps=0.2).kernel
        gate.opened.set()
    assert (kernel, call.result().kernel) == ("loop", "step")


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_works_in_a_forked_child():
    model, x = mlp(10, 64, 3), torch.randn(900, 10)
    expected = attacks.pgd(model, x, SUM, eps=0.2).value

    def child():
        sys.exit(not torch.equal(attacks.pgd(model, x, SUM, eps=0.2).value, expected))

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0


@pytest.mark.skipif(sys.platform == "win32", reason="needs setitimer")
def test_ctrl_c_ends_a_call_that_would_take_hours():
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    model, x = mlp(10, 256, 256, 3), torch.randn(200, 10)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        with pytest.raises(KeyboardInterrupt):
            attacks.pgd(model, x, SUM, eps=0.2, steps=10**8)
    finally:
        signal.signal(signal.SIGALRM, previous)


@pytest.mark.parametrize("threads", [nullcontext, cores.Turns, cores.on_torch_threads])
def test_memory_that_a_kernels_threads_cannot_get_is_an_error(threads):
    torch.set_num_threads(2)
    ordinary, x = torch.nn.Conv1d(8, 16, 3, padding=1), torch.randn(1000, 8, 64)
    # Each thread asks for a padded copy of its rows, which here no address space holds.
    vast = torch.nn.Conv1d(8, 16, 3, padding=2**48, dilation=2**48)
    with threads(), image_layers(ordinary):
        with pytest.raises(MemoryError):
            vast(x)
        afterwards = ordinary(x)
    torch.testing.assert_close(afterwards, ordinary(x))


def test_whole_loop_compiles_into_one_graph():
    model, x = Joint([mlp(6, 8, 3), mlp(6, 3)]), torch.randn(30, 6)
    objective = SquaredError(torch.randn(30, 2, 3), threshold=1.0)

    def attack(rows):
        result = attacks.pgd(model, rows * 2, objective, eps=0.2, bounds=(-50, 50))
        return result.x_adv + 1, result.broken

    compiled = torch.compile(attack, backend="aot_eager", fullgraph=True)
    for _ in range(2):
        assert all(map(torch.equal, compiled(x), attack(x)))
        model[0][0].weight.data.neg_()
    with pytest.raises(InputError, match="x holds NaN"):
        compiled(x * torch.nan)


@pytest.mark.slow
def test_compiled_attack_follows_its_budget_and_folds_as_the_eager_one_does():
    layers = batch_norm(6), *mlp(6, 8, 3, activation=torch.nn.SiLU), torch.nn.LeakyReLU(0.3)
    model, x = torch.nn.Sequential(*layers).eval(), torch.randn(30, 6)

    def attack(rows, eps):
        return attacks.mi_fgsm(model, rows, SUM, eps=eps, steps=3).x_adv

    compiled = torch.compile(attack, backend="aot_eager", fullgraph=True)
    for eps in 0.1, 0.2:
        assert torch.equal(compiled(x, eps), attack(x, eps))


def test_step_kernel_works_inside_a_compiled_function():
    model, x = mlp(6, 8, 3, activation=torch.nn.GELU), torch.randn(30, 6)

    def attack(rows):
        return attacks.pgd(model, rows, SUM, eps=0.2, steps=3).x_adv

    assert torch.equal(torch.compile(attack, backend="aot_eager")(x), attack(x))


def test_eager_use_never_loads_the_compiler():
    program = (
        "import sys, torch, advmimo\n"
        "model = advmimo.tasks.power.load_networks('model1')\n"
        "objective = advmimo.objectives.SumAbove(500)\n"
        "result = advmimo.attacks.fgsm(model, torch.zeros(2, 40), objective, eps=1)\n"
        "assert result.kernel == 'loop'\n"
        "assert 'torch._dynamo' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_unknown_instruction_set_is_refused():
    with backends.use_instruction_set("sse9"), pytest.raises(BackendError, match="baseline"):
        attacks.fgsm(mlp(2, 1), torch.zeros(1, 2), SUM, eps=0.1)
