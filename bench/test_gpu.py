"""PGD-40 on a GPU beside eager torch and the stacked, compiled, graph-captured loop.

`bench/gpu.sh` runs this. ADVMIMO_REHEARSAL=1 runs it on the CPU, small and without graphs.
"""

import os

import pytest
import torch

import peers
from advmimo import attacks
from advmimo.objectives import SquaredError
from advmimo.tasks import power
from advmimo.tasks.beam.networks import new_networks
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
    x_adv, times[name] = measure(benchmark, CONTENDERS[name](networks, x), len(x))
    assert broken_share(networks, x_adv) == pytest.approx(expected, abs=0.005)


def advmimo_beam(model, x, objective):
    return lambda: attacks.pgd(model, x, objective, eps=0.01).x_adv


BEAM_CONTENDERS = {
    "advmimo": lambda model, x, targets: advmimo_beam(model, x, SquaredError(targets)),
    "advmimo, step kernel": lambda model, x, targets: advmimo_beam(
        model, x, SquaredError(targets).__call__
    ),
    EAGER: lambda *case: peers.beam_loop(*case, compiled=False),
    "compiled, captured": lambda *case: captured(peers.beam_loop(*case, compiled=True)),
}


@pytest.fixture(scope="module", params=[1000, 35_000], ids="beam-{}".format)
def beam_contest(request, record):
    """The beam network's shape, untrained: the work does not depend on the weights."""
    rows, times, generator = 100 if REHEARSAL else request.param, {}, torch.Generator()
    model = new_networks(2, 256, 512, False, generator).eval().requires_grad_(False).to(DEVICE)
    x = 0.2 * torch.randn(rows, 256, generator=generator).to(DEVICE)
    case, title = (model, x, model(x.roll(1, 0))), f"beam, 2 x {rows:,}"
    yield title, case, BEAM_CONTENDERS[EAGER](*case)(), times
    if times.keys() == BEAM_CONTENDERS.keys():
        for rival in list(BEAM_CONTENDERS)[1:]:
            record(
                f"{title}: against {rival}", f"{times[rival] / times['advmimo']:.2f}x", "aim: 1x"
            )
    torch.compiler.reset()


@pytest.mark.parametrize("name", BEAM_CONTENDERS)
def test_beam_pgd(benchmark, beam_contest, name):
    title, (model, x, targets), expected, times = beam_contest
    benchmark.group, benchmark.name = f"PGD-40 on {DEVICE}, {title}", name
    x_adv, times[name] = measure(benchmark, BEAM_CONTENDERS[name](model, x, targets), len(x))
    reached, wanted = (
        SquaredError(targets)(model(rows)).mean().item() for rows in (x_adv, expected)
    )
    assert reached == pytest.approx(wanted, rel=0.01)


def measure(benchmark, attack, rows):
    """Its x_adv, and the median seconds from the call until the device has finished."""

    def finished():
        x_adv = attack()
        torch.get_device_module(DEVICE).synchronize()
        return x_adv

    rounds = 1 if REHEARSAL else 15 if rows <= 1000 else 3
    return benchmark.pedantic(finished, warmup_rounds=1, rounds=rounds), benchmark.stats["median"]
