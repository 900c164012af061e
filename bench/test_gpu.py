"""PGD-40 on a GPU beside eager torch and the stacked, compiled, graph-captured loop.

`bench/gpu.sh` runs this.
"""

import pytest
import torch

import peers
from advmimo import attacks
from advmimo.objectives import SquaredError
from advmimo.tasks import power
from advmimo.tasks.beam.networks import new_networks
from on_gpu import DEVICE, REHEARSAL, captured, finished, needs_gpu
from peers import advmimo_pgd, broken_share

pytestmark = needs_gpu
EAGER, GRAPH = "eager torch", "stacked, compiled, captured"
CONTENDERS = {
    "advmimo": advmimo_pgd,
    "advmimo, captured": lambda *case: captured(advmimo_pgd(*case)),
    "advmimo, whole loop": lambda *case: advmimo_pgd(*case, backend="native"),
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
        record_choice(record, title, times)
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


def record_choice(record, title, times):
    """Whether the plan's estimate took the faster kernel."""
    best = min(times["advmimo, whole loop"], times["advmimo, step kernel"])
    record(f"{title}: against its faster kernel", f"{best / times['advmimo']:.2f}x", "aim: 1x")


def advmimo_beam(model, x, objective, **options):
    return lambda: attacks.pgd(model, x, objective, eps=0.01, **options).x_adv


BEAM_CONTENDERS = {
    "advmimo": lambda model, x, targets: advmimo_beam(model, x, SquaredError(targets)),
    "advmimo, whole loop": lambda model, x, targets: advmimo_beam(
        model, x, SquaredError(targets), backend="native"
    ),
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
        record_choice(record, title, times)
        for rival in (EAGER, "compiled, captured"):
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
    rounds = 1 if REHEARSAL else 15 if rows <= 1000 else 3
    x_adv = benchmark.pedantic(finished(attack), warmup_rounds=1, rounds=rounds)
    return x_adv, benchmark.stats["median"]
