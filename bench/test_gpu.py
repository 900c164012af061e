"""PGD-40 on a GPU beside eager torch and the stacked, compiled, graph-captured loop.

`bench/gpu.sh` runs this. ADVMIMO_REHEARSAL=1 runs it on the CPU, small and without graphs.
"""

import os

import pytest
import torch

import peers
from advmimo.tasks import power
from peers import advmimo_pgd, broken_share

REHEARSAL = bool(os.environ.get("ADVMIMO_REHEARSAL"))
DEVICE = "cpu" if REHEARSAL else "cuda"
pytestmark = pytest.mark.skipif(not (REHEARSAL or torch.cuda.is_available()), reason="needs a GPU")

captured = (lambda attack: attack) if REHEARSAL else peers.captured
EAGER, GRAPH = "eager torch", "stacked, compiled, captured"
CONTENDERS = {
    "advmimo": advmimo_pgd,
    "advmimo, captured": lambda *case: captured(advmimo_pgd(*case)),
    # A plain callable does not lower, which leaves cuBLAS and the step kernel.
    "advmimo, step kernel": lambda *case: advmimo_pgd(*case, peers.OBJECTIVE.__call__),
    EAGER: peers.torch_loop,
    GRAPH: lambda *case: captured(peers.stacked_compiled(*case)),
}
# The aims against eager torch and against the fastest peer.
AIMS = {
    ("model1", 500): ("20x", "3x"),
    ("model1", 250_000): ("none", "3x"),
    ("model2", 500): ("none", "none"),
    ("model2", 250_000): ("none", "1x"),
}


@pytest.fixture(scope="module", params=AIMS, ids=lambda case: f"{case[0]}-{case[1]}")
def contest(request, record):
    (arch, rows), times = request.param, {}
    networks = list(power.load_networks(arch).requires_grad_(False).to(DEVICE))
    system, generator = power.System(), torch.Generator().manual_seed(0)
    positions = power.draw_positions(system, min(rows, 500) if REHEARSAL else rows, generator)
    x = power.to_inputs(positions, system).to(DEVICE)
    title = f"{arch}, 4 x {len(x):,}"
    yield title, networks, x, broken_share(networks, peers.torch_loop(networks, x)()), times
    if times.keys() == CONTENDERS.keys():
        rivals = {EAGER: times[EAGER], "the fastest peer": min(times[EAGER], times[GRAPH])}
        for (rival, time), aim in zip(rivals.items(), AIMS[arch, rows], strict=True):
            record(f"{title}: against {rival}", f"{time / times['advmimo']:.2f}x", f"aim: {aim}")
        for name in ("advmimo, captured", "advmimo, step kernel"):
            ratio = rivals["the fastest peer"] / times[name]
            record(f"{title}: the same for {name}", f"{ratio:.2f}x", "")
    torch.compiler.reset()


@pytest.mark.parametrize("name", CONTENDERS)
def test_pgd(benchmark, contest, name):
    title, networks, x, expected, times = contest
    benchmark.group, benchmark.name = f"PGD-40 on {DEVICE}, {title}", name
    attack = CONTENDERS[name](networks, x)

    def finished():
        x_adv = attack()
        torch.get_device_module(DEVICE).synchronize()
        return x_adv

    rounds = 1 if REHEARSAL else 30 if len(x) == 500 else 3
    x_adv = benchmark.pedantic(finished, warmup_rounds=1, rounds=rounds)
    times[name] = benchmark.stats["median"]
    assert broken_share(networks, x_adv) == pytest.approx(expected, abs=0.005)
