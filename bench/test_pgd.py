"""PGD-40 on 4 cells x 500 rows, through the public call, beside its peers."""

import pytest

import peers
from advmimo.tasks import power
from peers import advmimo_pgd, broken_share

AIMS = {"model1": ("6x", "2x"), "model2": ("none", "1.25x")}
PEERS = {
    "Foolbox": peers.foolbox_loop,
    "torch loop": peers.torch_loop,
    "stacked and compiled": peers.stacked_compiled,
}
OURS = {
    "advmimo": advmimo_pgd,
    "advmimo, early stop": lambda *case: advmimo_pgd(*case, early_stop=True),
    "advmimo on torch": lambda *case: advmimo_pgd(*case, backend="torch"),
}


@pytest.fixture(scope="module", params=AIMS)
def contest(request, record):
    """The case, and the median time of each contender, which become ratios at the end."""
    arch, times = request.param, {}
    # Frozen, so that no peer pays for weight gradients.
    networks = list(power.load_networks(arch).requires_grad_(False))
    x = power.to_inputs(power.load_test_drops().positions_m[:500], power.System())
    yield arch, networks, x, times
    if times.keys() >= {"advmimo", *PEERS}:
        fastest = min(times[name] for name in PEERS)
        for rival, time, aim in zip(
            ("Foolbox", "the fastest peer"), (times["Foolbox"], fastest), AIMS[arch], strict=True
        ):
            record(f"{arch}: against {rival}", f"{time / times['advmimo']:.2f}x", f"aim: {aim}")


@pytest.mark.parametrize("name", OURS | PEERS)
def test_pgd(benchmark, contest, name):
    arch, networks, x, times = contest
    benchmark.group, benchmark.name = f"PGD-40, {arch}, 4 x 500 rows", name
    attack = (OURS | PEERS)[name](networks, x)
    x_adv = benchmark.pedantic(attack, warmup_rounds=2, rounds=40 if arch == "model1" else 9)
    times[name] = benchmark.stats["median"]

    # A contender that does less work must not win.
    assert (x_adv - x).abs().max() <= peers.EPS + 1e-6
    expected = broken_share(networks, peers.torch_loop(networks, x)())
    assert broken_share(networks, x_adv) == pytest.approx(expected, abs=0.005)
