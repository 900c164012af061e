"""PGD-40 on 4 cells x 500 rows, through the public call, beside its peers."""

import pytest

import peers
from advmimo.tasks import power
from peers import advmimo_pgd, broken_share

AIMS = {"model1": ("6x", "2x"), "model2": ("none", "1.25x")}
PEERS = {
    "Foolbox": peers.foolbox_loop,
    "torchattacks": peers.torchattacks_loop,
    "ART": peers.art_loop,
    "torch loop": peers.torch_loop,
    "stacked and compiled": peers.stacked_compiled,
}
CONTENDERS = {"advmimo": advmimo_pgd, **PEERS}


@pytest.fixture(scope="module", params=AIMS)
def contest(request, record):
    """The case, and the median time of each contender, which become ratios at the end."""
    arch, times = request.param, {}
    # Frozen, so that no peer pays for weight gradients.
    networks = list(power.load_networks(arch).requires_grad_(False))
    x = power.to_inputs(power.load_test_drops().positions_m[:500], power.System())
    yield arch, networks, x, peers.torch_loop(networks, x)(), times
    ours = times.pop("advmimo", None)
    if ours and times:
        record(f"{arch}: PGD-40 on 4 x 500 rows", f"{ours * 1e3:.1f} ms", "")
        foolbox_aim, fastest_aim = AIMS[arch]
        for rival, time in times.items():
            aim = f"aim: {foolbox_aim}" if rival == "Foolbox" else ""
            record(f"{arch}: against {rival}", f"{time / ours:.2f}x", aim)
        ratio = min(times.values()) / ours
        record(f"{arch}: against the fastest peer", f"{ratio:.2f}x", f"aim: {fastest_aim}")


@pytest.mark.parametrize("name", CONTENDERS)
def test_pgd(benchmark, contest, name):
    arch, networks, x, expected, times = contest
    benchmark.group, benchmark.name = f"PGD-40, {arch}, 4 x 500 rows", name
    attack = CONTENDERS[name](networks, x)
    x_adv = benchmark.pedantic(attack, warmup_rounds=1, rounds=15 if arch == "model1" else 3)

    # A contender that does less work must not win.
    assert (x_adv - x).abs().max() <= peers.EPS + 1e-6
    clean = peers.total_powers(networks, x.expand_as(x_adv))
    gain, expected_gain = (
        (peers.total_powers(networks, rows) - clean).mean().item() for rows in (x_adv, expected)
    )
    assert gain == pytest.approx(expected_gain, rel=0.002)
    assert broken_share(networks, x_adv) == pytest.approx(
        broken_share(networks, expected), abs=0.005
    )
    times[name] = benchmark.stats["median"]
