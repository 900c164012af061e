"""What a call costs beyond its arithmetic: time, memory, and the wait after Ctrl-C."""

import signal
import sys
import time

import pytest
import torch

from advmimo import attacks
from advmimo.tasks import power
from memory import run_apart
from peers import EPS, OBJECTIVE
from timing import fastest

MANY_ROWS = 500_000

MEMORY = """
import sys, torch, memory
from advmimo import attacks, objectives
from advmimo.tasks import power
network, objective = power.load_networks("model1")[0], objectives.SumAbove(500, slice(0, 5))
for dtype, random_start in (torch.float32, False), (torch.float32, True), (torch.float64, False):
    x = torch.rand(int(sys.argv[1]), 40, dtype=dtype)
    attack = attacks.PGD(eps=0.2, steps=1, random_start=random_start)
    attack(network, x[:99], objective)
    before = memory.start_measuring()
    result = attack(network, x, objective)
    size = result.x_adv.nbytes + result.value.nbytes + result.success.nbytes
    print((memory.peak() - before) / size)
    del result
"""


def test_one_row(record):
    network, x = power.load_networks("model1")[0], torch.zeros(1, 40)

    def calls(steps):
        for _ in range(100):
            attacks.pgd(network, x, OBJECTIVE, eps=EPS, steps=steps)

    runs = fastest(lambda: calls(1), lambda: calls(40), rounds=100)
    one, forty = (seconds / 100 for _, seconds in runs)
    # One step is three passes through the network, and each further step is two.
    arithmetic = (forty - one) / 78 * 3
    record(
        "model1, one row: beyond the arithmetic",
        f"{(one - arithmetic) * 1e6:.0f} us",
        "aim: 150 us",
    )
    record("model1, one row: all of PGD-40", f"{forty * 1e6:.0f} us", "")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory(record):
    ratios = run_apart(MEMORY, MANY_ROWS).stdout.split()
    for name, ratio in zip(("PGD", "a random start", "float64 rows"), ratios, strict=True):
        record(
            f"{MANY_ROWS:,} rows, {name}: memory over result", f"{float(ratio):.2f}x", "aim: 1.5x"
        )


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_refusing_a_file(record, tmp_path):
    pytest.importorskip("onnx")
    from tests.io import test_limits
    from tests.io.keras import test_limits as test_keras_limits

    refused = [*test_limits.refusals(tmp_path), *test_keras_limits.refusals(tmp_path)]
    slowest = max(seconds for *_, seconds in refused)
    record("the slowest refusal of a model file past the limits", f"{slowest:.2f} s", "aim: 1 s")


@pytest.mark.skipif(sys.platform == "win32", reason="needs setitimer")
def test_ctrl_c(record):
    networks, x, delay_s = list(power.load_networks("model2")), torch.zeros(5000, 40), 0.3
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    began = time.perf_counter()
    try:
        signal.setitimer(signal.ITIMER_REAL, delay_s)
        with pytest.raises(KeyboardInterrupt):
            attacks.pgd(networks, x, OBJECTIVE, eps=EPS, steps=10**6)
    finally:
        signal.signal(signal.SIGALRM, previous)
    record(
        "the wait after Ctrl-C",
        f"{(time.perf_counter() - began - delay_s) * 1e3:.0f} ms",
        "aim: 1 s",
    )
