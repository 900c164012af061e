"""How near PGD comes to the machine's peak, through the public call."""

from functools import partial

import pytest
import torch
from torch import nn

import fma_peak
from advmimo import attacks
from advmimo.objectives import SquaredError
from advmimo.tasks import power
from advmimo.tasks.beam.networks import new_networks
from peers import OBJECTIVE
from timing import fastest, threads

MANY_ROWS = 500_000
# The aim in % of the peak, the rounds at 500 rows, and the steps at many.
CASES = {"model1": (80, 100, 40), "model2": (90, 12, 4), "beam": (90, 12, 4)}


@pytest.fixture(scope="module")
def multiply_adds(tmp_path_factory):
    """The peak's loop on all of torch's threads.

    A virtual machine's speed drifts, so it does as many operations as the attack, in turn with it.
    """
    loop = fma_peak.build(tmp_path_factory.mktemp("peak"))
    return partial(loop, threads=torch.get_num_threads())


def case(name, rows, whole):
    """The model, rows and objective; unless `whole`, for one cell or base station."""
    generator = torch.Generator().manual_seed(0)
    if name == "beam":
        model = new_networks(
            2 if whole else 1, inputs=256, beams=512, batch_norm=False, generator=generator
        )
        # Nearly all ReLUs fire, since terms that the kernel skipped would count as its work.
        for network in model:
            for depth, layer in enumerate(network[:-1:3], 1):
                nn.init.constant_(layer.bias, 3.0**depth)
        target = torch.rand(rows if whole else 1, len(model), 512, generator=generator)
        return model, torch.randn(rows, 256, generator=generator).mul_(0.2), SquaredError(target)
    positions = power.draw_positions(power.System(), 500, generator)
    x = power.to_inputs(positions, power.System()).repeat(rows // 500, 1)
    return list(power.load_networks(name))[: 4 if whole else 1], x, OBJECTIVE


def operations(model, rows, steps):
    """A multiply and an add for each weight, in each step's two passes and the last verdict."""
    layers = [part for network in model for part in network.modules()]
    weights = sum(layer.weight.numel() for layer in layers if isinstance(layer, nn.Linear))
    return 2 * weights * rows * (2 * steps + 1)


def record_share(record, title, speed, peak, aim):
    measured = f"{100 * speed / peak:.1f}%, {speed / 1e9:.0f} of {peak / 1e9:.0f}"
    record(f"{title}: share of the FMA peak, GFLOP/s", measured, f"aim: {aim}%")


@pytest.mark.parametrize("name", CASES)
def test_500_rows(record, multiply_adds, name):
    (aim, rounds, _), (model, x, objective) = CASES[name], case(name, 500, whole=True)

    def attack(count):
        with threads(count):
            return attacks.pgd(model, x, objective, eps=0.2)

    counts, work = sorted({1, 2, torch.get_num_threads()}), operations(model, 500, 40)
    (done, peak_s), *runs = fastest(
        partial(multiply_adds, work), *(partial(attack, n) for n in counts), rounds=rounds
    )
    results, times = zip(*runs, strict=True)
    assert all(r.kernel == "loop" and torch.equal(r.x_adv, results[0].x_adv) for r in results)
    seconds = times[counts.index(torch.get_num_threads())]
    record_share(record, f"{name}, 500 rows", work / seconds, done / peak_s, aim)
    record(f"{name}, 500 rows: a second thread", f"{times[0] / times[1]:.2f}x", "aim: 1.8x")


@pytest.mark.parametrize("name", CASES)
def test_many_rows(record, multiply_adds, name):
    (aim, _, steps), (model, x, objective) = CASES[name], case(name, MANY_ROWS, whole=False)
    attack, work = attacks.PGD(eps=0.2, steps=steps), operations(model, len(x), steps)
    (done, peak_s), (result, seconds) = fastest(
        partial(multiply_adds, work), partial(attack, model, x, objective), rounds=2
    )
    assert result.kernel == "loop"
    title = f"{name}, {len(x):,} rows, {steps} steps"
    record_share(record, title, work / seconds, done / peak_s, aim)
